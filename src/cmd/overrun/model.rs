// SPDX-License-Identifier: GPL-2.0

//! Judges a CQ that was due more completions than it holds.

/// The counts of one deliberate overrun.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct OverrunCounts {
    /// The entries that the CQ was granted.
    pub(crate) entries: u64,
    /// The completions that were due: one for each request that was carried out or flushed.
    pub(crate) owed: u64,
    /// The requests for which the CQ held a completion.
    pub(crate) kept: u64,
    /// The completions in the CQ that were duplicates, or for no request.
    pub(crate) spurious: u64,
    /// How often `IB_EVENT_CQ_ERR` was raised.
    pub(crate) events: u64,
}

/// What those counts say of the driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OverrunResult {
    /// Completions were lost, and an event reported that.
    Reported,
    /// The CQ was full and completions were lost, but there was no event.
    Unreported,
    /// An event reported an overrun, but nothing was lost.
    FalseAlarm,
    /// The CQ did not overrun, so nothing was tested.
    NoOverrun,
}

impl OverrunCounts {
    /// Returns how many completions were lost.
    pub(crate) fn lost(&self) -> u64 {
        self.owed.saturating_sub(self.kept)
    }

    /// Judges the counts. After an overrun, a CQ need not return the completions that it holds.
    pub(crate) fn result(&self) -> OverrunResult {
        let has_loss = self.lost() > 0;
        let has_event = self.events > 0;
        // A loss from a CQ that never filled has another cause than an overrun.
        let was_full = self.kept.saturating_add(self.spurious) >= self.entries;
        if has_event && has_loss {
            OverrunResult::Reported
        } else if has_event {
            OverrunResult::FalseAlarm
        } else if has_loss && was_full {
            OverrunResult::Unreported
        } else {
            OverrunResult::NoOverrun
        }
    }
}
