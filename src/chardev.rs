// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdmastress`: open files, one run and one watch at a time, stopping.
//!
//! Lock order: a file's state, then [`Control::state`], then a report or a job's locks. None is held
//! while a writer waits.

mod execute;
pub(crate) mod file;
mod writer;

use crate::{
    cmd::{help, table::Topic},
    ib::{Adapter, Client, Device},
    report::{Format, Report, Run},
    run::{HungWorker, Job},
    sys::{self, suspend, Net},
    util::{
        error::{error, DetailedError},
        text::Text,
    },
};
use core::sync::atomic::AtomicUsize;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The report of one open file, which outlives the file for as long as it is the latest.
#[pin_data]
struct SharedReport {
    #[pin]
    report: Mutex<Report>,
    /// Writes that are still being carried out. Until there are none, the report is no result.
    writes: AtomicUsize,
}

impl SharedReport {
    fn new() -> Result<Arc<Self>> {
        let report = blank_report()?;
        let sheet = pin_init!(Self {
            report <- new_mutex!(report),
            writes: AtomicUsize::new(0),
        });
        Arc::pin_init(sheet, GFP_KERNEL)
    }
}

/// The report of a write that ended during another's run. The next reader gets it, once.
struct Answer {
    sheet: Arc<SharedReport>,
    /// Whether it is that of a watch, whose verdict could be taken for the run's.
    has_verdict: bool,
}

fn blank_report() -> Result<Report> {
    Ok(Report {
        kernel: Text::of(sys::kernel_release())?,
        ..Report::default()
    })
}

/// One of the two runs that can be active at once.
#[derive(Clone, Copy, PartialEq)]
enum RunSlot {
    Work,
    Watch,
}

impl RunSlot {
    /// Returns the refusal for a run that finds this lane taken.
    fn busy(self) -> DetailedError {
        let other = match self {
            Self::Work => "run",
            Self::Watch => "watch",
        };
        error!(
            EBUSY,
            "another {other} is active; wait for it, or write stop"
        )
    }
}

/// The write that holds the [`SlotGuard`] of a lane.
struct Holder {
    /// The format that it wants.
    format: Format,
    sheet: Arc<SharedReport>,
    running: Option<Arc<Job>>,
    stopping: bool,
}

impl Holder {
    fn progress(&self) -> Result<Run> {
        let mut run = match &self.running {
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

#[derive(Default)]
struct State {
    latest: Option<Arc<SharedReport>>,
    answer: Option<Answer>,
    work: Option<Holder>,
    watch: Option<Holder>,
    stranded: KVec<HungWorker>,
}

impl State {
    fn holder(&mut self, slot: RunSlot) -> &mut Option<Holder> {
        match slot {
            RunSlot::Work => &mut self.work,
            RunSlot::Watch => &mut self.watch,
        }
    }

    fn set_running(&mut self, slot: RunSlot, job: Option<Arc<Job>>) {
        if let Some(holder) = self.holder(slot) {
            holder.running = job;
        }
    }
}

/// What all open files share.
#[pin_data]
pub(crate) struct Control {
    #[pin]
    state: Mutex<State>,
    client: Client,
    _suspend: suspend::Notifier,
}

impl Control {
    /// Creates the shared state, which keeps `client` registered.
    pub(crate) fn new(client: Client) -> Result<Arc<Self>> {
        let notifier = suspend::Notifier::register()?;
        let control = pin_init!(Self {
            state <- new_mutex!(State::default()),
            client,
            _suspend: notifier,
        });
        Arc::pin_init(control, GFP_KERNEL)
    }

    /// Returns the devices that can be seen from `net`.
    fn devices(&self, net: &Net) -> Result<KVec<Device>> {
        let mut devices = KVec::new();
        for device in self.client.adapters()?.iter().flat_map(Device::open) {
            if device.is_visible_in(net) {
                devices.push(device, GFP_KERNEL)?;
            }
        }
        Ok(devices)
    }

    /// Says why `adapter` cannot be tested, if a worker was left behind on it.
    fn stranded_on(&self, adapter: &Arc<Adapter>) -> Option<&'static str> {
        let stranded = &mut self.state.lock().stranded;
        stranded.retain(|worker| !worker.has_returned());
        let worker = stranded.iter().find(|it| Arc::ptr_eq(&it.adapter, adapter));
        worker.map(HungWorker::consequence)
    }

    /// Asks the write that holds `slot`, if any, to end, and tells whether there was one.
    fn stop(&self, slot: RunSlot) -> bool {
        let mut state = self.state.lock();
        let holder = state.holder(slot).as_mut();
        holder.map(|it| it.stopping = true).is_some()
    }

    /// Tells whether the write that holds `slot` has been asked to end.
    fn is_stopping(&self, slot: RunSlot) -> bool {
        let mut state = self.state.lock();
        state.holder(slot).as_ref().is_some_and(|it| it.stopping)
    }

    /// Notes that `sheet` has been read through its own file, so that no other reader gets it.
    fn mark_read(&self, sheet: &Arc<SharedReport>) {
        let answer = &mut self.state.lock().answer;
        answer.take_if(|answer| Arc::ptr_eq(&answer.sheet, sheet));
    }

    /// Returns what a file reads that has no report: it has not been written to, or is `writing`.
    fn view(&self, writing: bool) -> Result<Text> {
        let mut state = self.state.lock();
        let answer = state.answer.take_if(|_| !writing);
        if let Some((answer, work)) = answer.zip(state.work.as_ref()) {
            let mut report = answer.sheet.report.lock();
            let runs = report.runs.len();
            if answer.has_verdict {
                report.runs.push(work.progress()?, GFP_KERNEL)?;
            }
            let text = Text::of(&*report);
            report.runs.truncate(runs);
            return text;
        }
        // A watch can last for days, and must not hide the results of what is run beside it.
        let watch = state.watch.as_ref().filter(|watch| {
            let overtaken =
                (state.latest.as_ref()).is_some_and(|it| !Arc::ptr_eq(it, &watch.sheet));
            writing || state.work.is_some() || !overtaken
        });
        match (state.work.as_ref().or(watch), &state.latest) {
            (Some(first), _) => {
                let mut report = blank_report()?;
                report.format = first.format;
                for holder in [state.work.as_ref(), watch].into_iter().flatten() {
                    report.runs.push(holder.progress()?, GFP_KERNEL)?;
                }
                Text::of(report)
            }
            (None, Some(sheet)) => Text::of(&*sheet.report.lock()),
            (None, None) => help::text(Topic::Overview),
        }
    }
}

/// The right to run in a lane, held by one write at a time.
struct SlotGuard {
    control: Arc<Control>,
    slot: RunSlot,
}

impl SlotGuard {
    fn take(
        control: &Arc<Control>,
        slot: RunSlot,
        sheet: &Arc<SharedReport>,
    ) -> Result<Self, DetailedError> {
        let mut state = control.state.lock();
        if state.holder(slot).is_some() {
            return Err(slot.busy());
        }
        *state.holder(slot) = Some(Holder {
            format: sheet.report.lock().format,
            sheet: sheet.clone(),
            running: None,
            stopping: false,
        });
        state.answer = None;
        if slot == RunSlot::Watch {
            state.latest = Some(sheet.clone());
        }
        let control = control.clone();
        Ok(Self { control, slot })
    }

    fn is_stopped(&self) -> bool {
        self.control.is_stopping(self.slot)
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        *self.control.state.lock().holder(self.slot) = None;
    }
}
