// SPDX-License-Identifier: GPL-2.0

//! What the ICM ledger needs to know of a driver.

use super::{CallHooks, DriverDevice};
use crate::{
    ib::Device,
    trace::{Call, Function},
    util::{error::DetailedError, text::errno},
};
use core::fmt;
use kernel::prelude::*;

/// The most pages that one object of another consumer is taken to hold: a chunk in each of eight
/// tables.
pub(crate) const PAGES_PER_OBJECT: u64 = 8 * 64;

/// Why a virtual function has no ICM to observe.
pub(crate) const VIRTUAL_FUNCTION: &str =
    "the ICM of a virtual function is lent by its physical function";

/// How to follow the ICM and the firmware commands of one driver.
pub(crate) struct IcmHooks {
    /// Says why a device has no ICM to observe, if that is so.
    pub(crate) absent: fn(&Device) -> Option<&'static str>,
    /// The hooks for pages and refused commands.
    pub(crate) pages: CallHooks<dyn IcmDecoder>,
    /// The hooks for refused commands alone. They also work on a device without ICM.
    pub(crate) commands: CallHooks<dyn IcmDecoder>,
    /// The functions that send the other commands, as the driver starts. Only injection hooks them.
    pub(crate) polled_commands: &'static [Function],
    /// The hooks for refused commands and doorbell records, if the driver can refuse one.
    pub(crate) refusals: Option<CallHooks<dyn IcmDecoder>>,
    /// The opcodes and names of the commands that release an object or its ICM.
    pub(crate) releases: &'static [(u16, &'static str)],
    /// Whether the driver chooses ICM addresses, and not the firmware.
    pub(crate) has_addresses: bool,
    /// What can be read besides the pages that are lent.
    pub(crate) counters: &'static [IcmCounter],
    /// Reads the driver's own record of refused creates, if it keeps one.
    pub(crate) past_refusals: Option<ReadRefusals>,
}

/// Returns the commands that have been refused since the driver took the device.
pub(crate) type ReadRefusals = fn(&DriverDevice<'_>) -> Result<KVec<PastRefusals>, DetailedError>;

/// The refusals of one command that creates something.
pub(crate) struct PastRefusals {
    /// Its name.
    pub(crate) command: &'static str,
    /// How many there have been.
    pub(crate) count: u64,
    /// The firmware's status for the latest.
    pub(crate) status: u8,
    /// Whether that status says that something ran out.
    pub(crate) is_shortage: bool,
    /// Whether the command allocates a doorbell page.
    pub(crate) is_for_doorbells: bool,
}

/// Decodes the calls of a driver for one device, and reads that device's counters.
pub(crate) trait IcmDecoder: Send + Sync {
    /// Says what `call` did. Returns `None` if that cannot be read.
    ///
    /// This runs in a probe.
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent>;

    /// Says why the pages cannot be seen from this function, if that is so.
    fn why_hidden(&self) -> Option<&'static str> {
        None
    }

    /// Returns the pages that the adapter has for the contexts of objects, if that is known.
    ///
    /// The figure may be as old as the decoder.
    fn lent_pages(&self) -> Option<u64> {
        None
    }

    /// Returns the unmapped pages in a window of doorbell records that can grow no more. A healthy
    /// driver maps them again, and only a create shows whether this one does.
    fn doubtful_doorbell_pages(&self) -> Option<u16> {
        None
    }

    /// Reads one of [`IcmHooks::counters`], if this device has it. This may sleep.
    fn read(&self, _unit: CounterUnit, _device: &Device) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Returns how many QP numbers there are, if they are handed out round-robin.
    fn round_robin_numbers(&self) -> Option<u64> {
        None
    }
}

/// What a call to a driver did.
#[derive(Clone, Copy)]
pub(crate) enum IcmEvent {
    /// Nothing to the ICM of this device.
    Unrelated,
    /// The driver mapped pages at an ICM address.
    Mapped {
        /// The first ICM address.
        address: u64,
        /// How many pages.
        pages: u64,
        /// Whether the address follows from a round-robin QP number.
        is_by_number: bool,
    },
    /// The driver unmapped pages.
    Unmapped {
        /// The first ICM address.
        address: u64,
        /// How many pages.
        pages: u64,
    },
    /// The firmware was given this many pages, to place as it likes.
    Given(u64),
    /// The firmware gave this many pages back.
    Reclaimed(u64),
    /// The firmware asked for pages, and the host had none.
    OutOfMemory,
    /// The driver found no room for a doorbell record, with this many pages for them unmapped.
    NoDoorbell(u16),
    /// The firmware refused the command with this opcode.
    Refused(u16, CommandError),
}

/// How the firmware refused a command.
#[derive(Clone, Copy)]
pub(crate) enum CommandError {
    /// With this status.
    Status(u8),
    /// With a status that the driver turned into this negative errno.
    Errno(c_int),
}

impl CommandError {
    /// Returns a word other than 0 that holds this and the command's `opcode`.
    pub(crate) fn pack(self, opcode: u16) -> u64 {
        let answer = match self {
            Self::Status(status) => status.into(),
            Self::Errno(code) => code,
        };
        u64::from(opcode) << 32 | u64::from(answer as u32)
    }

    /// Undoes [`Self::pack`].
    pub(crate) fn unpack(word: u64) -> Option<(u16, Self)> {
        let answer = word as c_int;
        let answer = u8::try_from(answer).map_or(Self::Errno(answer), Self::Status);
        (word != 0).then_some(((word >> 32) as u16, answer))
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "status {status:#x}"),
            Self::Errno(code) => write!(f, "{}", errno(Error::from_errno(code))),
        }
    }
}

/// A counter of the driver or its firmware.
pub(crate) struct IcmCounter {
    /// Its name in the report.
    pub(crate) key: &'static str,
    /// Its name in a sentence.
    pub(crate) noun: &'static str,
    /// What it counts.
    pub(crate) unit: CounterUnit,
    /// The most that one object of another consumer is taken to add.
    pub(crate) per_object: u64,
}

/// What an [`IcmCounter`] counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CounterUnit {
    /// The pages that are in use, which can be fewer than those that are lent.
    Pages,
    /// The table entries that occupy the pages.
    Entries,
    /// The QP numbers that decide the addresses.
    Numbers,
}
