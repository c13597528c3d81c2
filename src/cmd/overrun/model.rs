// SPDX-License-Identifier: GPL-2.0

//! Judges what became of a CQ that was owed more completions than it holds.

/// The counts of one deliberate overrun.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Overflow {
    /// The entries that the CQ was granted.
    pub(crate) entries: u64,
    /// The requests that had completed or been flushed, each of which it was owed a completion for.
    pub(crate) owed: u64,
    /// The requests that it had a completion for.
    pub(crate) kept: u64,
    /// The completions in it that were for no request, or for one that had another.
    pub(crate) spurious: u64,
    /// How often `IB_EVENT_CQ_ERR` was raised.
    pub(crate) events: u64,
}

/// What those counts say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// Completions were lost, and the consumer was told.
    Reported,
    /// The CQ was full and completions were lost, but the consumer was not told.
    Silent,
    /// The consumer was told of an overrun, but nothing was lost.
    FalseAlarm,
    /// The CQ did not overrun, so nothing was tested.
    Missed,
}

impl Overflow {
    /// Returns how many completions were lost.
    pub(crate) fn lost(&self) -> u64 {
        self.owed.saturating_sub(self.kept)
    }

    /// Judges the counts. After an overrun, a CQ need not give up what it holds.
    pub(crate) fn outcome(&self) -> Outcome {
        let was_full = self.kept.saturating_add(self.spurious) >= self.entries;
        match (self.lost() > 0, self.events > 0) {
            (true, true) => Outcome::Reported,
            (true, false) if was_full => Outcome::Silent,
            (false, true) => Outcome::FalseAlarm,
            (_, false) => Outcome::Missed,
        }
    }
}
