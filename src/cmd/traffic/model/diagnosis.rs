// SPDX-License-Identifier: GPL-2.0

//! Narrows down why a path has failed, from the probes that get through it and those that do not.

use crate::{
    ib::types::path::{GidEntry, MTUS},
    report::{record, Record, Value},
    util::text::{display, joined, named, Named},
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// The most GIDs that are tried besides the run's own. Each that fails takes a second or more.
const MAX_OTHER_GIDS: usize = 16;
/// A payload is padded to a multiple of this.
const WORD_BYTES: u32 = 4;
/// The largest probe, which is one packet of the largest MTU.
pub(crate) const MAX_PROBE_BYTES: u32 = 4096;
/// The most probes of one diagnosis.
pub(crate) const MAX_PROBES: u32 = 32;

named! {
    /// How a path has failed.
    PathFailure {
        /// What was sent on it got no answer.
        Lost = "lost",
        /// The MAC address of its next hop could not be found, or the peer has no GID to answer from.
        Unresolved = "unresolved",
    }
}

/// One message in each direction, on a new connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Probe {
    /// The size of the messages.
    pub(crate) bytes: u32,
    /// The index of the client's GID, if not the run's.
    pub(crate) gid: Option<u8>,
    /// The path MTU, if not the run's.
    pub(crate) mtu: Option<u16>,
}

impl Probe {
    /// Returns a probe of `bytes` on the run's own path.
    pub(crate) fn of(bytes: u32) -> Self {
        Self {
            bytes,
            gid: None,
            mtu: None,
        }
    }
}

/// What became of a [`Probe`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProbeResult {
    /// Both messages arrived, on a path with this MTU.
    Arrived(u16),
    /// The path failed.
    Failed(PathFailure),
    /// It could not be sent, as when a QP could not be created.
    Untried,
}

impl ProbeResult {
    fn has_arrived(self) -> bool {
        matches!(self, Self::Arrived(_))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Arrived(_) => "arrives",
            Self::Failed(failure) => failure.name(),
            Self::Untried => "untried",
        }
    }
}

/// What the probes show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Conclusion {
    /// Packets with over `largest` bytes are lost. The whole message arrives with the `working` MTU.
    SmallMtu {
        /// The largest payload that gets through.
        largest: u32,
        /// The MTU of the run's path.
        mtu: u16,
        /// The largest MTU that was seen to work.
        working: Option<u16>,
    },
    /// Nothing arrives from the run's GID, and something does from another.
    OtherGid,
    /// The peer answers rdma_cm only from this other address of the port.
    OtherAddress(IpAddr),
    /// The peer is alive and its address resolves, but no RoCE packet reaches it.
    RoceDropped,
    /// The peer's host answers TCP, and not RoCE.
    OnlyTcp,
    /// The peer's host answers nothing.
    Silent,
    /// Every probe arrived. The largest had this many bytes.
    Works(u32),
    /// The peer answers rdma_cm again.
    Answers,
    /// The peer is alive, and nothing arrives for a reason that the probes do not show.
    NothingArrives,
    /// The same probe both arrived and did not.
    Erratic,
    /// The probes could not be sent.
    Untried,
}

/// The result of narrowing down a path.
pub(crate) struct Diagnosis {
    /// What the probes show.
    pub(crate) conclusion: Conclusion,
    /// The GIDs that were tried, beginning with the run's own.
    gids: KVec<(GidEntry, ProbeResult)>,
}

/// Sends a probe. An error ends the diagnosis.
pub(crate) type Prober<'a> = dyn FnMut(Probe) -> Result<ProbeResult> + 'a;

/// What is known of the run whose path has failed.
pub(crate) struct FailedPath<'a> {
    /// The size of its messages.
    pub(crate) bytes: u32,
    /// The GID that it sent from, if packets had a GRH.
    pub(crate) gid: Option<GidEntry>,
    /// The port's GID table.
    pub(crate) table: &'a [GidEntry],
    /// Whether it is RoCE between two ports, with no control connection to show that some arrives.
    pub(crate) may_be_filtered: bool,
}

