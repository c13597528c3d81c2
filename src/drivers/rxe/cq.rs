// SPDX-License-Identifier: GPL-2.0

//! The CQs of rxe, whose indices are in the ring's header for every consumer.

use crate::{
    drivers::internals::cq_state::{Armed, CqDecoder, CqState, DriverCq},
    util::{
        btf::{Member, Types},
        error::DetailedError,
    },
};

const IB_CQ_SOLICITED: u64 = 1;
const IB_CQ_NEXT_COMP: u64 = 2;

pub(super) struct RxeCqs {
    queue: Member,
    notify: Member,
    header: Member,
    index_mask: Member,
    /// The driver's own copy, which a process cannot write.
    producer: Member,
    consumer: Member,
}

impl RxeCqs {
    pub(super) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            queue: types.pointer("rxe_cq.queue", "rxe_queue")?,
            notify: types.number("rxe_cq.notify")?,
            header: types.pointer("rxe_queue.buf", "rxe_queue_buf")?,
            index_mask: types.number("rxe_queue.index_mask")?,
            producer: types.number("rxe_queue.index")?,
            consumer: types.number("rxe_queue_buf.consumer_index")?,
        })
    }
}

impl CqDecoder for RxeCqs {
    fn state(&self, cq: DriverCq) -> Option<CqState> {
        let queue = cq.address.follow(self.queue)?;
        let mask = queue.number(self.index_mask)? as u32;
        let consumer = queue.follow(self.header)?.number(self.consumer)? as u32 & mask;
        let producer = queue.number(self.producer)? as u32;
        let armed = match cq.address.number(self.notify)? {
            notify if notify & IB_CQ_NEXT_COMP != 0 => Armed::Yes,
            notify if notify & IB_CQ_SOLICITED != 0 => Armed::Solicited,
            _ => Armed::No,
        };
        Some(CqState {
            producer,
            consumer,
            pending: producer.wrapping_sub(consumer) & mask,
            armed: Some(armed),
        })
    }
}
