// SPDX-License-Identifier: GPL-2.0

//! The firmware commands of mlx5. Their formats are the hardware's, as in `mlx5_ifc.h`.

use crate::{
    drivers::internals::DriverDevice,
    sys::layout::Address,
    trace::{Call, Function},
    util::{btf::Argument, error::DetailedError},
};
use kernel::prelude::*;

/// Every command passes this. The exported functions around it may be inlined into one another.
pub(super) const COMMAND: Function = Function(c"mlx5_core:cmd_exec");
/// Which command an input is.
pub(super) const OPCODE: IfcField = IfcField::new(0x00, 16);
/// Why the firmware refused, or 0, in an output.
pub(super) const STATUS: IfcField = IfcField::new(0x00, 8);

/// A field of a big-endian layout. No field crosses a 32-bit word.
pub(super) struct IfcField {
    /// Bits from the top bit of the first byte.
    offset: usize,
    width: usize,
}

impl IfcField {
    pub(super) const fn new(offset: usize, width: usize) -> Self {
        Self { offset, width }
    }

    /// Reads the field from `bytes`.
    pub(super) fn of(&self, bytes: &[u8]) -> Option<u32> {
        let word = u32::from_be_bytes(*bytes.get(self.offset / 32 * 4..)?.first_chunk()?);
        Some(word << (self.offset % 32) >> (32 - self.width))
    }
}

/// Picks the commands of one device out of the calls to [`COMMAND`].
pub(super) struct Mlx5Commands {
    device: Address,
    arguments: [Argument; 4],
}

/// The buffers of a command that has been issued.
pub(super) struct Mailboxes {
    pub(super) input: Address,
    /// The firmware's answer, if there is one yet.
    pub(super) output: Option<Address>,
}

impl Mlx5Commands {
    pub(super) fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            device: device.address,
            arguments: COMMAND.arguments(&device.types, ["dev", "in", "out", "callback"])?,
        })
    }

    /// Returns the buffers of `call`, unless it is for another device.
    pub(super) fn mailboxes(&self, call: &Call<'_>) -> Option<Mailboxes> {
        let [dev, input, output, callback] = self.arguments.map(|argument| call.get(argument));
        // With a callback there is no answer yet. Kernel verbs and pages do not use one.
        let is_answered = callback == 0 && call.result == 0;
        (Address(dev) == self.device).then_some(Mailboxes {
            input: Address(input),
            output: is_answered.then_some(Address(output)),
        })
    }
}
