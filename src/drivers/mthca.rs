// SPDX-License-Identifier: GPL-2.0

//! Mellanox InfiniHost and InfiniHost III.
//!
//! An adapter without memory of its own has ICM. Tables are mapped by the chunk, and doorbell
//! records by the page.

mod cq;
mod doorbells;

use super::{
    internals::{
        boxed,
        hcr::{HcrCommands, RELEASES},
        icm::{CounterUnit, IcmDecoder, IcmEvent, IcmHooks},
        icm_table::{ChunkList, IcmTables, Segments, ENTRIES},
        numbers::{id_table, HostAllocators, NumberSource},
        queues::{CqArgument, OverrunTest, Queues, IB_EVENT_CQ_ERR},
        CallHooks, DriverDevice, Hop,
    },
    Driver, Internals, KnownFault, Properties, Quirk, Quirks, Symptom,
};
use crate::{
    ib::{types::Object, Device},
    sys::layout::Address,
    trace::{Call, Function},
    util::{btf::Argument, error::DetailedError, text::text},
};
use doorbells::{Doorbells, ALLOC_DOORBELL};
use kernel::prelude::*;

pub(super) const DRIVER: Driver = Driver {
    id: 5,
    properties: Properties {
        quirks: Quirks::NONE
            .with(Quirk::DestroyBreaksPoll)
            // `mthca_buf_alloc` passes 0 to `get_order`.
            .with(Quirk::ZeroSizeIsUndefined),
        ..Properties::UNKNOWN
    },
    known_faults: &[KnownFault {
        symptom: Symptom::PollFindsDestroyedQp,
        cause: "mthca_free_qp takes a QP out of its table before it removes its completions",
    }],
    internals: Internals {
        module: "ib_mthca",
        device: &[Hop::Container("mthca_dev.ib_dev", "ib_device")],
        core_module: None,
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        icm: Some(ICM),
        queues: Some(QUEUES),
        fragile_paths: &[],
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Object::Pd, &[], id_table("mthca_dev.pd_table.alloc")),
        (Object::Cq, &[], id_table("mthca_dev.cq_table.alloc")),
        (Object::Qp, &[], id_table("mthca_dev.qp_table.alloc")),
        (Object::Srq, &[], id_table("mthca_dev.srq_table.alloc")),
        (Object::Mr, &[], id_table("mthca_dev.mr_table.mpt_alloc")),
        // Only an adapter with memory of its own sets this up.
        (Object::Ah, &[], id_table("mthca_dev.av_table.alloc")),
    ],
    unnumbered: &[Object::Ah],
};

const QUEUES: Queues = Queues {
    cq: "mthca_cq.ibcq",
    cq_number: "mthca_cq.cqn",
    label: |number, f| write!(f, "CQN {number:06x}"),
    cq_decoder: |types| Ok(boxed(cq::MthcaCqs::new(types)?)?),
    user_cqs: Some("mthca does not show the indices of a process's CQ, or whether it is armed"),
    qp: "mthca_qp.ibqp",
    depths: ["mthca_qp.sq.max", "mthca_qp.rq.max"],
    user_send_ring: None,
    gsi_depths: None,
    overrun_function: Function(c"ib_mthca:mthca_cq_event"),
    overrun_test: OverrunTest::Argument("event_type", IB_EVENT_CQ_ERR),
    overrun_cq: CqArgument::DeviceAndNumber(["dev", "cqn"]),
    reports_access_errors_alike: true,
    untracked_cqs: None,
    doorbell: Some(Function(c"ib_mthca:mthca_uar_alloc")),
    doorbell_allocator: Some((&[], id_table("mthca_dev.uar_table.alloc"))),
    completions: None,
};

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

const ICM: IcmHooks = IcmHooks {
    absent: |device| {
        let has_memory = WITH_OWN_MEMORY.contains(&device.vendor_part_id());
        has_memory.then_some("this adapter has memory of its own, and no ICM")
    },
    pages: CallHooks {
        functions: &[MAP, MAP_PAGE, COMMAND, ALLOC_DOORBELL],
        decoder: |device| Ok(boxed(MthcaIcm::new(device)?)?),
    },
    commands: CallHooks {
        functions: &[COMMAND],
        decoder: |device| Ok(boxed(HcrCommands::new(device, COMMAND)?)?),
    },
    polled_commands: &[Function(c"ib_mthca:mthca_cmd_poll")],
    refusals: Some(CallHooks {
        functions: &[COMMAND, ALLOC_DOORBELL],
        decoder: |device| Ok(boxed(MthcaRefusals::new(device)?)?),
    }),
    releases: RELEASES,
    has_addresses: true,
    counters: &[ENTRIES],
    past_refusals: None,
};

