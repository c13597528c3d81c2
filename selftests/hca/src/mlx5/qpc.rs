// SPDX-License-Identifier: GPL-2.0

//! Where a QP context, `qpc`, keeps its attributes.

use crate::field::Field;
use crate::qp::Layout;

const PRIMARY_PATH: usize = 0x18;

const MTU: Field = Field::bits(0x40, 3);
const REMOTE_QPN: Field = Field::bits(0xa8, 24);
const PATH_LIDS: Field = Field::bits(0x28, 24).within(PRIMARY_PATH);
const ACK_TIMEOUT: Field = Field::bits(0x40, 5).within(PRIMARY_PATH);
const PATH_ROUTING: Field = Field::bits(0x48, 56).within(PRIMARY_PATH);
const PATH_GID_PREFIX: Field = Field::bits(0x80, 64).within(PRIMARY_PATH);
const PATH_GID_GUID: Field = Field::bits(0xc0, 64).within(PRIMARY_PATH);
const PATH_LEVEL: Field = Field::bits(0x124, 4).within(PRIMARY_PATH);
const LOG_REQUESTER_READS: Field = Field::bits(0x388, 3);
const RETRY_COUNT: Field = Field::bits(0x38d, 3);
const RNR_RETRY: Field = Field::bits(0x390, 3);
const SEND_PSN: Field = Field::bits(0x3c8, 24);
const LOG_RESPONDER_READS: Field = Field::bits(0x488, 3);
const RECEIVE_PSN: Field = Field::bits(0x4a8, 24);

pub const LAYOUT: Layout = Layout {
    size: 0xe8,
    pkey_index: Field::bits(0x10, 16).within(PRIMARY_PATH),
    remote_read: Field::bits(0x490, 1),
    remote_write: Field::bits(0x491, 1),
    remote_atomic: Field::bits(0x492, 1),
    rnr_timer: Field::bits(0x4a3, 5),
    qkey: Field::bits(0x540, 32),
    responder: &[
        MTU,
        REMOTE_QPN,
        PATH_LIDS,
        PATH_ROUTING,
        PATH_GID_PREFIX,
        PATH_GID_GUID,
        PATH_LEVEL,
        LOG_RESPONDER_READS,
        RECEIVE_PSN,
    ],
    requester: &[
        ACK_TIMEOUT,
        LOG_REQUESTER_READS,
        RETRY_COUNT,
        RNR_RETRY,
        SEND_PSN,
    ],
};
