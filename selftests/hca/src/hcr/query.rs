// SPDX-License-Identifier: GPL-2.0

//! The layouts of the replies that describe the adapter, and the values that both chips share.

use super::{Chip, CLEAR_INTERRUPT, ERROR_BUFFER};
use crate::field::{build, Field};
use crate::mad::{EIGHT_VLS, MTU_2048};

pub const REPLY_SIZE: usize = 0x100;
pub const WIDTHS_1X_4X: u64 = 3;
pub const LOG_GIDS: u64 = 5;
pub const LOG_PKEYS: u64 = 6;

/// QUERY_FW.
pub mod fw {
    use super::Field;

    pub const PAGES: Field = Field::bytes(0x00, 2);
    pub const MAJOR: Field = Field::bytes(0x02, 2);
    pub const SUBMINOR: Field = Field::bytes(0x04, 2);
    pub const MINOR: Field = Field::bytes(0x06, 2);
    pub const INTERFACE_REVISION: Field = Field::bytes(0x0a, 2);
    pub const LOG_COMMANDS: Field = Field::bytes(0x0f, 1);
    pub const CLEAR_INTERRUPT: Field = Field::bytes(0x20, 8);
    pub const ERROR_BUFFER: Field = Field::bytes(0x30, 8);
    pub const ERROR_WORDS: Field = Field::bytes(0x38, 4);
    pub const EQ_ARM: Field = Field::bytes(0x40, 8);
    pub const EQ_CONSUMER_INDEXES: Field = Field::bytes(0x48, 8);
}

/// QUERY_DEV_LIM, which ConnectX-3 calls QUERY_DEV_CAP.
pub mod cap {
    use super::Field;

    pub const LOG_SRQ_DEPTH: Field = Field::bytes(0x10, 1);
    pub const LOG_QP_DEPTH: Field = Field::bytes(0x11, 1);
    pub const LOG_RESERVED_QPS: Field = Field::bytes(0x12, 1);
    pub const LOG_QPS: Field = Field::bytes(0x13, 1);
    pub const LOG_RESERVED_SRQS: Field = Field::word(0x14, 31, 28);
    pub const LOG_SRQS: Field = Field::bytes(0x15, 1);
    pub const LOG_CQ_DEPTH: Field = Field::bytes(0x19, 1);
    pub const LOG_RESERVED_CQS: Field = Field::bytes(0x1a, 1);
    pub const LOG_CQS: Field = Field::bytes(0x1b, 1);
    pub const LOG_MPTS: Field = Field::bytes(0x1d, 1);
    pub const LOG_EQS: Field = Field::bytes(0x1f, 1);
    pub const LOG_RESERVED_MTTS: Field = Field::word(0x20, 31, 28);
    pub const LOG_RESERVED_MPTS: Field = Field::bytes(0x22, 1);
    pub const LOG_REQUESTER_READS: Field = Field::bytes(0x29, 1);
    pub const LOG_RESPONDER_READS: Field = Field::bytes(0x2b, 1);
    pub const ACK_DELAY: Field = Field::bytes(0x35, 1);
    pub const MTU: Field = Field::word(0x34, 15, 12);
    pub const WIDTHS: Field = Field::word(0x34, 11, 8);
    pub const VLS: Field = Field::word(0x34, 7, 4);
    pub const PORTS: Field = Field::word(0x34, 3, 0);
    pub const LOG_MESSAGE_SIZE: Field = Field::bytes(0x38, 1);
    pub const LOG_GIDS: Field = Field::bytes(0x3b, 1);
    pub const LOG_PKEYS: Field = Field::bytes(0x3f, 1);
    pub const HAS_RC: Field = Field::word(0x44, 0, 0);
    pub const HAS_UC: Field = Field::word(0x44, 1, 1);
    pub const HAS_UD: Field = Field::word(0x44, 2, 2);
    pub const HAS_SRQ: Field = Field::word(0x44, 6, 6);
    pub const HAS_ATOMICS: Field = Field::word(0x44, 18, 18);
    pub const RESERVED_UARS: Field = Field::word(0x48, 31, 28);
    pub const LOG_UAR_AREA_MIB: Field = Field::bytes(0x49, 1);
    pub const LOG_PAGE_SIZE: Field = Field::bytes(0x4b, 1);
    pub const SEND_SGES: Field = Field::bytes(0x51, 1);
    pub const SEND_WQE_SIZE: Field = Field::bytes(0x52, 2);
    pub const RECEIVE_SGES: Field = Field::bytes(0x55, 1);
    pub const RECEIVE_WQE_SIZE: Field = Field::bytes(0x56, 2);
    pub const LOG_QPS_PER_GROUP: Field = Field::bytes(0x61, 1);
    pub const LOG_GROUPS: Field = Field::bytes(0x63, 1);
    pub const RESERVED_PDS: Field = Field::word(0x64, 31, 28);
    pub const LOG_PDS: Field = Field::bytes(0x65, 1);
    pub const QP_ENTRY_SIZE: Field = Field::bytes(0x82, 2);
    pub const EQ_ENTRY_SIZE: Field = Field::bytes(0x88, 2);
    pub const CQ_ENTRY_SIZE: Field = Field::bytes(0x8a, 2);
    pub const SRQ_ENTRY_SIZE: Field = Field::bytes(0x8c, 2);
    pub const MPT_ENTRY_SIZE: Field = Field::bytes(0x92, 2);
    pub const ICM_SIZE: Field = Field::bytes(0xa0, 8);
}

