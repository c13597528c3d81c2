// SPDX-License-Identifier: GPL-2.0

//! Takes the steps of a script on a pair of QPs, and tells the model what happened.

use super::{
    contract::{layout, Arming, End, Model, Request, Rule, Setup, Step, Violation},
    pair::Pair,
};
use crate::{
    ib::types::QpState,
    run::Worker,
    sys::{self, Pace},
    util::text::Named,
};
use kernel::prelude::*;

/// How long the device gets for what no completion will show, in microseconds.
const LINGER: u32 = 2000;

/// Why a trial ends early.
enum Halt {
    Violation(Violation),
    Error(Error),
}

impl From<Violation> for Halt {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

fn verb<T>(name: &'static str, result: Result<T>) -> Result<T, Violation> {
    result.map_err(|error| Rule::VerbFailed(name, error).into())
}

/// What came of a script.
#[derive(Clone, Copy, Default)]
pub(super) struct Played {
    /// The steps that were taken, a bit for each.
    pub(super) steps: u64,
    pub(super) violation: Option<Violation>,
}

/// All the memory that playing takes.
pub(super) struct Player {
    model: Model,
    memory: KVVec<u8>,
    /// How long to wait for what is due, in nanoseconds.
    pub(super) patience: u64,
}

impl Player {
    pub(super) fn new() -> Result<KBox<Self>> {
        let player = Self {
            model: Model::new()?,
            memory: KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?,
            patience: 0,
        };
        Ok(KBox::new(player, GFP_KERNEL)?)
    }

    /// Takes those of `steps` that `chosen` has a bit for, and then flushes both QPs.
    pub(super) fn play(
        &mut self,
        worker: &Worker<'_>,
        pair: &mut Pair<'_>,
        setup: Setup,
        steps: &[Step],
        chosen: u64,
    ) -> Result<Played> {
        pair.arena()
            .write(self.model.begin(pair.profile(), setup))?;
        let mut taken = 0;
        let mut run = || {
            for (step, bit) in steps.iter().zip((0..u64::BITS).map(|it| 1 << it)) {
                if chosen & bit == 0 {
                    continue;
                }
                if let Some(quirk) = self.model.quirk_for(*step) {
                    worker.job().port()?.device().apply_quirk(quirk);
                }
                if self.model.admits(step) {
                    taken |= bit;
                    if *step == Step::Abandon {
                        return Ok(());
                    }
                    self.take(worker, pair, *step)?;
                }
            }
            let closing = [
                Step::Wait,
                Step::Move(End::A, QpState::Error),
                Step::Move(End::B, QpState::Error),
            ];
            closing
                .iter()
                .try_for_each(|&step| self.take(worker, pair, step))?;
            // A second completion would come right behind the first.
            sys::nap(LINGER / 8);
            self.settle(worker, pair)
        };
        let violation = match run() {
            Ok(()) => None,
            Err(Halt::Violation(violation)) => Some(violation),
            Err(Halt::Error(error)) => return Err(error),
        };
        Ok(Played {
            steps: taken,
            violation,
        })
    }

    fn post(&mut self, pair: &mut Pair<'_>, end: End, requests: &[Request]) -> Result<(), Halt> {
        let is_idle = requests.iter().all(|it| self.model.is_idle(it.region));
        let posted = pair.post(end, self.model.next_id(), requests, is_idle)?;
        Ok(self.model.posted(end, requests, posted)?)
    }

    fn take(&mut self, worker: &Worker<'_>, pair: &mut Pair<'_>, step: Step) -> Result<(), Halt> {
        worker.check_stop()?;
        let model = &mut self.model;
        match step {
            Step::Post(end, request) => self.post(pair, end, &[request])?,
            Step::Among(end, request) => self.post(pair, end, &Model::list(request))?,
            Step::Deliver(request) => {
                if let Some(receive) = model.receive_for(&request) {
                    self.post(pair, End::B, &[receive])?;
                }
                // The receive may have been refused, or have let an earlier message go.
                if self.model.admits(&Step::Post(End::A, request)) {
                    self.post(pair, End::A, &[request])?;
                }
            }
            Step::Move(end, to) => model.moved(
                end,
                to,
                pair.modify(end, model.state(end), to, model.epoch()),
            )?,
            Step::Arm(end, arming) => {
                verb("ib_req_notify_cq", pair.cq(end).arm_for(arming))?;
                model.armed(end, arming);
            }
            Step::Rearm(end) => {
                self.wait(worker, &mut |player| {
                    Ok(player.model.lacks_event(&pair.event_counts()))
                })?;
                let arming = Arming {
                    solicited: false,
                    report_missed: true,
                };
                self.model
                    .rearmed(end, verb("ib_req_notify_cq", pair.cq(end).arm_for(arming))?);
            }
            Step::Free(region) => {
                worker.destroying(|| pair.free(region))?;
                model.freed(region);
            }
            Step::Limit(limit) => model.limited(limit, pair.srq()?.modify(None, Some(limit)))?,
            Step::Resize(size) => model.resized(size, pair.srq()?.modify(Some(size), None))?,
            Step::Rush | Step::Wait | Step::Abandon => model.rush(step == Step::Rush),
        }
        match self.model.is_rushing() {
            true => Ok(()),
            false => self.settle(worker, pair),
        }
    }

    /// Calls `lack` until it finds nothing. Time for which this thread did not run does not count.
    fn wait(
        &mut self,
        worker: &Worker<'_>,
        lack: &mut dyn FnMut(&mut Self) -> Result<Option<Violation>, Violation>,
    ) -> Result<(), Halt> {
        let mut missing = None;
        worker.wait_until(self.patience, Pace::Backoff, |_| {
            missing = lack(self)?;
            Ok::<_, Halt>(missing.is_none())
        })?;
        missing.map_or(Ok(()), |violation| Err(violation.into()))
    }

    /// Takes in what has completed, and returns what is still due.
    fn lack(&mut self, pair: &mut Pair<'_>) -> Result<Option<Violation>, Violation> {
        // An event follows its completion, so it is read first.
        let (heard, model) = (pair.event_counts(), &mut self.model);
        for &end in End::ALL {
            let drained = pair.drain(end, |outcome| model.completed(end, outcome));
            verb("ib_poll_cq", drained)??;
        }
        model.heard(&heard)?;
        if let Some(violation) = model
            .lacks_completion()
            .or_else(|| model.lacks_event(&heard))
        {
            return Ok(Some(violation));
        }
        if !model.may_have_written() {
            return Ok(None);
        }
        verb("reading the buffer", pair.arena().read(&mut self.memory))?;
        match model.inspect(&self.memory) {
            Some(violation) if !model.is_trailing() => Err(violation),
            violation => Ok(violation),
        }
    }

    fn settle(&mut self, worker: &Worker<'_>, pair: &mut Pair<'_>) -> Result<(), Halt> {
        self.wait(worker, &mut |player| player.lack(pair))?;
        if self.model.is_uneasy() {
            sys::nap(LINGER);
            self.wait(worker, &mut |player| player.lack(pair))?;
        }
        self.model.settled();
        Ok(())
    }
}
