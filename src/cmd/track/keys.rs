// SPDX-License-Identifier: GPL-2.0

//! The keys and settings of `track`.

use crate::{
    ledger::injection::keys::{Inject, CALL, INJECT, SITE},
    parse::{optional, Args, Key, ValueType},
    run::keys::{COVERAGE, FORCE},
    util::{name::DeviceName, text::named},
};
use core::fmt;

named! {
    /// What ends a track, besides its timeout.
    Until {
        /// Only `stop` or a signal.
        Stop = "stop",
        /// Also the mark that settles the verdict.
        Verdict = "verdict",
    }
}

const MODULE: Key = Key::new(
    "module",
    ValueType::Modules,
    "further modules to follow, besides the RDMA core and those that use it",
)
.aliases(&["modules"]);
const INTERVAL: Key = Key::new(
    "interval",
    ValueType::Seconds { max: 86_400 },
    "the time between readings, for as long as nobody marks",
)
.default(10);
const UNTIL: Key = Key::choice::<Until>(
    "until",
    "what ends the track; with verdict, so does the mark that settles it",
);
const ROUNDS: Key = Key::number(
    "rounds",
    1,
    1 << 32,
    "the fewest marks after which a pass is settled; more find a rarer leak",
);
const PID: Key = Key::new(
    "pid",
    ValueType::NumberOrAll { max: 1 << 22 },
    "fail only this process and its descendants, or all consumers; by default the writer's job",
);

/// The key of `mark`.
pub(crate) const FAILED: Key = Key::flag(
    "failed",
    "the repetition went wrong, which under inject=1 it may only if a failure was injected",
);

pub(crate) const KEYS: &[&Key] = &[
    &MODULE, &INTERVAL, &UNTIL, &ROUNDS, &COVERAGE, &INJECT, &SITE, &CALL, &PID, &FORCE,
];

/// The settings of a `track`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Track {
    /// The further modules, with commas between them.
    modules: Option<DeviceName>,
    /// The time between readings without marks, in seconds.
    pub(crate) interval: u64,
    /// What ends it.
    pub(crate) until: Until,
    /// The fewest marks of a pass.
    pub(crate) rounds: Option<u64>,
    /// Whether to record which functions run.
    pub(crate) coverage: bool,
    /// What to fail, if anything.
    pub(crate) inject: Option<Inject>,
    /// The process whose work is failed, or [`Self::EVERY_CONSUMER`].
    pub(crate) pid: Option<u32>,
    /// Whether harm is allowed.
    pub(crate) force: bool,
}

impl Track {
    /// What `pid=all` is held as.
    pub(crate) const EVERY_CONSUMER: u32 = 0;

    pub(crate) fn new(args: &Args) -> Self {
        Self {
            modules: args.name(&MODULE),
            interval: args.number(&INTERVAL),
            until: args.choice(&UNTIL),
            rounds: args.given(&ROUNDS),
            coverage: args.flag(&COVERAGE),
            inject: Inject::new(args),
            pid: args.given(&PID),
            force: args.flag(&FORCE),
        }
    }

    /// Returns the same track with other failures.
    pub(crate) fn with_inject(&self, inject: Inject) -> Self {
        Self {
            inject: Some(inject),
            ..*self
        }
    }

    /// Returns the names of the further modules.
    pub(crate) fn modules(&self) -> impl Iterator<Item = &str> {
        let list = self.modules.as_ref().and_then(DeviceName::as_str);
        list.into_iter().flat_map(|list| list.split(','))
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "track interval={} until={}", self.interval, self.until)?;
        optional(f, &MODULE, self.modules)?;
        optional(f, &ROUNDS, self.rounds)?;
        optional(f, &COVERAGE, self.coverage.then_some(1))?;
        self.inject.map_or(Ok(()), |inject| inject.fmt(f))?;
        match self.pid {
            Some(Self::EVERY_CONSUMER) => optional(f, &PID, Some("all")),
            pid => optional(f, &PID, pid),
        }?;
        optional(f, &FORCE, self.force.then_some(1))
    }
}
