// SPDX-License-Identifier: GPL-2.0

//! Injects the failures that [`super::injection`] chooses, into the work that a [`Scope`] covers.

mod probe;

use super::{
    injection::{keys::Inject, FailedSites, Injection, Site},
    scope::QueuedWork,
    Scope,
};
use crate::{
    drivers::Internals,
    report::Run,
    sys::{log, Processes},
    trace::{Attached, FailureHooks},
    util::{error::DetailedError, text::errno},
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};
use probe::Probe;

/// What an [`Injector`] is created with.
pub(crate) struct InjectorSetup {
    /// What to fail.
    pub(crate) settings: Inject,
    /// The sites that earlier runs of the same command have failed.
    pub(crate) earlier: FailedSites,
    /// Whether nobody else uses any device, so that a softirq on top of the work is part of it.
    pub(crate) is_alone: bool,
    /// In a track, the processes to fail with what they queue, unless that is every consumer.
    pub(crate) processes: Option<Arc<Processes>>,
    /// Is set by a failure to the time at which the work should give up, and otherwise is 0.
    pub(crate) deadline: Arc<AtomicU64>,
}

/// The hooks and the state of the injection of one run.
pub(crate) struct Injector {
    hooks: FailureHooks<Probe>,
    /// Follows what [`InjectorSetup::processes`] queue.
    queued_work: Option<Attached<QueuedWork>>,
    /// The sites and the failures.
    pub(crate) injection: Injection,
    /// The index of the failure that is armed.
    armed: Option<usize>,
}

impl Injector {
    /// Attaches the hooks, which do nothing yet.
    #[inline(never)]
    pub(crate) fn new(
        scope: &Arc<Scope>,
        setup: InjectorSetup,
    ) -> Result<KBox<Self>, DetailedError> {
        let hooks = Internals::all().filter_map(|internals| internals.icm.as_ref());
        let commands = hooks
            .flat_map(|hooks| [hooks.commands.functions, hooks.polled_commands])
            .flatten()
            .copied();
        let (work, queued_work) = match setup.processes {
            Some(processes) => {
                let work = scope.narrowed_to(processes)?;
                (work.clone(), Some(QueuedWork::attach(work)?))
            }
            None => (scope.clone(), None),
        };
        let injector = Self {
            hooks: FailureHooks::new(
                Probe::new(scope, work, setup.is_alone, setup.deadline)?,
                commands,
            )?,
            queued_work,
            injection: Injection::new(setup.settings, setup.earlier),
            armed: None,
        };
        Ok(KBox::new(injector, GFP_KERNEL)?)
    }

    /// Starts or stops to count the requests.
    pub(crate) fn set_surveying(&self, is_surveying: bool) {
        self.hooks.is_surveying.store(is_surveying, Relaxed);
    }

    /// Takes the requests since the last call as those of `trial`, or with none drops them.
    #[inline(never)]
    pub(crate) fn end_trial(&mut self, trial: Option<u32>) -> Result {
        let scope = &self.hooks.scope;
        let map = &scope.code.map;
        while let Some(raw) = self.hooks.site(self.injection.sites()) {
            let mut symbols = KVVec::new();
            for &frame in raw.frames.iter().take_while(|&&frame| frame != 0) {
                symbols.push(map.symbol(frame)?, GFP_KERNEL)?;
            }
            let is_followed = &|module: &str| map.role_of(module).is_some();
            let is_ours = !scope.is_track();
            let site = Site::new(raw.key, raw.request, symbols, is_followed, is_ours);
            self.injection.add_site(site)?;
        }
        for site in 0..self.injection.sites() {
            let calls = self.hooks.take_calls(site);
            if let Some(trial) = trial {
                self.injection.add_calls(site, trial, calls)?;
            }
        }
        Ok(())
    }

    /// Logs the failure at `index`, so that it is known even if the kernel does not survive it.
    pub(crate) fn log(&self, index: usize, title: &str) -> Result {
        let failures = self.injection.failures();
        let command = &failures.get(index).ok_or(EINVAL)?.command;
        let site = self.injection.describe(index)?;
        log!(pr_info, "{title}: failing the {site}; to repeat: {command}");
        Ok(())
    }

    /// Has the failure at `index` happen once, when the work gets there. The deadline is then
    /// `patience` nanoseconds later.
    pub(crate) fn arm(&mut self, index: usize, patience: u64) -> Result {
        let failure = self.injection.failures().get(index).ok_or(EINVAL)?;
        self.hooks
            .arm(failure.site, failure.call.into(), patience)?;
        self.armed = Some(index);
        Ok(())
    }

    /// Undoes [`Self::arm`], and tells whether the failure has happened.
    pub(crate) fn disarm(&mut self) -> Result<bool> {
        let has_come = self.hooks.disarm();
        let Some(index) = self.armed.take().filter(|_| has_come) else {
            return Ok(false);
        };
        self.injection.count(index).map(|()| true)
    }

    /// Records in `run` what was injected, and which failures led to its findings.
    #[inline(never)]
    pub(crate) fn report(&self, run: &mut Run) -> Result {
        self.injection.blame_all(run)?;
        self.injection.report(run)?;
        if let Some(queued_work) = &self.queued_work {
            queued_work.report_losses(run)?;
        }
        if self.hooks.has_overflowed.load(Relaxed) {
            run.mark_inconclusive("the work has too many sites, so some were not failed")?;
        }
        let is_followed = |module| self.hooks.scope.code.map.role_of(module).is_some();
        match self.hooks.unhooked() {
            Some((function, error)) if is_followed(function.module()) => {
                run.mark_inconclusive(format_args!(
                    "no firmware command was failed, since hooking {} failed with {}",
                    function.name(),
                    errno(error)
                ))
            }
            _ => Ok(()),
        }
    }
}
