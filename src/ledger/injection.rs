// SPDX-License-Identifier: GPL-2.0

//! Chooses the failures to inject, and says which of them led to a finding.
//!
//! The work is first *surveyed*: it runs as it is, and each trial's requests are counted by their
//! [`Site`]. A [`Failure`] is then one call from one site in one trial. Nothing here calls the
//! kernel, which [`super::injector`] does.

pub(crate) mod keys;
mod site;

pub(crate) use site::{Origin, Site};

use crate::{
    drivers::{self, FragilePath},
    report::{record, Finding, Kind, Run, Value},
    util::text::{text, Named, Text},
};
use core::fmt;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use keys::Inject;

/// In how many trials a site of the data path is failed: by the first run that finds it, and by
/// each later one.
const DATA_PATH_TRIALS: usize = 8;
const LATER_DATA_PATH_TRIALS: usize = 2;

/// The sites that the runs of one command have failed. Its clones share the list, and the default
/// one records nothing.
#[derive(Clone, Default)]
pub(crate) struct FailedSites {
    list: Option<Arc<Mutex<KVVec<FailedSite>>>>,
}

struct FailedSite {
    key: u64,
    /// Whether it has led to a finding.
    is_faulty: bool,
}

impl FailedSites {
    /// Creates an empty list.
    pub(crate) fn new() -> Result<Self> {
        let list = Arc::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?;
        Ok(Self { list: Some(list) })
    }

    /// If `site` has been failed, tells whether that led to a finding.
    fn get(&self, site: &Site) -> Option<bool> {
        let list = self.list.as_ref()?.lock();
        let latest = list.iter().rfind(|failed| failed.key == site.key);
        latest.map(|failed| failed.is_faulty)
    }

    fn add(&self, site: &Site, is_faulty: bool) -> Result {
        match &self.list {
            Some(list) if self.get(site) < Some(is_faulty) => {
                let key = site.key;
                Ok(list
                    .lock()
                    .push(FailedSite { key, is_faulty }, GFP_KERNEL)?)
            }
            _ => Ok(()),
        }
    }
}

/// The calls that one trial made from a site.
#[derive(Clone, Copy)]
struct Use {
    trial: u32,
    calls: u16,
}

struct SurveyedSite {
    site: Site,
    uses: KVVec<Use>,
    /// Why it is not failed, if it is the work's.
    spared_by: Option<&'static FragilePath>,
    is_planned: bool,
    is_failed: bool,
}

/// One call from one site in one trial.
pub(crate) struct Failure {
    /// The index of the site.
    pub(crate) site: usize,
    pub(crate) trial: u32,
    /// Which call, from 1.
    pub(crate) call: u16,
    /// The command line that injects only this.
    pub(crate) command: Text,
    /// How often it has been injected.
    pub(crate) injected: u64,
}

/// Returns the command line that runs only a trial, with these settings.
pub(crate) type CommandFor<'a> = dyn Fn(u32, Inject) -> Result<Text> + 'a;

/// The sites and the failures of one run.
pub(crate) struct Injection {
    settings: Inject,
    earlier: FailedSites,
    sites: KVVec<SurveyedSite>,
    failures: KVVec<Failure>,
    /// The failure that is to blame for a warning or a stall.
    latest: Option<usize>,
}

impl Injection {
    /// Creates the state for a run that has not been surveyed.
    pub(crate) fn new(settings: Inject, earlier: FailedSites) -> Self {
        Self {
            settings,
            earlier,
            sites: KVVec::new(),
            failures: KVVec::new(),
            latest: None,
        }
    }

    /// Returns how many sites have been added.
    pub(crate) fn sites(&self) -> usize {
        self.sites.len()
    }

    /// Adds a site, whose index is the number of those before it.
    pub(crate) fn add_site(&mut self, site: Site) -> Result {
        let site = SurveyedSite {
            site,
            uses: KVVec::new(),
            spared_by: None,
            is_planned: false,
            is_failed: false,
        };
        Ok(self.sites.push(site, GFP_KERNEL)?)
    }

