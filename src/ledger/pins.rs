// SPDX-License-Identifier: GPL-2.0

//! For a track, the user pages that the RDMA stack has pinned. This is part of the memory account.
//!
//! What is judged is the pins that no live MR accounts for. So it does not matter how many MRs an
//! application holds, how large they are, or when it registered them.

mod probe;

use super::{
    analysis::{
        gauge::Gauge, takers::has_begun_to_grow, trend, Assessment, Merge, Readings, RunState,
    },
    code::RdmaCode,
    gauge_report::GaugeReport,
    interface::Levels,
    known_leaks::LeakSource,
    BoxedLedger, Ledger, RunSummary,
};
use crate::{
    ib::{Client, RestrackLayout},
    report::{record, Finding, Fraction, Kind, Run},
    sys::{layout::Layouts, thread},
    trace::stack,
    util::error::DetailedError,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use probe::PinHooks;

const KEY: &str = "pinned_pages";

struct Pins {
    hooks: PinHooks,
    layout: RestrackLayout,
    /// The pages pinned since the track began, less those unpinned.
    pinned: Readings,
    /// The same, less the pages of all live MRs.
    unowned: Gauge,
    /// Whether the hooks were found switched off at a reading.
    was_disarmed: bool,
    /// Whether the last reading met an MR without a length. The core leaves that to the driver if
    /// the MR was registered through an ioctl.
    has_unsized_mr: bool,
}

#[inline(never)]
pub(super) fn open(code: &Arc<RdmaCode>) -> Result<BoxedLedger<Client>, DetailedError> {
    let pins = Pins {
        layout: RestrackLayout::new(&Layouts::load()?)?,
        hooks: PinHooks::attach(code)?,
        pinned: Readings::default(),
        unowned: Gauge::new(0, 0),
        was_disarmed: false,
        has_unsized_mr: false,
    };
    Ok(KBox::new(pins, GFP_KERNEL)?)
}

fn bytes(pages: u64) -> u64 {
    pages.saturating_mul(PAGE_SIZE as u64)
}

impl Pins {
    /// Returns a reading for [`Self::pinned`], and one for [`Self::unowned`].
    fn read(&mut self, client: &Client) -> Result<(i64, i64)> {
        self.was_disarmed |= !self.hooks.is_armed();
        self.has_unsized_mr = false;
        let mut registered = 0u64;
        for restrack in client.restracks(self.layout)? {
            for pages in restrack.user_mr_pages() {
                self.has_unsized_mr |= pages == Some(0);
                registered = registered.saturating_add(pages.unwrap_or(0));
                thread::cond_resched();
            }
        }
        let pinned = self.hooks.pages();
        Ok((pinned, pinned.saturating_sub_unsigned(registered)))
    }

    fn has_missed_calls(&self) -> bool {
        self.was_disarmed || self.hooks.has_missed_calls()
    }

    /// Says why the growth of the unowned pages need not be a leak, if it otherwise would be one.
    fn doubt(&self, state: &RunState) -> Option<&'static str> {
        let (since, growth) = self.unowned.growth();
        let readings = self.pinned.after(since).zip(self.pinned.latest());
        let gained = readings.map_or(0, |(first, latest)| latest.saturating_sub(first));
        let pins_grow = gained.max(0).unsigned_abs() >= growth / 2
            || trend::may_be_rising(self.pinned.values());
        if self.unowned.judge(state) != Assessment::Fail {
            None
        } else if self.has_unsized_mr {
            Some("pinned user pages keep growing, but MRs of unknown size could account for them")
        } else if pins_grow {
            None
        } else {
            Some(
                "MRs went away without unpinning pages, which is a leak unless they had their \
                 pages on demand or from a dma-buf",
            )
        }
    }

    /// Returns the unowned pages gained since the start, or since the warm-up if that is more.
    fn lost_pages(&self) -> u64 {
        let (_, growth) = self.unowned.growth();
        growth.max(self.unowned.change().max(0).unsigned_abs())
    }

    #[inline(never)]
    fn finding(&self, summary: &RunSummary<'_>) -> Result<Finding> {
        let (since, growth) = self.unowned.growth();
        let (objects, rounds) = summary.work(since + 1..summary.intervals.len());
        let rate = summary.rate(bytes(growth), objects);
        let (stack, share) = self.hooks.busiest_stack()?;
        let function = stack::function(stack::owner(&stack));
        let mut finding = Finding::new(
            Kind::Memory,
            format_args!(
                "user pages stay pinned by {function}: {rate} bytes per {}",
                summary.noun()
            ),
        )?;
        if (1..100).contains(&share) {
            finding.summary.push(format_args!(
                "; the stack is the one that pinned most, {share}% of all, and another may leak"
            ))?;
        }
        finding.facts = record! {
            "function": function,
            "bytes_per_object": rate,
            "bytes_per_round": Fraction(bytes(growth), rounds),
            "bytes_lost": bytes(self.lost_pages()),
        }?;
        if summary.is_timed() {
            finding.facts.set("bytes_per_hour", rate)?;
        }
        finding.facts.set("allocator", "pinned")?;
        Ok(finding.with_stack(stack))
    }
}

impl Ledger<Client> for Pins {
    fn begin_interval(&mut self, client: &Client, index: usize) -> Result {
        if index == 0 {
            let (_, unowned) = self.read(client)?;
            self.unowned.restart(unowned);
        }
        Ok(())
    }

    fn end_interval(&mut self, client: &Client, _: u64, state: &RunState) -> Result {
        let (pinned, unowned) = self.read(client)?;
        self.pinned.push(pinned)?;
        self.unowned.interval(unowned)?;
        if self.unowned.judge(state) == Assessment::Pass {
            self.hooks.take_stacks(false);
        } else if has_begun_to_grow(&self.unowned) {
            self.hooks.take_stacks(true);
        }
        Ok(())
    }

    fn read_idle(&mut self, client: &Client) -> Result<bool> {
        let (pinned, unowned) = self.read(client)?;
        self.pinned.revise(pinned);
        Ok(self.unowned.idle(unowned))
    }

    fn assess(&self, state: &RunState) -> Assessment {
        if self.has_missed_calls() {
            Assessment::Inconclusive
        } else if self.doubt(state).is_some() {
            state.undecided()
        } else {
            self.unowned.judge(state)
        }
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.pinned.merge(merge);
        self.unowned.merge(merge);
    }

    fn held(&self, source: LeakSource) -> Option<u64> {
        (source == LeakSource::Counter(KEY)).then(|| self.lost_pages())
    }

    fn add_levels(&self, levels: &mut Levels) {
        let pages = self.pinned.latest().unwrap_or(0);
        levels.pinned_bytes = Some(bytes(pages.max(0).unsigned_abs()));
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        if self.has_missed_calls() {
            return run
                .mark_inconclusive("events were lost: some pins of user pages were not seen");
        }
        if let Some(doubt) = self.doubt(&summary.state) {
            return run.mark_inconclusive(doubt);
        }
        if self.unowned.change() < self.unowned.change_after(0).unwrap_or(0).min(0) {
            run.note(
                "fewer pages were pinned than the MRs and the unpinning account for, which could \
                 hide a leak of pins",
            )?;
        }
        let report = GaugeReport {
            kind: Kind::Memory,
            key: KEY,
            what: &"pinned user pages",
            consequence: "pages that stay pinned are lost until a reboot, even after their \
                          process has exited",
        };
        report.record_with(&self.unowned, summary, run, &|| self.finding(summary))
    }
}
