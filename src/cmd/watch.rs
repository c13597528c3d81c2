// SPDX-License-Identifier: GPL-2.0

//! `watch`: observes the other consumers of a device, names the owner of a CQ that overruns, and
//! explains the verbs that are refused.
//!
//! It creates no object, takes no reference on anyone's, and replaces no handler.

mod causes;
mod create_stacks;
mod events;
mod findings;
pub(super) mod full;
pub(super) mod keys;
mod layout;
mod overruns;
mod queue_events;
pub(super) mod reader;
mod refusals;
mod slots;
mod snapshot;
mod verbs;
mod view;

use crate::{
    drivers::Internals,
    ib::{Device, Subscription},
    report::{Finding, Kind, Run},
    run::{Job, Scenario, Worker},
    sys::{self, layout::Layouts, log, MILLISECOND},
    trace::EntryHooks,
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use causes::RefusedVerbs;
use core::fmt;
use create_stacks::CreateStacks;
use events::EventCounter;
use full::FullCqs;
use kernel::{prelude::*, sync::Arc};
use keys::Watch;
use overruns::{OverrunHook, Overruns};
use queue_events::QueueEvents;
use reader::CqReader;
use refusals::Refusals;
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
    queue_events: Option<Arc<QueueEvents>>,
    queue_hooks: Option<EntryHooks<QueueEvents>>,
    refusals: Option<RefusedVerbs>,
}

impl Watcher {
    /// Attaches each part in turn, up to one that fails.
    #[inline(never)]
    fn attach(&mut self, device: &Device, layouts: &Layouts) -> Result<(), DetailedError> {
        let reader = self.reader.insert(CqReader::open(device, layouts)?);
        let overruns = self.overruns.insert(Overruns::new(reader.clone())?);
        self.hook = Some(OverrunHook::new(overruns)?);
        self.create_stacks = Some(CreateStacks::hook(&overruns.create_stacks));
        Ok(())
    }

    /// Attaches what does not depend on the hook for overruns, and reports what cannot be.
    #[inline(never)]
    fn attach_rest(&mut self, device: &Device, layouts: &Layouts, job: &Job) -> Result {
        match Refusals::hook(device, layouts) {
            Ok(hooks) => self.refusals = Some(RefusedVerbs::new(hooks)),
            Err(why) => (job.run.lock())
                .mark_inconclusive(format_args!("refused verbs cannot be seen: {why}"))?,
        }
        let Some(reader) = &self.reader else {
            return Ok(());
        };
        let events = QueueEvents::new(reader.clone())?;
        match QueueEvents::hook(&events) {
            Ok(hooks) => {
                self.queue_hooks = Some(hooks);
                self.queue_events = Some(events);
                Ok(())
            }
            Err(why) => (job.run.lock()).note(format_args!(
                "the events of QPs and SRQs cannot be seen: {why}"
            )),
        }
    }

    /// Attaches all that can be, and reports the rest. Returns when overruns began to be caught.
    #[inline(never)]
    fn begin(&mut self, device: &Device, worker: &Worker<'_>, title: &str) -> Result<u64> {
        let job = worker.job();
        let layouts = worker.outside_verbs(Layouts::load);
        let attached =
            (layouts.as_ref()).map(|layouts| worker.outside_verbs(|| self.attach(device, layouts)));
        let error = match &attached {
            Ok(attached) => attached.as_ref().err(),
            Err(why) => Some(*why),
        };
        if let Some(reason) = self.missing(error)? {
            log!(pr_warn, "{title}: {reason}");
            job.run.lock().mark_inconclusive(reason)?;
        }
        if let Some(Err(why)) = &self.create_stacks {
            let mut run = job.run.lock();
            run.note(format_args!("creation stacks cannot be seen: {why}"))?;
        }
        let start = sys::now();
        if worker.check_stop().is_err() {
            let mut run = job.run.lock();
            run.mark_inconclusive("the run ended before the watch had begun")?;
        } else if let Ok(layouts) = &layouts {
            worker.outside_verbs(|| self.attach_rest(device, layouts, job))?;
        }
        Ok(start)
    }

