// SPDX-License-Identifier: GPL-2.0

//! Executes the steps of a script on a pair of QPs, and tells the model what happened.

use super::{
    contract::{
        layout, End, EventCounts, Model, PairSetup, Rule, Step, TrialCompletion, Violation, WrSpec,
    },
    pair::Pair,
};
use crate::{
    ib::types::QpState,
    run::Worker,
    sys::{self, PollMode},
    util::text::Named,
};
use kernel::prelude::*;

/// How long the device gets for work that no completion will show, in microseconds.
const SILENT_WORK_MICROS: u32 = 2000;
/// How long after the last completion a duplicate is looked for. One would come right behind it.
const DUPLICATE_MICROS: u32 = 250;

/// Why a script ends early.
enum ScriptError {
    /// The driver broke the rule that is in [`Executor::violation`].
    Violation,
    /// The script could not go on, which says nothing about the driver.
    Failed(Error),
}

impl From<Error> for ScriptError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Makes a violation of the failure of a verb that must not fail.
fn must_succeed<T>(verb: &'static str, result: Result<T>) -> Result<T, Violation> {
    result.map_err(|error| Rule::VerbFailed(verb, error).into())
}

/// Executes scripts. It allocates only when it is created, so no trial is charged for its memory.
pub(super) struct Executor {
    model: Model,
    /// A copy of the arena, to compare with the model.
    memory: KVVec<u8>,
    /// How long to wait for a completion or an event that is due, in nanoseconds.
    pub(super) timeout: u64,
    /// The first rule that the driver broke in the latest script. If it were returned, each frame
    /// under a verb would hold several copies.
    pub(super) violation: Option<Violation>,
}

impl Executor {
    #[inline(never)]
    pub(super) fn new() -> Result<KBox<Self>> {
        let executor = Self {
            model: Model::new()?,
            memory: KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?,
            timeout: 0,
            violation: None,
        };
        Ok(KBox::new(executor, GFP_KERNEL)?)
    }

    /// Executes those of `steps` that `chosen` has a bit for, and then flushes both QPs.
    ///
    /// Returns the steps that were executed, a bit for each.
    #[inline(never)]
    pub(super) fn execute(
        &mut self,
        worker: &Worker<'_>,
        pair: &mut Pair<'_>,
        setup: PairSetup,
        steps: &[Step],
        chosen: u64,
    ) -> Result<u64> {
        self.violation = None;
        let initial_memory = self.model.begin(pair.profile(), setup);
        pair.arena().write(initial_memory)?;
        let mut executed = 0;
        match self.execute_steps(worker, pair, steps, chosen, &mut executed) {
            Ok(()) | Err(ScriptError::Violation) => Ok(executed),
            Err(ScriptError::Failed(error)) => Err(error),
        }
    }

    /// Ends the script if `result` is a violation.
    fn require<T>(&mut self, result: Result<T, Violation>) -> Result<T, ScriptError> {
        result.map_err(|violation| {
            self.violation = Some(violation);
            ScriptError::Violation
        })
    }

    fn execute_steps(
        &mut self,
        worker: &Worker<'_>,
        pair: &mut Pair<'_>,
        steps: &[Step],
        chosen: u64,
        executed: &mut u64,
    ) -> Result<(), ScriptError> {
        for (step, index) in steps.iter().zip(0..u64::BITS) {
            let bit = 1 << index;
            if chosen & bit == 0 {
                continue;
            }
            if let Some(quirk) = self.model.quirk_for(*step) {
                worker.job().port()?.device().apply_quirk(quirk);
            }
            // The model leaves out a step whose result it could not predict.
            if !self.model.can_predict(step) {
                continue;
            }
            *executed |= bit;
            if *step == Step::Destroy {
                return Ok(());
            }
            self.execute_step(worker, pair, step)?;
        }

        // Flushing makes a completion due for every request that is left.
        const FLUSH: [Step; 3] = [
            Step::Wait,
            Step::Modify(End::A, QpState::Error),
            Step::Modify(End::B, QpState::Error),
        ];
        for step in &FLUSH {
            self.execute_step(worker, pair, step)?;
        }
        sys::sleep_micros(DUPLICATE_MICROS);
        self.settle(worker, pair)
    }

    fn post(
        &mut self,
        pair: &mut Pair<'_>,
        end: End,
        requests: &[WrSpec],
    ) -> Result<(), ScriptError> {
        let is_mr_invalid = requests
            .iter()
            .all(|request| self.model.is_unregistered(request.region));
        let posted = pair.post(end, self.model.next_id(), requests, is_mr_invalid)?;
        let result = self.model.on_post(end, requests, posted);
        self.require(result)
    }

    #[inline(never)]
    fn drain(
        &mut self,
        worker: &Worker<'_>,
        pair: &mut Pair<'_>,
        end: End,
    ) -> Result<(), ScriptError> {
        // The core waits without a time limit, so only the watchdog can report a hang.
        worker.destroying(|| pair.drain_qp(end))?;
        let result = self.model.on_drain(end);
        self.require(result)?;
        self.poll(pair)?;
        self.require(self.model.check_drained(end))
    }

