// SPDX-License-Identifier: GPL-2.0

//! InfiniHost III without memory of its own. Tables are mapped by the chunk, doorbells by the page.

use super::{
    activity::Activity,
    hcr::{Chunks, Commands, Segments, RELEASES},
    Driver, Family,
};
use crate::{
    btf::Argument,
    probe::{Address, Call, Function, Layouts},
    refusal::Refusal,
    verbs::Device,
};
use kernel::prelude::*;

const MAP: Function = Function(c"ib_mthca:mthca_MAP_ICM");
const MAP_PAGE: Function = Function(c"ib_mthca:mthca_MAP_ICM_page");
/// The driver polls for commands only while it starts and stops.
const COMMAND: Function = Function(c"ib_mthca:mthca_cmd_wait");

/// The PCI device IDs of Tavor, and of Arbel when it acts as one.
const WITH_OWN_MEMORY: &[u32] = &[0x5a44, 0x6278];

pub(super) const FAMILY: Family = Family {
    module: "ib_mthca",
    absent: |device| {
        let has_memory = WITH_OWN_MEMORY.contains(&device.part());
        has_memory.then_some("this adapter has memory of its own, and no ICM")
    },
    open,
    functions: &[MAP, MAP_PAGE, COMMAND],
    releases: RELEASES,
    has_addresses: true,
    meter: None,
};

struct Mthca {
    device: Address,
    map: [Argument; 3],
    map_page: [Argument; 2],
    commands: Commands,
    chunks: Chunks,
    segments: Segments,
}

fn open(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, Refusal> {
    let types = &layouts.of("ib_mthca")?;
    let driver = Mthca {
        device: Address::around(device, types, "mthca_dev.ib_dev")?,
        map: MAP.arguments(types, ["dev", "icm", "virt"])?,
        map_page: MAP_PAGE.arguments(types, ["dev", "virt"])?,
        commands: Commands::new(COMMAND, types)?,
        chunks: Chunks::new(types, "mthca_icm")?,
        segments: Segments::new(types, "mthca_icm_chunk.mem", "scatterlist", "dma_length")?,
    };
    Ok(KBox::new(driver, GFP_KERNEL)?)
}

impl Driver for Mthca {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        let succeeded_on = |dev| call.result == 0 && Address(dev) == self.device;
        if call.function == COMMAND {
            self.commands.returned(self.device, call, activity)?;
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
}
