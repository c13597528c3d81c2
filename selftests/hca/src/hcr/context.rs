// SPDX-License-Identifier: GPL-2.0

//! The parts of contexts and address vectors that the two chips lay out alike.

use crate::engine::{
    Attributes, Buffer, Destination, Gid, Global, QpConfig, Receives, Record, Region, Ring, Route,
    SendQueue, Service, Special,
};
use crate::field::Field;
use crate::qp::Layout;

/// Strides are given as their logarithm less this.
pub const MIN_LOG_STRIDE: u64 = 4;
pub const LOG_CQE_SIZE: u64 = 5;
pub const CQE_SIZE: usize = 1 << LOG_CQE_SIZE;

pub const CQ_LOG_ENTRIES: Field = Field::word(0x0c, 28, 24);
pub const SRQ_LOG_ENTRIES: Field = Field::word(0x00, 27, 24);
pub const SRQ_PD: Field = Field::word(0x18, 23, 0);

const MPT_ACCESS: Field = Field::word(0x00, 14, 10);
const MPT_IS_PHYSICAL: Field = Field::word(0x00, 9, 9);
const MPT_INDEX: Field = Field::bytes(0x08, 4);
const MPT_PD: Field = Field::word(0x0c, 23, 0);
const MPT_START: Field = Field::bytes(0x10, 8);
const MPT_LENGTH: Field = Field::bytes(0x18, 8);
pub const MPT_MTT: Field = Field::bytes(0x2c, 8);

const QP_TYPE: Field = Field::word(0x00, 23, 16);
pub const MTU: Field = Field::word(0x08, 31, 29);
const LOG_RECEIVES: Field = Field::word(0x08, 22, 19);
const RECEIVE_STRIDE: Field = Field::word(0x08, 18, 16);
const LOG_SENDS: Field = Field::word(0x08, 14, 11);
const SEND_STRIDE: Field = Field::word(0x08, 10, 8);
pub const REMOTE_QPN: Field = Field::word(0x14, 23, 0);
pub const LOG_REQUESTER_READS: Field = Field::word(0x70, 23, 21);
pub const RETRY_COUNT: Field = Field::word(0x70, 18, 16);
pub const SEND_PSN: Field = Field::word(0x78, 23, 0);
const SEND_CQ: Field = Field::word(0x7c, 23, 0);
pub const LOG_RESPONDER_READS: Field = Field::word(0x90, 23, 21);
pub const RECEIVE_PSN: Field = Field::word(0x94, 23, 0);
const RECEIVE_CQ: Field = Field::word(0x9c, 23, 0);
const HAS_SRQ: Field = Field::word(0xac, 24, 24);
const SRQ: Field = Field::word(0xac, 23, 0);

const TYPE_RC: u64 = 0;
const TYPE_UC: u64 = 1;
const TYPE_UD: u64 = 3;
const TYPE_MLX: u64 = 7;

// An address vector. A QP's path has the same layout, and a UD send's segment adds the last two.
const HAS_GRH: Field = Field::word(0x04, 23, 23);
const DLID: Field = Field::bytes(0x06, 2);
const SOURCE_GID_INDEX: Field = Field::bytes(0x09, 1);
const HOP_LIMIT: Field = Field::bytes(0x0b, 1);
const SERVICE_LEVEL: Field = Field::word(0x0c, 31, 28);
const TRAFFIC_CLASS: Field = Field::word(0x0c, 27, 20);
const FLOW_LABEL: Field = Field::word(0x0c, 19, 0);
const DGID: usize = 0x10;
const DESTINATION_QP: Field = Field::word(0x20, 23, 0);
const DESTINATION_QKEY: Field = Field::bytes(0x24, 4);

/// The layout of a QP's context, given the parts of it in which the chips differ.
pub const fn layout(
    size: usize,
    pkey_index: Field,
    responder: &'static [Field],
    requester: &'static [Field],
) -> Layout {
    Layout {
        size,
        pkey_index,
        remote_read: Field::word(0x90, 15, 15),
        remote_write: Field::word(0x90, 14, 14),
        remote_atomic: Field::word(0x90, 13, 13),
        rnr_timer: Field::word(0x94, 28, 24),
        qkey: Field::bytes(0xa8, 4),
        responder,
        requester,
    }
}

/// The region of an MPT entry, whose pages are `buffer` unless it is physical.
pub fn region(entry: &[u8], buffer: Buffer) -> Region {
    Region {
        key: (MPT_INDEX.get(entry) as u32).rotate_left(8).into(),
        pd: MPT_PD.get(entry),
        start: MPT_START.get(entry),
        length: MPT_LENGTH.get(entry),
        access: MPT_ACCESS.get(entry),
        buffer: (!MPT_IS_PHYSICAL.is_set(entry)).then_some(buffer),
        is_free: false,
        max_pages: None,
    }
}

/// A QP's send and receive rings, both at the start of `buffer` until the chip places them.
pub fn rings(context: &[u8], buffer: &Buffer) -> (Ring, Ring) {
    let ring = |slots: Field, stride: Field| Ring {
        buffer: buffer.clone(),
        offset: 0,
        log_slots: slots.get(context),
        log_stride: stride.get(context).saturating_add(MIN_LOG_STRIDE),
    };
    (
        ring(LOG_SENDS, SEND_STRIDE),
        ring(LOG_RECEIVES, RECEIVE_STRIDE),
    )
}

pub fn srq(context: &[u8]) -> Option<u64> {
    HAS_SRQ.is_set(context).then(|| SRQ.get(context))
}

/// A QP with these queues. `ring` and `record` are for its receives, unless it has an SRQ.
pub fn qp(number: u64, context: &[u8], sends: SendQueue, ring: Ring, record: Record) -> QpConfig {
    let service = match QP_TYPE.get(context) {
        TYPE_RC => Service::Rc,
        TYPE_UC => Service::Uc,
        TYPE_UD => Service::Ud,
        TYPE_MLX => Service::Mlx,
        _ => Service::Unsupported,
    };
    // From a multiple of four come QP0 of ports 1 and 2, and then QP1 of each.
    let special = Special {
        port: (number & 1).saturating_add(1),
        qp: (number >> 1) & 1,
    };
    QpConfig {
        service,
        special: (service == Service::Mlx).then_some(special),
        sends: Some(sends),
        receives: srq(context).map_or(Receives::Own { ring, record }, Receives::Shared),
        send_cq: SEND_CQ.get(context),
        receive_cq: RECEIVE_CQ.get(context),
    }
}

/// Those of a QP's attributes that lie at the same place on both chips.
pub fn attributes(context: &[u8]) -> Attributes {
    Attributes {
        remote_qp: REMOTE_QPN.get(context),
        retries: RETRY_COUNT.get(context),
        send_psn: SEND_PSN.get(context),
        receive_psn: RECEIVE_PSN.get(context),
        ..Attributes::default()
    }
}

pub fn route(vector: &[u8]) -> Route {
    Route {
        lid: DLID.get(vector),
        service_level: SERVICE_LEVEL.get(vector),
        global: HAS_GRH.is_set(vector).then(|| Global {
            gid: Gid::at(vector, DGID),
            source_index: SOURCE_GID_INDEX.get(vector),
            hop_limit: HOP_LIMIT.get(vector),
            traffic_class: TRAFFIC_CLASS.get(vector),
            flow_label: FLOW_LABEL.get(vector),
        }),
    }
}

pub fn destination(segment: &[u8]) -> Destination {
    Destination {
        route: route(segment),
        qp: DESTINATION_QP.get(segment),
        qkey: DESTINATION_QKEY.get(segment),
    }
}
