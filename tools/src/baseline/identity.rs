// SPDX-License-Identifier: GPL-2.0

//! When two findings are of one fault.
//!
//! Fields decide where a finding has them. Offsets, QP numbers, counts and times never do.

use crate::{
    report::{Finding, Report, Run},
    source::{owner, Frame},
};
use serde_json::Value;
use std::collections::BTreeSet;

/// Any one of these says which fault of its kind a finding is.
const NAMING_KEYS: &[&str] = &[
    "cause",
    "counter",
    "errno",
    "fault",
    "field",
    "firmware_command",
    "function",
    "owner",
    "ran_out",
    "rule",
    "taint",
];

/// These only tell apart findings that are otherwise alike.
const QUALIFYING_KEYS: &[&str] = &[
    "advertised",
    "allocator",
    "answer",
    "buffer",
    "destroy",
    "event",
    "known_fault",
    "object",
    "oops",
    "opcode",
    "status",
    "transition",
    "verb",
    "with",
];

/// What a leak loses for each object.
const RATE_KEYS: &[&str] = &["allocations_per_object", "bytes_per_object", "per_object"];
/// The same for each repetition of a track. A rate for each hour follows the load.
const TRACK_RATE_KEYS: &[&str] = &["bytes_per_round", "per_repetition", "per_round"];

/// A leak whose rate has grown by this factor has a second leak beside it.
const GROWTH: f64 = 1.5;

/// A finding in its context.
pub struct Identity<'a> {
    pub finding: &'a Finding,
    pub run: Option<&'a Run>,
    predates_0_3: bool,
}

