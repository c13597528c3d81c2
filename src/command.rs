// SPDX-License-Identifier: GPL-2.0

//! The command language: text to typed commands, from one table that also yields the help.

pub(crate) mod check;
pub(crate) mod common;
pub(crate) mod cycle;
pub(crate) mod exchange;
mod help;
mod input;
mod key;
pub(crate) mod limits;
mod networks;
pub(crate) mod overrun;
mod parse;
mod sizes;

pub(crate) use help::help;
pub(crate) use input::{Input, Script};
pub(crate) use key::Name;
pub(crate) use networks::Networks;
pub(crate) use parse::{parse, requested_format};

use crate::refusal::Refusal;
use check::Check;
use common::Common;
use cycle::Cycle;
use exchange::{Exchange, Serve};
use kernel::prelude::*;
use key::{Args, Key};
use limits::Limits;
use overrun::Overrun;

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
struct Spec {
    /// The name, then any other spellings.
    names: &'static [&'static str],
    help: &'static str,
    keys: &'static [&'static Key],
    build: Build,
}

enum Build {
    /// A command that answers at once.
    Plain(&'static Command),
    /// A command that takes the keys of every run, and its default timeout in seconds.
    Run(fn(&Args<'_>) -> Result<Work, Refusal>, u64),
}

impl Spec {
    fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }

    fn all_keys(&self) -> impl Iterator<Item = &'static Key> + Clone {
        let shared = match self.build {
            Build::Plain(_) => common::PLAIN_KEYS,
            Build::Run(..) => common::RUN_KEYS,
        };
        [self.keys, shared].into_iter().flatten().copied()
    }
}

const COMMANDS: &[Spec] = &[
    Spec {
        names: &["cycle", "1"],
        help: "create and destroy objects, and report what leaks",
        keys: cycle::KEYS,
        build: Build::Run(|args| Cycle::new(args).map(Work::Cycle), 600),
    },
    Spec {
        names: &["check"],
        help: "run every case that is safe on the device, each under the ledgers",
        keys: check::KEYS,
        build: Build::Run(|args| Check::new(args).map(Work::Check), 600),
    },
    Spec {
        names: &["limits"],
        help: "find the largest sizes that the device grants, or try the sizes given",
        keys: limits::KEYS,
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
        keys: exchange::PINGPONG_KEYS,
        build: Build::Run(|args| Exchange::pingpong(args).map(Work::Exchange), 1800),
    },
    Spec {
        names: &["bw"],
        help: "measure bandwidth by message size",
        keys: exchange::BW_KEYS,
        build: Build::Run(|args| Exchange::bw(args).map(Work::Exchange), 1800),
    },
    Spec {
        names: &["serve"],
        help: "be the peer of another host's pingpong or bw",
        keys: exchange::SERVE_KEYS,
        build: Build::Run(|args| Serve::new(args).map(Work::Serve), 3600),
    },
    Spec {
        names: &["overrun"],
        help: "overfill a CQ on purpose, and check that it is reported and contained",
        keys: overrun::KEYS,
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
