// SPDX-License-Identifier: GPL-2.0

//! The keys of `check`.

use super::cases::{Case, Permission};
use crate::{
    cmd::{
        conn_keys::{self, ADDR, GID, PKEY, TCP_PORT},
        cycle::keys::Cycle,
        limits::keys::Limits,
    },
    ib::types::{ConnParams, Object},
    ledger::injection::keys::{Inject, CALL, INJECT, SITE},
    parse::{optional, Args, Key, Members, ValueType},
    run::keys::{COVERAGE, FORCE},
    util::{
        error::{error, DetailedError},
        text::Named,
    },
};
use core::fmt;
use kernel::prelude::*;

const GROUPS: &[(&str, Members)] = &[
    ("traffic", members(Case::TRAFFIC)),
    ("no-memory", members(&[Case::Inject])),
];

const fn members(cases: &[Case]) -> Members {
    assert!(Case::ALL.len() <= Members::MAX);
    match cases {
        [] => Members::NONE,
        [first, rest @ ..] => Members::only(*first as usize).union(members(rest)),
    }
}

const ONLY: Key = Key::new(
    "only",
    ValueType::Set {
        names: Case::NAMES,
        groups: GROUPS,
    },
    "the cases to run; bad stands for every bad-*, and so on",
)
.default(u64::MAX);
const SKIP: Key = Key::new(
    "skip",
    ValueType::Set {
        names: Case::NAMES,
        groups: GROUPS,
    },
    "the cases to leave out; traffic stands for those that need an active port",
)
.default(0);
const TRIAL: Key = Key::number(
    "trial",
    1,
    1 << 24,
    "the one trial of a case to run, as a finding names it; by default all",
);
const STEPS: Key = Key::number(
    "steps",
    0,
    u64::MAX,
    "the steps of that trial to take, a bit for each; by default all",
);
const SEQUENCES: Key =
    Key::number("sequences", 1, 1 << 20, "how many random sequences to try").default(40);

const DURATION: Key = Key::new(
    "duration",
    ValueType::Seconds {
        max: u16::MAX as u64,
    },
    "how long each race-* case runs; by default 1 s, and 20 s with force=1",
);

pub(crate) const KEYS: &[&Key] = &[
    &ONLY, &SKIP, &TRIAL, &STEPS, &SEQUENCES, &DURATION, &COVERAGE, &INJECT, &SITE, &CALL, &FORCE,
    &ADDR, &TCP_PORT, &GID, &PKEY,
];

/// The settings of a `check`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Check {
    only: Members,
    skip: Members,
    /// The one trial to run.
    pub(crate) trial: Option<u32>,
    /// The steps of it to take.
    pub(crate) steps: Option<u64>,
    /// How many random sequences to try.
    pub(crate) sequences: u32,
    /// How many seconds a race runs, or 0 for the default.
    duration: u16,
    /// Whether to record which functions run.
    pub(crate) coverage: bool,
    /// What to fail, if anything.
    pub(crate) inject: Option<Inject>,
    /// Whether harm is allowed.
    pub(crate) force: bool,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
}

