// SPDX-License-Identifier: GPL-2.0

//! Queries mlx5 firmware through its driver.

use super::{Call, Function};
use crate::{
    ib::Device,
    sys::{
        c,
        layout::{Address, Layouts},
    },
    util::{
        btf::{Argument, Types},
        error::DetailedError,
    },
};
use kernel::{error::to_result, prelude::*};

/// Every command passes this. The exported functions around it may be inlined into one another.
pub(crate) const COMMAND: Function = Function(c"mlx5_core:cmd_exec");
/// Which command an input is.
pub(crate) const OPCODE: Field = Field(0x00, 16);
/// Why the firmware refused, or 0, in an output.
pub(crate) const STATUS: Field = Field(0x00, 8);

/// A field of a big-endian layout: its offset from the top bit of the first byte, and its width.
pub(crate) struct Field(pub(crate) usize, pub(crate) usize);

impl Field {
    /// Reads the field from `bytes`. No field crosses a 32-bit word.
    pub(crate) fn of(&self, bytes: &[u8]) -> Option<u32> {
        let word = u32::from_be_bytes(*bytes.get(self.0 / 32 * 4..)?.first_chunk()?);
        Some(word << (self.0 % 32) >> (32 - self.1))
    }
}

/// The `mlx5_core_dev` of an RDMA device.
///
/// # Invariants
///
/// `address` is the core device for as long as `owner` is a registered device of `mlx5_ib`.
pub(crate) struct Core {
    owner: usize,
    address: Address,
}

impl Core {
    /// Finds the core device of `device`. Fails if another driver runs that.
    pub(crate) fn of(device: &Device, layouts: &Layouts) -> Result<Self, DetailedError> {
        if !device.is_run_by("mlx5_ib") {
            return Err(EINVAL.into());
        }
        let types = layouts.of("mlx5_ib")?;
        let outer = Address::around(device, &types, "mlx5_ib_dev.ib_dev")?;
        let address = outer.follow(types.pointer("mlx5_ib_dev.mdev", "mlx5_core_dev")?);
        // INVARIANT: The driver sets this pointer before it registers the device.
        Ok(Self {
            owner: device.as_ptr() as usize,
            address: address.ok_or(EFAULT)?,
        })
    }

    /// Returns where it is.
    pub(crate) fn address(&self) -> Address {
        self.address
    }

    /// Reads the firmware's register `id`, which has `N` bytes.
    pub(crate) fn register<const N: usize>(&self, device: &Device, id: u16) -> Result<[u8; N]> {
        if device.as_ptr() as usize != self.owner {
            return Err(EINVAL);
        }
        let (core, mut data) = (self.address.0 as *mut c_void, [0; N]);
        // SAFETY: `device` holds off its removal, so the core device is valid by the invariant.
        // `data` has `N` bytes.
        to_result(unsafe {
            c::rdmastress_mlx5_read_register(core, id, data.as_mut_ptr().cast(), N as c_int)
        })?;
        Ok(data)
    }
}

/// Picks the commands of one function out of the calls to [`COMMAND`].
pub(crate) struct Commands {
    core: Address,
    arguments: [Argument; 4],
}

/// A command that has been issued.
pub(crate) struct Command {
    /// What was sent.
    pub(crate) input: Address,
    /// What the firmware answered, if it has.
    pub(crate) output: Option<Address>,
}

impl Commands {
    /// Finds the arguments in the `types` of `mlx5_core`.
    pub(crate) fn new(core: &Core, types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            core: core.address,
            arguments: COMMAND.arguments(types, ["dev", "in", "out", "callback"])?,
        })
    }

    /// Returns the command of `call`, unless it is another function's.
    pub(crate) fn decode(&self, call: &Call<'_>) -> Option<Command> {
        let [dev, input, output, callback] = self.arguments.map(|argument| call.get(argument));
        // With a callback there is no answer yet. Kernel verbs and pages do not use one.
        let is_answered = callback == 0 && call.result == 0;
        (Address(dev) == self.core).then_some(Command {
            input: Address(input),
            output: is_answered.then_some(Address(output)),
        })
    }
}