/// Decodes refused commands, and refused doorbell records where their table can be read.
struct MthcaRefusals {
    commands: HcrCommands,
    doorbells: Option<Doorbells>,
}

impl MthcaRefusals {
    fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            commands: HcrCommands::new(device, COMMAND)?,
            doorbells: Doorbells::new(device).ok(),
        })
    }
}

impl IcmDecoder for MthcaRefusals {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        match &self.doorbells {
            _ if call.function == COMMAND => self.commands.decode(call),
            Some(doorbells) => doorbells.decode(call),
            None => Some(IcmEvent::Unrelated),
        }
    }
}

struct MthcaIcm {
    device: Address,
    map_arguments: [Argument; 3],
    map_page_arguments: [Argument; 2],
    commands: HcrCommands,
    chunks: ChunkList,
    segments: Segments,
    tables: IcmTables,
    doorbells: Doorbells,
}

impl MthcaIcm {
    fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        let types = &device.types;
        Ok(Self {
            device: device.address,
            map_arguments: MAP.arguments(types, ["dev", "icm", "virt"])?,
            map_page_arguments: MAP_PAGE.arguments(types, ["dev", "virt"])?,
            commands: HcrCommands::new(device, COMMAND)?,
            chunks: ChunkList::new(types, "mthca_icm")?,
            segments: Segments::new(types, "mthca_icm_chunk.mem", "scatterlist", "dma_length")?,
            tables: find_tables(device)?,
            doorbells: Doorbells::new(device)?,
        })
    }
}

fn find_tables(device: &DriverDevice<'_>) -> Result<IcmTables, DetailedError> {
    let types = &device.types;
    let array = types.pointer("mthca_icm_table.icm", "mthca_icm")?;
    let length = types.number("mthca_icm_table.num_icm")?;
    let mut tables = IcmTables::new(types, "mthca_icm")?;
    for name in TABLES {
        let pointer = types.pointer(&text!("mthca_dev.{name}")?, "mthca_icm_table")?;
        let table = device.address.follow(pointer).ok_or(EFAULT)?;
        // An adapter without SRQs has no table for them.
        if table != Address::NULL {
            tables.add(
                table.plus(array.offset),
                table.number(length).ok_or(EFAULT)?,
            )?;
        }
    }
    Ok(tables)
}

impl IcmDecoder for MthcaIcm {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        if call.function == COMMAND {
            return self.commands.decode_with_unmaps(call);
        }
        if call.function == ALLOC_DOORBELL {
            return self.doorbells.decode(call);
        }
        let (dev, icm, address) = if call.function == MAP_PAGE {
            let [dev, address] = self.map_page_arguments.map(|argument| call.get(argument));
            (dev, None, address)
        } else {
            let [dev, icm, address] = self.map_arguments.map(|argument| call.get(argument));
            (dev, Some(Address(icm)), address)
        };
        if call.result != 0 || Address(dev) != self.device {
            return Some(IcmEvent::Unrelated);
        }
        let pages = match icm {
            Some(icm) => self.chunks.pages(icm, |_| Some(self.segments))?,
            None => 1,
        };
        Some(IcmEvent::Mapped {
            address,
            pages,
            is_by_number: false,
        })
    }

    fn lent_pages(&self) -> Option<u64> {
        let pages = |icm| self.chunks.pages(icm, |_| Some(self.segments));
        self.tables.sum(pages).ok()
    }

    fn doubtful_doorbell_pages(&self) -> Option<u16> {
        let [low, high] = [true, false].map(|is_low| self.doorbells.unmapped(is_low).flatten());
        Some(low?.saturating_add(high?))
    }

    fn read(&self, _: CounterUnit, _: &Device) -> Result<Option<i64>> {
        self.tables.entries().map(Some)
    }
}
