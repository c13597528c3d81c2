// SPDX-License-Identifier: GPL-2.0

//! The table of commands, from which both the parser and the help work.

use super::{check, cycle, limits, overrun, track, traffic, watch};
use super::{
    check::keys::Check,
    cycle::keys::Cycle,
    limits::keys::Limits,
    overrun::keys::Overrun,
    track::keys::Track,
    traffic::keys::{Exchange, Serve},
    watch::keys::Watch,
};
use crate::{
    parse::{self, Args, CommandSpec, Key, Script, ValueType},
    report::Format,
    run::keys::{Common, FORMAT, PLAIN_KEYS, RUN_KEYS, TIMEOUT},
    util::error::DetailedError,
};
use kernel::prelude::*;

/// One checked command.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every command is a run")]
pub(crate) enum Command {
    /// Run work on a device.
    Run(Common, Work),
    /// List the devices.
    Devices,
    /// Explain the commands.
    Help(Topic),
    /// Name the release.
    Version,
    /// End a repetition of the work that is tracked.
    Mark {
        /// Whether the workload has failed in it.
        has_failed: bool,
    },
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
    Watch(Watch),
    /// Show the ports, and who holds what.
    Status,
    /// Keep the ledgers over other consumers.
    Track(Track),
    /// Overfill a CQ.
    Overrun(Overrun),
    /// Exchange messages with a peer.
    Exchange(Exchange),
    /// Be the peer of other hosts.
    Serve(Serve),
}

/// What `help` explains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Topic {
    /// Each command in a line, and the keys of every run.
    Overview,
    /// The command of this name, and its keys.
    Command(&'static str),
    /// Every command and key.
    All,
}

const TOPIC: Key = Key::new(
    "command",
    ValueType::Command,
    "the command to explain; the key may be left out",
);

/// A new command is a row here, a variant of [`Work`], and an arm in `cmd::plan`.
pub(crate) static COMMANDS: &[CommandSpec<Command>] = &[
    CommandSpec {
        name: "cycle",
        aliases: &["1"],
        help: "create and destroy objects, and report what leaks",
        keys: cycle::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 600)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Cycle(Cycle::new(args)?),
            ))
        },
    },
    CommandSpec {
        name: "check",
        aliases: &[],
        help: "run every case that is safe on the device",
        keys: check::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 600)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Check(Check::new(args)?),
            ))
        },
    },
    CommandSpec {
        name: "limits",
        aliases: &[],
        help: "find the largest sizes that the device grants, or try the sizes given",
        keys: limits::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 600)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Limits(Limits::new(args)?),
            ))
        },
    },
    CommandSpec {
        name: "status",
        aliases: &[],
        help: "show the health of each port, and who holds what",
        keys: &[],
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 60)),
        build: |args| Ok(Command::Run(Common::new(args), Work::Status)),
    },
    CommandSpec {
        name: "watch",
        aliases: &[],
        help: "explain other consumers' CQ overruns and refused verbs",
        keys: watch::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 60)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Watch(Watch::new(args)),
            ))
        },
    },
    CommandSpec {
        name: "track",
        aliases: &[],
        help: "report what other consumers' work leaks",
        keys: track::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 1_000_000)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Track(Track::new(args)),
            ))
        },
    },
    CommandSpec {
        name: "mark",
        aliases: &[],
        help: "tell the track that its workload has finished one repetition",
        keys: &[&track::keys::FAILED],
        shared_keys: PLAIN_KEYS,
        shared_default: None,
        build: |args| {
            let has_failed = args.flag(&track::keys::FAILED);
            Ok(Command::Mark { has_failed })
        },
    },
    CommandSpec {
        name: "pingpong",
        aliases: &[],
        help: "exchange messages on many RC QPs, and report what is lost or damaged",
        keys: traffic::keys::PINGPONG_KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 1800)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Exchange(Exchange::pingpong(args)?),
            ))
        },
    },
    CommandSpec {
        name: "bw",
        aliases: &[],
        help: "measure bandwidth by message size",
        keys: traffic::keys::BW_KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 1800)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Exchange(Exchange::bw(args)?),
            ))
        },
    },
    CommandSpec {
        name: "serve",
        aliases: &[],
        help: "be the peer of another host's pingpong or bw",
        keys: traffic::keys::SERVE_KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 3600)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Serve(Serve::new(args)?),
            ))
        },
    },
    CommandSpec {
        name: "overrun",
        aliases: &[],
        help: "overfill a CQ on purpose, and check that it is reported and contained",
        keys: overrun::keys::KEYS,
        shared_keys: RUN_KEYS,
        shared_default: Some((&TIMEOUT, 300)),
        build: |args| {
            Ok(Command::Run(
                Common::new(args),
                Work::Overrun(Overrun::new(args)?),
            ))
        },
    },
    CommandSpec {
        name: "devices",
        aliases: &[],
        help: "list devices, their ports and limits, and the usable ledgers",
        keys: &[],
        shared_keys: PLAIN_KEYS,
        shared_default: None,
        build: |_| Ok(Command::Devices),
    },
    CommandSpec {
        name: "stop",
        aliases: &[],
        help: "end the current run, or else the watch or the track",
        keys: &[],
        shared_keys: PLAIN_KEYS,
        shared_default: None,
        build: |_| Ok(Command::Stop),
    },
    CommandSpec {
        name: "version",
        aliases: &[],
        help: "name the release of this module",
        keys: &[],
        shared_keys: PLAIN_KEYS,
        shared_default: None,
        build: |_| Ok(Command::Version),
    },
    CommandSpec {
        name: "help",
        aliases: &["-h"],
        help: "list the commands; help COMMAND lists its keys, help all every key",
        keys: &[&TOPIC],
        shared_keys: PLAIN_KEYS,
        shared_default: None,
        build: |args| topic(args).map(Command::Help),
    },
];

fn topic(args: &Args) -> Result<Topic, DetailedError> {
    Ok(match args.name(&TOPIC) {
        None => Topic::Overview,
        Some(name) if name.is_all() => Topic::All,
        Some(name) => {
            let typed = name.as_str().unwrap_or_default();
            Topic::Command(parse::find_command(COMMANDS, typed)?.name)
        }
    })
}

/// Checks every line of `script`, and returns its commands with their line numbers.
pub(crate) fn parse(script: &Script) -> Result<KVVec<(usize, Command)>, DetailedError> {
    parse::parse(COMMANDS, script)
}

/// Returns the last format that `script` asks for.
///
/// This does not depend on the rest being valid, so that a program gets its errors in JSON too.
pub(crate) fn requested_format(script: &Script) -> Option<Format> {
    parse::last_choice(script, &FORMAT)
}
