// SPDX-License-Identifier: GPL-2.0

//! What a script is made of.

use super::{layout, Arming, Opcode};
use crate::{
    ib::types::{QpState, QpType},
    util::text::named,
};
use core::fmt;

named! {
    /// One of the two QPs, with its CQ.
    End {
        /// The requester.
        A = "A",
        /// The responder, which never sends.
        B = "B",
    }
}

named! {
    /// One of the two MRs.
    Region {
        /// It covers the memory that READs, WRITEs and atomics name.
        Remote = "remote",
        /// It covers the memory of the scatter-gather entries.
        Local = "local",
    }
}

named! {
    /// What an MR is registered for.
    AccessFlags {
        /// Everything that the device has.
        All = "any access",
        /// All but remote reads.
        NoRead = "no remote reads",
        /// Remote reads, and no writes at all.
        ReadOnly = "no writes",
        /// All but atomics.
        NoAtomic = "no atomics",
    }
}

named! {
    /// What is unusual about the keys or the addresses of a request.
    BadKey {
        /// Nothing.
        None = "",
        /// Legal: the first bytes of the MR.
        Head = "at the start of the MR",
        /// Legal: the last bytes of the MR.
        Tail = "ending at the end of the MR",
        /// This and all that follow are illegal.
        Before = "starting a byte before the MR",
        /// The remote range is out of bounds.
        Past = "ending a byte past the MR",
        /// A range check can overflow.
        Wrap = "at an address that wraps around",
        /// For an atomic.
        Misaligned = "at an odd address",
        /// No such MR.
        WrongRkey = "with a wrong rkey",
        /// The right MR, under another key.
        StaleRkey = "with the rkey of an earlier registration",
        /// No such MR.
        WrongLkey = "with a wrong lkey",
        /// The local range is out of bounds.
        LocalPast = "with an SGE that ends a byte past its MR",
        /// For a datagram.
        WrongQkey = "with a wrong Q_Key",
    }
}

impl BadKey {
    /// Tells whether the rules allow it.
    pub(crate) fn is_legal(self) -> bool {
        self <= Self::Tail
    }

    /// Tells whether it is the requester's own memory that is named wrongly.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::WrongLkey | Self::LocalPast)
    }
}

/// A work request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct WrSpec {
    /// What it does.
    pub(crate) op: Opcode,
    /// Its length.
    pub(crate) bytes: u32,
    /// How many scatter-gather entries that is split into.
    pub(crate) sges: u32,
    /// What is unusual about its keys or addresses.
    pub(crate) bad_key: BadKey,
    /// Whether its entries go through the local MR, and not the PD's DMA key.
    pub(crate) via_mr: bool,
    /// The MR that it registers or invalidates.
    pub(crate) region: Region,
    /// What it registers that for.
    pub(crate) access: AccessFlags,
    /// Whether it lacks `IB_SEND_SIGNALED`.
    pub(crate) unsignalled: bool,
    /// `IB_SEND_FENCE`.
    pub(crate) fence: bool,
    /// `IB_SEND_SOLICITED`.
    pub(crate) solicited: bool,
    /// `IB_SEND_INLINE`.
    pub(crate) inline: bool,
    /// `IB_SEND_IP_CSUM`.
    pub(crate) checksum: bool,
}

impl WrSpec {
    /// Returns the simplest request of `bytes`, or of what `op` always takes.
    pub(crate) fn new(op: Opcode, bytes: u32) -> Self {
        let bytes = match op {
            _ if op.is_local() => 0,
            _ if op.consumes_receive()
                || op.is_write()
                || op.is_read()
                || op == Opcode::Receive =>
            {
                bytes
            }
            _ => 8,
        };
        Self {
            op,
            bytes,
            sges: u32::from(bytes > 0),
            ..Self::default()
        }
    }

    /// Returns a receive that has room for exactly `bytes` of payload on `qp_type`.
    pub(crate) fn room_for(bytes: u32, qp_type: QpType) -> Self {
        Self::new(Opcode::Receive, (bytes + layout::header(qp_type)).max(1))
    }

