// SPDX-License-Identifier: GPL-2.0

//! What differs between the adapters on the data path: the decoder that each gives the engine.

use super::fabric::{Header, Route};
use super::keys::KeyChange;
use super::memory::{Memory, Record, Ring};
use crate::field::Field;
use crate::host::BadAddress;
use crate::qp::Layout;

const SRQ_NEXT_INDEX: Field = Field::bytes(0x02, 2);

/// An adapter's layouts. It has no state: all that it needs is in the arguments.
pub trait Format: Sync {
    fn limits(&self) -> &'static Limits;

    fn qp_layout(&self) -> &'static Layout;

    /// Reads what [`Layout`] does not name from a QP's context, after each transition.
    fn attributes(&self, context: &[u8]) -> Attributes;

    /// The WQE at `queue.index`, if the driver has posted it.
    fn next_send(&self, memory: &dyn Memory, queue: &SendQueue) -> Result<Option<Wqe>, BadAddress>;

    /// Reads the 48-byte address segment of a UD send.
    fn destination(&self, segment: &[u8]) -> Destination;

    /// Reads a WQE that registers or invalidates a key. `None` if its opcode is any other.
    fn key_change(&self, wqe: &Wqe) -> Option<KeyChange>;

    /// The index of the entry that follows `entry` in an SRQ's list. Both ConnectX adapters
    /// keep the index itself, in the same place.
    fn srq_link(&self, entry: &[u8], _log_stride: u64) -> u64 {
        SRQ_NEXT_INDEX.get(entry)
    }

    /// The CQE for a completion, whose last byte hands it to the driver. It goes at the end of its
    /// slot. `lap` is 0 on the first pass through the ring, and inverted at each wrap.
    fn cqe(&self, completion: &Completion, lap: u64) -> Vec<u8>;
}

pub struct Limits {
    /// The longest UD message.
    pub mtu: u64,
    /// The longest RC or UC message.
    pub message: u64,
    /// The bytes before the scatter list in a WQE of a QP's own receive queue.
    pub receive_header: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Rc,
    Uc,
    Ud,
    /// QP0 and QP1 of Arbel and ConnectX-3. A send is a whole packet, and receives are UD's.
    Mlx,
    /// The QP on which mlx5 changes the keys of any PD. It has no peer.
    Umr,
    /// An Ethernet send queue. Each WQE succeeds, and its frame is discarded.
    Ethernet,
    /// A transport that is not modelled, such as XRC. Each WQE fails.
    Unsupported,
}

/// The attributes of a QP. Those that no transition has set yet may be anything.
#[derive(Clone, Default)]
pub struct Attributes {
    pub pd: u64,
    /// From 1.
    pub port: u64,
    pub remote_qp: u64,
    pub route: Route,
    /// 4.096 us shifted left by this, or for ever if it is 0.
    pub ack_timeout: u64,
    pub retries: u64,
    /// 7 is for ever.
    pub rnr_retries: u64,
    pub send_psn: u64,
    pub receive_psn: u64,
}

/// What an Arbel doorbell says about the first WQE of its batch.
#[derive(Clone, Copy)]
pub struct Announced {
    /// The low 16 bits of the WQE's index.
    pub index: u64,
    pub opcode: u64,
    /// In units of 16 bytes.
    pub size: u64,
}

pub struct SendQueue {
    pub ring: Ring,
    /// The count of posted slots. ConnectX-3 has none.
    pub record: Option<Record>,
    /// Whether each WQE completes, whatever its flags.
    pub signals_all: bool,
    /// How many slots have been consumed since RESET. It does not wrap with the ring.
    pub index: u64,
    /// From the last doorbell that announced the WQE at `index`, until that WQE is consumed.
    pub announced: Option<Announced>,
}

impl SendQueue {
    pub fn new(ring: Ring, record: Option<Record>, signals_all: bool) -> Self {
        Self {
            ring,
            record,
            signals_all,
            index: 0,
            announced: None,
        }
    }