impl From<Conclusion> for Diagnosis {
    fn from(conclusion: Conclusion) -> Self {
        Self {
            conclusion,
            gids: KVec::new(),
        }
    }
}

impl Diagnosis {
    /// Narrows down a path to a peer that is alive and takes part.
    pub(crate) fn of(path: &FailedPath<'_>, probe: &mut Prober<'_>) -> Result<Self> {
        match probe(Probe::of(1))? {
            ProbeResult::Arrived(mtu) => find_largest(path.bytes, mtu, probe).map(Self::from),
            ProbeResult::Failed(failure) => Self::try_other_gids(path, failure, probe),
            ProbeResult::Untried => Ok(Conclusion::Untried.into()),
        }
    }

    fn try_other_gids(
        path: &FailedPath<'_>,
        failure: PathFailure,
        probe: &mut Prober<'_>,
    ) -> Result<Self> {
        let mut gids = KVec::new();
        if let Some(own) = path.gid {
            gids.push((own, ProbeResult::Failed(failure)), GFP_KERNEL)?;
        }
        let others = path.table.iter().filter(|&&entry| Some(entry) != path.gid);
        for &entry in others.take(MAX_OTHER_GIDS) {
            let result = probe(Probe {
                gid: Some(entry.index),
                ..Probe::of(1)
            })?;
            gids.push((entry, result), GFP_KERNEL)?;
        }
        // The path may only have been down for a while.
        let conclusion = if probe(Probe::of(1))?.has_arrived() {
            Conclusion::Erratic
        } else if gids.iter().any(|(_, result)| result.has_arrived()) {
            Conclusion::OtherGid
        } else if path.may_be_filtered && failure == PathFailure::Lost {
            Conclusion::RoceDropped
        } else {
            Conclusion::NothingArrives
        };
        Ok(Self { conclusion, gids })
    }

    /// Tells whether the peer takes part in the probes, and none arrives on the run's own path.
    pub(crate) fn is_unreachable(&self) -> bool {
        use Conclusion::{NothingArrives, OtherGid, RoceDropped};
        matches!(self.conclusion, NothingArrives | RoceDropped | OtherGid)
    }

    /// Returns the cause that fits, as a word for reports.
    pub(crate) fn cause(&self) -> &'static str {
        match self.conclusion {
            // No link has an MTU that is smaller than all of InfiniBand's.
            Conclusion::SmallMtu { largest, .. } if largest < MTUS[0].into() => "filter",
            Conclusion::SmallMtu { .. } => "mtu",
            Conclusion::OtherGid | Conclusion::OtherAddress(_) => "gid",
            Conclusion::RoceDropped | Conclusion::OnlyTcp => "filter",
            Conclusion::Silent => "dead-peer",
            _ => "unknown",
        }
    }

    /// Returns it for a report.
    pub(crate) fn record(&self) -> Result<Record> {
        let mut facts = record! { "cause": self.cause() }?;
        match self.conclusion {
            Conclusion::SmallMtu {
                largest, working, ..
            } => {
                facts.set("largest_bytes", largest)?;
                facts.set("working_mtu", working.map(u32::from))?;
            }
            Conclusion::Works(bytes) => facts.set("largest_bytes", bytes)?,
            _ => (),
        }
        if !self.gids.is_empty() {
            let row = |(entry, result): &(GidEntry, ProbeResult)| -> Result<Record> {
                let mut row = entry.record()?;
                row.set("result", result.name())?;
                Ok(row)
            };
            facts.set("gids", Value::list(self.gids.iter().map(row)))?;
        }
        Ok(facts)
    }
}

