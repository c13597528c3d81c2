// SPDX-License-Identifier: GPL-2.0

//! The CQs of mlx4. An entry's owner bit tells in which lap of the ring it was written.

use crate::{
    drivers::internals::cq_state::{
        count_filled, Armed, CqDecoder, CqState, DoorbellLayout, DriverCq, PageList, Umem,
    },
    sys::layout::Address,
    util::{
        btf::{Member, Types},
        error::DetailedError,
    },
};

const OWNER: u8 = 0x80;

pub(super) struct Mlx4Cqs {
    ib_device: Member,
    in_device: Member,
    core_device: Member,
    entry_size: Member,
    buffers: Member,
    direct: Member,
    pages: PageList,
    user_ring: Member,
    umem: Umem,
    doorbell: DoorbellLayout,
}

impl Mlx4Cqs {
    pub(super) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            ib_device: types.pointer("mlx4_ib_cq.ibcq.device", "ib_device")?,
            in_device: types.structure("mlx4_ib_dev.ib_dev", "ib_device")?,
            core_device: types.pointer("mlx4_ib_dev.dev", "mlx4_dev")?,
            entry_size: types.number("mlx4_dev.caps.cqe_size")?,
            buffers: types.number("mlx4_ib_cq.buf.buf.nbufs")?,
            direct: types.any_pointer("mlx4_ib_cq.buf.buf.direct.buf")?,
            pages: PageList::new(types, "mlx4_ib_cq.buf.buf.page_list", "mlx4_buf_list")?,
            user_ring: types.pointer("mlx4_ib_cq.umem", "ib_umem")?,
            umem: Umem::new(types)?,
            doorbell: DoorbellLayout::new(types, "mlx4")?,
        })
    }

    fn locate(&self, cq: DriverCq, offset: u64) -> Option<Address> {
        if cq.is_user {
            self.umem.locate(cq.address.follow(self.user_ring)?, offset)
        } else if cq.address.number(self.buffers)? == 1 {
            Some(cq.address.follow(self.direct)?.plus(offset))
        } else {
            self.pages.locate(cq.address, offset)
        }
    }
}

impl CqDecoder for Mlx4Cqs {
    fn state(&self, cq: DriverCq) -> Option<CqState> {
        let device = cq.address.follow(self.ib_device)?.container(self.in_device);
        let entry_size = device.follow(self.core_device)?.number(self.entry_size)?;
        // A completion has 32 bytes. They are the second half of 64, and the start of any more.
        let owner_offset = if entry_size == 64 { 63 } else { 31 };
        let entries = cq.size.checked_add(1)?;
        let record = self.doorbell.read(cq, &self.umem)?;
        let pending = count_filled(entries, |ahead| {
            let index = record.consumer.wrapping_add(ahead);
            let entry = u64::from(index & cq.size).checked_mul(entry_size)?;
            let [owner] = self.locate(cq, entry.checked_add(owner_offset)?)?.bytes()?;
            Some((owner & OWNER != 0) == (index & entries != 0))
        })?;
        let armed = match record.arm >> 24 & 3 {
            1 if record.is_current => Armed::Solicited,
            2 if record.is_current => Armed::Yes,
            _ => Armed::No,
        };
        Some(record.state(pending, Some(armed)))
    }
}
