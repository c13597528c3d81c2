// SPDX-License-Identifier: GPL-2.0

//! InfiniHost III without memory of its own. Tables are mapped by the chunk, doorbells by the page.

use super::{
    activity::Activity,
    hcr::{Chunks, Commands, Segments, RELEASES},
    tables::{Tables, ENTRIES},
    Counts, Driver, Family,
};
use crate::{
    ib::Device,
    sys::layout::{Address, Layouts},
    trace::{Call, Function},
    util::{
        btf::{Argument, Types},
        error::DetailedError,
        text::text,
    },
};
use kernel::prelude::*;

const MAP: Function = Function(c"ib_mthca:mthca_MAP_ICM");
const MAP_PAGE: Function = Function(c"ib_mthca:mthca_MAP_ICM_page");
/// The driver polls for commands only while it starts and stops.
const COMMAND: Function = Function(c"ib_mthca:mthca_cmd_wait");

/// The PCI device IDs of Tavor, and of Arbel when it acts as one.
const WITH_OWN_MEMORY: &[u32] = &[0x5a44, 0x6278];

const TABLES: [&str; 7] = [
    "cq_table.table",
    "srq_table.table",
    "qp_table.qp_table",
    "qp_table.eqp_table",
    "qp_table.rdb_table",
    "mr_table.mpt_table",
    "mr_table.mtt_table",
];

pub(super) const FAMILY: Family = Family {
    module: "ib_mthca",
    absent: |device| {
        let has_memory = WITH_OWN_MEMORY.contains(&device.part());
        has_memory.then_some("this adapter has memory of its own, and no ICM")
    },
    open,
    functions: &[MAP, MAP_PAGE, COMMAND],
    open_commands,
    command: &[COMMAND],
    releases: RELEASES,
    has_addresses: true,
    meters: &[ENTRIES],
};

struct Mthca {
    device: Address,
    map: [Argument; 3],
    map_page: [Argument; 2],
    commands: Commands,
    chunks: Chunks,
    segments: Segments,
    tables: Tables,
}

fn tables(types: &Types<'_>, device: Address) -> Result<Tables, DetailedError> {
    let array = types.pointer("mthca_icm_table.icm", "mthca_icm")?;
    let length = types.number("mthca_icm_table.num_icm")?;
    let mut tables = Tables::new(types, "mthca_icm")?;
    for name in TABLES {
        let table = types.pointer(&text!("mthca_dev.{name}")?, "mthca_icm_table")?;
        // An adapter without SRQs has no table for them.
        match device.follow(table).ok_or(EFAULT)? {
            Address(0) => (),
            table => tables.add(table.plus(array.offset), table.number(length))?,
        }
    }
    Ok(tables)
}

fn open_commands(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let types = &layouts.of("ib_mthca")?;
    let device = Address::around(device, types, "mthca_dev.ib_dev")?;
    Ok(KBox::new(
        Commands::new(device, COMMAND, types)?,
        GFP_KERNEL,
    )?)
}

fn open(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let types = &layouts.of("ib_mthca")?;
    let device = Address::around(device, types, "mthca_dev.ib_dev")?;
    let driver = Mthca {
        device,
        map: MAP.arguments(types, ["dev", "icm", "virt"])?,
        map_page: MAP_PAGE.arguments(types, ["dev", "virt"])?,
        commands: Commands::new(device, COMMAND, types)?,
        chunks: Chunks::new(types, "mthca_icm")?,
        segments: Segments::new(types, "mthca_icm_chunk.mem", "scatterlist", "dma_length")?,
        tables: tables(types, device)?,
    };
    Ok(KBox::new(driver, GFP_KERNEL)?)
}

impl Driver for Mthca {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        let succeeded_on = |dev| call.result == 0 && Address(dev) == self.device;
        if call.function == COMMAND {
            self.commands.record(call, activity)?;
        } else if call.function == MAP_PAGE {
            let [dev, address] = self.map_page.map(|it| call.get(it));
            if succeeded_on(dev) {
                activity.map(address, 1, false)?;
            }
        } else {
            let [dev, icm, address] = self.map.map(|it| call.get(it));
            if succeeded_on(dev) {
                let pages = self.chunks.pages(Address(icm), |_| Some(self.segments))?;
                activity.map(address, pages, false)?;
            }
        }
        Some(())
    }

    fn meter(&self, _: Counts, _: &Device) -> Result<Option<i64>> {
        self.tables.entries().map(Some)
    }
}
