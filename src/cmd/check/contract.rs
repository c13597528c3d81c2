// SPDX-License-Identifier: GPL-2.0

//! The verbs specification, as a model of two connected QPs. Nothing here touches a device.
//!
//! A *trial* is a [`PairSetup`] and a script of [`Step`]s. The executor runs it on a device and
//! tells the [`Model`] what each verb returned and what completed, and the model reports the first
//! [`Violation`]. A step whose result the model could not predict is left out, so any subset of a
//! script is a script too, and a failure can be shrunk.

pub(crate) mod layout;
mod model;
pub(crate) mod scripts;
pub(crate) mod shrink;
mod step;
mod symptom;
mod violation;

pub(crate) use crate::ib::types::{Arming, Opcode, Posted};
pub(crate) use model::{EventCounts, Model, TrialCompletion, MAX_REQUESTS};
pub(crate) use step::{AccessFlags, BadKey, End, Region, Step, WrSpec};
pub(crate) use violation::{Rule, Violation};

use crate::ib::types::{ConnParams, CqKind, Properties, QpCap, QpType};
use core::fmt;

/// What a device and a pair of its QPs can do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DeviceProfile {
    /// Whether the transport is iWARP, and not InfiniBand's, which RoCE shares.
    pub(crate) iwarp: bool,
    /// The sizes that were granted. Those for receives are the SRQ's, if there is one.
    pub(crate) queues: QpCap,
    /// The most SGEs that a READ can scatter to, or 0 if there are no READs.
    pub(crate) read_sge: u32,
    /// The path MTU, in bytes.
    pub(crate) mtu: u32,
    /// Whether there are fast-registration MRs.
    pub(crate) regions: bool,
    /// Whether the consumer is a process. It makes MRs valid and invalid with verbs, which a script
    /// writes as [`Opcode::Register`] and [`Opcode::Invalidate`].
    pub(crate) is_process: bool,
    /// For a process, whether the remote MR is a window that a SEND can invalidate.
    pub(crate) has_window: bool,
    /// Whether there are atomics.
    pub(crate) atomics: bool,
    /// Whether the device says that it can resize an SRQ.
    pub(crate) resizes: bool,
    /// The properties and quirks of the driver.
    pub(crate) driver: Properties,
}

/// How long a requester keeps trying.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Retries {
    /// With the usual retry counts.
    #[default]
    Many,
    /// `rnr_retry=1`: it soon gives up on a responder that has no receive.
    OneRnrRetry,
    /// `retry_cnt=1`: it soon gives up on a peer that does not answer.
    OneRetry,
}

impl Retries {
    /// Returns the parameters of a connection that retries in this way.
    pub(crate) fn conn_params(self) -> ConnParams {
        let default = ConnParams::DEFAULT;
        match self {
            Self::Many => default,
            Self::OneRnrRetry => ConnParams {
                rnr_retry: 1,
                ..default
            },
            Self::OneRetry => ConnParams {
                retry: 1,
                ack_timeout: Some(8),
                ..default
            },
        }
    }
}

/// The first PSN of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum FirstPsn {
    /// It wraps around at the third packet.
    #[default]
    NearEnd,
    /// It wraps around at the second.
    Last,
    /// Its highest bit changes at the third, which a signed comparison gets wrong.
    NearHalf,
}

impl FirstPsn {
    /// Returns the number.
    pub(crate) fn value(self) -> u32 {
        match self {
            Self::NearEnd => 0xff_fffe,
            Self::Last => 0xff_ffff,
            Self::NearHalf => 0x7f_fffe,
        }
    }
}

/// How the two QPs of a trial are made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PairSetup {
    /// Their type.
    pub(crate) qp_type: QpType,
    /// Whether they start in the reset state, and not connected.
    pub(crate) unconnected: bool,
    /// Whether the responder receives through an SRQ.
    pub(crate) srq: bool,
    /// How each end gets its CQ.
    pub(crate) cq: CqKind,
    /// The completion vector of the CQs.
    pub(crate) vector: u16,
    /// The path MTU in bytes, or 0 for the port's.
    pub(crate) mtu: u16,
    /// The first PSN.
    pub(crate) first_psn: FirstPsn,
    /// Whether every send is signalled, whatever its flags say.
    pub(crate) signal_all: bool,
    /// Whether the responder is in another PD than the MRs.
    pub(crate) other_pd: bool,
    /// Whether the responder's QP allows no remote access.
    pub(crate) no_remote_access: bool,
    /// How long the requester keeps trying.
    pub(crate) retries: Retries,
    /// Whether the script may break the rules.
    pub(crate) misuse: bool,
    /// Whether it may also use opcodes that the QPs do not have.
    pub(crate) any_opcode: bool,
    /// Whether to check rules on which Linux's consumers do not rely.
    pub(crate) strict: bool,
}

impl fmt::Display for PairSetup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "two {} QPs", self.qp_type)?;
        match self.cq {
            CqKind::Created => Ok(()),
            CqKind::Allocated(context) => write!(f, ", on CQs from ib_alloc_cq with {context}"),
            CqKind::Pooled(context) => write!(f, ", on a CQ from ib_cq_pool_get with {context}"),
        }?;
        if self.vector > 0 {
            write!(f, ", on completion vector {}", self.vector)?;
        }
        if self.mtu > 0 {
            write!(f, ", with a path MTU of {}", self.mtu)?;
        }
        if self.first_psn != FirstPsn::default() {
            write!(f, ", from PSN {:#x}", self.first_psn.value())?;
        }
        let options = [
            (self.unconnected, "in reset"),
            (self.srq, "B on an SRQ"),
            (self.signal_all, "signalling every send"),
            (self.other_pd, "B in another PD"),
            (self.no_remote_access, "B allowing no remote access"),
            (self.retries == Retries::OneRnrRetry, "rnr_retry=1"),
            (self.retries == Retries::OneRetry, "retry_cnt=1"),
        ];
        let mut options = options.iter().filter(|(is_set, _)| *is_set);
        options.try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}