    fn execute_step(
        &mut self,
        worker: &Worker<'_>,
        pair: &mut Pair<'_>,
        step: &Step,
    ) -> Result<(), ScriptError> {
        worker.check_stop()?;
        let model = &mut self.model;
        match *step {
            Step::Post(end, request) => self.post(pair, end, &[request])?,
            Step::PostInList(end, request) => self.post(pair, end, &Model::list(request))?,
            Step::Deliver(request) => {
                if let Some(receive) = model.receive_for(&request) {
                    self.post(pair, End::B, &[receive])?;
                }
                // The receive may have been refused, or consumed by an earlier message.
                if self.model.can_predict(&Step::Post(End::A, request)) {
                    self.post(pair, End::A, &[request])?;
                }
            }
            Step::Modify(end, to) => {
                let result = pair.modify(end, model.state(end), to, model.epoch());
                let result = model.on_modify(end, to, result);
                self.require(result)?;
            }
            Step::Drain(end) => self.drain(worker, pair, end)?,
            Step::Arm(end, arming) => {
                self.require(must_succeed(
                    "ib_req_notify_cq",
                    pair.cq(end).arm_for(arming),
                ))?;
                self.model.on_arm(end, arming);
            }
            Step::Rearm(end) => {
                // The CQ is not polled, so the completion is still in it when it is armed.
                self.wait(worker, &mut |executor| {
                    executor.violation = executor.model.missing_event(&pair.event_counts());
                    Ok(())
                })?;
                let missed = self.require(must_succeed("ib_req_notify_cq", pair.cq(end).arm()))?;
                self.model.on_rearm(end, missed);
            }
            Step::Deregister(region) => {
                worker.destroying(|| pair.free(region))?;
                model.on_deregister(region);
            }
            Step::SetSrqLimit(limit) => {
                let result = model.on_srq_limit(limit, pair.srq()?.modify(None, Some(limit)));
                self.require(result)?;
            }
            Step::ResizeSrq(size) => {
                let result = model.on_srq_resize(size, pair.srq()?.modify(Some(size), None));
                self.require(result)?;
            }
            Step::Pipeline | Step::Wait | Step::Destroy => {
                model.set_pipelining(*step == Step::Pipeline)
            }
        }
        if self.model.is_pipelining() {
            return Ok(());
        }
        self.settle(worker, pair)
    }

    /// Calls `poll` until it leaves [`Self::violation`] empty. What is there at the timeout stands.
    fn wait(
        &mut self,
        worker: &Worker<'_>,
        poll: &mut dyn FnMut(&mut Self) -> Result<(), ScriptError>,
    ) -> Result<(), ScriptError> {
        worker.wait_until(self.timeout, PollMode::Backoff, |_| {
            poll(self).map(|()| self.violation.is_none())
        })?;
        match self.violation {
            Some(_) => Err(ScriptError::Violation),
            None => Ok(()),
        }
    }

    /// Gives the model the new completions and events, and notes what is still missing.
    fn poll(&mut self, pair: &mut Pair<'_>) -> Result<(), ScriptError> {
        // The counts are read before the CQs, so that every event has its completion in the model.
        let events = pair.event_counts();
        for &end in End::ALL {
            let drained = pair.drain(end, |completion| self.on_completion(end, completion));
            self.require(must_succeed("ib_poll_cq", drained))??;
        }
        self.note_missing(pair, &events)
    }

    #[inline(never)]
    fn on_completion(&mut self, end: End, completion: &TrialCompletion) -> Result<(), ScriptError> {
        let result = self.model.on_completion(end, completion);
        self.require(result)
    }

    #[inline(never)]
    fn note_missing(&mut self, pair: &Pair<'_>, events: &EventCounts) -> Result<(), ScriptError> {
        let missing = self.find_missing(pair, events);
        self.violation = self.require(missing)?;
        Ok(())
    }

    /// Checks the events and the memory, and returns what is due and has not come.
    fn find_missing(
        &mut self,
        pair: &Pair<'_>,
        events: &EventCounts,
    ) -> Result<Option<Violation>, Violation> {
        let model = &mut self.model;
        model.check_events(events)?;
        let missing = model
            .missing_completion()
            .or_else(|| model.missing_event(events));
        if missing.is_some() || !model.may_have_written() {
            return Ok(missing);
        }

        must_succeed("reading the buffer", pair.arena().read(&mut self.memory))?;
        // A wrong byte is final, unless data may still arrive after the last completion.
        match model.check_memory(&self.memory) {
            Some(violation) if !model.may_write_late() => Err(violation),
            missing => Ok(missing),
        }
    }

    /// Waits for everything that is due, and checks it.
    #[inline(never)]
    fn settle(&mut self, worker: &Worker<'_>, pair: &mut Pair<'_>) -> Result<(), ScriptError> {
        self.wait(worker, &mut |executor| executor.poll(pair))?;
        if self.model.may_be_busy() {
            sys::sleep_micros(SILENT_WORK_MICROS);
            self.wait(worker, &mut |executor| executor.poll(pair))?;
        }
        if End::ALL.iter().any(|&end| self.model.is_state_due(end)) {
            self.wait(worker, &mut |executor| executor.check_states(pair))?;
            self.model.on_states_checked();
        }
        self.model.on_quiescent();
        Ok(())
    }

    /// Like [`Self::poll`], and also notes a QP that an error has left in the wrong state.
    #[inline(never)]
    fn check_states(&mut self, pair: &mut Pair<'_>) -> Result<(), ScriptError> {
        self.poll(pair)?;
        for &end in End::ALL {
            if self.violation.is_none() && self.model.is_state_due(end) {
                let state = self.require(must_succeed("ib_query_qp", pair.state(end)))?;
                self.violation = self.model.wrong_state(end, state);
            }
        }
        Ok(())
    }
}
