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

/// The time between two looks at the workers.
pub(super) const TICK_MS: u32 = 100;
pub(super) const TICKS_PER_SECOND: u32 = 1000 / TICK_MS;
/// A destroy that is blocked for this long is a finding.
const SLOW: u32 = 5 * TICKS_PER_SECOND;
/// So is one that keeps a CPU busy for this long. Freeing a huge queue can take seconds.
const SLOW_WHEN_BUSY: u32 = 20 * TICKS_PER_SECOND;
/// A verb is given up on after this long. rxe gives up on a reference after 50 s.
const HUNG: u32 = 60 * TICKS_PER_SECOND;
/// The same, once someone is waiting for the run to end.
const HUNG_WHEN_URGENT: u32 = 10 * TICKS_PER_SECOND;

/// What has been seen of one worker.
pub(super) struct WorkerState {
    heartbeat: Arc<Heartbeat>,
    beats: u64,
    /// Ticks since the last beat.
    silent: u32,
    /// How many of those it spent blocked.
    blocked: u32,
    is_slow: bool,
    slow_destroys: u32,
    /// Where it was last seen since that beat.
    frames: Frames,
}

impl WorkerState {
    pub(super) fn new(heartbeat: Arc<Heartbeat>) -> Self {
        Self {
            heartbeat,
            beats: 0,
            silent: 0,
            blocked: 0,
            is_slow: false,
            slow_destroys: 0,
            frames: Frames::default(),
        }
    }

    pub(super) fn has(&self, heartbeat: &Arc<Heartbeat>) -> bool {
        Arc::ptr_eq(&self.heartbeat, heartbeat)
    }
}

/// The state of the workers. A later variant outranks an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    /// All are getting on.
    #[default]
    Well,
    /// A destroy is or was slow.
    Slow,
    /// One is not worth waiting for.
    Stuck,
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
    /// Whether a verb may be given up on early, once someone is waiting.
    may_hurry: bool,
    health: Health,
    stall: Option<Stall>,
    /// Where a worker was given up on that was in no verb.
    delay: Option<Frames>,
}

impl Watchdog {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            // iWARP cannot call off a connect. Until the driver gives up on it, the connect or the
            // destroy of its identifier blocks, for a time that each driver chooses.
            may_hurry: transport != Transport::Iwarp,
            health: Health::Well,
            stall: None,
            delay: None,
        }
    }

    /// Looks at the workers. `urgent` says that someone is waiting for the run to end.
    pub(super) fn tick(&mut self, job: &Job, urgent: bool) -> Health {
        for member in job.workers.lock().iter_mut() {
            let health = self.examine(member, urgent && self.may_hurry);
            self.health = self.health.max(health);
        }
        self.health
    }

    fn examine(&mut self, member: &mut WorkerState, urgent: bool) -> Health {
        let heartbeat = &member.heartbeat;
        if thread::is_exiting(&heartbeat.task) {
            return Health::Dead;
        }
        // The flags come first; see `Heartbeat::turn`.
        let (aside, destroying) = (
            heartbeat.aside.load(Acquire),
            heartbeat.destroying.load(Acquire),
        );
        let beats = heartbeat.beats.load(Relaxed);
        if beats != member.beats {
            (member.beats, member.silent, member.blocked) = (beats, 0, 0);
            (member.is_slow, member.frames) = Default::default();
            return Health::Well;
        }
        let blocked = thread::is_blocked(&heartbeat.task);
        member.silent += 1;
        member.blocked += u32::from(blocked);
        if aside {
            if member.silent < HUNG {
                return Health::Well;
            }
            self.delay = Some(stack::of(&heartbeat.task));
            return Health::Stuck;
        }

        let slow = destroying && (member.blocked >= SLOW || member.silent >= SLOW_WHEN_BUSY);
        member.slow_destroys += u32::from(slow && !member.is_slow);
        member.is_slow = slow;
        let hung = member.silent >= HUNG || urgent && member.blocked >= HUNG_WHEN_URGENT;
        let longest = self
            .stall
            .as_ref()
            .is_none_or(|it| member.silent > it.ticks);
        if (slow || hung) && longest {
            let frames = stack::of(&heartbeat.task);
            // If it has got on meanwhile, the stack is that of something else.
            if heartbeat.beats.load(Relaxed) == beats {
                // A task that is on a CPU has no stack to show.
                if frames != Frames::default() {
                    member.frames = frames;
                }
                self.stall = Some(Stall {
                    frames: member.frames,
                    ticks: member.silent,
                    destroying,
                });
            }
        }
        match () {
            // Thousands of objects may be waiting their turn to be slow.
            () if hung || member.slow_destroys > 1 => Health::Stuck,
            () if slow => Health::Slow,
            () => Health::Well,
        }
    }

    /// Says why the workers were not well, if there is no finding.
    pub(super) fn mark_inconclusive(&self) -> Result<Text> {
        let Some(frames) = &self.delay else {
            return Text::of("a verb was slow");
        };
        let symbols = stack::symbols(frames)?;
        let (place, seconds) = (stack::owner(&symbols), HUNG / TICKS_PER_SECOND);
        text!(
            "the ledgers or probes waited {seconds} s for the kernel, outside any verb, in {place}"
        )
    }

    /// Returns the finding for what was seen, if anything was.
    pub(super) fn finding(&self) -> Result<Option<Finding>> {
        if self.health == Health::Dead {
            let summary = "a worker died inside the driver; dmesg has the oops";
            return Finding::new(Kind::Stall, summary).map(Some);
        }
        let Some(stall) = &self.stall else {
            return Ok(None);
        };
        let symbols = stack::symbols(&stall.frames)?;
        let (place, seconds) = (stack::owner(&symbols), stall.ticks / TICKS_PER_SECOND);
        let verb = if stall.destroying { "destroy" } else { "verb" };
        let finding = Finding::new(
            Kind::Stall,
            format_args!("a {verb} did not return for at least {seconds} s, in {place}"),
        )?;
        let facts = record! { "seconds": seconds, "destroy": stall.destroying }?;
        Ok(Some(finding.with_facts(facts).with_stack(symbols)))
    }
}
