// SPDX-License-Identifier: GPL-2.0

//! ConnectX-3 with two InfiniBand ports, for `mlx4_core` and `mlx4_ib`.

use super::commands::Resources;
use super::eq::{EqConfig, Ownership, CONTEXT_INTERRUPT, CONTEXT_LOG_ENTRIES};
use super::query::{cap, fw};
use super::{Chip, CLASS_INFINIBAND, MSIX_PENDING, MSIX_TABLE, UAR_AREA_SIZE};
use crate::command::Status;
use crate::field::Field;
use crate::pci::Identity;
use crate::qp::Layout;

const IDENTITY: Identity = Identity {
    name: "mlx4",
    device: 0x1003,
    class: CLASS_INFINIBAND,
    bar2_size: UAR_AREA_SIZE,
    msix_table: MSIX_TABLE,
    msix_pending: MSIX_PENDING,
};

const FIRMWARE: &[(Field, u64)] = &[
    (fw::MAJOR, 2),
    (fw::MINOR, 42),
    (fw::SUBMINOR, 5000),
    (fw::INTERFACE_REVISION, 3),
];

const RESPONDER_ENTRY_SIZE: Field = Field::bytes(0x80, 2);
const AUXILIARY_ENTRY_SIZE: Field = Field::bytes(0x84, 2);
const ALTERNATE_PATH_ENTRY_SIZE: Field = Field::bytes(0x86, 2);
const CONTROL_MPT_ENTRY_SIZE: Field = Field::bytes(0x8e, 2);
const MTT_ENTRY_SIZE: Field = Field::bytes(0x90, 2);
const HAS_LOCAL_INVALIDATE: Field = Field::word(0x94, 6, 6);
const HAS_REMOTE_INVALIDATE: Field = Field::word(0x94, 7, 7);
const HAS_FAST_REGISTRATION: Field = Field::word(0x94, 11, 11);

const LIMITS: &[(Field, u64)] = &[
    (cap::LOG_RESERVED_QPS, 6),
    (cap::LOG_SRQS, 24),
    (cap::LOG_CQ_DEPTH, 22),
    (cap::LOG_RESERVED_CQS, 7),
    (cap::LOG_EQS, 9),
    (cap::LOG_RESERVED_MPTS, 8),
    (cap::LOG_MESSAGE_SIZE, 30),
    (cap::RESERVED_UARS, 1),
    (cap::SEND_SGES, 62),
    (cap::RECEIVE_SGES, 32),
    (cap::RECEIVE_WQE_SIZE, 512),
    (cap::LOG_QPS_PER_GROUP, 8),
    (cap::LOG_GROUPS, 17),
    (cap::LOG_PDS, 23),
    (RESPONDER_ENTRY_SIZE, 32),
    (AUXILIARY_ENTRY_SIZE, 128),
    (ALTERNATE_PATH_ENTRY_SIZE, 64),
    (cap::EQ_ENTRY_SIZE, 128),
    (cap::CQ_ENTRY_SIZE, 128),
    (cap::SRQ_ENTRY_SIZE, 128),
    (CONTROL_MPT_ENTRY_SIZE, 64),
    (MTT_ENTRY_SIZE, 8),
    (HAS_LOCAL_INVALIDATE, 1),
    (HAS_REMOTE_INVALIDATE, 1),
    (HAS_FAST_REGISTRATION, 1),
    (cap::ICM_SIZE, 1 << 40),
];

const EQ_MTT_OFFSET: Field = Field::bytes(0x1b, 5);

// From `struct mlx4_qp_context`.
const MTU: Field = Field::word(0x08, 31, 29);
const REMOTE_QPN: Field = Field::bytes(0x14, 4);
const PATH_LIDS: Field = Field::bytes(0x1d, 3);
const ACK_TIMEOUT: Field = Field::word(0x20, 31, 27);
const PATH_ROUTING: Field = Field::bytes(0x21, 7);
const PATH_GID_PREFIX: Field = Field::bytes(0x28, 8);
const PATH_GID_GUID: Field = Field::bytes(0x30, 8);
const PATH_PORT_AND_LEVEL: Field = Field::bytes(0x38, 1);
const LOG_REQUESTER_READS: Field = Field::word(0x70, 23, 21);
const RETRY_COUNT: Field = Field::word(0x70, 18, 16);
const RNR_RETRY: Field = Field::word(0x70, 15, 13);
const SEND_PSN: Field = Field::word(0x78, 23, 0);
const LOG_RESPONDER_READS: Field = Field::word(0x90, 23, 21);
const RECEIVE_PSN: Field = Field::word(0x94, 23, 0);

const QP: Layout = Layout {
    size: 0xf8,
    pkey_index: Field::bytes(0x1b, 1),
    remote_read: Field::word(0x90, 15, 15),
    remote_write: Field::word(0x90, 14, 14),
    remote_atomic: Field::word(0x90, 13, 13),
    rnr_timer: Field::word(0x94, 28, 24),
    qkey: Field::bytes(0xa8, 4),
    responder: &[
        MTU,
        REMOTE_QPN,
        PATH_LIDS,
        PATH_ROUTING,
        PATH_GID_PREFIX,
        PATH_GID_GUID,
        PATH_PORT_AND_LEVEL,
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

pub struct ConnectX3;

impl Chip for ConnectX3 {
    fn identity(&self) -> &'static Identity {
        &IDENTITY
    }

    fn firmware(&self) -> &'static [(Field, u64)] {
        FIRMWARE
    }

    fn limits(&self) -> &'static [(Field, u64)] {
        LIMITS
    }

    fn qp_layout(&self) -> &'static Layout {
        &QP
    }

    fn eq(&self, resources: &mut Resources, context: &[u8]) -> Result<EqConfig, Status> {
        let translations = resources.mtt_base.checked_add(EQ_MTT_OFFSET.get(context));
        Ok(EqConfig {
            translations: translations.ok_or(Status::BadParameter)?,
            log_entries: CONTEXT_LOG_ENTRIES.get(context),
            vector: CONTEXT_INTERRUPT.get(context),
            ownership: Ownership::Alternating,
        })
    }
}
