// SPDX-License-Identifier: GPL-2.0

//! `track -- PROGRAM`: repeats a program under a track, and marks the end of each repetition.
//!
//! One thread waits in the write of `track`, so the track cannot outlive this process. The main
//! thread gets the signals, runs the program and marks.

mod child;
mod relay;
mod repeat;
mod tally;
#[cfg(test)]
mod tests;

pub use repeat::{await_start, Mark, Track};
pub use tally::Tally;

use crate::{
    device::{Device, Interrupts},
    progress,
    report::Report,
};
use anyhow::{anyhow, bail, Context, Result};
use nix::sys::{pthread::pthread_kill, signal::Signal};
use relay::Relay;
use serde_json::Value;
use signal_hook::{
    consts::{SIGQUIT, SIGUSR1},
    flag,
};
use std::{
    ffi::OsString,
    io,
    os::unix::thread::JoinHandleExt,
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        Arc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

/// Until a write has been refused, the progress of another process's track looks like its own.
const REFUSAL_TIME: Duration = Duration::from_millis(500);
/// The time between two signals to the thread that is in the write.
const RESEND_INTERVAL: Duration = Duration::from_millis(50);

/// What to repeat.
#[derive(Debug, PartialEq)]
pub struct Workload {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Whether the track ends at the mark that settles its verdict.
    pub ends_at_verdict: bool,
    /// Whether repetitions that fail can add up to a pass.
    pub ignores_failure: bool,
}

/// Has the module run `line`, which is a `track`, and repeats `workload` until that ends.
pub fn run(device: Device, line: &str, workload: &Workload) -> Result<Report> {
    let interrupts = Interrupts::catch()?;
    interrupts.add(SIGQUIT)?;

    let device = Arc::new(device);
    let (tally, error, written) = progress::show_during(
        line,
        || device.read().ok(),
        |bar| {
            let relay = Relay::new(bar).context("cannot relay the program's output")?;
            let track = ActiveTrack::start(&device, line, interrupts.signal())?;
            let (tally, error) = repeat::repeat(workload, &track, &relay);
            let written = track.end()?;
            relay.drain();
            anyhow::Ok((tally, error, written))
        },
    )?;
    drop(interrupts);

    let mut report = device.result_of(written)?;
    tally.add_to(&mut report, workload, error);
    Ok(report)
}

/// The write of `track`.
pub struct ActiveTrack {
    device: Arc<Device>,
    writer: JoinHandle<io::Result<()>>,
    /// The last signal that this process has caught, or 0.
    signal: Arc<AtomicUsize>,
}

impl ActiveTrack {
    pub fn start(device: &Arc<Device>, line: &str, signal: Arc<AtomicUsize>) -> Result<Self> {
        let write = {
            let (device, line) = (Arc::clone(device), line.to_owned());
            move || device.write(&line)
        };
        // With a handler, this signal interrupts the write. It is not taken for the user's.
        flag::register(SIGUSR1, Arc::default())?;
        let writer = thread::Builder::new().spawn(write)?;
        thread::sleep(REFUSAL_TIME);
        Ok(Self {
            device: Arc::clone(device),
            writer,
            signal,
        })
    }

    /// Interrupts the write, and returns its result. `stop` could end another process's run.
    pub fn end(self) -> Result<io::Result<()>> {
        // A signal is lost on a thread that is not in the write, as after Ctrl-Z.
        while !self.writer.is_finished() {
            let _ = pthread_kill(self.writer.as_pthread_t(), Signal::SIGUSR1);
            thread::sleep(RESEND_INTERVAL);
        }
        (self.writer.join()).map_err(|_| anyhow!("the thread that wrote the command has panicked"))
    }
}

impl Track for ActiveTrack {
    fn is_tracking(&self) -> Result<bool> {
        self.device.shows_progress("tracking")
    }

    fn has_ended(&self) -> bool {
        self.writer.is_finished()
    }

    fn signal(&self) -> Option<Signal> {
        Signal::try_from(self.signal.load(Relaxed) as i32).ok()
    }

    fn mark(&self, has_failed: bool) -> Result<Mark> {
        // The report of an open file grows with each write, up to a limit.
        let file = Device::open()?;
        let written = file.write(if has_failed {
            "mark format=json failed=1"
        } else {
            "mark format=json"
        });
        if let Err(error) = &written {
            if let io::ErrorKind::NotFound | io::ErrorKind::Interrupted = error.kind() {
                return Ok(Mark::TooLate);
            }
        }
        let report = file.result_of(written)?;
        if let Some(error) = report.errors.first() {
            bail!("{}", error.text());
        }
        let fact = |key| report.runs.first()?.facts.get(key).and_then(Value::as_bool);
        match fact("settled") {
            Some(true) => Ok(Mark::Settled),
            Some(false) if fact("injected") == Some(true) => Ok(Mark::Injected),
            Some(false) => Ok(Mark::Unsettled),
            None => bail!("the module does not say whether the verdict is settled"),
        }
    }
}
