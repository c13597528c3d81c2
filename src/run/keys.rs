// SPDX-License-Identifier: GPL-2.0

//! The keys that every run takes.

use crate::{
    ledger::account::{Account, Accounts},
    parse::{optional, quoted, Args, Key, ValueType},
    report::Format,
    util::{name::DeviceName, text::Named},
};
use core::fmt;

const DEV: Key = Key::new(
    "dev",
    ValueType::Device,
    "the device, as in mlx5_0, mlx5_0/1 or eth0, or all; needed only if there are several",
)
.aliases(&["device", "ib_dev"]);
const PORT: Key = Key::number(
    "port",
    1,
    65535,
    "the port; by default the first that is active, or else the first",
)
.aliases(&["ib_port", "port_num"]);
/// Every command takes this.
pub(crate) const FORMAT: Key = Key::new(
    "format",
    ValueType::Choice(Format::NAMES),
    "how the report is written",
)
.default(Format::Ktap as u64);
const ACCOUNT: Key = Key::new(
    "account",
    ValueType::Set {
        names: Account::NAMES,
        groups: &[],
    },
    "the ledgers to keep; with none, leaks are not checked",
)
.default(u64::MAX);
/// Each command has its own default.
pub(crate) const TIMEOUT: Key = Key::new(
    "timeout",
    ValueType::Seconds { max: 1_000_000 },
    "the time limit of each run",
);
const SETTLE: Key = Key::new(
    "settle",
    ValueType::Seconds { max: 1000 },
    "how long to wait for late frees, before what is left counts as leaked",
)
.default(10);
const MEM: Key = Key::number(
    "mem",
    1,
    1 << 50,
    "the memory budget in bytes; by default a third of what is available",
);
const SEED: Key = Key::number(
    "seed",
    0,
    u64::MAX,
    "repeats the random choices of an earlier run; by default a new one",
);
/// For the commands that can do harm.
pub(crate) const FORCE: Key = Key::flag(
    "force",
    "allow what could starve other consumers, or make the kernel warn",
);

/// For `check` and `track`.
pub(crate) const COVERAGE: Key = Key::flag(
    "coverage",
    "report which functions of the driver and the RDMA core ran",
);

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
    pub(crate) fn new(args: &Args) -> Self {
        Self {
            dev: args.name(&DEV),
            port: args.given(&PORT),
            accounts: Accounts(args.set(&ACCOUNT).bits()),
            timeout: args.number(&TIMEOUT),
            settle: args.number(&SETTLE),
            mem: args.given(&MEM),
            seed: args.given(&SEED),
        }
    }
}

/// Writes the keys, each after a space, so that parsing them gives the same settings.
impl fmt::Display for Common {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        optional(f, &DEV, self.dev.map(quoted))?;
        optional(f, &PORT, self.port)?;
        write!(f, " account={}", ACCOUNT.value_type.show(self.accounts.0))?;
        write!(f, " timeout={} settle={}", self.timeout, self.settle)?;
        optional(f, &MEM, self.mem)?;
        optional(f, &SEED, self.seed)
    }
}
