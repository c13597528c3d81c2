// SPDX-License-Identifier: GPL-2.0

//! InfiniHost III Ex (Arbel) in mem-free mode, for `ib_mthca`.

mod format;

use super::context::{self, CQ_LOG_ENTRIES, LOG_CQE_SIZE, MIN_LOG_STRIDE, MPT_MTT};
use super::context::{SRQ_LOG_ENTRIES, SRQ_PD};
use super::doorbell::{Doorbell, ARM_CQ, UAR_PAGE_SIZE};
use super::eq::{EqConfig, Ownership, CONTEXT_INTERRUPT, CONTEXT_LOG_ENTRIES};
use super::query::{cap, fw, LOG_GIDS, LOG_PKEYS, WIDTHS_1X_4X};
use super::{Chip, Tables, CLASS_INFINIBAND, MSIX_PENDING, MSIX_TABLE, UAR_AREA_SIZE};
use crate::command::Status;
use crate::engine::{
    Announced, Buffer, Cq, Format, Memory, Pages, QpConfig, Record, Region, Ring, SendQueue, Srq,
};
use crate::field::Field;
use crate::host::PAGE_SHIFT;
use crate::mad::{EIGHT_VLS, MTU_2048};
use crate::pci::Identity;

const IDENTITY: Identity = Identity {
    name: "mthca",
    device: 0x6282,
    class: CLASS_INFINIBAND,
    bar2_size: UAR_AREA_SIZE,
    msix_table: MSIX_TABLE,
    msix_pending: MSIX_PENDING,
};

// Doorbells in BAR 0. The model ignores the first.
const EQ_ARM: u64 = 0x82000;
const EQ_CONSUMER_INDEXES: u64 = 0x83000;
const EQ_CONSUMER_INDEX_SIZE: u64 = 8;
const LOG_EQS: u64 = 6;

/// In a UAR page. It describes the first WQE of a batch.
const SEND_DOORBELL: usize = 0x10;
const DOORBELL_INDEX: Field = Field::word(0, 23, 8);
const DOORBELL_OPCODE: Field = Field::word(0, 4, 0);
const DOORBELL_QP: Field = Field::word(4, 31, 8);
const DOORBELL_SIZE: Field = Field::word(4, 5, 0);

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
    (cap::LOG_EQS, LOG_EQS),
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

const MPT_LOG_PAGES: Field = Field::word(0x04, 4, 0);

/// In the context of a CQ, an SRQ and a QP alike.
const UAR: Field = Field::word(0x0c, 23, 0);
const RECORD_SIZE: u64 = 8;

const CQ_EQ: Field = Field::bytes(0x14, 4);
const CQ_LKEY: Field = Field::bytes(0x1c, 4);
const CQ_RECORD: Field = Field::bytes(0x34, 4);

const SRQ_LKEY: Field = Field::bytes(0x04, 4);
const SRQ_RECORD: Field = Field::bytes(0x08, 4);
const SRQ_STRIDE: Field = Field::word(0x0c, 31, 29);

const QP_LKEY: Field = Field::bytes(0x6c, 4);
const QP_SIGNALS_ALL: Field = Field::word(0x70, 3, 3);
const QP_SEND_OFFSET: Field = Field::bytes(0x80, 4);
const QP_SEND_RECORD: Field = Field::bytes(0x84, 4);
const QP_RECEIVE_RECORD: Field = Field::bytes(0xa4, 4);

/// The pages of a queue, which is a memory region that begins at address 0.
fn buffer(tables: Tables<'_>, lkey: u64) -> Result<Buffer, Status> {
    let region = tables.keys.get(lkey).ok_or(Status::BadResource)?;
    region.buffer.clone().ok_or(Status::BadParameter)
}

