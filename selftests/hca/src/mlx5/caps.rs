// SPDX-License-Identifier: GPL-2.0

//! The capabilities that QUERY_HCA_CAP reports, by group. What is not named here is zero.

use crate::field::{build, fill, Field};
use crate::link::Link;

pub const LOG_QPS: u64 = 16;
pub const LOG_CQS: u64 = 16;
pub const LOG_SRQS: u64 = 16;
pub const LOG_MKEYS: u64 = 17;
pub const LOG_PDS: u64 = 15;
pub const LOG_EQS: u64 = 6;
/// The longest translation list of a fast-registration key.
pub const LOG_TRANSLATIONS: u64 = 16;
pub const LOG_RECEIVE_WQE_SIZE: u64 = 9;
pub const LOG_MESSAGE_SIZE: u64 = 30;

const GROUP_GENERAL: u64 = 0;
const GROUP_ETHERNET: u64 = 1;
const GROUP_ATOMIC: u64 = 3;
const GROUP_ROCE: u64 = 4;
const GROUP_FLOW_TABLES: u64 = 7;
const SIZE: usize = 0x100;

// `cmd_hca_cap`.
const LOG_MAX_SRQ_SZ: Field = Field::bits(0x80, 8);
const LOG_MAX_QP_SZ: Field = Field::bits(0x88, 8);
const LOG_MAX_QP: Field = Field::bits(0x9b, 5);
const LOG_MAX_SRQ: Field = Field::bits(0xab, 5);
const LOG_MAX_CQ_SZ: Field = Field::bits(0xc8, 8);
const LOG_MAX_CQ: Field = Field::bits(0xdb, 5);
const LOG_MAX_EQ_SZ: Field = Field::bits(0xe0, 8);
const LOG_MAX_MKEY: Field = Field::bits(0xea, 6);
const LOG_MAX_EQ: Field = Field::bits(0xfc, 4);
const LOG_MAX_KLM_LIST_SIZE: Field = Field::bits(0x11a, 6);
const LOG_MAX_RA_REQ_QP: Field = Field::bits(0x14a, 6);
const LOG_MAX_RA_RES_QP: Field = Field::bits(0x15a, 6);
const IB_VIRT: Field = Field::bits(0x1a2, 1);
const LOCAL_CA_ACK_DELAY: Field = Field::bits(0x1ab, 5);
const NUM_PORTS: Field = Field::bits(0x1b8, 8);
const LOG_MAX_MSG: Field = Field::bits(0x1c3, 5);
const ATOMIC: Field = Field::bits(0x21e, 1);
const XRC: Field = Field::bits(0x23c, 1);
const UD: Field = Field::bits(0x23d, 1);
const UC: Field = Field::bits(0x23e, 1);
const RC: Field = Field::bits(0x23f, 1);
const NIC_CAP_REG: Field = Field::bits(0x251, 1);
const LOG_PG_SZ: Field = Field::bits(0x258, 8);
const LOG_BF_REG_SIZE: Field = Field::bits(0x26b, 5);
const MAX_WQE_SZ_SQ: Field = Field::bits(0x290, 16);
const MAX_WQE_SZ_RQ: Field = Field::bits(0x2b0, 16);
const LOG_MAX_PD: Field = Field::bits(0x32b, 5);
const DEVICE_FREQUENCY_KHZ: Field = Field::bits(0x4e0, 32);

