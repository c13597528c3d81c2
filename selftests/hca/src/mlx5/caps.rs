// SPDX-License-Identifier: GPL-2.0

//! The general capabilities, `cmd_hca_cap`. Every other group is zero.

use crate::field::{build, Field};

pub const LOG_QPS: u64 = 16;
pub const LOG_CQS: u64 = 16;
pub const LOG_SRQS: u64 = 16;
pub const LOG_MKEYS: u64 = 17;
pub const LOG_PDS: u64 = 15;
pub const LOG_EQS: u64 = 6;
/// The longest translation list of a fast-registration key.
pub const LOG_TRANSLATIONS: u64 = 16;
pub const LOG_RECEIVE_WQE_SIZE: u64 = 9;

const SIZE: usize = 0x100;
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

/// BlueFlame is left out: with it the driver tests write combining, which needs a data path.
pub fn general(nic_cap_reg: bool) -> Vec<u8> {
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
        (LOG_MAX_MSG, 30),
        // Linux 7.2 refuses an adapter without it.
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