    /// Records that `trial` has made so many `calls` from the site at `index`.
    pub(crate) fn add_calls(&mut self, index: usize, trial: u32, calls: u32) -> Result {
        let surveyed = self.sites.get_mut(index).ok_or(EINVAL)?;
        if calls > 0 && surveyed.site.origin == Origin::Work {
            let calls = calls.try_into().unwrap_or(u16::MAX);
            surveyed.uses.push(Use { trial, calls }, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Ends the survey, and chooses the failures.
    ///
    /// With `is_uniform`, the trials were repetitions of the same work.
    pub(crate) fn plan(&mut self, is_uniform: bool, command: &CommandFor<'_>) -> Result {
        for index in 0..self.sites.len() {
            let surveyed = self.sites.get(index).ok_or(EINVAL)?;
            let is_chosen = [0, surveyed.site.id].contains(&self.settings.site);
            // What only one repetition has asked for has been set up, and is not asked for again.
            if !is_chosen || surveyed.uses.len() < 1 + usize::from(is_uniform) {
                continue;
            }
            let spared_by = self.fragile_path(&surveyed.site, |path| path.warns_in.is_none());
            let spared_by = spared_by.filter(|_| !self.settings.ignores_quirks);
            let before = self.failures.len();
            if spared_by.is_none() {
                self.plan_site(index, is_uniform, command)?;
            }
            let surveyed = self.sites.get_mut(index).ok_or(EINVAL)?;
            surveyed.spared_by = spared_by;
            surveyed.is_planned = self.failures.len() > before;
        }
        Ok(())
    }

    fn plan_site(&mut self, index: usize, is_uniform: bool, command: &CommandFor<'_>) -> Result {
        let SurveyedSite { site, uses, .. } = self.sites.get(index).ok_or(EINVAL)?;
        let trials = match (self.earlier.get(site), site.is_data_path() && !is_uniform) {
            (None, false) => 1,
            (None, true) => DATA_PATH_TRIALS,
            (Some(false), true) => LATER_DATA_PATH_TRIALS,
            (Some(_), _) => 0,
        };
        let trials = trials.min(uses.len());
        for sample in 0..trials {
            // The last of each equal share of the trials, since tables begin with the simplest.
            let &Use { trial, calls } = uses
                .get((sample + 1) * uses.len() / trials - 1)
                .ok_or(EINVAL)?;
            // A loop that fails late has more to undo than one that fails at once.
            let last = Some(calls).filter(|&calls| calls > 1 && (site.is_direct() || trials > 1));
            let chosen = match self.settings.call {
                0 => [Some(1), last],
                call => [Some(call), None],
            };
            for call in chosen.into_iter().flatten() {
                let settings = Inject {
                    site: site.id,
                    call,
                    ignores_quirks: true,
                };
                let failure = Failure {
                    site: index,
                    trial,
                    call,
                    command: command(trial, settings)?,
                    injected: 0,
                };
                self.failures.push(failure, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    /// Returns the known fault, of those that `selects` takes, which failing `site` runs into.
    fn fragile_path(
        &self,
        site: &Site,
        selects: impl Fn(&FragilePath) -> bool,
    ) -> Option<&'static FragilePath> {
        let is_used = |function| self.sites.iter().any(|one| one.site.is_under(function));
        drivers::fragile_paths().find(|path| {
            selects(path)
                && path.functions.iter().all(|name| site.is_under(name))
                && path.only_with.is_none_or(is_used)
        })
    }

    /// Returns the failures, in the order in which their sites were first seen.
    pub(crate) fn failures(&self) -> &[Failure] {
        &self.failures
    }

    fn get(&self, index: usize) -> Result<(&Failure, &Site)> {
        let failure = self.failures.get(index).ok_or(EINVAL)?;
        Ok((failure, &self.sites.get(failure.site).ok_or(EINVAL)?.site))
    }

    /// Displays the site of the failure at `index`.
    pub(crate) fn describe(&self, index: usize) -> Result<&impl fmt::Display> {
        Ok(self.get(index)?.1)
    }

    /// Records that the failure at `index` has been injected.
    pub(crate) fn count(&mut self, index: usize) -> Result {
        let failure = self.failures.get_mut(index).ok_or(EINVAL)?;
        let surveyed = self.sites.get_mut(failure.site).ok_or(EINVAL)?;
        self.latest = Some(index);
        failure.injected += 1;
        if !core::mem::replace(&mut surveyed.is_failed, true) {
            self.earlier.add(&surveyed.site, false)?;
        }
        Ok(())
    }

    /// Returns the index of the latest failure that was injected, unless that has been cleared.
    pub(crate) fn latest(&self) -> Option<usize> {
        self.latest
    }

    /// Notes that the work has recovered from the failures so far.
    pub(crate) fn clear_latest(&mut self) {
        self.latest = None;
    }

    /// Returns the finding that the work no longer succeeds, and fails in this way.
    pub(crate) fn later_failure(how: impl fmt::Display) -> Result<Finding> {
        let summary = text!("work that had succeeded now fails each time: {how}")?;
        let finding = Finding::new(Kind::Conformance, summary)?;
        Ok(finding.with_facts(record! { "rule": "no-recovery" }?))
    }

    /// Says in `finding` that the failure at `index` led to it.
    pub(crate) fn blame(&self, index: usize, finding: &mut Finding) -> Result {
        let (failure, site) = self.get(index)?;
        self.earlier.add(site, true)?;
        finding
            .summary
            .push(format_args!(" (after a failed {site})"))?;
        finding.command = Some(Text::of(&failure.command)?);
        let mut facts = site.facts()?;
        facts.set("call", u32::from(failure.call))?;
        finding.facts.set("injected", facts)?;
        // While a leak is measured, each failure stands in for a trial.
        finding.facts.remove("trial");
        let innermost = finding
            .stack
            .first()
            .filter(|_| finding.kind == Kind::KernelWarning);
        let warned_in = innermost.and_then(|frame| frame.split(['+', '.']).next());
        let fits = |path: &FragilePath| path.warns_in.is_none() || path.warns_in == warned_in;
        if let Some(path) = self.fragile_path(site, fits) {
            finding.facts.set("known_fault", path.name)?;
            finding.facts.set("known_cause", path.cause)?;
        }
        Ok(())
    }

    /// Says in each finding of `run` which failure led to it, where that is known.
    pub(crate) fn blame_all(&self, run: &mut Run) -> Result {
        for finding in run.findings_mut() {
            let is_immediate = matches!(
                finding.kind,
                Kind::KernelWarning | Kind::Stall | Kind::Conformance
            );
            let index = match &finding.command {
                Some(command) => self.failures.iter().position(|one| one.command == *command),
                None => self.latest.filter(|_| is_immediate),
            };
            if let Some(index) = index.filter(|_| !finding.facts.has("injected")) {
                self.blame(index, finding)?;
            }
        }
        Ok(())
    }

    /// Tells whether a quirk has kept a site from being failed.
    pub(crate) fn has_spared(&self) -> bool {
        self.sites.iter().any(|site| site.spared_by.is_some())
    }

    /// Tells whether one site was asked for.
    pub(crate) fn is_for_one_site(&self) -> bool {
        self.settings.site != 0
    }

    /// Tells whether the command has failed sites already, and names no call. The sites that are
    /// left for a later run may all be those that fill a cache.
    pub(crate) fn has_only_leftovers(&self) -> bool {
        let earlier = self.earlier.list.as_ref();
        self.settings.call == 0 && earlier.is_some_and(|list| !list.lock().is_empty())
    }

    /// Returns how many failures have been injected, with their repetitions.
    pub(crate) fn injected(&self) -> u64 {
        self.failures.iter().map(|failure| failure.injected).sum()
    }

    /// Records the counts, and lists the sites.
    pub(crate) fn report(&self, run: &mut Run) -> Result {
        let count = |is: fn(&SurveyedSite) -> bool| self.sites.iter().filter(|one| is(one)).count();
        let spared = self.sites.iter().filter_map(|surveyed| {
            let (site, path) = (&surveyed.site, surveyed.spared_by?);
            Some(record! {
                "site": text!("{:#010x}", site.id),
                "function": site.function(),
                "known_fault": path.name,
            })
        });
        let facts = record! {
            "sites": count(|one| one.is_planned),
            "failed_sites": count(|one| one.is_failed),
            "failures": self.injected(),
            "teardown_sites": count(|one| one.site.origin == Origin::Teardown),
            "spared": Value::list(spared),
        };
        run.facts.set("injection", facts)?;

        let sites = self.sites.iter().enumerate();
        let rows = sites.filter(|(_, one)| one.is_planned).map(|(index, one)| {
            let failures = self.failures.iter().filter(|failure| failure.site == index);
            record! {
                "site": text!("{:#010x}", one.site.id),
                "failures": failures.map(|failure| failure.injected).sum::<u64>(),
                "request": one.site.request.name(),
                "function": one.site.function(),
                "under": one.site.outermost(),
            }
        });
        run.facts.set("injection_sites", Value::list(rows))
    }
}