/// Finds the largest packet that gets through a path on which the smallest does.
fn find_largest(bytes: u32, mtu: u16, probe: &mut Prober<'_>) -> Result<Conclusion> {
    // A longer message has no larger packets.
    let bytes = bytes.clamp(1, mtu.into());
    let mut arrives = |next| match probe(next)? {
        ProbeResult::Untried => Err(EIO),
        result => Ok(result.has_arrived()),
    };
    if arrives(Probe::of(bytes))? {
        return Ok(Conclusion::Works(bytes));
    }
    let mut passed_words = 1;
    let mut failed_words = bytes.div_ceil(WORD_BYTES);
    while passed_words + 1 < failed_words {
        let middle = (passed_words + failed_words) / 2;
        if arrives(Probe::of(middle * WORD_BYTES))? {
            passed_words = middle;
        } else {
            failed_words = middle;
        }
    }
    // One loss by chance misleads the search, so both sides of the limit are tried again.
    let largest = passed_words * WORD_BYTES;
    let is_confirmed =
        largest < bytes && !arrives(Probe::of(largest + 1))? && arrives(Probe::of(largest))?;
    if !is_confirmed {
        return Ok(Conclusion::Erratic);
    }

    let smaller = MTUS.into_iter().rfind(|&mtu| u32::from(mtu) <= largest);
    let with_smaller = Probe {
        mtu: smaller,
        ..Probe::of(bytes)
    };
    let works = smaller.is_some() && arrives(with_smaller)?;
    Ok(Conclusion::SmallMtu {
        largest,
        mtu,
        working: smaller.filter(|_| works),
    })
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.conclusion {
            Conclusion::SmallMtu {
                largest,
                mtu,
                working,
            } => {
                let cause = match self.cause() {
                    "mtu" => "a link on the way has a smaller MTU",
                    _ => "a filter drops packets by their size",
                };
                write!(
                    f,
                    "{cause}: messages of up to {largest} bytes get through and larger ones do \
                     not, although the path MTU is {mtu}"
                )?;
                working.map_or(Ok(()), |working| write!(f, "; mtu={working} works"))
            }
            Conclusion::OtherGid => {
                let working = self.gids.iter().filter(|(_, result)| result.has_arrived());
                let working = working.map(|(entry, _)| {
                    display(move |f| {
                        write!(f, "gid={} ({}, {})", entry.index, entry.gid, entry.gid_type)
                    })
                });
                write!(
                    f,
                    "the run's GID does not reach the peer, and these do: {}",
                    joined(working, ", ")
                )
            }
            Conclusion::OtherAddress(ip) => write!(
                f,
                "the run's GID does not reach the peer, and that of addr={ip} does"
            ),
            Conclusion::RoceDropped => f.write_str(
                "a filter fits: the peer is running and its address resolves, but no RoCE packet \
                 gets through from any GID; RoCE v2 uses UDP port 4791",
            ),
            Conclusion::OnlyTcp => f.write_str(
                "a filter fits: the peer's host answers TCP, but no RoCE packet gets through; \
                 either UDP port 4791 is blocked, or that address has no RoCE device",
            ),
            Conclusion::Silent => f.write_str(
                "a dead peer fits: its host answers neither RDMA nor TCP, so it is down, cut off, \
                 or behind a filter that drops both",
            ),
            Conclusion::Works(bytes) => write!(
                f,
                "the probes cannot tell the cause: messages of {bytes} bytes get through now, so \
                 the loss has passed, needs more load, or came from too short an ack_timeout"
            ),
            Conclusion::Answers => {
                f.write_str("the probes cannot tell the cause: the peer answers rdma_cm now")
            }
            Conclusion::NothingArrives => f.write_str(
                "the probes cannot tell the cause: the peer is alive, but no new connection gets \
                 a message through; check the cables, the routes and the partitions",
            ),
            Conclusion::Erratic => f.write_str(
                "the probes cannot tell the cause: the same message is lost at one time, and not \
                 at another",
            ),
            Conclusion::Untried => {
                f.write_str("the cause is not known, since the path could not be probed")
            }
        }
    }
}
