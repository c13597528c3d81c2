// SPDX-License-Identifier: GPL-2.0

//! What the command sets have in common: statuses, opcode tables, injected refusals and counters.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use crate::fault::number;
use crate::firmware::Counters;
use crate::host::BadAddress;

/// Why a command failed. The codes below 0x0a mean the same on all three adapters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    BadOpcode = 0x02,
    BadParameter = 0x03,
    BadResource = 0x05,
    /// Every driver turns this into `ENOMEM`.
    ExceedsLimit = 0x08,
    BadResourceState = 0x09,
    /// mlx5 only.
    NoResources = 0x0f,
    BadQpState = 0x10,
    /// Arbel and ConnectX-3 only.
    RegionBound = 0x21,
    /// Arbel only.
    NoAttachedMemory = 0x22,
}

impl From<BadAddress> for Status {
    fn from(_: BadAddress) -> Self {
        Self::BadParameter
    }
}

/// The status byte for the outcome of a command.
pub fn status_code<T>(outcome: &Result<T, Status>) -> u64 {
    outcome.as_ref().err().map_or(0, |status| *status as u64)
}

/// Defines `Opcode` from rows of variant, code and the driver's name for the command.
macro_rules! opcodes {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Opcode {
            $($variant,)*
        }

        impl Opcode {
            pub const NAMES: &[(u64, &str)] = &[$(($code, $name),)*];

            pub fn decode(code: u64) -> Result<Self, $crate::command::Status> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    _ => Err($crate::command::Status::BadOpcode),
                }
            }
        }
    };
}
pub(crate) use opcodes;

/// Fails the commands that `hcactl fault refuse` names, and counts all commands.
#[derive(Default)]
pub struct CommandFilter {
    /// By opcode: the period, and how many have passed since the last refusal.
    rules: BTreeMap<u64, (NonZeroU64, u64)>,
    commands: u64,
    refused: u64,
}

impl CommandFilter {
    /// Refuses one in `every` of `command`, which is a name or a code in `names`.
    pub fn refuse(
        &mut self,
        names: &[(u64, &str)],
        command: &str,
        every: NonZeroU64,
    ) -> Result<(), String> {
        let (code, _) = names
            .iter()
            .find(|(code, name)| name.eq_ignore_ascii_case(command) || number(command) == Ok(*code))
            .ok_or(format!("this model has no command '{command}'"))?;
        self.rules.insert(*code, (every, 0));
        Ok(())
    }

    pub fn refuse_none(&mut self) {
        self.rules.clear();
    }

    /// Whether the command that has just arrived may run.
    pub fn allows(&mut self, code: u64) -> bool {
        let Some((every, passed)) = self.rules.get_mut(&code) else {
            return true;
        };
        *passed = passed.saturating_add(1) % *every;
        *passed != 0
    }

    /// Counts a finished command.
    pub fn count<T>(&mut self, outcome: &Result<T, Status>) {
        self.commands = self.commands.saturating_add(1);
        // A mem-free card has no attached memory: this status is its normal reply to
        // ENABLE_LAM, and so is not counted as a refusal.
        if matches!(outcome, Err(status) if *status != Status::NoAttachedMemory) {
            self.refused = self.refused.saturating_add(1);
        }
    }

    pub fn mark(&mut self) {
        self.commands = 0;
        self.refused = 0;
    }

    pub fn counters(&self) -> Counters {
        vec![("commands", self.commands), ("refused", self.refused)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: &[(u64, &str)] = &[(0x16, "SW2HW_CQ"), (0x17, "HW2SW_CQ")];

    #[test]
    fn every_nth_of_one_command_is_refused() {
        for command in ["HW2SW_CQ", "hw2sw_cq", "0x17"] {
            let mut filter = CommandFilter::default();
            let every = NonZeroU64::new(3).unwrap();
            filter.refuse(NAMES, command, every).unwrap();
            let allowed =
                [0x17, 0x16, 0x17, 0x17, 0x16, 0x17, 0x17, 0x17].map(|code| filter.allows(code));
            assert_eq!(allowed, [true, true, true, false, true, true, true, false]);
        }
    }

    #[test]
    fn refusals_can_be_ended() {
        let mut filter = CommandFilter::default();
        filter.refuse(NAMES, "SW2HW_CQ", NonZeroU64::MIN).unwrap();
        assert!(!filter.allows(0x16));
        filter.refuse_none();
        assert!(filter.allows(0x16));
    }

    #[test]
    fn failures_are_counted_until_the_mark() {
        let mut filter = CommandFilter::default();
        filter.count(&Ok(()));
        filter.count::<()>(&Err(Status::NoAttachedMemory));
        filter.count::<()>(&Err(Status::ExceedsLimit));
        assert_eq!(filter.counters(), [("commands", 3), ("refused", 1)]);
        filter.mark();
        assert_eq!(filter.counters(), [("commands", 0), ("refused", 0)]);
    }
}