/// What an Ethernet port adds to `cmd_hca_cap`.
const GENERAL_FOR_ROCE: &[(Field, u64)] = {
    const NIC_FLOW_TABLE: Field = Field::bits(0x1a6, 1);
    const PORT_IS_ETHERNET: Field = Field::bits(0x1b6, 2);
    const ETH_NET_OFFLOADS: Field = Field::bits(0x21c, 1);
    const ROCE: Field = Field::bits(0x21d, 1);
    const CQ_MODERATION: Field = Field::bits(0x222, 1);
    const LOG_MAX_TRANSPORT_DOMAIN: Field = Field::bits(0x323, 5);
    const LOG_MAX_RQ: Field = Field::bits(0x363, 5);
    const LOG_MAX_TIR: Field = Field::bits(0x373, 5);
    const LOG_MAX_TIS: Field = Field::bits(0x37b, 5);
    const LOG_MAX_RQT: Field = Field::bits(0x38b, 5);
    const LOG_MAX_RQT_SIZE: Field = Field::bits(0x393, 5);
    const LOG_MAX_CURRENT_MC_LIST: Field = Field::bits(0x3f3, 5);
    const LOG_MAX_CURRENT_UC_LIST: Field = Field::bits(0x3fb, 5);
    &[
        (NIC_FLOW_TABLE, 1),
        (PORT_IS_ETHERNET, 1),
        (ETH_NET_OFFLOADS, 1),
        (ROCE, 1),
        (CQ_MODERATION, 1),
        (LOG_MAX_TRANSPORT_DOMAIN, 8),
        (LOG_MAX_RQ, 8),
        (LOG_MAX_TIR, 8),
        (LOG_MAX_TIS, 8),
        (LOG_MAX_RQT, 8),
        (LOG_MAX_RQT_SIZE, 8),
        (LOG_MAX_CURRENT_MC_LIST, 7),
        (LOG_MAX_CURRENT_UC_LIST, 7),
    ]
};

/// `atomic_caps`: compare-and-swap and fetch-and-add, on 8 bytes in the host's byte order.
const ATOMICS: &[(Field, u64)] = {
    const USES_HOST_ORDER: Field = Field::bits(0x40, 2);
    const CAN_USE_HOST_ORDER: Field = Field::bits(0x46, 1);
    const OPERATIONS: Field = Field::bits(0x90, 16);
    const SIZES: Field = Field::bits(0xb0, 16);
    &[
        (USES_HOST_ORDER, 1),
        (CAN_USE_HOST_ORDER, 1),
        (OPERATIONS, 0b11),
        (SIZES, 8),
    ]
};

/// `per_protocol_networking_offload_caps`: those without which the Ethernet driver does not load.
const OFFLOADS: &[(Field, u64)] = {
    const CSUM: Field = Field::bits(0x00, 1);
    const VLAN: Field = Field::bits(0x01, 1);
    const SELF_LB_EN_MODIFIABLE: Field = Field::bits(0x08, 1);
    const LOG_MAX_LSO: Field = Field::bits(0x0b, 5);
    const INLINE_MODE: Field = Field::bits(0x12, 2);
    const LOG_RSS_TABLE: Field = Field::bits(0x14, 4);
    &[
        (CSUM, 1),
        (VLAN, 1),
        (SELF_LB_EN_MODIFIABLE, 1),
        (LOG_MAX_LSO, 18),
        (INLINE_MODE, 1),
        (LOG_RSS_TABLE, 8),
    ]
};

/// `roce_cap`: RoCE v1, and v2 over IPv4 and IPv6.
const ROCE: &[(Field, u64)] = {
    const L3_TYPES: Field = Field::bits(0x8c, 4);
    const VERSIONS: Field = Field::bits(0x98, 8);
    const UDP_PORT: Field = Field::bits(0xb0, 16);
    const MAX_SOURCE_PORT: Field = Field::bits(0xc0, 16);
    const MIN_SOURCE_PORT: Field = Field::bits(0xd0, 16);
    const GIDS: Field = Field::bits(0xf0, 16);
    &[
        (L3_TYPES, 0b111),
        (VERSIONS, 0b101),
        (UDP_PORT, 4791),
        (MAX_SOURCE_PORT, 0xffff),
        (MIN_SOURCE_PORT, 0xc000),
        (GIDS, 16),
    ]
};

