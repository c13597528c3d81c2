// SPDX-License-Identifier: GPL-2.0

//! The loop: run the program, mark, and go on until the track ends.

use super::{child::Child, relay::Relay, Tally, Workload};
use anyhow::{bail, Context, Result};
use nix::sys::signal::Signal;
use std::{process::ExitStatus, thread, time::Duration};

/// The time between two reads of the progress, while the probes are attached.
const START_POLL: Duration = Duration::from_millis(100);

/// What the loop needs of a track.
pub trait Track {
    /// Tells whether the ledgers are being kept.
    fn is_tracking(&self) -> Result<bool>;
    /// Tells whether its write has returned.
    fn has_ended(&self) -> bool;
    /// Returns the signal that has asked this process to end, if any.
    fn signal(&self) -> Option<Signal>;
    /// Tells whether either has happened.
    fn is_over(&self) -> bool {
        self.has_ended() || self.signal().is_some()
    }
    /// Waits for a reading after a repetition that `has_failed` or not.
    fn mark(&self, has_failed: bool) -> Result<Mark>;
}

/// The module's answer to a mark.
#[derive(Clone, Copy)]
pub enum Mark {
    Unsettled,
    /// The same, after a repetition into which a failure was injected.
    Injected,
    Settled,
    /// The track has ended, or a signal has come.
    TooLate,
}

/// Waits until the ledgers are being kept, or the track is over.
pub fn await_start(track: &impl Track) -> Result<()> {
    while !track.is_over() && !track.is_tracking()? {
        thread::sleep(START_POLL);
    }
    Ok(())
}

/// Repeats `workload`. Returns what was done, and the error that ended it early, if any.
pub fn repeat(
    workload: &Workload,
    track: &impl Track,
    relay: &Relay,
) -> (Tally, Option<anyhow::Error>) {
    let mut tally = Tally::new(workload);
    let result = repeat_counting(workload, track, relay, &mut tally);
    (tally, result.err())
}

fn repeat_counting(
    workload: &Workload,
    track: &impl Track,
    relay: &Relay,
    tally: &mut Tally,
) -> Result<()> {
    await_start(track)?;
    while !track.is_over() {
        let child = Child::spawn(workload, relay)
            .with_context(|| format!("cannot run {}", workload.program.to_string_lossy()))?;
        // Part of a repetition is not marked, since it would falsify the rates.
        let Some(status) = supervise(child, track, relay)? else {
            tally.was_cut_short = true;
            break;
        };
        let mark = track.mark(!status.success() && !workload.ignores_failure);
        match mark {
            Ok(Mark::Injected) => tally.count_injected(),
            _ => tally.count(status),
        }
        match mark.context("cannot mark the repetition")? {
            Mark::Settled if workload.ends_at_verdict => break,
            Mark::TooLate => break,
            Mark::Settled | Mark::Unsettled | Mark::Injected => (),
        }
    }
    Ok(())
}

/// Waits for `child`. Returns `None` if it had to be ended with the track.
fn supervise(mut child: Child, track: &impl Track, relay: &Relay) -> Result<Option<ExitStatus>> {
    loop {
        if let Some(status) = child.try_wait().context("cannot wait for the program")? {
            return Ok(Some(status));
        }
        if child.waits_for_terminal() {
            child.end(Signal::SIGTERM, relay);
            bail!("the program wants to use the terminal, which a repeated program cannot");
        }
        if let Some(signal) = (track.signal()).or(track.has_ended().then_some(Signal::SIGTERM)) {
            child.end(signal, relay);
            return Ok(None);
        }
        thread::sleep(Child::POLL);
    }
}
