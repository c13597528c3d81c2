// SPDX-License-Identifier: GPL-2.0

//! Mellanox ConnectX to ConnectX-3.
//!
//! ICM tables are mapped by the chunk. QP numbers are handed out round-robin, so the addresses in
//! the tables that they index keep moving until the numbers wrap. Those addresses can be lost only
//! with their numbers or their pages, and both are counted.

mod cq;
mod sizes;

use super::{
    internals::{
        boxed,
        hcr::{HcrCommands, MAP_ICM, RELEASES},
        icm::{CounterUnit, IcmCounter, IcmDecoder, IcmEvent, IcmHooks, VIRTUAL_FUNCTION},
        icm_table::{ChunkList, IcmTables, Segments, ENTRIES},
        numbers::{id_table, HostAllocators, NumberSource},
        queues::{CqArgument, OverrunTest, Queues},
        CallHooks, DriverDevice, Hop,
    },
    Driver, FragilePath, Internals, Properties,
};
use crate::{
    ib::{
        types::Object::{Ah, Cq, Mr, Pd, Qp, Srq},
        Device,
    },
    sys::layout::Address,
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::DetailedError,
        text::text,
    },
};
use core::ops::Range;
use kernel::prelude::*;

pub(super) const DRIVER: Driver = Driver {
    id: 2,
    properties: Properties {
        // `mlx4_buf_alloc` takes anything over two pages one page at a time.
        pages_queues: true,
        ..Properties::UNKNOWN
    },
    known_faults: &[],
    arithmetic: Some(sizes::explain),
    internals: Internals {
        module: "mlx4_ib",
        device: &[
            Hop::Container("mlx4_ib_dev.ib_dev", "ib_device"),
            Hop::Pointer("mlx4_ib_dev.dev", "mlx4_dev"),
        ],
        core_module: Some("mlx4_core"),
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        icm: Some(ICM),
        queues: Some(QUEUES),
        fragile_paths: FRAGILE_PATHS,
    },
};

const FRAGILE_PATHS: &[FragilePath] = &[FragilePath {
    name: "failed-cq-loses-mtt",
    functions: &["mlx4_cq_alloc", "mlx4_ib_create_cq"],
    only_with: None,
    warns_in: None,
    cause: "mlx4_ib_create_cq frees the buffer of a CQ that has failed, and not its MTT entries",
}];

const PRIV: Hop = Hop::Container("mlx4_priv.dev", "mlx4_dev");
/// The allocator of ordinary QP numbers.
const QP_BITMAP: Hop = Hop::Pointer("mlx4_priv.qp_table.bitmap_gen", "mlx4_bitmap");

const ALLOCATORS: HostAllocators = HostAllocators {
    // A virtual function sets up only the first, and asks its physical function for the rest.
    allocators: &[
        (Pd, &[PRIV], id_table("mlx4_priv.pd_bitmap")),
        (Cq, &[PRIV], id_table("mlx4_priv.cq_table.bitmap")),
        (Qp, &[PRIV, QP_BITMAP], id_table("mlx4_bitmap")),
        (Srq, &[PRIV], id_table("mlx4_priv.srq_table.bitmap")),
        (Mr, &[PRIV], id_table("mlx4_priv.mr_table.mpt_bitmap")),
    ],
    unnumbered: &[Ah],
};

const MLX4_EVENT_TYPE_CQ_ERROR: u64 = 4;

const QUEUES: Queues = Queues {
    cq: "mlx4_ib_cq.ibcq",
    cq_number: "mlx4_ib_cq.mcq.cqn",
    label: |number, f| write!(f, "CQN {number:06x}"),
    cq_decoder: |types| Ok(boxed(cq::Mlx4Cqs::new(types)?)?),
    user_cqs: None,
    qp: "mlx4_ib_qp.ibqp",
    depths: ["mlx4_ib_qp.sq.max_post", "mlx4_ib_qp.rq.max_post"],
    user_send_ring: Some("mlx4_ib_qp.sq.wqe_cnt"),
    gsi_depths: None,
    overrun_function: Function(c"mlx4_ib:mlx4_ib_cq_event"),
    overrun_test: OverrunTest::Argument("type", MLX4_EVENT_TYPE_CQ_ERROR),
    overrun_cq: CqArgument::Pointer {
        name: "cq",
        member: "mlx4_ib_cq.mcq",
        structure: "mlx4_cq",
    },
    reports_access_errors_alike: true,
    untracked_cqs: None,
    doorbell: Some(Function(c"mlx4_core:mlx4_uar_alloc")),
    doorbell_allocator: Some((&[PRIV], id_table("mlx4_priv.uar_table.bitmap"))),
    completions: None,
};

const MAP: Function = Function(c"mlx4_core:mlx4_map_cmd");
/// A virtual function's commands pass this too, on their way to its physical function.
const COMMAND: Function = Function(c"mlx4_core:__mlx4_cmd");

/// PCI device IDs, which identify a virtual function in a guest too.
const VIRTUAL_FUNCTIONS: &[u32] = &[0x1002, 0x1004];

/// The ICM tables that QP numbers index.
const QP_TABLES: [&str; 5] = [
    "qp_table.qp_table",
    "qp_table.auxc_table",
    "qp_table.altc_table",
    "qp_table.rdmarc_table",
    "qp_table.cmpt_table",
];
const OTHER_TABLES: [&str; 6] = [
    "cq_table.table",
    "cq_table.cmpt_table",
    "srq_table.table",
    "srq_table.cmpt_table",
    "mr_table.dmpt_table",
    "mr_table.mtt_table",
];

