// SPDX-License-Identifier: GPL-2.0

//! The group `user` of `check`: what the child process of the program does.
//!
//! Traffic is judged by the module's model of the verbs, which is built from the module's sources.

// The kernel's build lints these files, by its own rules and with all their callers in sight.
#[allow(unused, clippy::all, clippy::restriction)]
#[path = "../../../src"]
mod pure {
    pub(crate) mod drivers;
    pub(crate) mod report;
    pub(crate) mod util;

    pub(crate) mod ib {
        pub(crate) mod allocator;
        pub(crate) mod types;
        pub(crate) use crate::stand_ins::Device;
    }
    pub(crate) mod sys {
        pub(crate) mod layout;

        use crate::stand_ins as driver;
        pub(crate) use kernel::error::code as compat;

        pub(crate) const MILLISECOND: u64 = 1_000_000;
        pub(crate) const SECOND: u64 = 1000 * MILLISECOND;

        pub(crate) fn flush_rcu() {}
    }
    pub(crate) mod trace {
        mod function;

        pub(crate) use function::{Call, Function};
    }
    pub(crate) mod ledger {
        pub(crate) mod analysis {
            pub(crate) mod shortage;

            /// A process sees no ICM addresses.
            mod drift {
                pub(crate) type DriftSpan = ();
            }
        }
    }
    pub(crate) mod cmd {
        pub(crate) mod admission {
            pub(crate) mod caps;
        }
        pub(crate) mod limits {
            pub(crate) mod sizing;
        }
        pub(crate) mod check {
            pub(crate) mod cases;
            pub(crate) mod contract;
        }
    }
}
use pure::*;

// The table of drivers also describes their internals, which a process does not read.
#[allow(unused)]
#[path = "../../../selftests/host/tests/stand_ins.rs"]
mod stand_ins;

pub mod limits;
pub mod protocol;

// What the cases share.
mod catalog;
mod connection;
mod executor;
mod pair;
mod port;
mod regions;
mod scripts;
mod trials;

// The cases.
mod cm;
mod keys;
mod kill;
mod misuse;
mod objects;
mod replies;
mod traffic;

use port::Port;
use protocol::{Assignment, Event};
use std::{io, panic};
use trials::{send, Failure, Outcome, Trials};

/// Runs the cases that standard input assigns, and writes their [`Event`]s to standard output.
pub fn serve() -> io::Result<()> {
    panic::set_hook(Box::new(|panic| {
        send(&Event::Inconclusive {
            trial: None,
            reason: format!("the process {panic}"),
        });
    }));
    // The cases of one process are all on one device.
    let mut found = None;
    for line in io::stdin().lines() {
        let assignment: Assignment = serde_json::from_str(&line?)?;
        let target = &assignment.target;
        let mut trials = Trials::new(&assignment);
        let device = found.map_or_else(|| port::find_device(&target.device), Ok);
        found = device.as_ref().ok().copied();
        let port = device
            .map_err(Failure::Unsupported)
            .and_then(|device| Port::open(device, target));
        let outcome = port.and_then(|port| run_case(&mut trials, &port));
        trials.finish(outcome);
    }
    Ok(())
}

fn run_case(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    match trials.assignment.case.as_str() {
        "user-objects" => objects::run(trials, port),
        "user-traffic" => traffic::run(trials, port),
        "user-regions" => traffic::regions(trials, port),
        "user-cm" => cm::run(trials, port),
        "user-misuse" => misuse::run(trials, port),
        "user-keys" => keys::run(trials, port),
        "user-replies" => replies::run(trials, port),
        "user-kill" => kill::run(trials, port),
        _ => Err(Failure::Inconclusive(
            "the program is older than the module, and lacks this case".into(),
        )),
    }
}
