// SPDX-License-Identifier: GPL-2.0

//! What the program and its child process tell each other, in JSON.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
};

/// Where a case is to run, and what it may do. The module has chosen all of this.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Target {
    pub device: String,
    pub port: u8,
    /// Its `enum rdma_driver_id`.
    pub driver_id: u32,
    pub is_iwarp: bool,
    /// The GID of the path from the port to itself, if its packets have a GRH.
    pub gid_index: Option<u8>,
    /// The P_Key of that path, if there is a path.
    pub pkey_index: Option<u16>,
    /// An address of the port, with the index of its interface.
    pub address: Option<IpAddr>,
    pub interface: Option<u32>,
    /// Whether the port can send to itself.
    pub is_active: bool,
    /// Whether work that could do harm is allowed.
    pub may_misuse: bool,
    /// Whether the command has `force=1`.
    pub force: bool,
    /// Whether the track injects failures, and so judges every repetition but the first.
    pub injects: bool,
    /// The one trial to run, and the steps of it to take.
    pub trial: Option<u32>,
    pub steps: Option<u64>,
}

/// One line to the child: a case to go through once.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Assignment {
    pub case: String,
    pub target: Target,
    /// Whether an earlier repetition has been through all of its trials.
    pub is_repeat: bool,
    /// The trials that have failed, and are not run again.
    pub retired: BTreeSet<u32>,
}

/// A rule that a trial saw broken.
#[derive(Debug, Deserialize, Serialize)]
pub struct Fault {
    pub kind: String,
    pub summary: String,
    pub facts: Map<String, Value>,
    /// The fewest steps that show it, if the trial is a script.
    pub steps: Option<u64>,
}

/// How many trials a repetition has had.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    pub run: u32,
    pub unsupported: u32,
    /// The number of the last, whether or not it was run.
    pub last: u32,
    /// Whether the process holds something that only its end can free.
    pub must_end: bool,
}

/// What `limits` has found for a process.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Answer {
    /// The rows of its maxima.
    pub limits: Vec<Value>,
    /// The sizes of the request that works.
    pub works: Option<BTreeMap<String, u32>>,
    /// The facts of each refused request, with a `summary`.
    pub refusals: Vec<Value>,
    /// Its limit of locked memory and what it has pinned, in bytes, if a limit applies.
    pub locked_memory: Option<(u64, u64)>,
}

/// One line from the child. It is about the case that was last assigned.
#[derive(Debug, Deserialize, Serialize)]
pub enum Event {
    Begin {
        trial: u32,
        title: String,
    },
    /// The trial has not hung.
    Progress,
    /// A trial has failed. It has no `fault` if an earlier one has failed alike.
    Failed {
        trial: u32,
        fault: Option<Fault>,
    },
    Inconclusive {
        trial: Option<u32>,
        reason: String,
    },
    /// The device has refused what a trial needs, and need not have it.
    Unsupported {
        trial: u32,
        title: String,
    },
    /// The case cannot run at all.
    Skipped(String),
    /// The kernel has warned since the latest trial began. The process ends at once.
    Warned,
    /// The process is about to kill itself, as its case requires.
    Killing,
    Done(Counts),
    /// The search of `limits` has ended.
    Answered(Answer),
}

/// Returns how often the kernel has warned, if it says.
pub fn warning_count() -> Option<u64> {
    let text = fs::read_to_string("/sys/kernel/warn_count").ok()?;
    text.trim().parse().ok()
}
