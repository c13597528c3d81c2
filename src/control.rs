// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdmastress`: open files, one run at a time, stopping.
//!
//! Lock order: a file's state, then [`Control::state`], then a sheet or a job's locks. None is held
//! while a writer waits.

mod execute;
pub(crate) mod file;

use crate::{
    job::{Job, Stranded},
    refusal::{refusal, Refusal},
    report::{Format, Report, Run},
    sys::{self, Net},
    text::{text, Text},
    verbs::{Adapter, Client, Device},
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The report of one open file, which outlives the file for as long as it is the latest.
type Sheet = Mutex<Report>;

fn blank_report() -> Result<Report> {
    Ok(Report {
        kernel: Text::of(sys::kernel_release())?,
        ..Report::default()
    })
}

#[derive(Default)]
struct State {
    latest: Option<Arc<Sheet>>,
    /// The format that its writer wants, while a write holds the [`Turn`].
    busy: Option<Format>,
    running: Option<Arc<Job>>,
    stranded: KVec<Stranded>,
}

/// What all open files share.
#[pin_data]
pub(crate) struct Control {
    #[pin]
    state: Mutex<State>,
    stopping: AtomicBool,
    client: Client,
}

impl Control {
    /// Creates the shared state, which keeps `client` registered.
    pub(crate) fn new(client: Client) -> Result<Arc<Self>> {
        let control = pin_init!(Self {
            state <- new_mutex!(State::default()),
            stopping: AtomicBool::new(false),
            client,
        });
        Arc::pin_init(control, GFP_KERNEL)
    }

    /// Returns the devices that the caller can see.
    fn devices(&self) -> Result<KVec<Device>> {
        let (net, mut devices) = (Net::current(), KVec::new());
        for device in self.client.adapters()?.iter().flat_map(Device::open) {
            if device.is_visible_in(&net) {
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
        worker.map(Stranded::consequence)
    }

    /// Asks the write that is running, if any, to end, and tells whether there was one.
    fn stop(&self) -> bool {
        let state = self.state.lock();
        self.stopping.store(state.busy.is_some(), Relaxed);
        state.busy.is_some()
    }

    /// Returns what a file that has not been written to reads.
    fn view(&self) -> Result<Text> {
        let state = self.state.lock();
        match (state.busy, &state.latest) {
            // Between two runs of one write, the report so far could be taken for the result.
            (Some(format), _) => {
                let mut run = match &state.running {
                    Some(job) => job.progress()?,
                    None => {
                        let mut run = Run::new("run", "")?;
                        run.doubt("still running: between two runs")?;
                        run
                    }
                };
                run.facts.set("running", true)?;
                let mut report = blank_report()?;
                report.format = format;
                report.runs.push(run, GFP_KERNEL)?;
                Text::of(report)
            }
            (None, Some(sheet)) => Text::of(&*sheet.lock()),
            (None, None) => text!("{}", crate::command::help()),
        }
    }
}

/// The right to run, held by one write at a time and by the supervisor of its job.
struct Turn(Arc<Control>);

impl Turn {
    fn take(control: &Arc<Control>, format: Format) -> Result<Arc<Self>, Refusal> {
        let mut state = control.state.lock();
        if state.busy.is_some() {
            return Err(refusal!(
                EBUSY,
                "another run is active; wait for it, or write stop"
            ));
        }
        state.busy = Some(format);
        control.stopping.store(false, Relaxed);
        drop(state);
        Ok(Arc::new(Self(control.clone()), GFP_KERNEL)?)
    }

    fn is_stopped(&self) -> bool {
        self.0.stopping.load(Relaxed)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.busy = None;
        state.running = None;
        self.0.stopping.store(false, Relaxed);
    }
}
