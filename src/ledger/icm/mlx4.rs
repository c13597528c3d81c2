// SPDX-License-Identifier: GPL-2.0

//! ConnectX to ConnectX-3. Tables are mapped by the chunk.
//!
//! QP numbers are handed out round-robin, so the addresses in the tables that they index keep
//! moving until the numbers wrap. Those addresses can be lost only with their numbers or their
//! pages, and both are counted.

use super::{
    activity::Activity,
    hcr::{Chunks, Commands, Segments, MAP_ICM, RELEASES},
    tables::{Tables, ENTRIES},
    Counts, Driver, Family, Meter, VIRTUAL_FUNCTION,
};
use crate::{
    ib::Device,
    sys::layout::{Address, Layouts},
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::DetailedError,
        text::text,
    },
};
use core::ops::Range;
use kernel::prelude::*;

const MAP: Function = Function(c"mlx4_core:mlx4_map_cmd");
const COMMAND: Function = Function(c"mlx4_core:__mlx4_cmd");

/// PCI device IDs, which tell a virtual function in a guest too.
const VIRTUAL_FUNCTIONS: &[u32] = &[0x1002, 0x1004];
const QP_TABLES: [&str; 5] = ["qp", "auxc", "altc", "rdmarc", "cmpt"];
const OTHER_TABLES: [&str; 6] = [
    "cq_table.table",
    "cq_table.cmpt_table",
    "srq_table.table",
    "srq_table.cmpt_table",
    "mr_table.dmpt_table",
    "mr_table.mtt_table",
];

pub(super) const FAMILY: Family = Family {
    module: "mlx4_ib",
    absent: |device| {
        let is_virtual = VIRTUAL_FUNCTIONS.contains(&device.part());
        is_virtual.then_some(VIRTUAL_FUNCTION)
    },
    open,
    functions: &[MAP, COMMAND],
    open_commands,
    command: &[COMMAND],
    releases: RELEASES,
    has_addresses: true,
    meters: &[
        Meter {
            key: "qp_numbers",
            what: "QP numbers",
            counts: Counts::Numbers,
            per_object: 4,
        },
        ENTRIES,
    ],
};

struct Mlx4 {
    device: Address,
    map: [Argument; 4],
    commands: Commands,
    chunks: Chunks,
    is_coherent: Member,
    coherent: Segments,
    streaming: Segments,
    /// The ICM addresses of the tables that QP numbers index.
    qp_tables: [Range<u64>; QP_TABLES.len()],
    /// The allocator of ordinary QP numbers, how many it has, and where it counts the free ones.
    bitmap: Address,
    numbers: u64,
    free: Member,
    tables: Tables,
}

fn tables(types: &Types<'_>, private: Address) -> Result<Tables, DetailedError> {
    let array = types.pointer_to_pointers("mlx4_icm_table.icm", "mlx4_icm")?;
    let length = types.number("mlx4_icm_table.num_icm")?;
    let mut tables = Tables::new(types, "mlx4_icm")?;
    let qp_paths = QP_TABLES
        .iter()
        .map(|name| text!("mlx4_priv.qp_table.{name}_table"));
    let other_paths = OTHER_TABLES.iter().map(|name| text!("mlx4_priv.{name}"));
    for path in Iterator::chain(qp_paths, other_paths) {
        let table = private.plus(types.structure(&path?, "mlx4_icm_table")?.offset);
        tables.add(table.follow(array).ok_or(EFAULT)?, table.number(length))?;
    }
    Ok(tables)
}

fn qp_table(types: &Types<'_>, private: Address, name: &str) -> Result<Range<u64>, DetailedError> {
    let read = |member: &str| -> Result<u64, DetailedError> {
        let member = types.number(&text!("mlx4_priv.qp_table.{name}_table.{member}")?)?;
        Ok(private.number(member).ok_or(EFAULT)?)
    };
    let (start, bytes) = (
        read("virt")?,
        read("num_obj")?.saturating_mul(read("obj_size")?),
    );
    Ok(start..start.saturating_add(bytes))
}

/// Returns the `mlx4_dev` of `device`.
fn core(device: &Device, layouts: &Layouts) -> Result<Address, DetailedError> {
    let types = &layouts.of("mlx4_ib")?;
    let outer = Address::around(device, types, "mlx4_ib_dev.ib_dev")?;
    Ok(outer
        .follow(types.pointer("mlx4_ib_dev.dev", "mlx4_dev")?)
        .ok_or(EFAULT)?)
}

/// A virtual function's commands pass the same function, on their way to its physical function.
fn open_commands(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let commands = Commands::new(core(device, layouts)?, COMMAND, &layouts.of("mlx4_core")?)?;
    Ok(KBox::new(commands, GFP_KERNEL)?)
}

fn open(device: &Device, layouts: &Layouts) -> Result<KBox<dyn Driver>, DetailedError> {
    let device = core(device, layouts)?;
    let types = &layouts.of("mlx4_core")?;

    let private = device.container(types.structure("mlx4_priv.dev", "mlx4_dev")?);
    let mut qp_tables = [const { 0..0 }; QP_TABLES.len()];
    for (range, name) in qp_tables.iter_mut().zip(QP_TABLES) {
        *range = qp_table(types, private, name)?;
    }
    let bitmap = types.pointer("mlx4_priv.qp_table.bitmap_gen", "mlx4_bitmap")?;
    let bitmap = private.follow(bitmap).ok_or(EFAULT)?;
    let numbers = bitmap.number(types.number("mlx4_bitmap.max")?);

    let driver = Mlx4 {
        device,
        map: MAP.arguments(types, ["dev", "op", "icm", "virt"])?,
        commands: Commands::new(device, COMMAND, types)?,
        chunks: Chunks::new(types, "mlx4_icm")?,
        is_coherent: types.number("mlx4_icm_chunk.coherent")?,
        coherent: Segments::new(types, "mlx4_icm_chunk.buf", "mlx4_icm_buf", "size")?,
        streaming: Segments::new(types, "mlx4_icm_chunk.sg", "scatterlist", "dma_length")?,
        qp_tables,
        bitmap,
        numbers: numbers.ok_or(EFAULT)?,
        free: types.number("mlx4_bitmap.avail")?,
        tables: tables(types, private)?,
    };
    Ok(KBox::new(driver, GFP_KERNEL)?)
}

impl Driver for Mlx4 {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        if call.function == COMMAND {
            return self.commands.record(call, activity);
        }
        let [dev, opcode, icm, address] = self.map.map(|it| call.get(it));
        if call.result != 0 || Address(dev) != self.device || opcode != u64::from(MAP_ICM) {
            return Some(());
        }
        let segments = |chunk: Address| match chunk.number(self.is_coherent)? {
            0 => Some(self.streaming),
            _ => Some(self.coherent),
        };
        let numbered = self.qp_tables.iter().any(|it| it.contains(&address));
        activity.map(
            address,
            self.chunks.pages(Address(icm), segments)?,
            numbered,
        )
    }

    fn meter(&self, counts: Counts, _: &Device) -> Result<Option<i64>> {
        if counts == Counts::Entries {
            return self.tables.entries().map(Some);
        }
        let free = self.bitmap.number(self.free).ok_or(EFAULT)?;
        Ok(Some(self.numbers.wrapping_sub(free) as i64))
    }

    fn numbers(&self) -> Option<u64> {
        Some(self.numbers)
    }
}
