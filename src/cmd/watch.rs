// SPDX-License-Identifier: GPL-2.0

//! `watch`: observes the other consumers of a device, and names the owner of a CQ that overruns.
//!
//! It creates no object, takes no reference on anyone's, and replaces no handler.

mod create_stacks;
mod events;
mod findings;
mod layout;
mod overruns;
mod snapshot;
mod view;

use crate::{
    drivers::Internals,
    ib::{Device, Restrack, RestrackLayout, Subscription},
    report::{Finding, Kind, Run},
    run::{Scenario, Worker},
    sys::{self, layout::Layouts, log, MILLISECOND},
    trace::EntryHooks,
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use core::{fmt, sync::atomic::Ordering::Relaxed};
use create_stacks::CreateStacks;
use events::EventCounter;
use kernel::{prelude::*, sync::Arc};
use layout::QueueLayout;
use overruns::{OverrunHook, Overruns};
use snapshot::Snapshot;

/// The time between two polls of what the hooks have caught.
const PERIOD_MS: u32 = 100;

/// The command, which has no keys of its own.
pub(super) struct Watch;

impl fmt::Display for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("watch")
    }
}

/// What the watch has attached to a device. A part is missing if it or an earlier one failed.
#[derive(Default)]
struct Watcher {
    restrack: Option<Arc<Restrack>>,
    layout: Option<Arc<QueueLayout>>,
    overruns: Option<Arc<Overruns>>,
    hook: Option<OverrunHook>,
    create_stacks: Option<Result<EntryHooks<CreateStacks>, DetailedError>>,
    /// Why `hook` could have missed an overrun at some time.
    why_unreliable: Option<&'static str>,
}

impl Watcher {
    /// Attaches each part in turn, up to one that fails.
    #[inline(never)]
    fn attach(&mut self, device: &Device) -> Result<(), DetailedError> {
        let layouts = Layouts::load()?;
        let restrack = Arc::new(
            Restrack::open(device, RestrackLayout::new(&layouts)?)?,
            GFP_KERNEL,
        )?;
        self.restrack = Some(restrack.clone());
        let layout = Arc::new(QueueLayout::of(device, &layouts)?, GFP_KERNEL)?;
        self.layout = Some(layout.clone());
        let overruns = self.overruns.insert(Overruns::new(restrack, layout)?);
        self.hook = Some(OverrunHook::new(overruns)?);
        self.create_stacks = Some(CreateStacks::hook(&overruns.create_stacks));
        Ok(())
    }

    /// Names what cannot be seen if [`Self::attach`] has failed.
    fn missing(&self) -> &'static str {
        match (&self.restrack, &self.layout) {
            (None, _) => "overruns, CQs and QPs",
            (_, None) => "overruns, the driver's CQ numbers and the depths of QPs",
            _ => "overruns",
        }
    }

    #[inline(never)]
    fn snapshot(&self, worker: &Worker<'_>) -> Result<Option<Snapshot>> {
        let take = |restrack| Snapshot::take(restrack, self.layout.as_deref(), worker);
        self.restrack.as_deref().map(take).transpose()
    }

    /// Returns the findings so far, apart from the first `skip`.
    fn findings(&self, skip: usize, start: u64) -> impl Iterator<Item = Result<Finding>> + '_ {
        self.overruns.iter().flat_map(move |overruns| {
            let slots = overruns.slots().skip(skip);
            slots.map(move |slot| findings::finding(overruns, slot, start))
        })
    }

    /// Logs overruns and events as they come, until the run is to end.
    #[inline(never)]
    fn poll(&mut self, worker: &Worker<'_>, events: &EventCounter, title: &str, start: u64) {
        let mut logged = 0;
        loop {
            // A finding that there is no memory for is logged by a later poll.
            for finding in self.findings(logged, start).map_while(Result::ok) {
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
        for finding in self.findings(0, start) {
            run.find(finding?)?;
        }
        let unrecorded = self
            .overruns
            .as_ref()
            .map(|overruns| overruns.unrecorded.load(Relaxed));
        if let Some(count @ 1..) = unrecorded {
            run.note(format_args!(
                "only the first {} CQs to overrun are described; others overran {count} times",
                overruns::MAX_CQS
            ))?;
        }
        if let Some(why) = self.why_unreliable {
            run.mark_inconclusive(format_args!("an overrun could have gone unseen: {why}"))?;
        }
        let Some(queues) = &Internals::of(device).queues else {
            return Ok(());
        };
        if let Some(note) = queues.untracked_cqs {
            run.note(note)?;
        }
        if !run.findings().is_empty() && queues.reports_access_errors_alike {
            run.note(
                "an adapter reports an access violation on a CQ with the same event as an \
                 overrun; the driver's line in dmesg tells them apart",
            )?;
        }
        Ok(())
    }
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
        let job = worker.job();
        let device = job.port()?.device();
        let title = text!("{}", job.run.lock().title)?;
        job.set_progress("attaching");

        let events = EventCounter::new()?;
        let mut watcher = KBox::new(Watcher::default(), GFP_KERNEL)?;
        let subscription = Subscription::new(device, events.clone())?;
        if let Err(why) = worker.outside_verbs(|| watcher.attach(device)) {
            let reason = text!("{} cannot be seen: {why}", watcher.missing())?;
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
        match after?.zip(before?) {
            Some((after, before)) => after.report(&before, watcher.layout.as_deref(), run),
            None => Ok(()),
        }
    }
}