impl<'a> Identity<'a> {
    /// Returns one for each finding of `report`, in order.
    pub fn all(report: &'a Report) -> Vec<Self> {
        let identify = |finding: &'a Finding| Self {
            finding,
            run: report.runs.iter().find(|run| finding.is_from(run)),
            predates_0_3: report.predates_0_3(),
        };
        report.findings.iter().map(identify).collect()
    }

    /// Returns the name of its run without the device.
    pub fn case(&self) -> &str {
        super::case(&self.finding.run)
    }

    pub fn is_random(&self) -> bool {
        super::is_random(&self.finding.run)
    }

    pub fn known_fault(&self) -> Option<&'a str> {
        self.finding.fact("known_fault")?.as_str()
    }

    /// Tells whether it is a rule that one trial saw broken. A leak may name a trial too.
    pub fn is_breach(&self) -> bool {
        let has = |key| self.finding.fact(key).is_some();
        has("trial") && !has("function") && !has("counter")
    }

    /// Tells whether this is `then` again, and no worse. Both are of one case.
    pub fn is_same(&self, then: &Self) -> bool {
        if !self.agrees_with(then) || self.is_worse_than(then) {
            return false;
        }
        // Another seed, or another release of the module, numbers the trials anew.
        let has_same_words = self.finding.summary == then.finding.summary;
        let is_renumbered = self.is_random() || self.is_breach() && has_same_words;
        let is_same_trial = self.agrees_on(then, "trial");
        if self.is_named_like(then) || self.gist() == then.gist() {
            return is_same_trial || is_renumbered;
        }
        let is_same_work = !self.is_random() || self.seed() == then.seed();
        is_same_trial && is_same_work && self.is_reworded(then)
    }

    /// Tells whether both are one rule, broken in the same way by whatever trial.
    pub fn is_same_breach(&self, then: &Self) -> bool {
        let is_alike = self.is_named_like(then) || self.gist() == then.gist();
        self.is_breach() && then.is_breach() && self.agrees_with(then) && is_alike
    }

    /// Tells whether this could be `then` in another case, trial or amount.
    pub fn resembles(&self, then: &Self) -> bool {
        let is_alike = self.is_named_like(then) || self.gist() == then.gist();
        let is_in_same_trial = self.case() == then.case() && self.agrees_on(then, "trial");
        self.agrees_with(then) && (is_alike || is_in_same_trial)
    }

    /// Tells whether no field that both have sets them apart.
    fn agrees_with(&self, then: &Self) -> bool {
        let mut keys = NAMING_KEYS.iter().chain(QUALIFYING_KEYS);
        // The module would have recognised a known fault again.
        let has_lost_its_name = then.known_fault().is_some() && self.known_fault().is_none();
        // A stall says what was lost, and a leak how many.
        let is_count = self.finding.fact("lost").is_some_and(Value::is_number);
        self.finding.kind == then.finding.kind
            && (is_count || self.agrees_on(then, "lost"))
            && keys.all(|key| self.agrees_on(then, key))
            && self.functions() == then.functions()
            && !has_lost_its_name
    }

    fn agrees_on(&self, then: &Self, key: &str) -> bool {
        let both = self.finding.fact(key).zip(then.finding.fact(key));
        both.is_none_or(|(now, then)| now == then)
    }

    /// Tells whether both say what the fault is without their summaries.
    fn is_named_like(&self, then: &Self) -> bool {
        let has = |finding: &Finding, key| {
            // All that a peer reports has this one name.
            finding.fact(key).is_some_and(|value| value != "reported")
        };
        let mut keys = NAMING_KEYS.iter();
        keys.any(|key| has(self.finding, key) && has(then.finding, key))
            || !self.functions().is_empty()
    }

    /// Returns the functions that place a warning or a stall. The rest of a stack varies from run
    /// to run, and with what the compiler inlines.
    fn functions(&self) -> Vec<String> {
        let stack = &self.finding.stack;
        let indexes = match self.finding.kind.as_str() {
            "kernel-warning" => vec![0, owner(stack)],
            "stall" => vec![owner(stack)],
            _ => Vec::new(),
        };
        let frames = indexes.into_iter().filter_map(|index| stack.get(index));
        let frames = frames.filter_map(|text| Frame::parse(text));
        frames.map(|frame| frame.function().to_owned()).collect()
    }

    /// Tells whether a second fault may be hiding in this finding.
    fn is_worse_than(&self, then: &Self) -> bool {
        let both = |key: &str| self.finding.fact(key).zip(then.finding.fact(key));
        let numbers = |key: &str| both(key).and_then(|(now, then)| now.as_f64().zip(then.as_f64()));

        // The rate of a table of trials depends on which of them were repeated.
        let has_trials = self.run.is_some_and(|run| run.facts.contains_key("trials"));
        let is_track = self.run.is_some_and(Run::is_track);
        let keys = if is_track { TRACK_RATE_KEYS } else { RATE_KEYS };
        let mut rates = keys.iter().filter_map(|key| numbers(key));
        let has_grown = !has_trials && rates.any(|(now, then)| now >= then * GROWTH && now > 0.0);

        let sizes = both("allocation_sizes");
        let sizes = sizes.and_then(|(now, then)| now.as_array().zip(then.as_array()));
        let has_more_sizes = sizes.is_some_and(|(now, then)| now.len() > then.len());

        // What is granted for want of memory varies.
        let cause = self.finding.fact("cause");
        let is_fixed_limit = cause.is_none_or(|cause| cause == "size-limit");
        let grants_less =
            is_fixed_limit && numbers("largest").is_some_and(|(now, then)| now < then);
        has_grown || has_more_sizes || grants_less
    }

    /// Tells whether this could be `then` in the words of another release: it has the same
    /// opcodes, errnos and events in its summary, and the same figures that are zero.
    fn is_reworded(&self, then: &Self) -> bool {
        let is_zero = |value: &Value| value.as_f64() == Some(0.0);
        let has_like_facts = then.finding.facts.iter().all(|(key, old)| {
            let new = self.finding.facts.get(key);
            new.is_some_and(|new| is_zero(new) == is_zero(old))
        });
        // The name of a known fault vouches for the words, so they may have changed entirely.
        let has_like_words = self.known_fault().is_some() || self.constants() == then.constants();
        self.predates_0_3 != then.predates_0_3 && has_like_facts && has_like_words
    }

    /// Returns the words of the summary that have no digit.
    fn gist(&self) -> Vec<&str> {
        let has_digit = |word: &&str| word.contains(|c: char| c.is_ascii_digit());
        self.words().filter(|word| !has_digit(word)).collect()
    }

    /// Returns the words of the summary that are constants, such as `ENOMEM`.
    fn constants(&self) -> BTreeSet<&str> {
        let is_constant = |word: &&str| {
            word.len() > 3 && word.chars().all(|c| c.is_ascii_uppercase() || c == '_')
        };
        self.words().filter(is_constant).collect()
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
        let words = self.finding.summary.split(is_separator);
        words.filter(|word| !word.is_empty())
    }

    fn seed(&self) -> Option<&str> {
        let mut words = self.finding.command.split(' ');
        words.find(|word| super::is_seed(word))
    }
}
