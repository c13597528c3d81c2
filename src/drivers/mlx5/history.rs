// SPDX-License-Identifier: GPL-2.0

//! The driver's own counts of the commands that the firmware has refused, which debugfs shows too.

use crate::{
    drivers::internals::{icm::PastRefusals, DriverDevice},
    sys::layout::{Address, XARRAY},
    util::error::DetailedError,
};
use kernel::prelude::*;

const ALLOC_UAR: u64 = 0x802;
/// The commands that create what a consumer asks for.
const CREATES: &[(u64, &str)] = &[
    (0x200, "CREATE_MKEY"),
    (0x400, "CREATE_CQ"),
    (0x500, "CREATE_QP"),
    (0x600, "CREATE_PSV"),
    (0x700, "CREATE_SRQ"),
    (0x710, "CREATE_DCT"),
    (0x800, "ALLOC_PD"),
    (ALLOC_UAR, "ALLOC_UAR"),
    (0x816, "ALLOC_TRANSPORT_DOMAIN"),
    (0x90c, "CREATE_RMP"),
    (0xa04, "CREATE_UCTX"),
    (0xa08, "CREATE_UMEM"),
];
/// `MLX5_CMD_STAT_LIM_ERR` and `MLX5_CMD_STAT_NO_RES_ERR`.
const SHORTAGES: [u8; 2] = [0x8, 0xf];
/// An XArray of opcodes has no more levels than this.
const MAX_LEVELS: usize = 4;

/// Returns the pointer at `index` in the XArray at `array`, which must not be changing.
fn load(array: Address, mut index: u64) -> Option<Address> {
    let mut entry = array.plus(XARRAY.head).unsigned(8)?;
    for _ in 0..MAX_LEVELS {
        // A node is tagged with 2.
        if entry & 3 != 2 {
            return (entry != 0 && index == 0).then_some(Address(entry));
        }
        let node = Address(entry - 2);
        let span = 1u64.checked_shl(node.plus(XARRAY.shift).unsigned(1)? as u32)?;
        let slot = Some(index / span).filter(|&slot| slot < XARRAY.slot_count)?;
        entry = node.plus(XARRAY.slots + slot * 8).unsigned(8)?;
        index %= span;
    }
    None
}

pub(super) fn past_refusals(
    device: &DriverDevice<'_>,
) -> Result<KVec<PastRefusals>, DetailedError> {
    let types = &device.types;
    let array = types.structure("mlx5_core_dev.cmd.stats", "xarray")?;
    let count = types.number("mlx5_cmd_stats.failed_mbox_status")?;
    let status = types.number("mlx5_cmd_stats.last_failed_mbox_status")?;
    let mut refusals = KVec::new();
    for &(opcode, command) in CREATES {
        let Some(stats) = load(device.address.plus(array.offset), opcode) else {
            continue;
        };
        let (count, status) = stats
            .number(count)
            .zip(stats.number(status))
            .ok_or(EFAULT)?;
        if count > 0 {
            let status = status as u8;
            let refused = PastRefusals {
                command,
                count,
                status,
                is_shortage: SHORTAGES.contains(&status),
                is_for_doorbells: opcode == ALLOC_UAR,
            };
            refusals.push(refused, GFP_KERNEL)?;
        }
    }
    Ok(refusals)
}
