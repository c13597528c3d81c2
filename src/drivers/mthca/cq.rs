// SPDX-License-Identifier: GPL-2.0

//! The kernel's CQs on mthca. Of a process's ring the driver knows only a key.

use crate::{
    drivers::internals::cq_state::{count_filled, Armed, CqDecoder, CqState, DriverCq, PageList},
    sys::layout::Address,
    util::{
        btf::{Member, Types},
        error::DetailedError,
    },
};

const ENTRY_SIZE: u64 = 32;
/// In the last byte of an entry. The driver sets it again when it has polled the entry.
const OWNER_HW: u8 = 0x80;

pub(super) struct MthcaCqs {
    consumer: Member,
    is_direct: Member,
    direct: Member,
    pages: PageList,
    arm_record: Member,
    events: Member,
}

impl MthcaCqs {
    pub(super) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            consumer: types.number("mthca_cq.cons_index")?,
            is_direct: types.number("mthca_cq.buf.is_direct")?,
            direct: types.any_pointer("mthca_cq.buf.queue.direct.buf")?,
            pages: PageList::new(types, "mthca_cq.buf.queue.page_list", "mthca_buf_list")?,
            arm_record: types.any_pointer("mthca_cq.arm_db")?,
            events: types.number("mthca_cq.arm_sn")?,
        })
    }

    fn armed(&self, cq: Address) -> Option<Armed> {
        // An adapter with memory of its own is armed by a doorbell alone, and has no record.
        let record = cq.follow(self.arm_record)?;
        let [.., request] = (record != Address::NULL).then(|| record.bytes::<8>())??;
        // A request has two bits of the count of events.
        let is_current = u64::from(request >> 3 & 3) == cq.number(self.events)? & 3;
        Some(match request & 7 {
            1 if is_current => Armed::Solicited,
            2 if is_current => Armed::Yes,
            _ => Armed::No,
        })
    }
}

impl CqDecoder for MthcaCqs {
    fn state(&self, cq: DriverCq) -> Option<CqState> {
        if cq.is_user {
            return None;
        }
        let consumer = cq.address.number(self.consumer)? as u32;
        let pending = count_filled(cq.size.checked_add(1)?, |ahead| {
            let index = consumer.wrapping_add(ahead) & cq.size;
            let offset = (u64::from(index) + 1) * ENTRY_SIZE - 1;
            let [owner] = match cq.address.number(self.is_direct)? {
                0 => self.pages.locate(cq.address, offset)?.bytes()?,
                _ => cq.address.follow(self.direct)?.plus(offset).bytes()?,
            };
            Some(owner & OWNER_HW == 0)
        })?;
        Some(CqState {
            producer: consumer.wrapping_add(pending),
            consumer,
            pending,
            armed: self.armed(cq.address),
        })
    }
}
