// SPDX-License-Identifier: GPL-2.0

//! Connect-IB, ConnectX-4 and later. The firmware asks for pages, and gives them back when it likes.
//!
//! Commands, capabilities and registers are formats of the hardware, as in `mlx5_ifc.h`.

use super::{
    activity::{Activity, Answer},
    Counts, Driver, Family, Meter, PAGES_PER_OBJECT, VIRTUAL_FUNCTION,
};
use crate::{
    ib::Device,
    sys::layout::Layouts,
    trace::{
        mlx5::{Command, Commands, Core, Field, COMMAND, OPCODE, STATUS},
        Call,
    },
    util::error::DetailedError,
};
use kernel::prelude::*;

/// PCI device IDs, which tell a virtual function in a guest too. Later adapters all use 0x101e.
const VIRTUAL_FUNCTIONS: &[u32] = &[
    0x1012, 0x1014, 0x1016, 0x1018, 0x101a, 0x101c, 0x101e, 0xa2d3,
];

const MANAGE_PAGES: u16 = 0x108;
const PAGES_CANNOT_GIVE: u32 = 0;
const PAGES_GIVE: u32 = 1;
const PAGES_TAKE: u32 = 2;
const REGISTER_NIC_CAP: u16 = 0xc00d;
const REGISTER_VHCA_ICM_CTRL: u16 = 0xc010;

// The first 16 bytes of a command's input and output.
const MODE: Field = Field(0x30, 16);
const FOR_EMBEDDED_CPU: Field = Field(0x40, 1);
const FUNCTION_ID: Field = Field(0x50, 16);
const PAGES_OFFERED: Field = Field(0x60, 32);
const PAGES_RETURNED: Field = Field(0x40, 32);
// The general capabilities.
const VHCA_ID: Field = Field(0x30, 16);
const HAS_NIC_CAP: Field = Field(0x251, 1);
// The two registers.
const HAS_VHCA_ICM_CTRL: Field = Field(0x1a, 1);
const ICM_IN_USE: Field = Field(0xc0, 32);

pub(super) const FAMILY: Family = Family {
    module: "mlx5_ib",
    absent: |device| {
        if VIRTUAL_FUNCTIONS.contains(&device.part()) {
            Some(VIRTUAL_FUNCTION)
        } else if device.is_pci_function() {
            None
        } else {
            Some("the ICM of a subfunction is lent by its parent")
        }
    },
    open,
    functions: &[COMMAND],
    open_commands,
    command: &[COMMAND],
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
    meters: &[Meter {
        key: "icm_in_use",
        what: "ICM pages in use by the firmware",
        counts: Counts::Pages,
        per_object: PAGES_PER_OBJECT,
    }],
};

impl Driver for Commands {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        let Some(Command {
            input,
            output: Some(output),
        }) = self.decode(call)
        else {
            return Some(());
        };
        if let status @ 1.. = STATUS.of(&output.bytes::<4>()?)? {
            let opcode = OPCODE.of(&input.bytes::<4>()?)? as u16;
            activity.refuse(call, opcode, Answer::Status(status as u8));
        }
        Some(())
    }
}

fn open_commands(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let commands = Commands::new(&Core::of(device, layouts)?, &layouts.of("mlx5_core")?)?;
    Ok(KBox::new(commands, GFP_KERNEL)?)
}

struct Mlx5 {
    core: Core,
    commands: Commands,
    /// How requests for pages name this function, and not one that it lends to.
    identity: (Option<u32>, Option<u32>),
    lends_pages: bool,
    has_nic_cap: bool,
}

fn open(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let (core, types) = (Core::of(device, layouts)?, &layouts.of("mlx5_core")?);
    let read = |path: &str| -> Result<u64, DetailedError> {
        Ok(core.address().number(types.number(path)?).ok_or(EFAULT)?)
    };

    // The general capabilities are the first of the array.
    let general = types.pointer("mlx5_core_dev.caps.hca", "mlx5_hca_cap")?;
    let general = core.address().follow(general).ok_or(EFAULT)?;
    let general = general.plus(types.number("mlx5_hca_cap.cur")?.offset);
    let general: [u8; 0x80] = general.bytes().ok_or(EFAULT)?;

    // Older drivers have no such mode, and know a function only by its ID.
    let identity = match read("mlx5_core_dev.priv.page_mgt_mode") {
        Ok(1..) => (VHCA_ID.of(&general), Some(0)),
        Err(refusal) if refusal.errno != ENOENT => return Err(refusal),
        _ => (
            Some(0),
            Some(read("mlx5_core_dev.caps.embedded_cpu")? as u32),
        ),
    };
    let driver = Mlx5 {
        identity,
        lends_pages: read("mlx5_core_dev.priv.fw_pages")? > 0,
        has_nic_cap: HAS_NIC_CAP.of(&general) == Some(1),
        commands: Commands::new(&core, types)?,
        core,
    };
    Ok(KBox::new(driver, GFP_KERNEL)?)
}

impl Driver for Mlx5 {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        self.commands.returned(call, activity)?;
        let Some(Command {
            input,
            output: Some(output),
        }) = self.commands.decode(call)
        else {
            return Some(());
        };
        let input = &input.bytes::<16>()?;
        if OPCODE.of(input)? as u16 == MANAGE_PAGES
            && STATUS.of(&output.bytes::<4>()?)? == 0
            && (FUNCTION_ID.of(input), FOR_EMBEDDED_CPU.of(input)) == self.identity
        {
            match MODE.of(input)? {
                PAGES_CANNOT_GIVE => activity.cannot_lend(),
                PAGES_GIVE => activity.lend(PAGES_OFFERED.of(input)?.into()),
                PAGES_TAKE => {
                    let output = &output.bytes::<16>()?;
                    activity.reclaim(PAGES_RETURNED.of(output)?.into());
                }
                _ => return None,
            }
        }
        Some(())
    }

    fn hidden(&self) -> Option<&'static str> {
        (!self.lends_pages).then_some("another function lends them, such as a DPU's own")
    }

    fn meter(&self, _: Counts, device: &Device) -> Result<Option<i64>> {
        let core = &self.core;
        let offers = || {
            let capabilities = core.register::<0x10>(device, REGISTER_NIC_CAP);
            capabilities.is_ok_and(|it| HAS_VHCA_ICM_CTRL.of(&it) == Some(1))
        };
        if !self.has_nic_cap || !offers() {
            return Ok(None);
        }
        let control = core.register::<0x40>(device, REGISTER_VHCA_ICM_CTRL)?;
        Ok(ICM_IN_USE.of(&control).map(i64::from))
    }
}