/// `flow_table_nic_cap`, for received frames only.
const FLOW_TABLES: &[(Field, u64)] = {
    const RECEIVE: usize = 0x40;
    const SUPPORTED: Field = Field::bits(0x00, 1).within(RECEIVE);
    const WAYS_TO_MODIFY: Field = Field::bits(0x03, 4).within(RECEIVE);
    const LOG_MAX_SIZE: Field = Field::bits(0x22, 6).within(RECEIVE);
    const MAX_LEVEL: Field = Field::bits(0x38, 8).within(RECEIVE);
    const LOG_MAX_TABLES: Field = Field::bits(0x78, 8).within(RECEIVE);
    const LOG_MAX_DESTINATIONS: Field = Field::bits(0x98, 8).within(RECEIVE);
    const LOG_MAX_FLOWS: Field = Field::bits(0xb8, 8).within(RECEIVE);
    &[
        (SUPPORTED, 1),
        (WAYS_TO_MODIFY, 0b1111),
        (LOG_MAX_SIZE, 20),
        (MAX_LEVEL, 255),
        (LOG_MAX_TABLES, 16),
        (LOG_MAX_DESTINATIONS, 16),
        (LOG_MAX_FLOWS, 20),
    ]
};

/// The low bit of `mode` chooses the greatest or the current capabilities, which are the same.
pub fn query(mode: u64, link: Link, nic_cap_reg: bool) -> Vec<u8> {
    let group = mode >> 1;
    let mut caps = match group {
        GROUP_GENERAL => general(nic_cap_reg),
        _ => vec![0; SIZE],
    };
    let fields = match (group, link) {
        (GROUP_ATOMIC, _) => ATOMICS,
        (GROUP_GENERAL, Link::Roce) => GENERAL_FOR_ROCE,
        (GROUP_ETHERNET, Link::Roce) => OFFLOADS,
        (GROUP_ROCE, Link::Roce) => ROCE,
        (GROUP_FLOW_TABLES, Link::Roce) => FLOW_TABLES,
        _ => &[],
    };
    fill(&mut caps, fields);
    caps
}

/// BlueFlame is left out: with it the driver tests write combining, which a model cannot show.
fn general(nic_cap_reg: bool) -> Vec<u8> {
    let fields = [
        (LOG_MAX_SRQ_SZ, 15),
        (LOG_MAX_QP_SZ, 14),
        (LOG_MAX_QP, LOG_QPS),
        (LOG_MAX_SRQ, LOG_SRQS),
        (LOG_MAX_CQ_SZ, 22),
        (LOG_MAX_CQ, LOG_CQS),
        (LOG_MAX_EQ_SZ, 22),
        (LOG_MAX_MKEY, LOG_MKEYS),
        (LOG_MAX_EQ, LOG_EQS),
        (LOG_MAX_KLM_LIST_SIZE, LOG_TRANSLATIONS),
        (LOG_MAX_RA_REQ_QP, 4),
        (LOG_MAX_RA_RES_QP, 4),
        // The driver then asks about the port with commands and not with management datagrams.
        (IB_VIRT, 1),
        (LOCAL_CA_ACK_DELAY, 16),
        (NUM_PORTS, 1),
        (LOG_MAX_MSG, LOG_MESSAGE_SIZE),
        (ATOMIC, 1),
        // Linux 7.2 refuses an adapter without it. Its QPs exist, but fail their work requests.
        (XRC, 1),
        (UD, 1),
        (UC, 1),
        (RC, 1),
        (NIC_CAP_REG, nic_cap_reg.into()),
        (LOG_PG_SZ, 12),
        (LOG_BF_REG_SIZE, 9),
        (MAX_WQE_SZ_SQ, 1024),
        (MAX_WQE_SZ_RQ, 1 << LOG_RECEIVE_WQE_SIZE),
        (LOG_MAX_PD, LOG_PDS),
        (DEVICE_FREQUENCY_KHZ, 156_250),
    ];
    build(SIZE, &fields)
}
