// SPDX-License-Identifier: GPL-2.0

//! Notices workers that block, hang or die.
//!
//! Time is counted in ticks of the supervisor, so a machine that is paused or slow as a whole does
//! not look like a stall.

use super::{worker::Heartbeat, Job};
use crate::{
    ib::Transport,
    report::{record, Finding, Kind},
    sys::thread,
    trace::stack::{self, Frames},
    util::text::{text, Text},
};
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The time between two checks of the workers.
pub(super) const TICK_MS: u32 = 100;
pub(super) const TICKS_PER_SECOND: u32 = 1000 / TICK_MS;
/// A destroy that is blocked for this long is a finding.
const SLOW_TICKS: u32 = 5 * TICKS_PER_SECOND;
/// So is one that keeps a CPU busy for this long. Freeing a huge queue can take seconds.
const SLOW_TICKS_WHEN_BUSY: u32 = 20 * TICKS_PER_SECOND;
/// A worker is abandoned after this long in one verb. rxe gives up on a reference after 50 s.
const HUNG_TICKS: u32 = 60 * TICKS_PER_SECOND;
/// The same, once someone is waiting for the run to end.
const HUNG_TICKS_WHEN_STOPPING: u32 = 10 * TICKS_PER_SECOND;

/// What the watchdog has seen of one worker.
pub(super) struct WorkerState {
    heartbeat: Arc<Heartbeat>,
    beats: u64,
    /// Ticks since the last beat.
    stalled_ticks: u32,
    /// How many of those it spent blocked.
    blocked_ticks: u32,
    /// Whether its present destroy has been counted in `slow_destroys`.
    is_slow: bool,
    slow_destroys: u32,
    /// Its last known stack since that beat.
    frames: Frames,
}

impl WorkerState {
    pub(super) fn new(heartbeat: Arc<Heartbeat>) -> Self {
        Self {
            heartbeat,
            beats: 0,
            stalled_ticks: 0,
            blocked_ticks: 0,
            is_slow: false,
            slow_destroys: 0,
            frames: Frames::default(),
        }
    }

    fn record_progress(&mut self, beats: u64) {
        self.beats = beats;
        self.stalled_ticks = 0;
        self.blocked_ticks = 0;
        self.is_slow = false;
        self.frames = Frames::default();
    }

    pub(super) fn is_for(&self, heartbeat: &Arc<Heartbeat>) -> bool {
        Arc::ptr_eq(&self.heartbeat, heartbeat)
    }
}

/// The state of the workers. A later variant outranks an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    /// All are making progress.
    #[default]
    Healthy,
    /// A destroy is or was slow.
    Slow,
    /// One is to be abandoned.
    Hung,
    /// One has died.
    Dead,
}

/// The longest stall so far.
struct Stall {
    frames: Frames,
    ticks: u32,
    destroying: bool,
}

/// Watches the workers of one job.
pub(super) struct Watchdog {
    /// Whether [`HUNG_TICKS_WHEN_STOPPING`] applies.
    may_abandon_early: bool,
    health: Health,
    longest_stall: Option<Stall>,
    /// The stack of a worker that was abandoned while it was in no verb.
    hang_outside_verbs: Option<Frames>,
}

impl Watchdog {
    pub(super) fn new(transport: Option<Transport>) -> Self {
        Self {
            // iWARP cannot cancel a connect. Until the driver gives up on it, the connect or the
            // destroy of its CM ID blocks, for a time that each driver chooses.
            may_abandon_early: transport != Some(Transport::Iwarp),
            health: Health::Healthy,
            longest_stall: None,
            hang_outside_verbs: None,
        }
    }

    /// Checks the workers. `is_stopping` says that someone is waiting for the run to end.
    #[inline(never)]
    pub(super) fn tick(&mut self, job: &Job, is_stopping: bool) -> Health {
        for state in job.workers.lock().iter_mut() {
            let health = self.check_worker(state, is_stopping && self.may_abandon_early);
            self.health = self.health.max(health);
        }
        self.health
    }

