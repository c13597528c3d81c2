// SPDX-License-Identifier: GPL-2.0

//! `watch`: observes the other consumers of a device, and names the owner of a CQ that overruns.
//!
//! It creates no object, takes no reference on anyone's, and replaces no handler.

mod create_stacks;
mod events;
mod findings;
pub(super) mod full;
pub(super) mod keys;
mod layout;
mod overruns;
pub(super) mod reader;
mod slots;
mod snapshot;
mod view;

use crate::{
    drivers::Internals,
    ib::{Device, Subscription},
    report::{Finding, Kind, Run},
    run::{Scenario, Worker},
    sys::{self, layout::Layouts, log, MILLISECOND},
    trace::EntryHooks,
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use core::fmt;
use create_stacks::CreateStacks;
use events::EventCounter;
use full::FullCqs;
use kernel::{prelude::*, sync::Arc};
use keys::Watch;
use overruns::{OverrunHook, Overruns};
use reader::CqReader;
use snapshot::Snapshot;

/// The time between two polls of what the hooks have caught.
const PERIOD_MS: u32 = 100;

/// What the watch has attached to a device. A part is missing if it or an earlier one failed.
#[derive(Default)]
struct Watcher {
    reader: Option<Arc<CqReader>>,
    overruns: Option<Arc<Overruns>>,
    hook: Option<OverrunHook>,
    create_stacks: Option<Result<EntryHooks<CreateStacks>, DetailedError>>,
    /// Why `hook` could have missed an overrun at some time.
    why_unreliable: Option<&'static str>,
    /// The CQs that were full or had overrun at the start.
    full: Option<FullCqs>,
}

impl Watcher {
    /// Attaches each part in turn, up to one that fails.
    #[inline(never)]
    fn attach(&mut self, device: &Device) -> Result<(), DetailedError> {
        let layouts = Layouts::load()?;
        let reader = self.reader.insert(CqReader::open(device, &layouts)?);
        let overruns = self.overruns.insert(Overruns::new(reader.clone())?);
        self.hook = Some(OverrunHook::new(overruns)?);
        self.create_stacks = Some(CreateStacks::hook(&overruns.create_stacks));
        Ok(())
    }

    /// Says what cannot be seen and why, given the `error` of [`Self::attach`].
    #[inline(never)]
    fn missing(&self, error: Option<&DetailedError>) -> Result<Option<Text>> {
        let layout_error = self
            .reader
            .as_ref()
            .map(|reader| reader.layout.as_ref().err());
        let (what, why) = match (layout_error, error) {
            (None, Some(why)) => ("overruns, CQs and QPs", why),
            (Some(None), Some(why)) => ("overruns", why),
            (Some(Some(why)), Some(_)) => (
                "overruns, the driver's CQ numbers and indices, and the depths of QPs",
                why,
            ),
            (Some(Some(why)), None) => (
                "kernel consumers' overruns, the driver's CQ numbers and indices, and the depths \
                 of QPs",
                why,
            ),
            _ => return Ok(None),
        };
        text!("{what} cannot be seen: {why}").map(Some)
    }

    #[inline(never)]
    fn snapshot(&self, worker: &Worker<'_>) -> Result<Option<Snapshot>> {
        let take = |reader| Snapshot::take(reader, worker, &|_| true);
        self.reader.as_deref().map(take).transpose()
    }

    /// Finds and logs the CQs that are already full or have overrun.
    #[inline(never)]
    fn find_full(&mut self, worker: &Worker<'_>, title: &str) -> Result {
        let Some(reader) = &self.reader else {
            return Ok(());
        };
        let full = self.full.insert(FullCqs::find(reader, worker)?);
        for (_, finding) in full.findings(reader) {
            log!(pr_err, "{title}: {}: {}", Kind::Overrun, finding?.summary);
        }
        Ok(())
    }

    /// Returns the finding so far for the CQ that was the `index`th to overrun, if so many have.
    fn finding(&self, index: usize, start: u64) -> Option<Result<Finding>> {
        let overruns = self.overruns.as_ref()?;
        let slot = overruns.slots.iter().nth(index)?;
        Some(findings::finding(overruns, slot, start))
    }

    /// Logs overruns and events as they come, until the run is to end.
    #[inline(never)]
    fn poll(&mut self, worker: &Worker<'_>, events: &EventCounter, title: &str, start: u64) {
        let mut logged = 0;
        loop {
            // A finding that there is no memory for is logged by a later poll.
            while let Some(Ok(finding)) = self.finding(logged, start) {
                log!(pr_err, "{title}: {}: {}", Kind::Overrun, finding.summary);
                logged += 1;
            }
            let count = events.log(title);
            let job = worker.job();
            let seconds = sys::now().saturating_sub(start) / sys::SECOND;
            job.extent.set(seconds, job.common.timeout);
            job.set_progress(format_args!(
                "watching; CQs overrun: {logged}, events: {count}"
            ));
            // Hooks can be switched off and on again, so a check at the end would not do.
            if self.why_unreliable.is_none() {
                self.why_unreliable = self.hook.as_ref().and_then(OverrunHook::why_unreliable);
            }
            if worker.check_stop().is_err() {
                return;
            }
            sys::sleep(PERIOD_MS);
        }
    }

    /// Removes the hooks, and keeps what they have caught.
    fn unhook(&mut self) {
        self.hook = None;
        self.create_stacks = None;
    }

    /// Reports what the hooks caught since `start`.
    #[inline(never)]
    fn report(&self, device: &Device, start: u64, run: &mut Run) -> Result {
        if let Some((full, reader)) = self.full.as_ref().zip(self.reader.as_ref()) {
            let overran_since = |id| self.overruns.as_ref().is_some_and(|since| since.has(id));
            full.report(reader, &overran_since, run)?;
        }
        for finding in (0..).map_while(|index| self.finding(index, start)) {
            run.find(finding?)?;
        }
        let unrecorded = self
            .overruns
            .as_ref()
            .map(|overruns| overruns.slots.unrecorded());
        if let Some(count @ 1..) = unrecorded {
            run.note(format_args!(
                "only the first {} CQs to overrun are described; others overran {count} times",
                overruns::MAX_CQS
            ))?;
        }
        if let Some(why) = self.why_unreliable {
            run.mark_inconclusive(format_args!("an overrun could have gone unseen: {why}"))?;
        }
        note_driver(device, run)
    }
}

/// Notes what limits a report on the driver of `device`.
fn note_driver(device: &Device, run: &mut Run) -> Result {
    let Some(queues) = &Internals::of(device).queues else {
        return Ok(());
    };
    if let Some(note) = queues.untracked_cqs {
        run.note(note)?;
    }
    if run
        .findings()
        .iter()
        .any(|finding| finding.kind == Kind::Overrun)
        && queues.reports_access_errors_alike
    {
        run.note(
            "an adapter reports an access violation on a CQ with the same event as an \
                 overrun; the driver's line in dmesg tells them apart",
        )?;
    }
    Ok(())
}

/// Describes the CQ that the driver logs by `number`.
#[inline(never)]
fn look_up(number: u32, device: &Device, worker: &Worker<'_>) -> Result {
    let run = &worker.job().run;
    let cannot = |why: &dyn fmt::Display| {
        let reason = text!("the driver's CQ numbers cannot be seen: {why}")?;
        run.lock().mark_inconclusive(reason)
    };
    let reader = match worker.outside_verbs(|| CqReader::open(device, &Layouts::load()?)) {
        Ok(reader) => reader,
        Err(why) => return cannot(&why),
    };
    if let Err(why) = &reader.layout {
        return cannot(why);
    }
    let found = Snapshot::take(&reader, worker, &|cq| cq.number == Some(number))?;
    let mut full = FullCqs::find(&reader, worker)?;
    full.keep_only(number);

    let run = &mut *run.lock();
    let name = findings::name(Some(number), reader.layout());
    if let Some(cq) = found.cqs.first() {
        let owner = findings::owner_and_qps(cq, found.qps_of(cq));
        run.note(format_args!("{name} {owner}"))?;
    } else {
        run.mark_inconclusive(format_args!(
            "no other consumer has {name} now; leave a watch running until it overruns again"
        ))?;
    }
    full.report(&reader, &|_| false, run)?;
    note_driver(device, run)?;
    found.report(&Snapshot::default(), reader.layout(), run)
}

impl Scenario for Watch {
    fn title(&self) -> Result<Text> {
        Text::of(self)
    }

    fn ends_at_timeout(&self) -> bool {
        true
    }

    fn only_observes(&self) -> bool {
        true
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let device = worker.job().port()?.device();
        match self.cq {
            Some(number) => look_up(number, device, worker),
            None => watch(device, worker),
        }
    }
}

/// Watches `device` until the run is to end.
#[inline(never)]
fn watch(device: &Device, worker: &Worker<'_>) -> Result {
    let job = worker.job();
    let title = text!("{}", job.run.lock().title)?;
    job.set_progress("attaching");

    let events = EventCounter::new()?;
    let mut watcher = KBox::new(Watcher::default(), GFP_KERNEL)?;
    let subscription = Subscription::new(device, events.clone())?;
    let error = worker.outside_verbs(|| watcher.attach(device)).err();
    if let Some(reason) = watcher.missing(error.as_ref())? {
        log!(pr_warn, "{title}: {reason}");
        job.run.lock().mark_inconclusive(reason)?;
    }
    if let Some(Err(why)) = &watcher.create_stacks {
        let mut run = job.run.lock();
        run.note(format_args!("creation stacks cannot be seen: {why}"))?;
    }
    let start = sys::now();
    if worker.check_stop().is_err() {
        let mut run = job.run.lock();
        run.mark_inconclusive("the run ended before the watch had begun")?;
    }
    // An error is returned only after the findings are in the report, so as not to lose them.
    let searched = watcher.find_full(worker, &title);
    let before = watcher.snapshot(worker);

    log!(pr_info, "{title}: watching");
    watcher.poll(worker, &events, &title, start);
    let watched = sys::now().saturating_sub(start) / MILLISECOND;
    worker.outside_verbs(|| watcher.unhook());
    drop(subscription);
    events.log(&title);
    let after = watcher.snapshot(worker);

    let run = &mut *job.run.lock();
    watcher.report(device, start, run)?;
    run.facts.set("watched_ms", watched)?;
    events.report(start, run)?;
    searched?;
    let layout = watcher.reader.as_ref().and_then(|reader| reader.layout());
    match after?.zip(before?) {
        Some((after, before)) => after.report(&before, layout, run),
        None => Ok(()),
    }
}
