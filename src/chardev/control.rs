// SPDX-License-Identifier: GPL-2.0

//! What all open files share: the active runs, the latest report, and hung workers.

use super::shared_report::{blank_report, SharedReport};
use crate::{
    cmd::{help, table::Topic},
    ib::{Adapter, Client, Device},
    report::{Format, Run},
    run::{HungWorker, Job, Scenario},
    sys::{suspend, Net},
    util::{
        error::{error, DetailedError},
        text::Text,
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// One of the runs that can be active at once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RunSlot {
    Work,
    Watch,
    Track,
}

impl RunSlot {
    /// All of them, in the order in which `stop` ends them.
    pub(super) const ALL: [Self; 3] = [Self::Work, Self::Watch, Self::Track];

    /// Returns the slot that `scenario` runs in, unless it needs none.
    pub(super) fn of(scenario: &dyn Scenario) -> Option<Self> {
        if scenario.is_query() {
            None
        } else if scenario.marks().is_some() {
            Some(Self::Track)
        } else if scenario.only_observes() {
            Some(Self::Watch)
        } else {
            Some(Self::Work)
        }
    }

    /// Returns what messages call the run in this slot.
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Work => "run",
            Self::Watch => "watch",
            Self::Track => "track",
        }
    }

    /// Returns the error for a run that finds this slot taken.
    pub(super) fn busy_error(self) -> DetailedError {
        error!(
            EBUSY,
            "another {} is active; wait for it, or write stop",
            self.noun()
        )
    }
}

/// The write that holds the [`SlotGuard`] of a slot.
struct SlotOwner {
    /// The format that it asked for.
    format: Format,
    report: Arc<SharedReport>,
    job: Option<Arc<Job>>,
    is_stopping: bool,
}

impl SlotOwner {
    /// Returns a placeholder for the results of the write, which says how far it is.
    fn progress(&self) -> Result<Run> {
        let mut run = match &self.job {
            Some(job) => job.progress()?,
            // Between two runs of one write, the report so far could be taken for the result.
            None => {
                let mut run = Run::new("run", "")?;
                run.mark_inconclusive("still running: between two runs")?;
                run
            }
        };
        run.facts.set("running", true)?;
        Ok(run)
    }
}

/// The report of a write that ended while another write's run was active.
///
/// The next reader gets it, once. That run's progress would otherwise hide it from its writer.
struct UnreadReport {
    report: Arc<SharedReport>,
    /// Whether it is that of a watch or a status, whose verdict could be taken for that of the active run.
    has_verdict: bool,
}

impl UnreadReport {
    fn render(&self, active: &SlotOwner) -> Result<Text> {
        let mut report = self.report.lock();
        let own_runs = report.runs.len();
        if self.has_verdict {
            report.runs.push(active.progress()?, GFP_KERNEL)?;
        }
        let text = Text::of(&*report);
        report.runs.truncate(own_runs);
        text
    }
}

#[derive(Default)]
struct ControlState {
    latest: Option<Arc<SharedReport>>,
    unread: Option<UnreadReport>,
    work: Option<SlotOwner>,
    watch: Option<SlotOwner>,
    track: Option<SlotOwner>,
    hung_workers: KVec<HungWorker>,
}

impl ControlState {
    fn owner(&mut self, slot: RunSlot) -> &mut Option<SlotOwner> {
        match slot {
            RunSlot::Work => &mut self.work,
            RunSlot::Watch => &mut self.watch,
            RunSlot::Track => &mut self.track,
        }
    }

    fn set_job(&mut self, slot: Option<RunSlot>, job: Option<Arc<Job>>) {
        if let Some(owner) = slot.and_then(|slot| self.owner(slot).as_mut()) {
            owner.job = job;
        }
    }
}

/// What all open files share.
#[pin_data]
pub(crate) struct Control {
    #[pin]
    state: Mutex<ControlState>,
    pub(super) client: Arc<Client>,
    _suspend: suspend::Notifier,
}

impl Control {
    /// Creates the shared state, which keeps `client` registered.
    pub(super) fn new(client: Client) -> Result<Arc<Self>> {
        let notifier = suspend::Notifier::register()?;
        let client = Arc::new(client, GFP_KERNEL)?;
        let control = pin_init!(Self {
            state <- new_mutex!(ControlState::default()),
            client,
            _suspend: notifier,
        });
        Arc::pin_init(control, GFP_KERNEL)
    }

    /// Returns the devices that can be seen from `net`.
    #[inline(never)]
    pub(super) fn devices(&self, net: &Net) -> Result<KVec<Device>> {
        let mut devices = KVec::new();
        for device in self.client.adapters()?.iter().flat_map(Device::open) {
            if device.is_visible_in(net) {
                devices.push(device, GFP_KERNEL)?;
            }
        }
        Ok(devices)
    }

