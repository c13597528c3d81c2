// SPDX-License-Identifier: GPL-2.0

//! CQs and QPs as they were at one moment, and how a report shows them.

use super::layout::QueueLayout;
use crate::{
    drivers::internals::cq_state::CqState,
    ib::{CqInfo, QpInfo},
    report::Record,
    sys::layout::Address,
    util::text::{display, lossy, Named, Text},
};
use core::fmt::Display;
use kernel::prelude::*;

/// A QP as one of its CQs sees it.
#[derive(Clone, Copy)]
pub(super) struct WatchedQp {
    pub(super) info: QpInfo,
    /// Of the send and the receive queue, where the driver's layout is known.
    depths: [Option<u32>; 2],
    /// Which of the two complete on the CQ.
    completes: [bool; 2],
}

impl WatchedQp {
    pub(super) fn new(info: QpInfo, cq: Address, layout: Option<&QueueLayout>) -> Self {
        Self {
            depths: layout
                .map(|layout| layout.depths(&info))
                .unwrap_or_default(),
            completes: info.cqs.map(|address| address == cq),
            info,
        }
    }

    /// Returns the name and depth of each queue that completes on the CQ.
    fn queues(&self) -> impl Iterator<Item = (&'static str, Option<u32>)> {
        let queues = ["send", "receive"].into_iter().zip(self.depths);
        queues
            .zip(self.completes)
            .filter_map(|(queue, completes)| completes.then_some(queue))
    }

    /// Adds its facts to `row`.
    pub(super) fn describe(&self, mut row: Record) -> Result<Record> {
        let [send_wr, recv_wr] = self.depths;
        let completes = match self.completes {
            [true, true] => "both",
            [true, false] => "send",
            _ => "recv",
        };
        row.set("qp", self.info.number)?;
        row.set("type", self.info.qp_type())?;
        row.set("send_wr", send_wr)?;
        row.set("recv_wr", recv_wr)?;
        row.set("srq", self.info.has_srq)?;
        row.set("completes", completes)?;
        row.set("owner", Text::of(self.info.owner.name()))?;
        Ok(row)
    }

    /// Displays it in a sentence about `cq`.
    pub(super) fn display_for<'a>(&'a self, cq: &'a WatchedCq) -> impl Display + 'a {
        display(move |f| {
            write!(f, "QP {}", self.info.number)?;
            if self.info.owner != cq.info.owner {
                write!(f, " of {}", self.info.owner)?;
            }
            write!(f, " ({}", self.info.qp_type())?;
            self.queues().try_for_each(|queue| match queue {
                (name, Some(depth)) => write!(f, ", {depth} {name}"),
                ("receive", None) if self.info.has_srq => write!(f, ", SRQ"),
                _ => Ok(()),
            })?;
            write!(f, ")")
        })
    }
}

/// A CQ, with totals over its QPs.
#[derive(Clone, Copy)]
pub(super) struct WatchedCq {
    pub(super) info: CqInfo,
    /// The driver's number, where its layout is known.
    pub(super) number: Option<u32>,
    /// Its indices, where those can be read.
    pub(super) state: Option<CqState>,
    /// The core keeps a record of this only for a process's CQ.
    pub(super) has_overrun: Option<bool>,
    /// The name of its IPoIB interface.
    pub(super) interface: Option<[u8; 16]>,
    pub(super) qps: u32,
    /// The queues of those QPs that complete here.
    pub(super) queues: u32,
    /// What those queues can hold in all, unless the depth of one is not known.
    pub(super) requests: Option<u64>,
    /// Whether the search for its QPs stopped early, so that the sums may be too low.
    pub(super) is_partial: bool,
    pub(super) serves_mads: bool,
}

impl WatchedCq {
    pub(super) fn new(info: CqInfo) -> Self {
        Self {
            info,
            number: None,
            state: None,
            has_overrun: None,
            interface: None,
            qps: 0,
            queues: 0,
            requests: Some(0),
            is_partial: false,
            serves_mads: false,
        }
    }

    /// Counts a QP of this CQ.
    pub(super) fn add(&mut self, qp: &WatchedQp) {
        self.qps = self.qps.saturating_add(1);
        self.serves_mads |= qp.info.is_special();
        for (_, depth) in qp.queues() {
            self.queues = self.queues.saturating_add(1);
            let both = self.requests.zip(depth);
            self.requests = both.map(|(sum, depth)| sum.saturating_add(depth.into()));
        }
    }

    /// Returns how many queues complete here besides those of the QPs that were counted.
    pub(super) fn other_queues(&self) -> u32 {
        self.info.users.saturating_sub(self.queues)
    }

    /// Tells whether it has no room for another completion.
    pub(super) fn is_full(&self) -> bool {
        let size = self.info.size.max(1);
        self.state.is_some_and(|state| state.pending >= size)
    }

    /// Tells whether its queues may hold more requests than it has entries.
    pub(super) fn can_overrun(&self) -> bool {
        let fits = |requests: u64| requests <= self.info.size.into();
        self.other_queues() > 0 || !self.requests.is_some_and(fits)
    }

    /// Says which part of the core it serves, since all of those go by the name of `ib_core`.
    pub(super) fn role(&self) -> Option<&'static str> {
        if self.serves_mads {
            Some("MAD layer")
        } else if self.info.pooled {
            Some("shared pool")
        } else {
            None
        }
    }

    /// Returns its facts.
    pub(super) fn describe(&self, layout: Option<&QueueLayout>) -> Result<Record> {
        let mut row = number_facts(self.number, layout)?;
        row.set("cq_id", self.info.id)?;
        row.set("owner", Text::of(self.info.owner.name()))?;
        row.set("pid", self.info.owner.pid)?;
        row.set("role", self.role())?;
        let interface = self.interface.as_ref().map(|name| Text::of(lossy(name)));
        row.set("interface", interface)?;
        row.set("size", self.info.size)?;
        row.set("producer", self.state.map(|state| state.producer))?;
        row.set("consumer", self.state.map(|state| state.consumer))?;
        row.set("pending", self.state.map(|state| state.pending))?;
        let armed = self.state.and_then(|state| state.armed);
        row.set("armed", armed.map(Named::name))?;
        row.set("overran", self.has_overrun)?;
        let is_whole = !self.is_partial;
        row.set("qp_count", is_whole.then_some(self.qps))?;
        row.set("requests", self.requests.filter(|_| is_whole))?;
        row.set("other_queues", is_whole.then(|| self.other_queues()))?;
        Ok(row)
    }
}

/// Returns the facts that the driver's number for a CQ gives by itself.
pub(super) fn number_facts(number: Option<u32>, layout: Option<&QueueLayout>) -> Result<Record> {
    let label = layout
        .zip(number)
        .map(|(layout, number)| layout.label(number));
    let mut row = Record::default();
    row.set("cq", number)?;
    row.set("logged_as", label.map(Text::of))?;
    Ok(row)
}
