// SPDX-License-Identifier: GPL-2.0

//! The leaks that earlier runs of one command have reported.
//!
//! A leak in a common verb shows in most cases of `check`. Proving it again in each would take many
//! minutes, and fill the report with one finding.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// Why a run does not go on to prove a leak.
pub(super) const ALREADY_REPORTED: &str =
    "an earlier case has found a leak there; run this one alone to tell whether it is another";

/// Something that can leak.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeakSource {
    /// The call site of an allocation.
    Site(usize),
    /// A counter, by its name in JSON.
    Counter(&'static str),
}

/// A list that its clones share. The default one records nothing.
#[derive(Clone, Default)]
pub(crate) struct KnownLeaks {
    list: Option<Arc<Mutex<KVVec<LeakSource>>>>,
}

impl KnownLeaks {
    /// Creates an empty list.
    pub(crate) fn new() -> Result<Self> {
        let list = Arc::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?;
        Ok(Self { list: Some(list) })
    }

    pub(super) fn has(&self, source: LeakSource) -> bool {
        let list = self.list.as_ref();
        list.is_some_and(|list| list.lock().contains(&source))
    }

    pub(super) fn add(&self, source: LeakSource) -> Result {
        match &self.list {
            Some(list) if !self.has(source) => Ok(list.lock().push(source, GFP_KERNEL)?),
            _ => Ok(()),
        }
    }
}
