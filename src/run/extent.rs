// SPDX-License-Identifier: GPL-2.0

//! How far along a run is, in figures.

use crate::report::Record;
use core::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use kernel::prelude::*;

/// The place of a run among those of its write.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// Its number, from 1.
    pub(crate) number: usize,
    /// How many runs the write has.
    pub(crate) runs: usize,
}

/// How much of a run's work is done. Setting it neither sleeps nor allocates.
///
/// It displays as the end of a line of progress.
pub(crate) struct Extent {
    position: Position,
    done: AtomicU64,
    /// Zero while the run cannot tell.
    total: AtomicU64,
}

impl Extent {
    pub(super) fn new(position: Position) -> Self {
        Self {
            position,
            done: AtomicU64::new(0),
            total: AtomicU64::new(0),
        }
    }

    /// Says that `done` of `total` units are done. A `total` of 0 says that there is no telling.
    pub(crate) fn set(&self, done: u64, total: u64) {
        self.total.store(total, Relaxed);
        self.done.store(done, Relaxed);
    }

    /// Returns the units that are done.
    pub(crate) fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// Says that at least `done` units are done. Several workers may call this at once.
    pub(crate) fn reach(&self, done: u64) {
        self.done.fetch_max(done, Relaxed);
    }

    /// Returns the units that are done and their total, if that is known.
    fn get(&self) -> Option<(u64, u64)> {
        let total = self.total.load(Relaxed);
        // The two may be from different calls of `set`.
        (total > 0).then(|| (self.done().min(total), total))
    }

    /// Adds the figures to the `facts` of a placeholder.
    pub(super) fn report(&self, facts: &mut Record) -> Result {
        if let Some((done, total)) = self.get() {
            facts.set("done", done)?;
            facts.set("total", total)?;
        }
        facts.set("run_number", self.position.number)?;
        facts.set("runs", self.position.runs)
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((done, total)) = self.get() {
            write!(f, "; {}% done", done.saturating_mul(100) / total)?;
        }
        match self.position {
            Position { runs: ..=1, .. } => Ok(()),
            Position { number, runs } => write!(f, "; run {number} of {runs}"),
        }
    }
}