/// QUERY_PORT, on ConnectX-3.
mod port {
    use super::Field;

    pub const HAS_INFINIBAND: Field = Field::word(0x00, 24, 24);
    pub const MTU: Field = Field::bytes(0x01, 1);
    pub const WIDTHS: Field = Field::bytes(0x06, 1);
    pub const LOG_GIDS: Field = Field::word(0x04, 7, 4);
    pub const LOG_PKEYS: Field = Field::word(0x04, 3, 0);
    pub const LOG_VLANS: Field = Field::word(0x08, 15, 12);
    pub const LOG_MACS: Field = Field::word(0x08, 11, 8);
    pub const VLS: Field = Field::bytes(0x0b, 1);
}

pub fn firmware(chip: &dyn Chip) -> Vec<u8> {
    let common = [
        (fw::PAGES, 256),
        (fw::LOG_COMMANDS, 4),
        (fw::CLEAR_INTERRUPT, CLEAR_INTERRUPT as u64),
        (fw::ERROR_BUFFER, ERROR_BUFFER as u64),
        (fw::ERROR_WORDS, 16),
    ];
    build(REPLY_SIZE, &[&common, chip.firmware()].concat())
}

pub fn limits(chip: &dyn Chip) -> Vec<u8> {
    let common = [
        (cap::LOG_SRQ_DEPTH, 14),
        (cap::LOG_QP_DEPTH, 14),
        (cap::LOG_QPS, 24),
        (cap::LOG_RESERVED_SRQS, 6),
        (cap::LOG_CQS, 24),
        (cap::LOG_MPTS, 24),
        (cap::LOG_RESERVED_MTTS, 4),
        (cap::LOG_REQUESTER_READS, 7),
        (cap::LOG_RESPONDER_READS, 7),
        (cap::ACK_DELAY, 15),
        (cap::PORTS, 2),
        (cap::HAS_RC, 1),
        (cap::HAS_UC, 1),
        (cap::HAS_UD, 1),
        (cap::HAS_SRQ, 1),
        (cap::HAS_ATOMICS, 1),
        (cap::LOG_UAR_AREA_MIB, 3),
        (cap::LOG_PAGE_SIZE, 12),
        (cap::SEND_WQE_SIZE, 1008),
        (cap::RESERVED_PDS, 4),
        (cap::QP_ENTRY_SIZE, 256),
        (cap::MPT_ENTRY_SIZE, super::mpt::ENTRY_SIZE),
    ];
    build(REPLY_SIZE, &[&common, chip.limits()].concat())
}

pub fn port() -> Vec<u8> {
    let fields = [
        (port::HAS_INFINIBAND, 1),
        (port::MTU, MTU_2048),
        (port::WIDTHS, WIDTHS_1X_4X),
        (port::LOG_GIDS, LOG_GIDS),
        (port::LOG_PKEYS, LOG_PKEYS),
        (port::LOG_VLANS, 7),
        (port::LOG_MACS, 7),
        (port::VLS, EIGHT_VLS),
    ];
    build(REPLY_SIZE, &fields)
}
