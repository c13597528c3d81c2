// SPDX-License-Identifier: GPL-2.0

//! The leaks that a track has confirmed.
//!
//! A leak stays a finding when it stops, or when its intervals leave the history. It is withdrawn
//! only if most of it is given back after all.

use crate::{
    ledger::{interface::KeptLeak, known_leaks::LeakSource},
    report::{Finding, Run},
};
use kernel::prelude::*;

/// The most leaks that are kept.
const MAX_LEAKS: usize = 64;

/// The leaks, each with what its source held when it was last proved.
#[derive(Default)]
pub(super) struct ConfirmedLeaks {
    leaks: KVVec<(KeptLeak, u64)>,
    withdrawn: u64,
}

impl KeptLeak {
    fn is_growth(&self) -> bool {
        matches!(self.source, Some(LeakSource::Holding(_)))
    }
}

impl ConfirmedLeaks {
    pub(super) fn is_empty(&self) -> bool {
        self.leaks.is_empty()
    }

    /// Adds or renews the leaks that are `proved` now, and calls `announce` with the new ones.
    ///
    /// `held` returns what a source holds now, if that is known.
    pub(super) fn update(
        &mut self,
        proved: KVVec<KeptLeak>,
        held: &dyn Fn(LeakSource) -> Option<u64>,
        announce: &dyn Fn(&Finding),
    ) -> Result {
        for leak in proved {
            let amount = leak.source.and_then(held).unwrap_or(0);
            if let Some(known) = self
                .leaks
                .iter_mut()
                .find(|(known, _)| known.name == leak.name)
            {
                *known = (leak, amount);
            } else if self.leaks.len() < MAX_LEAKS {
                announce(&leak.finding);
                self.leaks.push((leak, amount), GFP_KERNEL)?;
            }
        }
        let before = self.leaks.len();
        self.leaks.retain(|(leak, amount)| {
            // An application's objects go when it exits, which does not make their growth untrue.
            let now = leak.source.filter(|_| !leak.is_growth()).and_then(held);
            now.is_none_or(|now| now >= *amount / 2)
        });
        self.withdrawn += (before - self.leaks.len()) as u64;
        Ok(())
    }

    /// Drops the findings of growth.
    pub(super) fn forget_growth(&mut self) {
        self.leaks.retain(|(leak, _)| !leak.is_growth());
    }

    /// Records the findings.
    pub(super) fn report(&self, run: &mut Run) -> Result {
        for (leak, _) in &self.leaks {
            run.find(leak.finding.try_clone()?)?;
            run.note(&leak.consequence)?;
        }
        match self.withdrawn {
            0 => Ok(()),
            count => run.note(format_args!(
                "{count} of the findings in dmesg were withdrawn, since most of what they had kept \
                 was given back late; a longer settle= allows for that"
            )),
        }
    }
}