    /// Says what cannot be seen and why, given the `error` of [`Self::attach`].
    #[inline(never)]
    fn missing(&self, error: Option<&DetailedError>) -> Result<Option<Text>> {
        let layout_error = self
            .reader
            .as_ref()
            .map(|reader| reader.layout.as_ref().err());
        let (what, why) = match (layout_error, error) {
            (None, Some(why)) => ("overruns, refused verbs, CQs and QPs", why),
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
        let full = self.full.insert(FullCqs::find(reader, worker, None)?);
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

    /// Finishes the searches that the hook has cut short. Returns how many CQs have overrun.
    fn finish_searches(&self, worker: &Worker<'_>) -> usize {
        let overruns = self.overruns.as_ref();
        overruns.map_or(0, |overruns| overruns.finish_searches(worker))
    }

    /// Logs overruns and events as they come, until the run is to end.
    #[inline(never)]
    fn poll(
        &mut self,
        device: &Device,
        worker: &Worker<'_>,
        events: &EventCounter,
        title: &str,
        start: u64,
    ) {
        let mut logged = 0;
        let mut logged_queue_events = [0; 2];
        loop {
            let finished = self.finish_searches(worker);
            // A finding that there is no memory for is logged by a later poll.
            while let Some(Ok(finding)) = (logged < finished)
                .then(|| self.finding(logged, start))
                .flatten()
            {
                log!(pr_err, "{title}: {}: {}", Kind::Overrun, finding.summary);
                logged += 1;
            }
            let count = events.log(title);
            if let Some(events) = &self.queue_events {
                events.log(title, &mut logged_queue_events);
            }
            let refused = self.poll_refusals(device, worker, title);
            let job = worker.job();
            let seconds = sys::now().saturating_sub(start) / sys::SECOND;
            job.extent.set(seconds, job.common.timeout);
            job.set_progress(format_args!(
                "watching; CQs overrun: {logged}, events: {count}, refused verbs: {refused}"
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

    /// Explains the refusals that are new, and returns how many there have been.
    fn poll_refusals(&mut self, device: &Device, worker: &Worker<'_>, title: &str) -> u64 {
        let refusals = self.refusals.as_mut();
        refusals.map_or(0, |refusals| refusals.poll(device, worker, title))
    }

    /// Removes the hooks, and keeps what they have caught.
    fn unhook(&mut self) {
        self.hook = None;
        self.create_stacks = None;
        self.queue_hooks = None;
        if let Some(refusals) = &mut self.refusals {
            refusals.unhook();
        }
    }

    /// Reports what the hooks caught from `start` to `end`.
    #[inline(never)]
    fn report(&self, device: &Device, start: u64, end: u64, run: &mut Run) -> Result {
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
        if let Some(refusals) = &self.refusals {
            refusals.report(start, end, run)?;
        }
        if let Some(events) = &self.queue_events {
            events.report(start, run)?;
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
    let full = FullCqs::find(&reader, worker, Some(number))?;

    let run = &mut *run.lock();
    let name = findings::name(Some(number), reader.layout());
    if let Some(cq) = found.cqs.first() {
        let owner = findings::owner_and_qps(cq, &mut found.qps_of(cq));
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
    let start = watcher.begin(device, worker, &title)?;
    // An error is returned only after the findings are in the report, so as not to lose them.
    let searched = watcher.find_full(worker, &title);
    let before = watcher.snapshot(worker);

    log!(pr_info, "{title}: watching");
    watcher.poll(device, worker, &events, &title, start);
    let end = sys::now();
    worker.outside_verbs(|| watcher.unhook());
    watcher.finish_searches(worker);
    watcher.poll_refusals(device, worker, &title);
    drop(subscription);
    events.log(&title);
    let after = watcher.snapshot(worker);

    let run = &mut *job.run.lock();
    watcher.report(device, start, end, run)?;
    run.facts
        .set("watched_ms", end.saturating_sub(start) / MILLISECOND)?;
    events.report(start, run)?;
    searched?;
    let layout = watcher.reader.as_ref().and_then(|reader| reader.layout());
    match after?.zip(before?) {
        Some((after, before)) => after.report(&before, layout, run),
        None => Ok(()),
    }
}
