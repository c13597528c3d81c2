// SPDX-License-Identifier: GPL-2.0

//! The leaks that earlier runs of one command have reported.
//!
//! A leak in a common verb shows in most cases of `check`. Proving it again in each would take many
//! minutes, and make one fault look like dozens.

use crate::{report::Run, trace::Allocator, util::text::Text};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// Something that can leak.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeakSource {
    /// An allocator, and the key of the site by which its allocations are grouped.
    Site(Allocator, u64),
    /// The objects of one type that an owner holds, by a number that the ledger gives the two.
    Holding(u64),
    /// A counter, by its name in JSON.
    Counter(&'static str),
}

/// One source of a leak that has been reported.
pub(super) struct KnownLeak {
    pub(super) source: LeakSource,
    /// What a report calls the leak, such as "memory leak in foo". Its sources share this.
    pub(super) name: Text,
    /// The title of the run that has its finding.
    pub(super) reported_in: Text,
}

/// A list that its clones share. The default one records nothing.
#[derive(Clone, Default)]
pub(crate) struct KnownLeaks {
    list: Option<Arc<Mutex<KVVec<KnownLeak>>>>,
}

impl KnownLeaks {
    /// Creates an empty list.
    pub(crate) fn new() -> Result<Self> {
        let list = Arc::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?;
        Ok(Self { list: Some(list) })
    }

    /// Tells whether a leak of `source` has been reported.
    pub(super) fn has(&self, source: LeakSource) -> bool {
        let list = self.list.as_ref();
        list.is_some_and(|list| list.lock().iter().any(|leak| leak.source == source))
    }

    /// Records that `source` is part of the leak called `name`, which `run` has found.
    pub(super) fn add(&self, source: LeakSource, name: &str, run: &Run) -> Result {
        let Some(list) = &self.list else {
            return Ok(());
        };
        let mut list = list.lock();
        // A further source of a known leak belongs to the finding that already exists.
        let known = list.iter().find(|leak| &*leak.name == name);
        let leak = KnownLeak {
            source,
            name: Text::of(name)?,
            reported_in: Text::of(known.map_or(&run.title, |leak| &leak.reported_in))?,
        };
        Ok(list.push(leak, GFP_KERNEL)?)
    }

    /// Forgets the leaks that `run` has reported, since its findings have been withdrawn.
    pub(crate) fn forget(&self, run: &Run) {
        if let Some(list) = &self.list {
            list.lock().retain(|leak| leak.reported_in != run.title);
        }
    }

    /// If another run has reported a leak that `matches`, refers to it in `run` and returns true.
    ///
    /// That skips `run`, unless it has a fault of its own. It must not fail, since the leak is
    /// already a failure. Nor can it pass, since a second leak could hide behind the first.
    pub(super) fn refer_to(
        &self,
        run: &mut Run,
        matches: impl Fn(&KnownLeak) -> bool,
    ) -> Result<bool> {
        let Some(list) = &self.list else {
            return Ok(false);
        };
        let list = list.lock();
        let mut of_other_runs = list.iter().filter(|leak| leak.reported_in != run.title);
        let Some(leak) = of_other_runs.find(|leak| matches(leak)) else {
            return Ok(false);
        };
        if !run.facts.has("leak_reported_in") {
            run.facts.set("leak_reported_in", &*leak.reported_in)?;
            run.skip(format_args!(
                "leaks were not judged, since the {} shows here too (see {}); run this case alone \
                 to tell whether it has another",
                leak.name, leak.reported_in
            ))?;
        }
        Ok(true)
    }
}
