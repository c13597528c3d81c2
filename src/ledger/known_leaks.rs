// SPDX-License-Identifier: GPL-2.0

//! The leaks that earlier runs of one command have proved.
//!
//! A leak in a common verb shows in most cases of `check`. Proving it again in each would take many
//! minutes, and fill the report with one finding.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// Why a run does not pursue a suspect.
pub(super) const PROVED: &str =
    "an earlier case has found a leak there; run this one alone to tell whether it is another";

/// Something that leaks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeakSource {
    /// The call site of an allocation.
    Site(usize),
    /// A counter, by its name.
    Counter(&'static str),
}

/// A list that its clones share. The default one records nothing.
#[derive(Clone, Default)]
pub(crate) struct KnownLeaks(Option<Arc<Mutex<KVVec<LeakSource>>>>);

impl KnownLeaks {
    /// Creates an empty list.
    pub(crate) fn new() -> Result<Self> {
        let list = Arc::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?;
        Ok(Self(Some(list)))
    }

    pub(super) fn has(&self, culprit: LeakSource) -> bool {
        let list = self.0.as_ref();
        list.is_some_and(|list| list.lock().contains(&culprit))
    }

    pub(super) fn add(&self, culprit: LeakSource) -> Result {
        match &self.0 {
            Some(list) if !self.has(culprit) => Ok(list.lock().push(culprit, GFP_KERNEL)?),
            _ => Ok(()),
        }
    }
}