    /// Returns the request with `bad_key`.
    pub(crate) fn with_bad_key(self, bad_key: BadKey) -> Self {
        Self {
            bad_key,
            via_mr: self.via_mr || bad_key == BadKey::LocalPast,
            ..self
        }
    }

    /// Tells whether it is a READ with no scatter-gather entry.
    pub(crate) fn is_read_of_no_sge(self) -> bool {
        self.op.is_read() && self.sges == 0
    }
}

impl fmt::Display for WrSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            op,
            bytes,
            sges,
            region,
            access,
            ..
        } = *self;
        match op {
            Opcode::Register => write!(f, "{op} of the {region} MR for {access}"),
            Opcode::Invalidate => write!(f, "{op} of the {region} MR"),
            _ if sges == 1 => write!(f, "{op} of {bytes} bytes"),
            _ => write!(f, "{op} of {bytes} bytes in {sges} SGEs"),
        }?;
        if self.bad_key != BadKey::None {
            write!(f, " {}", self.bad_key)?;
        }
        let flags = [
            (self.via_mr, "through the local MR"),
            (self.unsignalled, "unsignalled"),
            (self.fence, "fenced"),
            (self.solicited, "solicited"),
            (self.inline, "inline"),
            (self.checksum, "with IP_CSUM"),
        ];
        let mut flags = flags.iter().filter(|(is_set, _)| *is_set);
        flags.try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}

/// One thing that a script does. After each, the expected results are waited for and checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Post a request.
    Post(End, WrSpec),
    /// Post a send request, and first a receive that it fits exactly, if it consumes one.
    Deliver(WrSpec),
    /// Post a list of three: this request between two plain ones.
    PostInList(End, WrSpec),
    /// Move a QP to a state.
    Modify(End, QpState),
    /// Call `ib_drain_qp`, after which every request of that QP must already have completed.
    Drain(End),
    /// Arm a CQ.
    Arm(End, Arming),
    /// Wait for the event of a CQ, leave its completion in it, and arm it to report that.
    Rearm(End),
    /// Deregister an MR.
    Deregister(Region),
    /// Set the limit of the SRQ.
    SetSrqLimit(u32),
    /// Resize the SRQ.
    ResizeSrq(u32),
    /// Stop waiting after each step.
    Pipeline,
    /// Start to wait again.
    Wait,
    /// Destroy the QPs as they are, and do not flush them first.
    Destroy,
}

impl Step {
    /// Returns the request that the step is about, if it posts any.
    pub(crate) fn request(self) -> Option<WrSpec> {
        match self {
            Self::Post(_, request) | Self::PostInList(_, request) | Self::Deliver(request) => {
                Some(request)
            }
            _ => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Post(end, request) => write!(f, "{end}: post {request}"),
            Self::Deliver(request) if request.op.consumes_receive() => write!(f, "B: post a receive that fits; A: post {request}"),
            Self::Deliver(request) => write!(f, "A: post {request}"),
            Self::PostInList(end, request) => write!(f, "{end}: post, second in a list of three, {request}"),
            Self::Modify(end, state) => write!(f, "{end}: modify to {state}"),
            Self::Drain(end) => write!(f, "{end}: ib_drain_qp"),
            Self::Arm(end, arming) => {
                let mode = if arming.solicited { "SOLICITED" } else { "NEXT_COMP" };
                let missed = if arming.report_missed { " | REPORT_MISSED_EVENTS" } else { "" };
                write!(f, "{end}: arm the CQ for {mode}{missed}")
            }
            Self::Rearm(end) => write!(f, "{end}: after the event and before polling, arm the CQ for NEXT_COMP | REPORT_MISSED_EVENTS"),
            Self::Deregister(region) => write!(f, "deregister the {region} MR"),
            Self::SetSrqLimit(limit) => write!(f, "set the SRQ's limit to {limit}"),
            Self::ResizeSrq(requests) => write!(f, "resize the SRQ to {requests}"),
            Self::Pipeline => f.write_str("stop waiting for completions"),
            Self::Wait => f.write_str("wait for completions"),
            Self::Destroy => f.write_str("destroy the QPs without flushing them"),
        }
    }
}
