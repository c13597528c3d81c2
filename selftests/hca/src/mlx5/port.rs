// SPDX-License-Identifier: GPL-2.0

//! The one port, and the registers behind ACCESS_REG.
//!
//! Each query returns what follows the 16-byte header of its command's output.

use crate::command::Status;
use crate::engine::{lid, SM_LID};
use crate::field::{build, Field};
use crate::link::Link;
use crate::mad::{self, DEFAULT_PKEY, EIGHT_VLS, LINK_LOCAL_PREFIX, NODE_GUID};

pub const PORT: u64 = 1;
const REPLY_SIZE: usize = 0x80;

// `hca_vport_context`.
const PHYSICAL_STATE: Field = Field::bits(0x110, 4);
const PORT_STATE: Field = Field::bits(0x118, 4);
const VPORT_STATE: Field = Field::bits(0x11c, 4);
const SYSTEM_GUID: Field = Field::bits(0x140, 64);
const PORT_GUID: Field = Field::bits(0x180, 64);
const OWN_GUID: Field = Field::bits(0x1c0, 64);
const CAPABILITIES: Field = Field::bits(0x200, 32);
const CAPABILITIES_TO_CHANGE: Field = Field::bits(0x220, 32);
const LID: Field = Field::bits(0x300, 16);
const MANAGER_LID: Field = Field::bits(0x320, 16);

const GID_PREFIX: Field = Field::bits(0x00, 64);
const GID_GUID: Field = Field::bits(0x40, 64);
const PKEY: Field = Field::bits(0x10, 16);

const REGISTER_PMTU: u64 = 0x5003;
const REGISTER_PTYS: u64 = 0x5004;
const REGISTER_PAOS: u64 = 0x5006;
const REGISTER_PPCNT: u64 = 0x5008;
const REGISTER_PVLC: u64 = 0x500f;
const REGISTER_NODE_DESC: u64 = 0x6001;
const REGISTER_HOST_ENDIANNESS: u64 = 0x7004;
const REGISTER_NIC_CAP: u64 = 0xc00d;
const REGISTER_VHCA_ICM_CTRL: u64 = 0xc010;

const PMTU_MAX: Field = Field::bits(0x20, 16);
const PMTU_OPERATIONAL: Field = Field::bits(0x60, 16);
const PTYS_ETHERNET_MODES: Field = Field::bits(0x60, 32);
const PTYS_ETHERNET_MODE: Field = Field::bits(0x120, 32);
const PTYS_WIDTH: Field = Field::bits(0x140, 16);
const PTYS_SPEED: Field = Field::bits(0x150, 16);
const PVLC_CAPABILITY: Field = Field::bits(0x3c, 4);
const NIC_CAP_VHCA_ICM_CTRL: Field = Field::bits(0x1a, 1);
const CUR_ALLOC_ICM: Field = Field::bits(0xc0, 32);

pub const MTU: u64 = 4096;
/// An Ethernet MTU of 1,500 bytes, with a header, a VLAN tag and a checksum.
pub const FRAME_SIZE: u64 = 1522;
const MODE_100GBASE_CR4: u64 = 1 << 20;
const WIDTH_4X: u64 = 1 << 2;
const SPEED_EDR: u64 = 1 << 5;

/// The port's capability mask once the context of MODIFY_HCA_VPORT_CONTEXT is applied to it.
pub fn modify(capabilities: u64, context: &[u8]) -> u64 {
    let chosen = CAPABILITIES_TO_CHANGE.get(context);
    (capabilities & !chosen) | (CAPABILITIES.get(context) & chosen)
}

pub fn context(link: Link, capabilities: u64) -> Vec<u8> {
    let (physical_state, state, lid, manager) = match link {
        Link::Down => (mad::PHYSICAL_POLLING, mad::PORT_DOWN, 0, 0),
        _ => (mad::PHYSICAL_LINK_UP, mad::PORT_ACTIVE, lid(PORT), SM_LID),
    };
    let fields = [
        (PHYSICAL_STATE, physical_state),
        (PORT_STATE, state),
        (VPORT_STATE, state),
        (LID, lid),
        (MANAGER_LID, manager),
        (SYSTEM_GUID, NODE_GUID),
        (PORT_GUID, mad::port_guid(PORT)),
        (OWN_GUID, NODE_GUID),
        (CAPABILITIES, capabilities),
        (CAPABILITIES_TO_CHANGE, u64::MAX),
    ];
    build(REPLY_SIZE, &fields)
}

pub fn gid(index: u64) -> Vec<u8> {
    let guid = if index == 0 { mad::port_guid(PORT) } else { 0 };
    build(
        REPLY_SIZE,
        &[(GID_PREFIX, LINK_LOCAL_PREFIX), (GID_GUID, guid)],
    )
}

pub fn pkey(index: u64) -> Vec<u8> {
    let pkey = if index == 0 { DEFAULT_PKEY } else { 0 };
    build(REPLY_SIZE, &[(PKEY, pkey)])
}

/// Reads a register; writes have no effect. `icm` is the pages in use, if they are reported.
pub fn register(id: u64, link: Link, icm: Option<u64>) -> Result<Vec<u8>, Status> {
    let is_ethernet = link == Link::Roce;
    let fields: &[(Field, u64)] = match (id, icm) {
        (REGISTER_HOST_ENDIANNESS, _) => &[],
        (REGISTER_NODE_DESC, _) => return Ok(b"rdmastress mlx5 model".to_vec()),
        (REGISTER_PAOS | REGISTER_PPCNT, _) if is_ethernet => &[],
        (REGISTER_PMTU, _) if is_ethernet => {
            &[(PMTU_MAX, FRAME_SIZE), (PMTU_OPERATIONAL, FRAME_SIZE)]
        }
        (REGISTER_PTYS, _) if is_ethernet => &[
            (PTYS_ETHERNET_MODES, MODE_100GBASE_CR4),
            (PTYS_ETHERNET_MODE, MODE_100GBASE_CR4),
        ],
        (REGISTER_PMTU, _) => &[(PMTU_MAX, MTU), (PMTU_OPERATIONAL, MTU)],
        (REGISTER_PTYS, _) => &[(PTYS_WIDTH, WIDTH_4X), (PTYS_SPEED, SPEED_EDR)],
        (REGISTER_PVLC, _) => &[(PVLC_CAPABILITY, EIGHT_VLS)],
        (REGISTER_NIC_CAP, _) => &[(NIC_CAP_VHCA_ICM_CTRL, icm.is_some().into())],
        (REGISTER_VHCA_ICM_CTRL, Some(pages)) => &[(CUR_ALLOC_ICM, pages)],
        _ => return Err(Status::BadParameter),
    };
    Ok(build(REPLY_SIZE, fields))
}
