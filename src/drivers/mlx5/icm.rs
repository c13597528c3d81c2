// SPDX-License-Identifier: GPL-2.0

//! The ICM of mlx5. The firmware asks for pages, and gives them back when it likes.

use super::{
    commands::{IfcField, Mailboxes, Mlx5Commands, COMMAND, OPCODE, STATUS},
    history,
};
use crate::{
    drivers::internals::{
        boxed,
        icm::{
            CommandError, CounterUnit, IcmCounter, IcmDecoder, IcmEvent, IcmHooks,
            PAGES_PER_OBJECT, VIRTUAL_FUNCTION,
        },
        CallHooks, DriverDevice,
    },
    ib::Device,
    trace::Call,
    util::error::DetailedError,
};
use kernel::prelude::*;

/// PCI device IDs, which identify a virtual function in a guest too. Later adapters all use 0x101e.
const VIRTUAL_FUNCTIONS: &[u32] = &[
    0x1012, 0x1014, 0x1016, 0x1018, 0x101a, 0x101c, 0x101e, 0xa2d3,
];

const MANAGE_PAGES: u32 = 0x108;
const PAGES_CANNOT_GIVE: u32 = 0;
const PAGES_GIVE: u32 = 1;
const PAGES_TAKE: u32 = 2;
const REGISTER_NIC_CAP: u16 = 0xc00d;
const REGISTER_VHCA_ICM_CTRL: u16 = 0xc010;

// The first 16 bytes of the input and output of `MANAGE_PAGES`.
const MODE: IfcField = IfcField::new(0x30, 16);
const FOR_EMBEDDED_CPU: IfcField = IfcField::new(0x40, 1);
const FUNCTION_ID: IfcField = IfcField::new(0x50, 16);
const PAGES_OFFERED: IfcField = IfcField::new(0x60, 32);
const PAGES_RETURNED: IfcField = IfcField::new(0x40, 32);
// The general capabilities.
const VHCA_ID: IfcField = IfcField::new(0x30, 16);
const HAS_NIC_CAP: IfcField = IfcField::new(0x251, 1);
// The two registers.
const HAS_VHCA_ICM_CTRL: IfcField = IfcField::new(0x1a, 1);
const ICM_IN_USE: IfcField = IfcField::new(0xc0, 32);

pub(super) const ICM: IcmHooks = IcmHooks {
    absent: |device| {
        if VIRTUAL_FUNCTIONS.contains(&device.vendor_part_id()) {
            Some(VIRTUAL_FUNCTION)
        } else if device.is_pci_function() {
            None
        } else {
            Some("the ICM of a subfunction is lent by its parent")
        }
    },
    pages: CallHooks {
        functions: &[COMMAND],
        decoder: |device| Ok(boxed(Mlx5Icm::new(device)?)?),
    },
    commands: CallHooks {
        functions: &[COMMAND],
        decoder: |device| Ok(boxed(Mlx5Commands::new(device)?)?),
    },
    polled_commands: &[],
    refusals: None,
    releases: &[
        (0x202, "DESTROY_MKEY"),
        (0x302, "DESTROY_EQ"),
        (0x401, "DESTROY_CQ"),
        (0x501, "DESTROY_QP"),
        (0x601, "DESTROY_PSV"),
        (0x701, "DESTROY_SRQ"),
        (0x706, "DESTROY_XRC_SRQ"),
        (0x718, "DESTROY_XRQ"),
        (0x801, "DEALLOC_PD"),
        (0x803, "DEALLOC_UAR"),
        (0x80f, "DEALLOC_XRCD"),
        (0x90e, "DESTROY_RMP"),
    ],
    has_addresses: false,
    counters: &[IcmCounter {
        key: "icm_in_use",
        noun: "ICM pages in use by the firmware",
        unit: CounterUnit::Pages,
        per_object: PAGES_PER_OBJECT,
    }],
    past_refusals: Some(history::past_refusals),
};

