// SPDX-License-Identifier: GPL-2.0

//! Where the create commands put the rings of CQs, SRQs and Ethernet send queues.

use super::caps;
use crate::command::Status;
use crate::engine::{
    page_entries, Buffer, Cq, CqError, Pages, QpConfig, Receives, Record, Ring, SendQueue, Service,
    Srq,
};
use crate::field::{tail, Field};
use crate::host::PAGE_SHIFT;

/// Every create lists its pages from this byte on.
const PAGES: usize = 0x110;
/// A ring begins at a multiple of this fraction of its first page.
const LOG_PAGE_PARTS: u64 = 6;
pub const LOG_SEND_STRIDE: u64 = 6;
/// The record of a send queue follows that of its receive queue.
const SEND_RECORD: u64 = 4;

// `cqc`.
pub const CQ_CONTEXT: usize = 0x10;
pub const CQ_CONTEXT_SIZE: usize = 0x40;
const CQ_ENTRIES_ARE_LONG: Field = Field::bits(0x08, 3).within(CQ_CONTEXT);
const CQ_PAGE_OFFSET: Field = Field::bits(0x54, 6).within(CQ_CONTEXT);
const CQ_LOG_SIZE: Field = Field::bits(0x63, 5).within(CQ_CONTEXT);
const CQ_EQ: Field = Field::bits(0xa0, 32).within(CQ_CONTEXT);
const CQ_LOG_PAGE_MULTIPLE: Field = Field::bits(0xc3, 5).within(CQ_CONTEXT);
const CQ_RECORD: Field = Field::bits(0x1c0, 64).within(CQ_CONTEXT);
const CQ_STATUS: Field = Field::bits(0x00, 4).within(CQ_CONTEXT);
const CQ_PRODUCED: Field = Field::bits(0x168, 24).within(CQ_CONTEXT);
const CQ_STATUS_OVERFLOW: u64 = 0x9;
const CQ_STATUS_WRITE_FAILURE: u64 = 0xa;

// `rmpc` and `sqc`, each of which ends in a `wq`.
pub const QUEUE_CONTEXT: usize = 0x20;
pub const QUEUE_CONTEXT_SIZE: usize = 0xf0;
const SQ_CQ: Field = Field::bits(0x48, 24).within(QUEUE_CONTEXT);
const WQ: usize = QUEUE_CONTEXT + 0x30;
const WQ_PAGE_OFFSET: Field = Field::bits(0x2b, 5).within(WQ);
pub const WQ_LIMIT: Field = Field::bits(0x30, 16).within(WQ);
const WQ_PD: Field = Field::bits(0x48, 24).within(WQ);
const WQ_RECORD: Field = Field::bits(0x80, 64).within(WQ);
const WQ_LOG_STRIDE: Field = Field::bits(0x10c, 4).within(WQ);
const WQ_LOG_PAGE_MULTIPLE: Field = Field::bits(0x113, 5).within(WQ);
const WQ_LOG_SIZE: Field = Field::bits(0x11b, 5).within(WQ);

/// The ring at the start of the buffer that a create lists.
pub fn ring(
    input: &[u8],
    log_page_multiple: Field,
    page_offset: Field,
    log_slots: u64,
    log_stride: u64,
) -> Ring {
    let log_page_size = log_page_multiple
        .get(input)
        .saturating_add(PAGE_SHIFT.into());
    Ring {
        buffer: Buffer {
            pages: Pages::List(page_entries(tail(input, PAGES))),
            log_page_size,
        },
        offset: (page_offset.get(input) << log_page_size) >> LOG_PAGE_PARTS,
        log_slots,
        log_stride,
    }
}

/// A send queue, given the address of its pair of doorbell records.
pub fn send_queue(ring: Ring, records: u64) -> SendQueue {
    let record = Record::Bus(records.saturating_add(SEND_RECORD));
    SendQueue::new(ring, Some(record), false)
}

pub fn cq(input: &[u8]) -> Cq {
    let log_stride = if CQ_ENTRIES_ARE_LONG.is_set(input) {
        7
    } else {
        6
    };
    let log_slots = CQ_LOG_SIZE.get(input);
    let ring = ring(
        input,
        CQ_LOG_PAGE_MULTIPLE,
        CQ_PAGE_OFFSET,
        log_slots,
        log_stride,
    );
    Cq::new(ring, Record::Bus(CQ_RECORD.get(input)), CQ_EQ.get(input))
}

/// Adds what traffic has changed to the output of QUERY_CQ.
pub fn describe_cq(output: &mut [u8], cq: &Cq) {
    CQ_PRODUCED.set(output, cq.produced());
    match cq.error() {
        Some(CqError::Overrun) => CQ_STATUS.set(output, CQ_STATUS_OVERFLOW),
        Some(CqError::AccessViolation) => CQ_STATUS.set(output, CQ_STATUS_WRITE_FAILURE),
        None => {}
    }
}

fn work_queue(input: &[u8]) -> Ring {
    let (log_slots, log_stride) = (WQ_LOG_SIZE.get(input), WQ_LOG_STRIDE.get(input));
    ring(
        input,
        WQ_LOG_PAGE_MULTIPLE,
        WQ_PAGE_OFFSET,
        log_slots,
        log_stride,
    )
}

pub fn srq(input: &[u8]) -> Result<Srq, Status> {
    if WQ_LOG_STRIDE.get(input) > caps::LOG_RECEIVE_WQE_SIZE {
        return Err(Status::BadParameter);
    }
    let record = Record::Bus(WQ_RECORD.get(input));
    let mut srq = Srq::new(work_queue(input), record, WQ_PD.get(input));
    srq.limit = WQ_LIMIT.get(input);
    Ok(srq)
}

pub fn ethernet_sq(input: &[u8]) -> QpConfig {
    QpConfig {
        service: Service::Ethernet,
        special: None,
        sends: Some(send_queue(work_queue(input), WQ_RECORD.get(input))),
        receives: Receives::None,
        send_cq: SQ_CQ.get(input),
        receive_cq: 0,
    }
}