impl Check {
    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        let check = Self {
            only: args.set(&ONLY),
            skip: args.set(&SKIP),
            trial: args.given(&TRIAL),
            steps: args.given(&STEPS),
            sequences: args.number(&SEQUENCES),
            duration: args.given(&DURATION).unwrap_or(0),
            coverage: args.flag(&COVERAGE),
            inject: Inject::new(args),
            force: args.flag(&FORCE),
            conn_params: conn_keys::params(args),
        };
        match (check.cases().next(), check.cases().count()) {
            (None, _) => Err(error!(EINVAL, "only= and skip= leave no case to run")),
            (_, 2..) if check.trial.is_some() => {
                Err(error!(EINVAL, "trial= needs only= to name one case"))
            }
            (Some(case), _)
                if check.trial.is_some()
                    && (case.other_command().is_some() || case == Case::Inject) =>
            {
                Err(error!(EINVAL, "{case} has no trials"))
            }
            _ if check.steps.is_some() && check.trial.is_none() => {
                Err(error!(EINVAL, "steps= needs trial="))
            }
            _ => Ok(check),
        }
    }

    /// Returns the cases that the report is to list.
    pub(crate) fn cases(&self) -> impl Iterator<Item = Case> + Clone {
        let Self { only, skip, .. } = *self;
        Case::ALL
            .iter()
            .copied()
            .filter(move |&case| only.has(case as usize) && !skip.has(case as usize))
    }

    /// Returns each case that is run, with what is injected into it.
    ///
    /// The group `inject` stands for a further run of each case that takes injection.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (Case, Option<Inject>)> + '_ {
        self.cases().flat_map(move |listed| {
            let is_group = listed == Case::Inject && self.force;
            let inject = self.inject.or(is_group.then(Inject::default));
            let is_run = move |case: Case| {
                if !is_group {
                    return case == listed;
                }
                let is_injected_already = self.inject.is_some() && self.lists(case);
                case.takes_injection() && !self.skip.has(case as usize) && !is_injected_already
            };
            let cases = Case::ALL.iter().filter(move |&&case| is_run(case));
            cases.map(move |&case| (case, inject))
        })
    }

    /// Tells whether `case` is among [`Self::cases`].
    pub(crate) fn lists(&self, case: Case) -> bool {
        self.cases().any(|listed| listed == case)
    }

    /// Says why `case` is not run, if it runs only on request and was not named.
    pub(crate) fn skip_reason(&self, case: Case) -> Option<&'static str> {
        match case.permission() {
            Permission::OnRequest(reason) if self.only == Members::ALL => Some(reason),
            _ => None,
        }
    }

    /// Returns how many seconds a race runs.
    pub(crate) fn race_seconds(&self) -> u64 {
        match self.duration {
            0 if self.force => 20,
            0 => 1,
            seconds => seconds.into(),
        }
    }

    /// Returns the command that runs just `case`, with these failures.
    pub(crate) fn of(self, case: Case, inject: Option<Inject>) -> Self {
        Self {
            inject,
            only: Members::only(case as usize),
            skip: Members::NONE,
            ..self
        }
    }

    /// Returns a `cycle` with its default sizes.
    pub(crate) fn cycle(&self, object: Object) -> Result<Cycle, DetailedError> {
        Ok(Cycle {
            object,
            conn_params: ConnParams {
                gid: None,
                pkey: None,
                ..self.conn_params
            },
            inject: self.inject,
            force: self.inject.is_some(),
            ..Cycle::new(&Args::default())?
        })
    }

    /// Returns a plain `limits`.
    pub(crate) fn limits() -> Result<Limits, DetailedError> {
        Limits::new(&Args::default())
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "check only={}", ONLY.value_type.show_set(self.only))?;
        optional(
            f,
            &SKIP,
            (self.skip != Members::NONE).then(|| SKIP.value_type.show_set(self.skip)),
        )?;
        optional(f, &TRIAL, self.trial)?;
        if let Some(steps) = self.steps {
            write!(f, " steps={steps:#x}")?;
        }
        let is_usual = Some(self.sequences.into()) == SEQUENCES.default;
        optional(f, &SEQUENCES, (!is_usual).then_some(self.sequences))?;
        optional(f, &DURATION, (self.duration > 0).then_some(self.duration))?;
        optional(f, &COVERAGE, self.coverage.then_some(1))?;
        self.inject.map_or(Ok(()), |inject| inject.fmt(f))?;
        optional(f, &FORCE, self.force.then_some(1))?;
        optional(f, &ADDR, self.conn_params.addr)?;
        conn_keys::write_indices(f, &self.conn_params)?;
        optional(
            f,
            &TCP_PORT,
            Some(self.conn_params.tcp_port).filter(|&port| port != 0),
        )
    }
}
