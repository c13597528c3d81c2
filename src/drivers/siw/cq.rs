// SPDX-License-Identifier: GPL-2.0

//! The CQs of siw. A process keeps its index to itself, but clears each entry that it polls.

use crate::{
    drivers::internals::cq_state::{count_filled, Armed, CqDecoder, CqState, DriverCq},
    util::{
        btf::{Member, Types},
        error::DetailedError,
    },
};

const SIW_NOTIFY_SOLICITED: u64 = 1;
const SIW_NOTIFY_NEXT_COMPLETION: u64 = 2;

pub(super) struct SiwCqs {
    ring: Member,
    producer: Member,
    control: Member,
    notify: Member,
    entry_size: u64,
    entry_flags: Member,
}

impl SiwCqs {
    pub(super) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            ring: types.pointer("siw_cq.queue", "siw_cqe")?,
            producer: types.number("siw_cq.cq_put")?,
            control: types.pointer("siw_cq.notify", "siw_cq_ctrl")?,
            notify: types.number("siw_cq_ctrl.flags")?,
            entry_size: types.structure("siw_cqe", "siw_cqe")?.size,
            entry_flags: types.number("siw_cqe.flags")?,
        })
    }
}

impl CqDecoder for SiwCqs {
    fn state(&self, cq: DriverCq) -> Option<CqState> {
        let ring = cq.address.follow(self.ring)?;
        let producer = cq.address.number(self.producer)? as u32;
        // From the newest entry backwards.
        let pending = count_filled(cq.size, |age| {
            let index = producer.wrapping_sub(age).wrapping_sub(1);
            let entry = ring.plus(u64::from(index.checked_rem(cq.size)?) * self.entry_size);
            Some(entry.number(self.entry_flags)? != 0)
        })?;
        let armed = match cq.address.follow(self.control)?.number(self.notify)? {
            notify if notify & SIW_NOTIFY_NEXT_COMPLETION != 0 => Armed::Yes,
            notify if notify & SIW_NOTIFY_SOLICITED != 0 => Armed::Solicited,
            _ => Armed::No,
        };
        Some(CqState {
            producer,
            consumer: producer.wrapping_sub(pending),
            pending,
            armed: Some(armed),
        })
    }
}
