// SPDX-License-Identifier: GPL-2.0

//! Compares a report with a saved one.
//!
//! Doubt counts against the driver both ways: a finding is new unless the baseline clearly has it,
//! and one of the baseline is fixed only if the work that found it was done again.

mod identity;

use crate::report::{Finding, Report, Run, Verdict};
use identity::Identity;
use serde::Serialize;
use serde_json::Value;
use std::collections::BTreeSet;

/// Keys that change how a run is reported or where it takes place, and not what it does.
const INCIDENTAL_KEYS: [&str; 4] = ["dev", "format", "mem", "timeout"];

/// What a comparison adds to a report, beside the `known` of each finding.
#[derive(Serialize)]
pub struct Comparison {
    /// The verdict once the known findings are set aside.
    pub verdict: Verdict,
    pub new: usize,
    pub known: usize,
    /// The baseline's findings that a like run no longer has.
    pub fixed: Vec<Finding>,
    /// Those that were not seen, but not looked for to the end either.
    pub unchecked: Vec<Finding>,
    /// The runs that took place in the baseline, and were skipped this time.
    pub newly_skipped: Vec<String>,
}

/// Returns `line` with the seed of `baseline`, if it repeats that report's command and has no seed
/// of its own. Other random sequences can find old faults of which the baseline knows nothing.
pub fn with_seed(line: &str, baseline: &Report) -> String {
    let command_name = line.split(' ').next().unwrap_or_default();
    let random = baseline.runs.iter().find(|run| is_random(&run.name));
    let seed = random
        .filter(|run| run.command_name() == command_name)
        .and_then(|run| run.command.split(' ').find(|word| is_seed(word)));
    match seed {
        Some(seed) if !line.to_ascii_lowercase().contains("seed") && !line.contains(';') => {
            format!("{line} {seed}")
        }
        _ => line.to_owned(),
    }
}

/// Marks each finding of `report` as known or new, and adds the [`Comparison`].
pub fn compare(report: &mut Report, baseline: &Report) {
    let pair = Pair::new(report, baseline);
    let (new, old) = (Identity::all(report), Identity::all(baseline));
    let known = pair.known(&new, &old);

    let (mut fixed, mut unchecked) = (Vec::new(), Vec::new());
    for (index, then) in old.iter().enumerate() {
        if known.baseline.contains(&index) {
            continue;
        }
        // A leak that has grown or has moved to another case is not fixed, and a new fault in the
        // same case can end a trial before it comes to the old one.
        let may_remain = new.iter().enumerate().any(|(index, now)| {
            let may_mask = now.case() == then.case() && !known.report.contains(&index);
            pair.shares_device(now, then) && (may_mask || now.resembles(then))
        });
        if !may_remain && pair.was_rechecked(then) {
            fixed.push(then.finding.clone());
        } else {
            unchecked.push(then.finding.clone());
        }
    }
    let newly_skipped = pair.newly_skipped();
    // A new finding fails the report anyway, and is the likely cause of such a skip.
    let are_all_known = known.report.len() == new.len();
    let runs = report.runs.iter();
    let gained: Vec<_> = runs
        .map(|run| are_all_known && pair.has_gained_leak(run))
        .collect();

    for (run, has_gained) in report.runs.iter_mut().zip(gained) {
        run.has_gained_known_leak = has_gained;
    }
    for (index, finding) in report.findings.iter_mut().enumerate() {
        finding.known = Some(known.report.contains(&index));
    }
    report.baseline = Some(Comparison {
        verdict: report.final_verdict(),
        new: report.new_findings().count(),
        known: known.report.len(),
        fixed,
        unchecked,
        newly_skipped,
    });
}

/// The indexes of the findings that both reports have.
#[derive(Default)]
struct Shared {
    report: BTreeSet<usize>,
    baseline: BTreeSet<usize>,
}

struct Pair<'a> {
    report: &'a Report,
    baseline: &'a Report,
    /// The devices that both have.
    shared_places: BTreeSet<Place<'a>>,
}

impl<'a> Pair<'a> {
    fn new(report: &'a Report, baseline: &'a Report) -> Self {
        let places = |report: &'a Report| report.runs.iter().map(place).collect::<BTreeSet<_>>();
        Self {
            report,
            baseline,
            shared_places: &places(report) & &places(baseline),
        }
    }

