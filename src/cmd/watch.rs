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
    ib::{Device, Registry, Subscription},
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
use events::Events;
use kernel::{prelude::*, sync::Arc};
use layout::QueueLayout;
use overruns::{Hook, Overruns};
use snapshot::Snapshot;

/// The time between two looks at what the hooks have caught.
const PERIOD_MS: u32 = 100;

/// The command, which has no keys of its own.
pub(super) struct Watch;

impl fmt::Display for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("watch")
    }
}

/// As much of a view into a device as could be had.
#[derive(Default)]
struct Hooks {
    registry: Option<Arc<Registry>>,
    layout: Option<Arc<QueueLayout>>,
    overruns: Option<Arc<Overruns>>,
    hook: Option<Hook>,
    create_stacks: Option<Result<EntryHooks<CreateStacks>, DetailedError>>,
}

impl Hooks {
    /// Gains each part in turn, up to one that cannot be had.
    fn gain(&mut self, device: &Device) -> Result<(), DetailedError> {
        let layouts = Layouts::load()?;
        let registry = Arc::new(Registry::open(device, &layouts)?, GFP_KERNEL)?;
        self.registry = Some(registry.clone());
        let layout = Arc::new(QueueLayout::of(device, &layouts)?, GFP_KERNEL)?;
        self.layout = Some(layout.clone());
        let overruns = self.overruns.insert(Overruns::new(registry, layout)?);
        self.hook = Some(Hook::new(overruns)?);
        self.create_stacks = Some(CreateStacks::hook(&overruns.create_stacks));
        Ok(())
    }

    /// Names what is out of sight if [`Self::gain`] has failed.
    fn missing(&self) -> &'static str {
        match (&self.registry, &self.layout) {
            (None, _) => "overruns, CQs and QPs",
            (_, None) => "overruns, the driver's CQ numbers and the depths of QPs",
            _ => "overruns",
        }
    }

    fn snapshot(&self, worker: &Worker<'_>) -> Result<Option<Snapshot>> {
        let take = |registry| Snapshot::take(registry, self.layout.as_deref(), worker);
        self.registry.as_deref().map(take).transpose()
    }

    /// Returns the findings so far, but for the first `skip`.
    fn findings(&self, skip: usize, start: u64) -> impl Iterator<Item = Result<Finding>> + '_ {
        self.overruns.iter().flat_map(move |overruns| {
            let cases = overruns.cases().skip(skip);
            cases.map(move |case| findings::finding(overruns, case, start))
        })
    }

    /// Reports what the hooks caught since `start`.
    fn conclude(&self, device: &Device, start: u64, run: &mut Run) -> Result {
        for finding in self.findings(0, start) {
            run.find(finding?)?;
        }
        let unfiled = self.overruns.as_ref().map(|it| it.unfiled.load(Relaxed));
        if let Some(count @ 1..) = unfiled {
            run.note(format_args!(
                "only the first {} CQs to overrun are described; others overran {count} times",
                overruns::MAX_CQS
            ))?;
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

        let (events, mut sight) = (Events::new()?, Hooks::default());
        let subscription = Subscription::new(device, events.clone())?;
        if let Err(why) = worker.aside(|| sight.gain(device)) {
            let blind = text!("{} cannot be seen: {why}", sight.missing())?;
            log!(pr_warn, "{title}: {blind}");
            job.run.lock().mark_inconclusive(blind)?;
        }
        if let Some(Err(why)) = &sight.create_stacks {
            let mut run = job.run.lock();
            run.note(format_args!("creation stacks cannot be seen: {why}"))?;
        }
        let start = sys::now();
        if worker.check_stop().is_err() {
            let mut run = job.run.lock();
            run.mark_inconclusive("the run ended before the watch had begun")?;
        }
        // From here on, no failure may lose what the hooks catch.
        let before = sight.snapshot(worker);

        log!(pr_info, "{title}: watching");
        let (mut logged, mut lapse) = (0, None);
        loop {
            for finding in sight.findings(logged, start).map_while(Result::ok) {
                log!(pr_err, "{title}: {}: {}", Kind::Overrun, finding.summary);
                logged += 1;
            }
            let count = events.log(&title);
            job.set_progress(format_args!(
                "watching; CQs overrun: {logged}, events: {count}"
            ));
            lapse = lapse.or(sight.hook.as_ref().and_then(Hook::lapse));
            if worker.check_stop().is_err() {
                break;
            }
            sys::sleep(PERIOD_MS);
        }
        let watched = sys::now().saturating_sub(start) / MILLISECOND;
        worker.aside(|| (sight.hook, sight.create_stacks) = (None, None));
        drop(subscription);
        events.log(&title);
        let after = sight.snapshot(worker);

        let run = &mut *job.run.lock();
        sight.conclude(device, start, run)?;
        if let Some(lapse) = lapse {
            run.mark_inconclusive(format_args!("an overrun could have gone unseen: {lapse}"))?;
        }
        run.facts.set("watched_ms", watched)?;
        events.report(start, run)?;
        match after?.zip(before?) {
            Some((after, before)) => after.report(&before, sight.layout.as_deref(), run),
            None => Ok(()),
        }
    }
}
