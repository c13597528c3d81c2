// SPDX-License-Identifier: GPL-2.0

//! The firmware commands of mthca and mlx4, which both go through the host command register.

use super::{
    icm::{CommandError, IcmDecoder, IcmEvent},
    DriverDevice,
};
use crate::{
    sys::layout::Address,
    trace::{Call, Function},
    util::{btf::Argument, error::DetailedError},
};
use kernel::prelude::*;

/// The opcode that maps ICM.
pub(crate) const MAP_ICM: u16 = 0xffa;
const UNMAP_ICM: u16 = 0xff9;

/// The commands that release an object or its ICM.
pub(crate) const RELEASES: &[(u16, &str)] = &[
    (0x0f, "HW2SW_MPT"),
    (0x17, "HW2SW_CQ"),
    (0x21, "2RST_QP"),
    (0x36, "HW2SW_SRQ"),
    (UNMAP_ICM, "UNMAP_ICM"),
    // With SR-IOV, this is how a function of mlx4 gives back a number or its ICM.
    (0xf01, "FREE_RES"),
];

/// Decodes the commands of one device. By itself it reports only refusals.
pub(crate) struct HcrCommands {
    device: Address,
    arguments: [Argument; 4],
}

impl HcrCommands {
    /// Finds the arguments of `function`, through which the driver sends every command.
    pub(crate) fn new(
        device: &DriverDevice<'_>,
        function: Function,
    ) -> Result<Self, DetailedError> {
        let names = ["dev", "op", "in_param", "in_modifier"];
        Ok(Self {
            device: device.address,
            arguments: function.arguments(&device.types, names)?,
        })
    }

    /// Like [`IcmDecoder::decode`], and also reports unmaps.
    pub(crate) fn decode_with_unmaps(&self, call: &Call<'_>) -> Option<IcmEvent> {
        let [dev, opcode, address, pages] = self.arguments.map(|argument| call.get(argument));
        if Address(dev) == self.device && opcode as u16 == UNMAP_ICM && call.result == 0 {
            return Some(IcmEvent::Unmapped { address, pages });
        }
        self.decode(call)
    }
}

impl IcmDecoder for HcrCommands {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        let [dev, opcode, ..] = self.arguments.map(|argument| call.get(argument));
        // `EIO` means that the adapter has failed and did not answer, which is no refusal.
        let is_refused = call.result < 0 && call.result != EIO.to_errno();
        if !is_refused || Address(dev) != self.device {
            return Some(IcmEvent::Unrelated);
        }
        let error = CommandError::Errno(call.result);
        Some(IcmEvent::Refused(opcode as u16, error))
    }
}