/// Reports only refusals.
impl IcmDecoder for Mlx5Commands {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        let Some(Mailboxes {
            input,
            output: Some(output),
        }) = self.mailboxes(call)
        else {
            return Some(IcmEvent::Unrelated);
        };
        let status = STATUS.of(&output.bytes::<4>()?)? as u8;
        if status == 0 {
            return Some(IcmEvent::Unrelated);
        }
        let opcode = OPCODE.of(&input.bytes::<4>()?)? as u16;
        Some(IcmEvent::Refused(opcode, CommandError::Status(status)))
    }
}

struct Mlx5Icm {
    commands: Mlx5Commands,
    /// With the next field, how `MANAGE_PAGES` names this function, and not one that it lends to.
    function_id: u32,
    for_embedded_cpu: u32,
    /// The pages that were lent when this was created.
    lent_pages: u64,
    has_nic_cap: bool,
}

impl Mlx5Icm {
    fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        let types = &device.types;
        let read = |path: &str| -> Result<u64, DetailedError> {
            Ok(device.address.number(types.number(path)?).ok_or(EFAULT)?)
        };

        // The general capabilities are the first of the array.
        let general = types.pointer("mlx5_core_dev.caps.hca", "mlx5_hca_cap")?;
        let general = device.address.follow(general).ok_or(EFAULT)?;
        let general = general.plus(types.number("mlx5_hca_cap.cur")?.offset);
        let general: [u8; 0x80] = general.bytes().ok_or(EFAULT)?;

        // Older drivers have no such mode, and know a function only by its ID.
        let (function_id, for_embedded_cpu) = match read("mlx5_core_dev.priv.page_mgt_mode") {
            Ok(1..) => (VHCA_ID.of(&general).ok_or(EINVAL)?, 0),
            Err(error) if error.errno != ENOENT => return Err(error),
            _ => (0, read("mlx5_core_dev.caps.embedded_cpu")? as u32),
        };
        Ok(Self {
            function_id,
            for_embedded_cpu,
            lent_pages: read("mlx5_core_dev.priv.fw_pages")?,
            has_nic_cap: HAS_NIC_CAP.of(&general) == Some(1),
            commands: Mlx5Commands::new(device)?,
        })
    }
}

impl IcmDecoder for Mlx5Icm {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        if let refusal @ IcmEvent::Refused(..) = self.commands.decode(call)? {
            return Some(refusal);
        }
        let Some(Mailboxes {
            input,
            output: Some(output),
        }) = self.commands.mailboxes(call)
        else {
            return Some(IcmEvent::Unrelated);
        };
        let input = &input.bytes::<16>()?;
        if OPCODE.of(input)? != MANAGE_PAGES
            || FUNCTION_ID.of(input)? != self.function_id
            || FOR_EMBEDDED_CPU.of(input)? != self.for_embedded_cpu
        {
            return Some(IcmEvent::Unrelated);
        }
        match MODE.of(input)? {
            PAGES_CANNOT_GIVE => Some(IcmEvent::OutOfMemory),
            PAGES_GIVE => Some(IcmEvent::Given(PAGES_OFFERED.of(input)?.into())),
            // The firmware may return fewer pages than it was asked for.
            PAGES_TAKE => {
                let pages = PAGES_RETURNED.of(&output.bytes::<16>()?)?;
                Some(IcmEvent::Reclaimed(pages.into()))
            }
            _ => None,
        }
    }

    fn why_hidden(&self) -> Option<&'static str> {
        (self.lent_pages == 0).then_some("another function lends them, such as a DPU's own")
    }

    fn lent_pages(&self) -> Option<u64> {
        Some(self.lent_pages)
    }

    fn read(&self, _: CounterUnit, device: &Device) -> Result<Option<i64>> {
        let has_icm_ctrl = || {
            let capabilities = device.read_mlx5_register::<0x10>(REGISTER_NIC_CAP);
            capabilities.is_ok_and(|bytes| HAS_VHCA_ICM_CTRL.of(&bytes) == Some(1))
        };
        if !self.has_nic_cap || !has_icm_ctrl() {
            return Ok(None);
        }
        let control = device.read_mlx5_register::<0x40>(REGISTER_VHCA_ICM_CTRL)?;
        Ok(ICM_IN_USE.of(&control).map(i64::from))
    }
}