    /// How many slots the doorbell record is ahead of `index`. No driver posts more than the ring
    /// holds, so such a record is wrong, or is behind.
    pub fn posted(&self, memory: &dyn Memory) -> Result<u64, BadAddress> {
        let record = self.record.ok_or(BadAddress)?;
        match record.ahead_of(memory, self.index)? {
            posted if posted > self.ring.slots() => Err(BadAddress),
            posted => Ok(posted),
        }
    }
}

/// A send WQE. The engine reads the segments, which are the same on all three adapters.
pub struct Wqe {
    /// One of [`opcode`], or one for [`Format::key_change`].
    pub opcode: u64,
    /// From the control segment to the end of the last segment.
    pub bytes: Vec<u8>,
    /// How many slots of the ring it takes.
    pub slots: u64,
}

/// The opcodes that the adapters share.
pub mod opcode {
    pub const NOP: u64 = 0x00;
    pub const SEND_INVALIDATE: u64 = 0x01;
    pub const WRITE: u64 = 0x08;
    pub const WRITE_IMMEDIATE: u64 = 0x09;
    pub const SEND: u64 = 0x0a;
    pub const SEND_IMMEDIATE: u64 = 0x0b;
    pub const READ: u64 = 0x10;
    pub const COMPARE_SWAP: u64 = 0x11;
    pub const FETCH_ADD: u64 = 0x12;
}

/// Where a datagram goes.
pub struct Destination {
    pub route: Route,
    pub qp: u64,
    pub qkey: u64,
}

/// Why a WQE failed, in the encoding that all three adapters use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalQpOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    KeyChangeRefused = 0x06,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

#[derive(Clone, Debug, Default)]
pub struct Completion {
    pub qp: u64,
    pub is_send: bool,
    /// The opcode of the send WQE: for a receive, the sender's.
    pub opcode: u64,
    pub error: Option<Syndrome>,
    /// The count of slots before the WQE, which does not wrap; in an SRQ, the entry's index.
    pub index: u64,
    /// The byte at which the WQE begins in the buffer of its QP or SRQ.
    pub offset: u64,
    pub length: u64,
    // The rest is for receives only.
    pub srq: Option<u64>,
    /// Whether the QP is QP0 or QP1.
    pub is_special: bool,
    /// The immediate data, or the key that was invalidated.
    pub immediate: u64,
    pub solicited: bool,
    pub source_qp: u64,
    pub source_lid: u64,
    pub service_level: u64,
    /// What the first 40 bytes of a datagram hold, if anything.
    pub header: Option<Header>,
}

impl Completion {
    /// The syndrome as a CQE holds it, which is 0 for success.
    pub fn syndrome(&self) -> u64 {
        self.error.map_or(0, |error| error as u64)
    }
}

/// An event's type, in the encoding that all three adapters use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QpEvent {
    Established = 0x02,
    Fatal = 0x05,
    InvalidRequest = 0x10,
    AccessViolation = 0x11,
    LastWqe = 0x13,
}

/// The syndrome of a CQ's error event, in the encoding that all three adapters use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CqError {
    Overrun = 1,
    AccessViolation = 2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// For the EQ that the CQ names. Every other event is for the EQ that takes its type.
    Completion {
        eq: u64,
        cq: u64,
    },
    Cq {
        cq: u64,
        error: CqError,
    },
    Qp {
        qp: u64,
        event: QpEvent,
    },
    SrqLimit {
        srq: u64,
    },
}

impl Event {
    /// The type of the EQE.
    pub fn kind(self) -> u64 {
        match self {
            Self::Completion { .. } => 0x00,
            Self::Cq { .. } => 0x04,
            Self::Qp { event, .. } => event as u64,
            Self::SrqLimit { .. } => 0x14,
        }
    }

    /// The number of the CQ, QP or SRQ.
    pub fn number(self) -> u64 {
        match self {
            Self::Completion { cq, .. } | Self::Cq { cq, .. } => cq,
            Self::Qp { qp, .. } => qp,
            Self::SrqLimit { srq } => srq,
        }
    }
}
