// SPDX-License-Identifier: GPL-2.0

//! The report of one open file.

use crate::{report::Report, sys, util::text::Text};
use core::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex, MutexGuard},
};

/// The report of one open file, which outlives the file for as long as it is the latest.
#[pin_data]
pub(super) struct SharedReport {
    #[pin]
    report: Mutex<Report>,
    /// How many writes are still being carried out.
    active_writes: AtomicUsize,
}

impl SharedReport {
    pub(super) fn new() -> Result<Arc<Self>> {
        let report = blank_report()?;
        let shared = pin_init!(Self {
            report <- new_mutex!(report),
            active_writes: AtomicUsize::new(0),
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Report> {
        self.report.lock()
    }

    pub(super) fn begin_write(&self) {
        self.active_writes.fetch_add(1, Relaxed);
    }

    pub(super) fn end_write(&self) {
        self.active_writes.fetch_sub(1, Release);
    }

    /// Tells whether a write may still add to the report, which is then not yet a result.
    pub(super) fn is_being_written(&self) -> bool {
        self.active_writes.load(Acquire) > 0
    }
}

/// Returns a report that has no runs.
pub(super) fn blank_report() -> Result<Report> {
    Ok(Report {
        kernel: Text::of(sys::kernel_release())?,
        ..Report::default()
    })
}
