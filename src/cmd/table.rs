// SPDX-License-Identifier: GPL-2.0

//! The command language: text to typed commands, from one table that also yields the help.

use super::{
    check,
    check::keys::Check,
    cycle,
    cycle::keys::Cycle,
    limits,
    limits::keys::Limits,
    overrun,
    overrun::keys::Overrun,
    traffic,
    traffic::keys::{Exchange, Serve},
};
use crate::{
    parse::{Args, Key},
    run::{self, keys::Common},
    util::error::DetailedError,
};
use kernel::prelude::*;

/// One checked line of input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every line is a run")]
pub(crate) enum Command {
    /// Put a device to work.
    Run(Common, Work),
    /// List the devices.
    Devices,
    /// List the commands.
    Help,
    /// End the current run.
    Stop,
}

/// What a run does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    /// Create and destroy objects.
    Cycle(Cycle),
    /// Run every case that is safe.
    Check(Check),
    /// Find what a device grants.
    Limits(Limits),
    /// Observe other consumers.
    Watch,
    /// Overfill a CQ.
    Overrun(Overrun),
    /// Exchange messages with a peer.
    Exchange(Exchange),
    /// Be the peer of other hosts.
    Serve(Serve),
}

/// A row of the command table.
pub(crate) struct Spec {
    /// The name, then any other spellings.
    pub(crate) names: &'static [&'static str],
    pub(crate) help: &'static str,
    pub(crate) keys: &'static [&'static Key],
    pub(crate) build: Build,
}

pub(crate) enum Build {
    /// A command that answers at once.
    Plain(&'static Command),
    /// A command that takes the keys of every run, and its default timeout in seconds.
    Run(fn(&Args<'_>) -> Result<Work, DetailedError>, u64),
}

impl Spec {
    pub(crate) fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }

    pub(crate) fn all_keys(&self) -> impl Iterator<Item = &'static Key> + Clone {
        let shared = match self.build {
            Build::Plain(_) => run::keys::PLAIN_KEYS,
            Build::Run(..) => run::keys::RUN_KEYS,
        };
        [self.keys, shared].into_iter().flatten().copied()
    }
}

pub(crate) const COMMANDS: &[Spec] = &[
    Spec {
        names: &["cycle", "1"],
        help: "create and destroy objects, and report what leaks",
        keys: cycle::keys::KEYS,
        build: Build::Run(|args| Cycle::new(args).map(Work::Cycle), 600),
    },
    Spec {
        names: &["check"],
        help: "run every case that is safe on the device, each under the ledgers",
        keys: check::keys::KEYS,
        build: Build::Run(|args| Check::new(args).map(Work::Check), 600),
    },
    Spec {
        names: &["limits"],
        help: "find the largest sizes that the device grants, or try the sizes given",
        keys: limits::keys::KEYS,
        build: Build::Run(|args| Limits::new(args).map(Work::Limits), 600),
    },
    Spec {
        names: &["watch"],
        help: "list other consumers' CQs, and name the owner of one that overruns",
        keys: &[],
        build: Build::Run(|_| Ok(Work::Watch), 60),
    },
    Spec {
        names: &["pingpong"],
        help: "exchange messages on many RC QPs, and report what is lost or damaged",
        keys: traffic::keys::PINGPONG_KEYS,
        build: Build::Run(|args| Exchange::pingpong(args).map(Work::Exchange), 1800),
    },
    Spec {
        names: &["bw"],
        help: "measure bandwidth by message size",
        keys: traffic::keys::BW_KEYS,
        build: Build::Run(|args| Exchange::bw(args).map(Work::Exchange), 1800),
    },
    Spec {
        names: &["serve"],
        help: "be the peer of another host's pingpong or bw",
        keys: traffic::keys::SERVE_KEYS,
        build: Build::Run(|args| Serve::new(args).map(Work::Serve), 3600),
    },
    Spec {
        names: &["overrun"],
        help: "overfill a CQ on purpose, and check that it is reported and contained",
        keys: overrun::keys::KEYS,
        build: Build::Run(|args| Ok(Work::Overrun(Overrun::new(args))), 300),
    },
    Spec {
        names: &["devices"],
        help: "list devices, their ports and limits, and the ledgers that work on them",
        keys: &[],
        build: Build::Plain(&Command::Devices),
    },
    Spec {
        names: &["help"],
        help: "list commands and keys",
        keys: &[],
        build: Build::Plain(&Command::Help),
    },
    Spec {
        names: &["stop"],
        help: "end the current run, or else the watch",
        keys: &[],
        build: Build::Plain(&Command::Stop),
    },
];