    fn known(&self, new: &[Identity<'_>], old: &[Identity<'_>]) -> Shared {
        let mut shared = Shared::default();
        let mut pairs = Vec::new();
        for now in new.iter().enumerate() {
            let on_device = |(_, then): &(usize, &Identity<'_>)| self.shares_device(now.1, then);
            pairs.extend((old.iter().enumerate().filter(on_device)).map(|then| (now, then)));
        }

        // Within a case, a finding of the baseline excuses one finding and no more. The module
        // names a known fault, and that name is lent to a baseline that is too old to have it.
        let mut named_faults = Vec::new();
        for &((index, now), (old_index, then)) in &pairs {
            let is_free = !shared.report.contains(&index) && !shared.baseline.contains(&old_index);
            if is_free && now.case() == then.case() && now.is_same(then) {
                shared.report.insert(index);
                shared.baseline.insert(old_index);
                named_faults.extend(now.known_fault().map(|fault| (old_index, fault)));
            }
        }

        // The seed decides which faults the random case comes upon, and races in the driver decide
        // which of its known faults another case does. But a case that passed must still pass.
        for &((index, now), (old_index, then)) in &pairs {
            let is_named = now.known_fault().is_some_and(|fault| {
                then.known_fault() == Some(fault) || named_faults.contains(&(old_index, fault))
            });
            let is_known = if now.is_random() {
                is_named || now.is_same_breach(then)
            } else {
                let has_failed =
                    |old: &Identity<'_>| old.case() == now.case() && self.shares_device(now, old);
                is_named && old.iter().any(has_failed)
            };
            if is_known {
                shared.report.insert(index);
                shared.baseline.insert(old_index);
            }
        }
        shared
    }

    fn shares_device(&self, now: &Identity<'_>, then: &Identity<'_>) -> bool {
        (now.run.zip(then.run)).is_some_and(|(now, then)| self.is_same_device(now, then))
    }

    /// Tells whether two runs are on one device. It may have another name or host, so long as it
    /// has the same driver and each report knows only one of the two.
    fn is_same_device(&self, now: &Run, then: &Run) -> bool {
        let drivers = (now.device_fact("driver")).zip(then.device_fact("driver"));
        if drivers.is_some_and(|(now, then)| now != then) {
            return false;
        }
        let is_shared = |run| self.shared_places.contains(&place(run));
        place(now) == place(then) || drivers.is_some() && !is_shared(now) && !is_shared(then)
    }

    /// Returns this report's runs of the same case as `then`, on the same device.
    fn successors<'b>(&'b self, then: &'b Run) -> impl Iterator<Item = &'b Run> + use<'a, 'b> {
        let runs = self.report.runs.iter();
        runs.filter(|now| case(&now.name) == case(&then.name) && self.is_same_device(now, then))
    }

    /// Tells whether the run that found `then` was repeated, and would have found it again.
    fn was_rechecked(&self, then: &Identity<'_>) -> bool {
        let repeats = |now: &Run, then_run: &Run| {
            // A failed run stops at its first leak, but goes through all of its trials.
            let has_ended = now.verdict == Verdict::Pass
                || now.verdict == Verdict::Fail
                    && then.is_breach()
                    && now.why_incomplete().is_none();
            has_ended
                && settings(now) == settings(then_run)
                && now.argv() == then_run.argv()
                && ledgers(now).is_superset(&ledgers(then_run))
        };
        // The finding may be from any of the runs that have its run's name.
        let mut origins = (self.baseline.runs.iter()).filter(|run| then.finding.is_from(run));
        then.run.is_some() && origins.all(|run| self.successors(run).any(|now| repeats(now, run)))
    }

    /// Tells whether `now` passed in the baseline, and was skipped for another case's leak. The
    /// module reports a call site once, so a second leak there shows in no other way.
    fn has_gained_leak(&self, now: &Run) -> bool {
        let passed = |then: &Run| {
            then.verdict == Verdict::Pass
                && case(&then.name) == case(&now.name)
                && self.is_same_device(now, then)
        };
        now.leak_reported_in().is_some() && self.baseline.runs.iter().any(passed)
    }

    fn newly_skipped(&self) -> Vec<String> {
        let ran = (self.baseline.runs.iter()).filter(|run| run.verdict != Verdict::Skip);
        let successors = ran.flat_map(|then| self.successors(then));
        let skipped = successors.filter(|now| now.verdict == Verdict::Skip);
        skipped.map(Run::title).collect()
    }
}

/// Splits the name of a run into what was run and the device.
fn split_name(name: &str) -> (&str, &str) {
    name.split_once(" on ").unwrap_or((name, ""))
}

fn case(name: &str) -> &str {
    split_name(name).0
}

/// The host, if a report has several, and the name of a device.
type Place<'a> = (Option<&'a str>, &'a str);

fn place(run: &Run) -> Place<'_> {
    (run.node.as_deref(), split_name(&run.name).1)
}

/// Tells whether the seed decides what the run of this name tries.
fn is_random(name: &str) -> bool {
    case(name) == "check random"
}

fn is_seed(word: &str) -> bool {
    let number = word.strip_prefix("seed=");
    number.is_some_and(|number| number.parse::<u64>().is_ok())
}

/// Returns the words of a run's command that decide what it can find.
fn settings(run: &Run) -> BTreeSet<&str> {
    let matters = |word: &&str| match word.split_once('=') {
        Some(("seed", _)) => is_random(&run.name),
        Some((key, _)) => !INCIDENTAL_KEYS.contains(&key),
        None => true,
    };
    run.command.split(' ').filter(matters).collect()
}

/// Returns the ledgers that a run kept.
fn ledgers(run: &Run) -> BTreeSet<&str> {
    let all = run.facts.get("ledgers").and_then(Value::as_object);
    let kept = all
        .into_iter()
        .flatten()
        .filter(|(_, state)| *state == "on");
    kept.map(|(name, _)| name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_check_repeats_the_seed_unless_it_has_one() {
        let run =
            json!({"name": "check random on a", "command": "check seed=7", "verdict": "pass"});
        let baseline = json!({"version": 1, "verdict": "pass", "findings": [], "runs": [run]});
        let baseline = Report::from_value(baseline).unwrap();
        assert_eq!(with_seed("check dev=a", &baseline), "check dev=a seed=7");
        for line in ["check SEED=8", "devices", "check ; devices"] {
            assert_eq!(with_seed(line, &baseline), line);
        }
    }
}
