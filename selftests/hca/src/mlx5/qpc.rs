// SPDX-License-Identifier: GPL-2.0

//! Where a QP context, `qpc`, keeps its queues and its attributes.

use super::port::PORT;
use super::rings::{ring, send_queue, LOG_SEND_STRIDE};
use crate::engine::{
    Attributes, Gid, Global, QpConfig, Receives, Record, Ring, Route, Service, Special,
};
use crate::field::Field;
use crate::qp::Layout;

/// Where the context lies in the input and the output of each command.
pub const CONTEXT: usize = 0x18;

// What CREATE_QP gives, and no transition repeats.
const SERVICE: Field = Field::bits(0x08, 8).within(CONTEXT);
const LOG_RECEIVES: Field = Field::bits(0x49, 4).within(CONTEXT);
const LOG_RECEIVE_SEGMENTS: Field = Field::bits(0x4d, 3).within(CONTEXT);
const HAS_NO_SENDS: Field = Field::bits(0x50, 1).within(CONTEXT);
const LOG_SENDS: Field = Field::bits(0x51, 4).within(CONTEXT);
const LOG_PAGE_MULTIPLE: Field = Field::bits(0xa3, 5).within(CONTEXT);
const SEND_CQ: Field = Field::bits(0x3e8, 24).within(CONTEXT);
const PAGE_OFFSET: Field = Field::bits(0x494, 6).within(CONTEXT);
const RECEIVE_CQ: Field = Field::bits(0x4e8, 24).within(CONTEXT);
const RECORDS: Field = Field::bits(0x500, 64).within(CONTEXT);
const RECEIVE_QUEUE: Field = Field::bits(0x565, 3).within(CONTEXT);
const SRQ: Field = Field::bits(0x568, 24).within(CONTEXT);

const SERVICE_RC: u64 = 0x0;
const SERVICE_UC: u64 = 0x1;
const SERVICE_UD: u64 = 0x2;
const SERVICE_QP0: u64 = 0x7;
const SERVICE_QP1: u64 = 0x8;
const SERVICE_UMR: u64 = 0xc;
const RECEIVE_QUEUE_OWN: u64 = 0;
const RECEIVE_QUEUE_SHARED: u64 = 1;
const LOG_SEGMENT_SIZE: u64 = 4;

const PRIMARY_PATH: usize = 0x18;
const PATH_IS_GLOBAL: Field = Field::bits(0x28, 1).within(PRIMARY_PATH);
const PATH_REMOTE_LID: Field = Field::bits(0x30, 16).within(PRIMARY_PATH);
const PATH_GID: usize = PRIMARY_PATH + 0x10;

const PD: Field = Field::bits(0x28, 24);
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

/// The QP that the input of CREATE_QP describes. Its buffer has the receive queue first.
pub fn config(input: &[u8]) -> QpConfig {
    let (service, special) = match SERVICE.get(input) {
        SERVICE_RC => (Service::Rc, None),
        SERVICE_UC => (Service::Uc, None),
        SERVICE_UD => (Service::Ud, None),
        SERVICE_QP0 => (Service::Ud, Some(0)),
        SERVICE_QP1 => (Service::Ud, Some(1)),
        SERVICE_UMR => (Service::Umr, None),
        _ => (Service::Unsupported, None),
    };
    let records = RECORDS.get(input);
    let log_stride = LOG_RECEIVE_SEGMENTS
        .get(input)
        .saturating_add(LOG_SEGMENT_SIZE);
    let ring = ring(
        input,
        LOG_PAGE_MULTIPLE,
        PAGE_OFFSET,
        LOG_RECEIVES.get(input),
        log_stride,
    );
    let mut sends = Ring {
        log_slots: LOG_SENDS.get(input),
        log_stride: LOG_SEND_STRIDE,
        ..ring.clone()
    };
    let receives = match RECEIVE_QUEUE.get(input) {
        RECEIVE_QUEUE_OWN => {
            sends.offset = ring.offset.saturating_add(ring.size());
            let record = Record::Bus(records);
            Receives::Own { ring, record }
        }
        RECEIVE_QUEUE_SHARED => Receives::Shared(SRQ.get(input)),
        _ => Receives::None,
    };
    QpConfig {
        service,
        special: special.map(|qp| Special { port: PORT, qp }),
        sends: (!HAS_NO_SENDS.is_set(input)).then(|| send_queue(sends, records)),
        receives,
        send_cq: SEND_CQ.get(input),
        receive_cq: RECEIVE_CQ.get(input),
    }
}

pub fn attributes(context: &[u8]) -> Attributes {
    // A RoCE path has a GID, but does not say that it is global.
    let gid = Gid::at(context, PATH_GID);
    let is_global = PATH_IS_GLOBAL.is_set(context) || gid != Gid(0);
    Attributes {
        pd: PD.get(context),
        port: PORT,
        remote_qp: REMOTE_QPN.get(context),
        route: Route {
            lid: PATH_REMOTE_LID.get(context),
            service_level: PATH_LEVEL.get(context),
            global: is_global.then(|| Global::to(gid)),
        },
        ack_timeout: ACK_TIMEOUT.get(context),
        retries: RETRY_COUNT.get(context),
        rnr_retries: RNR_RETRY.get(context),
        send_psn: SEND_PSN.get(context),
        receive_psn: RECEIVE_PSN.get(context),
    }
}
