// SPDX-License-Identifier: GPL-2.0

//! The CQs of mlx5. An entry's owner bit tells in which lap of the ring it was written.

use crate::{
    drivers::internals::cq_state::{
        count_filled, Armed, CqDecoder, CqState, DoorbellLayout, DriverCq, PageList, Umem,
    },
    util::{
        btf::{Member, Types},
        error::DetailedError,
    },
};

/// The last byte of an entry has its opcode in the upper half, and this.
const OWNER: u8 = 1;
/// The opcode of an entry that has never been written.
const MLX5_CQE_INVALID: u8 = 15;
const MLX5_CQ_DB_REQ_NOT_SOL: u32 = 1 << 24;

pub(super) struct Mlx5Cqs {
    entry_size: Member,
    pages: PageList,
    user_ring: Member,
    umem: Umem,
    doorbell: DoorbellLayout,
}

impl Mlx5Cqs {
    pub(super) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            entry_size: types.number("mlx5_ib_cq.cqe_size")?,
            pages: PageList::new(types, "mlx5_ib_cq.buf.fbc.frags", "mlx5_buf_list")?,
            user_ring: types.pointer("mlx5_ib_cq.buf.umem", "ib_umem")?,
            umem: Umem::new(types)?,
            doorbell: DoorbellLayout::new(types, "mlx5")?,
        })
    }

    /// Returns the owner bit of the entry for `index`, or `Some(None)` if that was never written.
    fn owner(&self, cq: DriverCq, index: u32) -> Option<Option<bool>> {
        let entry_size = cq.address.number(self.entry_size)?;
        let end = (u64::from(index & cq.size) + 1).checked_mul(entry_size)?;
        let offset = end.checked_sub(1)?;
        let [last] = if cq.is_user {
            let ring = cq.address.follow(self.user_ring)?;
            self.umem.locate(ring, offset)?.bytes()?
        } else {
            self.pages.locate(cq.address, offset)?.bytes()?
        };
        Some((last >> 4 != MLX5_CQE_INVALID).then_some(last & OWNER != 0))
    }
}

impl CqDecoder for Mlx5Cqs {
    fn state(&self, cq: DriverCq) -> Option<CqState> {
        let entries = cq.size.checked_add(1)?;
        let record = self.doorbell.read(cq, &self.umem)?;
        // A process may have the adapter ignore overruns and then never write its index, as UCX
        // does. The driver does not keep that flag, but only such a ring is used up from index 0.
        let may_keep_index = cq.is_user && record.consumer == 0 && !cq.has_overrun;
        if may_keep_index && self.owner(cq, cq.size)?.is_some() {
            return None;
        }
        let pending = count_filled(entries, |ahead| {
            let index = record.consumer.wrapping_add(ahead);
            Some(self.owner(cq, index)? == Some(index & entries != 0))
        })?;
        let armed = match record.arm {
            _ if !record.is_current => Some(Armed::No),
            // A process's record begins as 0, which is also its first request. A completion
            // would have answered that with an event.
            0 if cq.is_user => (record.consumer != 0 || pending != 0).then_some(Armed::No),
            arm if arm & MLX5_CQ_DB_REQ_NOT_SOL != 0 => Some(Armed::Solicited),
            _ => Some(Armed::Yes),
        };
        Some(record.state(pending, armed))
    }
}