    /// Says why `adapter` cannot be tested, if a worker has hung on it.
    pub(super) fn hung_worker_on(&self, adapter: &Arc<Adapter>) -> Option<&'static str> {
        let workers = &mut self.state.lock().hung_workers;
        workers.retain(|worker| !worker.has_returned());
        let is_on_adapter = |worker: &&HungWorker| {
            worker
                .adapter
                .as_ref()
                .is_some_and(|own| Arc::ptr_eq(own, adapter))
        };
        workers
            .iter()
            .find(is_on_adapter)
            .map(HungWorker::consequence)
    }

    /// Tells whether a write holds `slot`.
    pub(super) fn is_taken(&self, slot: RunSlot) -> bool {
        self.state.lock().owner(slot).is_some()
    }

    /// Returns the job that is running in `slot`.
    pub(super) fn job(&self, slot: RunSlot) -> Option<Arc<Job>> {
        self.state.lock().owner(slot).as_ref()?.job.clone()
    }

    /// Asks the write that holds `slot`, if any, to end, and tells whether there was one.
    pub(super) fn stop(&self, slot: RunSlot) -> bool {
        let mut state = self.state.lock();
        let Some(owner) = state.owner(slot) else {
            return false;
        };
        owner.is_stopping = true;
        true
    }

    /// Tells whether the write that holds `slot` has been asked to end.
    pub(super) fn is_stopping(&self, slot: RunSlot) -> bool {
        let mut state = self.state.lock();
        let owner = state.owner(slot).as_ref();
        owner.is_some_and(|owner| owner.is_stopping)
    }

    /// Shows the progress of `job` to readers, until [`Self::end_job`].
    pub(super) fn begin_job(&self, slot: Option<RunSlot>, job: &Arc<Job>) -> Result {
        let mut state = self.state.lock();
        // A hung worker has to be recorded even if memory has run out by then.
        state.hung_workers.reserve(1, GFP_KERNEL)?;
        state.set_job(slot, Some(job.clone()));
        Ok(())
    }

    /// Notes that the job in `slot` has ended, and which worker it abandoned, if any.
    pub(super) fn end_job(&self, slot: Option<RunSlot>, hung_worker: Option<HungWorker>) -> Result {
        let mut state = self.state.lock();
        state.set_job(slot, None);
        if let Some(worker) = hung_worker {
            state.hung_workers.push(worker, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Makes `report` the one that other files read.
    pub(super) fn publish(&self, report: &Arc<SharedReport>) {
        self.state.lock().latest = Some(report.clone());
    }

    /// Keeps the finished `report` for the next reader, if another file's run is active.
    pub(super) fn mark_unread(&self, report: &Arc<SharedReport>, has_verdict: bool) {
        let mut state = self.state.lock();
        let work = state.work.as_ref();
        if work.is_some_and(|owner| !Arc::ptr_eq(&owner.report, report)) {
            state.unread = Some(UnreadReport {
                report: report.clone(),
                has_verdict,
            });
        }
    }

    /// Notes that `report` has been read through its own file, so that no other reader gets it.
    pub(super) fn mark_read(&self, report: &Arc<SharedReport>) {
        let unread = &mut self.state.lock().unread;
        unread.take_if(|unread| Arc::ptr_eq(&unread.report, report));
    }

    /// Returns the text for a file that has no finished report of its own.
    ///
    /// That is the first there is of: an unread report, the progress of the active runs, the latest
    /// report, and the help. `is_writing` says that the file has a write in progress.
    pub(super) fn render(&self, is_writing: bool) -> Result<Text> {
        let mut state = self.state.lock();
        let unread = state.unread.take_if(|_| !is_writing);
        let work = state.work.as_ref();
        if let Some((unread, work)) = unread.zip(work) {
            return unread.render(work);
        }
        // A watch can last for days, and must not hide the results of what is run beside it.
        let observers = [state.watch.as_ref(), state.track.as_ref()];
        let has_newer_report = state.latest.as_ref().is_some_and(|latest| {
            let mut observers = observers.iter().flatten();
            !observers.any(|owner| Arc::ptr_eq(latest, &owner.report))
        });
        let [watch, track] = observers;
        let first = work.or(watch).or(track);
        if let Some(first) = first.filter(|_| is_writing || work.is_some() || !has_newer_report) {
            let mut report = blank_report()?;
            report.format = first.format;
            for owner in [work, watch, track].into_iter().flatten() {
                report.runs.push(owner.progress()?, GFP_KERNEL)?;
            }
            return Text::of(report);
        }
        let text = match &state.latest {
            Some(report) => Text::of(&*report.lock()),
            None => help::text(Topic::Overview),
        };
        // The results of a track have to stay readable, so a newer report is shown only once.
        if let Some(report) = track.map(|track| track.report.clone()) {
            state.latest = Some(report);
        }
        text
    }
}

/// The right to run in a slot, held by one write at a time.
pub(super) struct SlotGuard {
    control: Arc<Control>,
    pub(super) slot: RunSlot,
}

impl SlotGuard {
    /// Takes `slot` for the write whose results go to `report`. Fails with `EBUSY` if it is taken.
    pub(super) fn take(
        control: &Arc<Control>,
        slot: RunSlot,
        report: &Arc<SharedReport>,
    ) -> Result<Self, DetailedError> {
        let mut state = control.state.lock();
        if state.owner(slot).is_some() {
            return Err(slot.busy_error());
        }
        *state.owner(slot) = Some(SlotOwner {
            format: report.lock().format,
            report: report.clone(),
            job: None,
            is_stopping: false,
        });
        state.unread = None;
        // `render` shows the progress of a watch until another report replaces this one.
        if slot != RunSlot::Work {
            state.latest = Some(report.clone());
        }
        let control = control.clone();
        Ok(Self { control, slot })
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.control.is_stopping(self.slot)
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        *self.control.state.lock().owner(self.slot) = None;
    }
}
