// SPDX-License-Identifier: GPL-2.0

//! The loop: have the child run each case, mark, and go on until the track ends.

use super::{
    case::Case,
    child::{Child, News},
};
use crate::track::{await_start, Mark, Track};
use anyhow::{Context, Result};
use rdmastress_user::protocol::{warning_count, Counts, Event};
use std::{io, time::Duration};

/// How long the process may be silent. The module gives a verb as long.
const HANG_TIME: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 60 });

/// Why a case has not come to its end.
pub enum Abort {
    Warned,
    /// Its process has ended in this way.
    Died(String),
    Hung(Hang),
}

pub struct Hang {
    pub seconds: u64,
    pub stack: Vec<String>,
    /// The PID, if the process could not be killed.
    pub survivor: Option<u32>,
}

/// Why a repetition ends early.
enum Stop {
    Abort(Abort),
    TrackEnded,
    Error(anyhow::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Error(anyhow::Error::new(error).context("cannot run a process for the case"))
    }
}

struct Runner<'a, T> {
    track: &'a T,
    spawn: &'a dyn Fn() -> io::Result<Child>,
    child: Option<Child>,
    warnings: Option<u64>,
}

/// Repeats `cases` until the track has a verdict, or one of them is aborted.
pub fn repeat(
    cases: &mut [&mut Case],
    track: &impl Track,
    spawn: &dyn Fn() -> io::Result<Child>,
) -> Result<Option<(usize, Abort)>> {
    let mut runner = Runner {
        track,
        spawn,
        child: None,
        warnings: warning_count(),
    };
    await_start(track)?;
    while !track.is_over() && !cases.iter().all(|case| case.is_skipped()) {
        let mut has_failed = false;
        for (index, case) in cases
            .iter_mut()
            .enumerate()
            .filter(|(_, case)| !case.is_skipped())
        {
            let mut events = Vec::new();
            let result = runner.run(case, &mut events);
            // The track knows which repetitions had a failure injected, and names it in a finding.
            let is_left_to_track = case.assignment.target.injects && case.assignment.is_repeat;
            if is_left_to_track {
                has_failed |=
                    result.is_err() || !events.iter().all(|event| case.is_as_at_first(event));
            } else {
                events.into_iter().for_each(|event| case.record(event));
            }
            match result {
                Ok(()) => (),
                Err(Stop::Abort(Abort::Warned | Abort::Died(_))) if is_left_to_track => {
                    runner.warnings = warning_count()
                }
                Err(Stop::Abort(abort)) => return Ok(Some((index, abort))),
                Err(Stop::Error(error)) => return Err(error),
                Err(Stop::TrackEnded) => {
                    case.doubt(format!("its track ended in {}", case.place()));
                    return Ok(None);
                }
            }
        }
        match track
            .mark(has_failed)
            .context("cannot mark the repetition")?
        {
            Mark::Settled | Mark::TooLate => break,
            _ => (),
        }
    }
    Ok(None)
}

impl<T: Track> Runner<'_, T> {
    /// Runs `case` once, and adds what the process says to `events`.
    fn run(&mut self, case: &mut Case, events: &mut Vec<Event>) -> Result<(), Stop> {
        let mut child = self.child.take().map_or_else(self.spawn, Ok)?;
        child.assign(&case.assignment)?;
        let done = loop {
            let event = self
                .next(&mut child)?
                .map_err(|how| Stop::Abort(Abort::Died(how)))?;
            match event {
                Event::Warned => return Err(Stop::Abort(Abort::Warned)),
                Event::Killing => {
                    break Counts {
                        run: 1,
                        last: 1,
                        must_end: true,
                        ..Counts::default()
                    }
                }
                Event::Done(counts) => break counts,
                _ => case.follow(&event),
            }
            events.push(event);
        };
        if done.must_end {
            // The kernel now destroys whatever the process has held.
            child.dismiss();
            while self.next(&mut child)?.is_ok() {}
            if warning_count() != self.warnings {
                return Err(Stop::Abort(Abort::Warned));
            }
        } else {
            self.child = Some(child);
        }
        case.follow(&Event::Done(done));
        events.push(Event::Done(done));
        Ok(())
    }

    /// Waits for the next event, or else says how the process has ended.
    fn next(&self, child: &mut Child) -> Result<Result<Event, String>, Stop> {
        // Polls are counted, so a pause of the machine does not look like a hang.
        let mut silent = Duration::ZERO;
        loop {
            if self.track.is_over() {
                return Err(Stop::TrackEnded);
            }
            match child.wait()? {
                News::Event(event) => return Ok(Ok(event)),
                News::Ended(how) => return Ok(Err(how)),
                News::Nothing => silent += Child::POLL,
            }
            if silent < HANG_TIME {
                continue;
            }
            if child.is_stopped() {
                return Ok(Err("a signal that stopped it".into()));
            }
            let stack = child.stack();
            return Err(Stop::Abort(Abort::Hung(Hang {
                seconds: HANG_TIME.as_secs(),
                stack,
                survivor: child.kill(),
            })));
        }
    }
}