/// Doorbell records lie in ICM, in a table for each UAR.
fn record(tables: Tables<'_>, context: &[u8], index: Field) -> Result<Record, Status> {
    let address = || {
        let table = UAR
            .get(context)
            .checked_mul(tables.profile.uar_context_size)?;
        let offset = table.checked_add(index.get(context).checked_mul(RECORD_SIZE)?)?;
        tables.profile.uar_context_base.checked_add(offset)
    };
    address().map(Record::Icm).ok_or(Status::BadParameter)
}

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

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn region(&self, _tables: Tables<'_>, entry: &[u8]) -> Result<Region, Status> {
        let buffer = Buffer {
            pages: Pages::Icm(MPT_MTT.get(entry)),
            log_page_size: MPT_LOG_PAGES.get(entry).saturating_add(PAGE_SHIFT.into()),
        };
        Ok(context::region(entry, buffer))
    }

    fn eq(&self, tables: Tables<'_>, context: &[u8]) -> Result<EqConfig, Status> {
        let vector = CONTEXT_INTERRUPT
            .get(context)
            .checked_sub(FIRST_MSIX_INTERRUPT);
        Ok(EqConfig {
            buffer: buffer(tables, EQ_LKEY.get(context))?,
            log_entries: CONTEXT_LOG_ENTRIES.get(context),
            vector: vector.ok_or(Status::BadParameter)?,
            ownership: Ownership::Cleared,
        })
    }

    fn cq(&self, tables: Tables<'_>, _memory: &dyn Memory, context: &[u8]) -> Result<Cq, Status> {
        let ring = Ring {
            buffer: buffer(tables, CQ_LKEY.get(context))?,
            offset: 0,
            log_slots: CQ_LOG_ENTRIES.get(context),
            log_stride: LOG_CQE_SIZE,
        };
        let record = record(tables, context, CQ_RECORD)?;
        Ok(Cq::new(ring, record, CQ_EQ.get(context)))
    }

    fn srq(&self, tables: Tables<'_>, context: &[u8]) -> Result<Srq, Status> {
        let ring = Ring {
            buffer: buffer(tables, SRQ_LKEY.get(context))?,
            offset: 0,
            log_slots: SRQ_LOG_ENTRIES.get(context),
            log_stride: SRQ_STRIDE.get(context).saturating_add(MIN_LOG_STRIDE),
        };
        let record = record(tables, context, SRQ_RECORD)?;
        Ok(Srq::new(ring, record, SRQ_PD.get(context)))
    }

    fn qp(&self, tables: Tables<'_>, number: u64, context: &[u8]) -> Result<QpConfig, Status> {
        let buffer = buffer(tables, QP_LKEY.get(context))?;
        let (mut sends, receives) = context::rings(context, &buffer);
        sends.offset = QP_SEND_OFFSET.get(context);
        let posted = record(tables, context, QP_SEND_RECORD)?;
        let sends = SendQueue::new(sends, Some(posted), QP_SIGNALS_ALL.is_set(context));
        let posted = record(tables, context, QP_RECEIVE_RECORD)?;
        Ok(context::qp(number, context, sends, receives, posted))
    }

    fn uar_doorbell(&self, offset: usize, value: &[u8]) -> Option<Doorbell> {
        match (offset % UAR_PAGE_SIZE, value.len()) {
            (SEND_DOORBELL, 8) => Some(Doorbell::Send {
                qp: DOORBELL_QP.get(value),
                announced: Some(Announced {
                    index: DOORBELL_INDEX.get(value),
                    opcode: DOORBELL_OPCODE.get(value),
                    size: DOORBELL_SIZE.get(value),
                }),
            }),
            (ARM_CQ, 8) => Some(Doorbell::arm_cq(value)),
            _ => None,
        }
    }

    fn register_doorbell(&self, offset: usize, value: &[u8]) -> Option<Doorbell> {
        let eq = (offset as u64).checked_sub(EQ_CONSUMER_INDEXES)? / EQ_CONSUMER_INDEX_SIZE;
        (eq >> LOG_EQS == 0).then(|| Doorbell::eq_consumed(eq, value))
    }

    fn announces_sends(&self) -> bool {
        true
    }
}
