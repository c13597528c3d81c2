// SPDX-License-Identifier: GPL-2.0

//! The keys that every run takes.

use crate::{
    ledger::account::{Account, Accounts},
    parse::{Args, Key, Takes},
    report::Format,
    util::{name::DeviceName, text::Named},
};
use core::fmt;

const DEV: Key = Key {
    name: "dev",
    takes: Takes::Name,
    default: None,
    help: "the device, or all; needed only if there are several",
};
const PORT: Key = Key {
    name: "port",
    takes: Takes::Number(1, 65535),
    default: None,
    help: "the port; by default the first that is active, or else the first",
};
pub(crate) const FORMAT: Key = Key {
    name: "format",
    takes: Takes::Choice(Format::NAMES),
    default: Some(Format::Ktap as u64),
    help: "how the report is written; every command takes this",
};
const ACCOUNT: Key = Key {
    name: "account",
    takes: Takes::Set(Account::NAMES, &[]),
    default: Some(u64::MAX),
    help: "the ledgers to keep; with none, leaks are not checked",
};
const TIMEOUT: Key = Key {
    name: "timeout",
    takes: Takes::Number(1, 1_000_000),
    default: None,
    help: "seconds for each run; each command's default is shown above",
};
const SETTLE: Key = Key {
    name: "settle",
    takes: Takes::Number(1, 1000),
    default: Some(10),
    help: "seconds without a late free after which what is left counts as kept",
};
const MEM: Key = Key {
    name: "mem",
    takes: Takes::Number(1, 1 << 50),
    default: None,
    help: "the memory budget in bytes; by default a third of what is available",
};
const SEED: Key = Key {
    name: "seed",
    takes: Takes::Number(0, u64::MAX),
    default: None,
    help: "repeats the random choices of an earlier run; by default a new one",
};
/// For the commands that can do harm.
pub(crate) const FORCE: Key = Key {
    name: "force",
    takes: Takes::Number(0, 1),
    default: Some(0),
    help: "1 allows what could starve other consumers, or make the kernel warn",
};

/// The keys of a command that runs nothing.
pub(crate) const PLAIN_KEYS: &[&Key] = &[&FORMAT];
/// The keys of every run.
pub(crate) const RUN_KEYS: &[&Key] = &[
    &DEV, &PORT, &FORMAT, &ACCOUNT, &TIMEOUT, &SETTLE, &MEM, &SEED,
];

/// The settings of every run. Those that are absent are chosen when the device is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Common {
    /// The device, or `all`.
    pub(crate) dev: Option<DeviceName>,
    /// The port.
    pub(crate) port: Option<u32>,
    /// The ledgers to keep.
    pub(crate) accounts: Accounts,
    /// The time limit, in seconds.
    pub(crate) timeout: u64,
    /// How long to wait for late frees, in seconds.
    pub(crate) settle: u64,
    /// The memory budget, in bytes.
    pub(crate) mem: Option<u64>,
    /// The seed of random choices.
    pub(crate) seed: Option<u64>,
}

impl Common {
    pub(crate) fn new(args: &Args<'_>, timeout: u64) -> Self {
        Self {
            dev: args.name(&DEV),
            port: args.has(&PORT).then(|| args.small(&PORT)),
            accounts: Accounts(args.number(&ACCOUNT)),
            timeout: args.given(&TIMEOUT).unwrap_or(timeout),
            settle: args.number(&SETTLE),
            mem: args.given(&MEM),
            seed: args.given(&SEED),
        }
    }
}

/// Writes the keys, each after a space, so that parsing them gives the same settings.
impl fmt::Display for Common {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        optional(f, &DEV, self.dev.map(DeviceName::as_value))?;
        optional(f, &PORT, self.port)?;
        write!(f, " account={}", ACCOUNT.takes.show(self.accounts.0))?;
        write!(f, " timeout={} settle={}", self.timeout, self.settle)?;
        optional(f, &MEM, self.mem)?;
        optional(f, &SEED, self.seed)
    }
}

/// Writes ` key=value` if there is a value.
pub(crate) fn optional(
    f: &mut fmt::Formatter<'_>,
    key: &Key,
    value: Option<impl fmt::Display>,
) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {}={value}", key.name))
}
