// SPDX-License-Identifier: GPL-2.0

//! InfiniHost III Ex (Arbel) in mem-free mode, for `ib_mthca`.

use super::commands::Resources;
use super::eq::{EqConfig, Ownership, CONTEXT_INTERRUPT, CONTEXT_LOG_ENTRIES};
use super::query::{cap, fw, LOG_GIDS, LOG_PKEYS, WIDTHS_1X_4X};
use super::{Chip, CLASS_INFINIBAND, MSIX_PENDING, MSIX_TABLE, UAR_AREA_SIZE};
use crate::command::Status;
use crate::field::Field;
use crate::mad::{EIGHT_VLS, MTU_2048};
use crate::pci::Identity;
use crate::qp::Layout;

const IDENTITY: Identity = Identity {
    name: "mthca",
    device: 0x6282,
    class: CLASS_INFINIBAND,
    bar2_size: UAR_AREA_SIZE,
    msix_table: MSIX_TABLE,
    msix_pending: MSIX_PENDING,
};

// Doorbells in BAR 0, which the model ignores.
const EQ_ARM: u64 = 0x82000;
const EQ_CONSUMER_INDEXES: u64 = 0x83000;

const FIRMWARE: &[(Field, u64)] = &[
    (fw::MAJOR, 5),
    (fw::MINOR, 3),
    (fw::EQ_ARM, EQ_ARM),
    (fw::EQ_CONSUMER_INDEXES, EQ_CONSUMER_INDEXES),
];

const EXTENDED_QP_ENTRY_SIZE: Field = Field::bytes(0x86, 2);
const UAR_ENTRY_SIZE: Field = Field::bytes(0x8e, 2);

/// The sizes and reservations give ICM the layout that it had when the doorbell leak was reported
/// in 2005, so that the same addresses and failure counts come out.
const LIMITS: &[(Field, u64)] = &[
    (cap::LOG_RESERVED_QPS, 10),
    (cap::LOG_SRQS, 16),
    (cap::LOG_CQ_DEPTH, 17),
    (cap::LOG_RESERVED_CQS, 8),
    (cap::LOG_EQS, 6),
    (cap::LOG_RESERVED_MPTS, 4),
    (cap::MTU, MTU_2048),
    (cap::WIDTHS, WIDTHS_1X_4X),
    (cap::VLS, EIGHT_VLS),
    (cap::LOG_GIDS, LOG_GIDS),
    (cap::LOG_PKEYS, LOG_PKEYS),
    (cap::RESERVED_UARS, 0),
    (cap::SEND_SGES, 30),
    (cap::RECEIVE_SGES, 30),
    (cap::RECEIVE_WQE_SIZE, 1008),
    (cap::LOG_PDS, 24),
    (EXTENDED_QP_ENTRY_SIZE, 32),
    (cap::EQ_ENTRY_SIZE, 64),
    (cap::CQ_ENTRY_SIZE, 64),
    (cap::SRQ_ENTRY_SIZE, 32),
    (UAR_ENTRY_SIZE, 32),
    (cap::ICM_SIZE, 1 << 38),
];

const EQ_LKEY: Field = Field::bytes(0x1c, 4);
/// The interrupt number that stands for MSI-X vector 0.
const FIRST_MSIX_INTERRUPT: u64 = 128;

// From `struct mthca_qp_context`.
const MTU: Field = Field::word(0x08, 31, 29);
const REMOTE_QPN: Field = Field::bytes(0x14, 4);
const RNR_RETRY: Field = Field::word(0x24, 31, 29);
const PATH_LIDS: Field = Field::bytes(0x25, 3);
const ACK_TIMEOUT: Field = Field::word(0x28, 31, 27);
const PATH_ROUTING: Field = Field::bytes(0x29, 7);
const PATH_GID_PREFIX: Field = Field::bytes(0x30, 8);
const PATH_GID_GUID: Field = Field::bytes(0x38, 8);
const LOG_REQUESTER_READS: Field = Field::word(0x70, 23, 21);
const RETRY_COUNT: Field = Field::word(0x70, 18, 16);
const SEND_PSN: Field = Field::word(0x78, 23, 0);
const LOG_RESPONDER_READS: Field = Field::word(0x90, 23, 21);
const RECEIVE_PSN: Field = Field::word(0x94, 23, 0);

const QP: Layout = Layout {
    size: 0x100,
    pkey_index: Field::word(0x20, 6, 0),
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
        LOG_RESPONDER_READS,
        RECEIVE_PSN,
    ],
    requester: &[
        RNR_RETRY,
        ACK_TIMEOUT,
        LOG_REQUESTER_READS,
        RETRY_COUNT,
        SEND_PSN,
    ],
};

pub struct Arbel;

impl Chip for Arbel {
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

    /// The ring is a memory region. A key is the region's index, rotated left by a byte.
    fn eq(&self, resources: &mut Resources, context: &[u8]) -> Result<EqConfig, Status> {
        let index = (EQ_LKEY.get(context) as u32).rotate_right(8);
        // The driver numbers a region by only the bits that index its table; see mthca_mr_alloc().
        let above_table = u32::MAX.checked_shl(resources.log_mpts as u32).unwrap_or(0);
        let vector = CONTEXT_INTERRUPT
            .get(context)
            .checked_sub(FIRST_MSIX_INTERRUPT);
        Ok(EqConfig {
            translations: *resources.mpts.get((index & !above_table).into())?,
            log_entries: CONTEXT_LOG_ENTRIES.get(context),
            vector: vector.ok_or(Status::BadParameter)?,
            ownership: Ownership::Cleared,
        })
    }
}