    /// Returns the worst state in which any worker has been seen.
    pub(super) fn health(&self) -> Health {
        self.health
    }

    fn check_worker(&mut self, state: &mut WorkerState, is_stopping: bool) -> Health {
        let heartbeat = &state.heartbeat;
        if thread::is_exiting(&heartbeat.task) {
            return Health::Dead;
        }
        // The flags are read before the beats, so a new flag is never seen with an old count.
        // Pairs with the release in `Heartbeat::set_flag`.
        let outside_verbs = heartbeat.outside_verbs.load(Acquire);
        let destroying = heartbeat.destroying.load(Acquire);
        let beats = heartbeat.beats.load(Relaxed);
        if beats != state.beats {
            state.record_progress(beats);
            return Health::Healthy;
        }
        let blocked = thread::is_blocked(&heartbeat.task);
        state.stalled_ticks += 1;
        state.blocked_ticks += u32::from(blocked);
        if outside_verbs {
            if state.stalled_ticks < HUNG_TICKS {
                return Health::Healthy;
            }
            self.hang_outside_verbs = Some(stack::of(&heartbeat.task));
            return Health::Hung;
        }

        let slow = destroying
            && (state.blocked_ticks >= SLOW_TICKS || state.stalled_ticks >= SLOW_TICKS_WHEN_BUSY);
        state.slow_destroys += u32::from(slow && !state.is_slow);
        state.is_slow = slow;
        let hung = state.stalled_ticks >= HUNG_TICKS
            || is_stopping && state.blocked_ticks >= HUNG_TICKS_WHEN_STOPPING;
        let is_longest = self
            .longest_stall
            .as_ref()
            .is_none_or(|longest| state.stalled_ticks > longest.ticks);
        if (slow || hung) && is_longest {
            let frames = stack::of(&heartbeat.task);
            // If it has made progress meanwhile, the stack is that of something else.
            if heartbeat.beats.load(Relaxed) == beats {
                // A task that is on a CPU has no stack to show.
                if frames != Frames::default() {
                    state.frames = frames;
                }
                self.longest_stall = Some(Stall {
                    frames: state.frames,
                    ticks: state.stalled_ticks,
                    destroying,
                });
            }
        }
        // After a second slow destroy, each of thousands more is likely to be as slow.
        if hung || state.slow_destroys > 1 {
            Health::Hung
        } else if slow {
            Health::Slow
        } else {
            Health::Healthy
        }
    }

    /// Says why the workers were not healthy, if there is no finding.
    pub(super) fn inconclusive_reason(&self) -> Result<Text> {
        let Some(frames) = &self.hang_outside_verbs else {
            return Text::of("a verb was slow");
        };
        let symbols = stack::symbols(frames)?;
        let function = stack::owner(&symbols);
        let seconds = HUNG_TICKS / TICKS_PER_SECOND;
        text!(
            "the ledgers or probes waited {seconds} s for the kernel, outside any verb, in {function}"
        )
    }

    /// Returns the finding for what was seen, if anything was.
    #[inline(never)]
    pub(super) fn finding(&self) -> Result<Option<Finding>> {
        if self.health == Health::Dead {
            let summary = "a worker died inside the driver; dmesg has the oops";
            return Finding::new(Kind::Stall, summary).map(Some);
        }
        let Some(stall) = &self.longest_stall else {
            return Ok(None);
        };
        let symbols = stack::symbols(&stall.frames)?;
        let function = stack::owner(&symbols);
        let seconds = stall.ticks / TICKS_PER_SECOND;
        let verb = if stall.destroying { "destroy" } else { "verb" };
        let finding = Finding::new(
            Kind::Stall,
            format_args!("a {verb} did not return for at least {seconds} s, in {function}"),
        )?;
        let facts = record! { "seconds": seconds, "destroy": stall.destroying }?;
        Ok(Some(finding.with_facts(facts).with_stack(symbols)))
    }
}