const ICM: IcmHooks = IcmHooks {
    absent: |device| {
        let is_virtual = VIRTUAL_FUNCTIONS.contains(&device.vendor_part_id());
        is_virtual.then_some(VIRTUAL_FUNCTION)
    },
    pages: CallHooks {
        functions: &[MAP, COMMAND],
        decoder: |device| Ok(boxed(Mlx4Icm::new(device)?)?),
    },
    commands: CallHooks {
        functions: &[COMMAND],
        decoder: |device| Ok(boxed(HcrCommands::new(device, COMMAND)?)?),
    },
    polled_commands: &[],
    refusals: None,
    releases: RELEASES,
    has_addresses: true,
    counters: &[
        IcmCounter {
            key: "qp_numbers",
            noun: "QP numbers",
            unit: CounterUnit::Numbers,
            per_object: 4,
        },
        ENTRIES,
    ],
    past_refusals: None,
};

struct Mlx4Icm {
    device: Address,
    map_arguments: [Argument; 4],
    commands: HcrCommands,
    chunks: ChunkList,
    /// Says which of the next two arrays a chunk uses.
    is_coherent: Member,
    coherent: Segments,
    streaming: Segments,
    /// The ICM addresses of [`QP_TABLES`].
    qp_tables: [Range<u64>; QP_TABLES.len()],
    /// Where [`QP_BITMAP`] leads.
    qp_bitmap: Address,
    /// How many numbers that allocator has.
    qp_numbers: u64,
    /// Where it counts the free ones.
    free_qp_numbers: Member,
    tables: IcmTables,
}

impl Mlx4Icm {
    fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        let types = &device.types;
        let private = Hop::follow(&[PRIV], device.address, types)?;
        let mut qp_tables = [const { 0..0 }; QP_TABLES.len()];
        for (range, name) in qp_tables.iter_mut().zip(QP_TABLES) {
            *range = table_addresses(types, private, name)?;
        }
        let qp_bitmap = Hop::follow(&[QP_BITMAP], private, types)?;
        let qp_numbers = qp_bitmap.number(types.number("mlx4_bitmap.max")?);

        Ok(Self {
            device: device.address,
            map_arguments: MAP.arguments(types, ["dev", "op", "icm", "virt"])?,
            commands: HcrCommands::new(device, COMMAND)?,
            chunks: ChunkList::new(types, "mlx4_icm")?,
            is_coherent: types.number("mlx4_icm_chunk.coherent")?,
            coherent: Segments::new(types, "mlx4_icm_chunk.buf", "mlx4_icm_buf", "size")?,
            streaming: Segments::new(types, "mlx4_icm_chunk.sg", "scatterlist", "dma_length")?,
            qp_tables,
            qp_bitmap,
            qp_numbers: qp_numbers.ok_or(EFAULT)?,
            free_qp_numbers: types.number("mlx4_bitmap.avail")?,
            tables: find_tables(types, private)?,
        })
    }

    /// Returns the pages of the `mlx4_icm` at `icm`.
    fn pages(&self, icm: Address) -> Option<u64> {
        let segments_of = |chunk: Address| match chunk.number(self.is_coherent)? {
            0 => Some(self.streaming),
            _ => Some(self.coherent),
        };
        self.chunks.pages(icm, segments_of)
    }
}

fn find_tables(types: &Types<'_>, private: Address) -> Result<IcmTables, DetailedError> {
    let array = types.pointer_to_pointers("mlx4_icm_table.icm", "mlx4_icm")?;
    let length = types.number("mlx4_icm_table.num_icm")?;
    let mut tables = IcmTables::new(types, "mlx4_icm")?;
    for name in Iterator::chain(QP_TABLES.iter(), &OTHER_TABLES) {
        let member = types.structure(&text!("mlx4_priv.{name}")?, "mlx4_icm_table")?;
        let table = private.plus(member.offset);
        let (array, length) = table
            .follow(array)
            .zip(table.number(length))
            .ok_or(EFAULT)?;
        tables.add(array, length)?;
    }
    Ok(tables)
}

fn table_addresses(
    types: &Types<'_>,
    private: Address,
    table: &str,
) -> Result<Range<u64>, DetailedError> {
    let read = |member: &str| -> Result<u64, DetailedError> {
        let member = types.number(&text!("mlx4_priv.{table}.{member}")?)?;
        Ok(private.number(member).ok_or(EFAULT)?)
    };
    let start = read("virt")?;
    let bytes = read("num_obj")?.saturating_mul(read("obj_size")?);
    Ok(start..start.saturating_add(bytes))
}

impl IcmDecoder for Mlx4Icm {
    fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        if call.function == COMMAND {
            return self.commands.decode_with_unmaps(call);
        }
        let [dev, opcode, icm, address] = self.map_arguments.map(|argument| call.get(argument));
        // The same function maps the firmware's own area and the auxiliary ICM.
        if call.result != 0 || Address(dev) != self.device || opcode != u64::from(MAP_ICM) {
            return Some(IcmEvent::Unrelated);
        }
        Some(IcmEvent::Mapped {
            address,
            pages: self.pages(Address(icm))?,
            is_by_number: self.qp_tables.iter().any(|table| table.contains(&address)),
        })
    }

    fn lent_pages(&self) -> Option<u64> {
        self.tables.sum(|icm| self.pages(icm)).ok()
    }

    fn read(&self, unit: CounterUnit, _: &Device) -> Result<Option<i64>> {
        if unit == CounterUnit::Entries {
            return self.tables.entries().map(Some);
        }
        let free = self.qp_bitmap.number(self.free_qp_numbers).ok_or(EFAULT)?;
        Ok(Some(self.qp_numbers.wrapping_sub(free) as i64))
    }

    fn round_robin_numbers(&self) -> Option<u64> {
        Some(self.qp_numbers)
    }
}
