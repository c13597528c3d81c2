// SPDX-License-Identifier: GPL-2.0

//! The firmware's refusals alone, for a run that does not count ICM pages.
//!
//! The drivers seldom pass a refused destroy on to its caller, so nothing else would show one.

use super::{activity::IcmActivity, findings, IcmProbe};
use crate::{
    drivers::{internals::icm::IcmHooks, Internals},
    ib::Device,
    ledger::{
        account::Account,
        analysis::{shortage::Evidence, Assessment, RunState},
        BoxedLedger, Ledger, RunSummary, Setup,
    },
    report::{record, Run},
    trace::ReturnHooks,
    util::{error::DetailedError, text::text},
};
use kernel::{prelude::*, sync::Mutex};

struct CommandLedger {
    probe: ReturnHooks<IcmProbe>,
    /// The refusals of commands that release nothing, when this interval began.
    before_interval: u64,
    was_disarmed: bool,
    has_failed_destroys: bool,
}

/// Starts to watch the commands, if they are known and the ICM ledger is not to be opened.
pub(in crate::ledger) fn open_instead(
    setup: &Setup<'_>,
    run: &Mutex<Run>,
) -> Result<Option<BoxedLedger>> {
    let device = setup.port.device();
    let is_asked_for = setup.accounts.has(Account::Icm);
    let hooks = Internals::of(device).icm.as_ref();
    let Some(hooks) = hooks.filter(|_| !setup.accounts.is_empty()) else {
        return Ok(None);
    };
    if is_asked_for && (hooks.absent)(device).is_none() {
        return Ok(None);
    }
    let error = match open(hooks, setup) {
        Ok(ledger) => return Ok(Some(ledger)),
        Err(error) => error,
    };
    let message = text!("the firmware's commands were not watched: {error}")?;
    // Leaving `icm` out is the way to run on a kernel that cannot be hooked.
    if is_asked_for {
        run.lock().mark_inconclusive(message)?;
    } else {
        run.lock().note(message)?;
    }
    Ok(None)
}

fn open(hooks: &IcmHooks, setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let activity = IcmActivity::new(hooks, false, setup.scope.clone())?;
    let refusals = CommandLedger {
        probe: IcmProbe::attach(&hooks.commands, activity, setup)?,
        before_interval: 0,
        was_disarmed: false,
        has_failed_destroys: false,
    };
    Ok(KBox::new(refusals, GFP_KERNEL)?)
}

impl CommandLedger {
    fn missed_calls(&self) -> u64 {
        super::missed_calls(&self.probe, self.was_disarmed)
    }
}

impl Ledger<Device> for CommandLedger {
    fn begin_interval(&mut self, _: &Device, _: usize) -> Result {
        self.before_interval = self.probe.activity.totals().refusals;
        Ok(())
    }

    fn add_evidence(&self, evidence: &mut Evidence) {
        let refusals = self.probe.activity.totals().refusals;
        evidence.firmware_refusals = Some(refusals.saturating_sub(self.before_interval));
    }

    fn end_interval(&mut self, device: &Device, _: u64, _: &RunState) -> Result {
        self.was_disarmed |= !self.probe.is_armed();
        self.has_failed_destroys = device.failed_destroys().is_some();
        Ok(())
    }

    fn must_stop(&self, _: u64) -> bool {
        self.missed_calls() > 0
    }

    fn assess(&self, _: &RunState) -> Assessment {
        if self.probe.activity.refused_releases().next().is_some() {
            Assessment::Fail
        } else if self.missed_calls() > 0 {
            Assessment::Inconclusive
        } else {
            Assessment::Pass
        }
    }

    fn report_totals(&self, _: &RunSummary<'_>, run: &mut Run) -> Result {
        let refused = self.probe.activity.refused_commands();
        run.facts
            .set("icm", record! { "refused_commands": refused })?;
        run.note("ICM pages were not counted, but the firmware's commands were watched")
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        findings::report_refusals(&self.probe.activity, self.has_failed_destroys, summary, run)?;
        match self.missed_calls() {
            0 => Ok(()),
            missed => run.mark_inconclusive(format_args!(
                "events were lost: at least {missed} firmware commands were missed"
            )),
        }
    }
}
