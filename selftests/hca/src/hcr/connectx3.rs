// SPDX-License-Identifier: GPL-2.0

//! ConnectX-3 with two InfiniBand ports, for `mlx4_core` and `mlx4_ib`.

mod format;

use super::context::{self, CQ_LOG_ENTRIES, LOG_CQE_SIZE, MIN_LOG_STRIDE, MPT_MTT};
use super::context::{SRQ_LOG_ENTRIES, SRQ_PD};
use super::doorbell::{Doorbell, ARM_CQ, UAR_PAGE_SIZE};
use super::eq::{mark_empty, EqConfig, Ownership, CONTEXT_INTERRUPT, CONTEXT_LOG_ENTRIES};
use super::query::{cap, fw};
use super::{Chip, Tables, CLASS_INFINIBAND, MSIX_PENDING, MSIX_TABLE, UAR_AREA_SIZE};
use crate::command::Status;
use crate::engine::{
    Buffer, Cq, Format, Memory, Pages, QpConfig, Record, Region, Ring, SendQueue, Srq,
};
use crate::field::Field;
use crate::host::PAGE_SHIFT;
use crate::pci::Identity;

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

const LOG_CQ_DEPTH: u64 = 22;
const LOG_MESSAGE_SIZE: u64 = 30;

const LIMITS: &[(Field, u64)] = &[
    (cap::LOG_RESERVED_QPS, 6),
    (cap::LOG_SRQS, 24),
    (cap::LOG_CQ_DEPTH, LOG_CQ_DEPTH),
    (cap::LOG_RESERVED_CQS, 7),
    (cap::LOG_EQS, 9),
    (cap::LOG_RESERVED_MPTS, 8),
    (cap::LOG_MESSAGE_SIZE, LOG_MESSAGE_SIZE),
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

// In a UAR page. The first pages also hold the doorbells of four EQs each.
const SEND_DOORBELL: usize = 0x14;
const DOORBELL_QP: Field = Field::word(0, 31, 8);
const EQ_DOORBELLS: usize = 0x800;
const EQ_DOORBELL_SIZE: usize = 8;
const EQS_PER_PAGE: usize = 4;

const MPT_IS_FOR_FAST_REGISTRATION: Field = Field::word(0x0c, 27, 27);
const MPT_MTT_ENTRIES: Field = Field::bytes(0x34, 4);
const MPT_LOG_PAGE_SIZE: Field = Field::bytes(0x38, 4);

// Where each context describes its buffer, and the two fields of that description.
const EQ_BUFFER: usize = 0x18;
const CQ_BUFFER: usize = 0x18;
const SRQ_BUFFER: usize = 0x10;
const QP_BUFFER: usize = 0xc8;
const BUFFER_LOG_PAGES: Field = Field::word(0, 29, 24);
const BUFFER_MTT: Field = Field::bytes(3, 5);

const CQ_EQ: Field = Field::bytes(0x17, 1);
const CQ_RECORD: Field = Field::bytes(0x38, 8);
const SRQ_STRIDE: Field = Field::word(0x04, 26, 24);
const SRQ_RECORD: Field = Field::bytes(0x28, 8);
const QP_RECEIVE_RECORD: Field = Field::bytes(0xa0, 8);

/// The pages whose translations begin `offset` bytes into the MTT.
fn pages(tables: Tables<'_>, offset: u64) -> Result<Pages, Status> {
    let address = tables.profile.mtt_base.checked_add(offset);
    address.map(Pages::Icm).ok_or(Status::BadParameter)
}

fn buffer(tables: Tables<'_>, context: &[u8], at: usize) -> Result<Buffer, Status> {
    let log_pages = BUFFER_LOG_PAGES.within(at).get(context);
    Ok(Buffer {
        pages: pages(tables, BUFFER_MTT.within(at).get(context))?,
        log_page_size: log_pages.saturating_add(PAGE_SHIFT.into()),
    })
}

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

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn region(&self, tables: Tables<'_>, entry: &[u8]) -> Result<Region, Status> {
        let buffer = Buffer {
            pages: pages(tables, MPT_MTT.get(entry))?,
            log_page_size: MPT_LOG_PAGE_SIZE.get(entry),
        };
        let is_free = MPT_IS_FOR_FAST_REGISTRATION.is_set(entry);
        Ok(Region {
            is_free,
            max_pages: is_free.then(|| MPT_MTT_ENTRIES.get(entry)),
            ..context::region(entry, buffer)
        })
    }

    fn eq(&self, tables: Tables<'_>, context: &[u8]) -> Result<EqConfig, Status> {
        Ok(EqConfig {
            buffer: buffer(tables, context, EQ_BUFFER)?,
            log_entries: CONTEXT_LOG_ENTRIES.get(context),
            vector: CONTEXT_INTERRUPT.get(context),
            ownership: Ownership::Alternating,
        })
    }

    fn cq(&self, tables: Tables<'_>, memory: &dyn Memory, context: &[u8]) -> Result<Cq, Status> {
        let ring = Ring {
            buffer: buffer(tables, context, CQ_BUFFER)?,
            offset: 0,
            log_slots: CQ_LOG_ENTRIES.get(context),
            log_stride: LOG_CQE_SIZE,
        };
        if ring.log_slots > LOG_CQ_DEPTH {
            return Err(Status::ExceedsLimit);
        }
        mark_empty(memory, &ring)?;
        let record = Record::Bus(CQ_RECORD.get(context));
        Ok(Cq::new(ring, record, CQ_EQ.get(context)))
    }

    fn srq(&self, tables: Tables<'_>, context: &[u8]) -> Result<Srq, Status> {
        let ring = Ring {
            buffer: buffer(tables, context, SRQ_BUFFER)?,
            offset: 0,
            log_slots: SRQ_LOG_ENTRIES.get(context),
            log_stride: SRQ_STRIDE.get(context).saturating_add(MIN_LOG_STRIDE),
        };
        let record = Record::Bus(SRQ_RECORD.get(context));
        Ok(Srq::new(ring, record, SRQ_PD.get(context)))
    }

    fn qp(&self, tables: Tables<'_>, number: u64, context: &[u8]) -> Result<QpConfig, Status> {
        let buffer = buffer(tables, context, QP_BUFFER)?;
        let (mut sends, mut receives) = context::rings(context, &buffer);
        // The ring with the larger stride comes first.
        if context::srq(context).is_none() && receives.log_stride > sends.log_stride {
            sends.offset = receives.size();
        } else {
            receives.offset = sends.size();
        }
        let sends = SendQueue::new(sends, None, false);
        let posted = Record::Bus(QP_RECEIVE_RECORD.get(context));
        Ok(context::qp(number, context, sends, receives, posted))
    }

    fn uar_doorbell(&self, offset: usize, value: &[u8]) -> Option<Doorbell> {
        let page = offset / UAR_PAGE_SIZE;
        match (offset % UAR_PAGE_SIZE, value.len()) {
            (SEND_DOORBELL, 4) => Some(Doorbell::Send {
                qp: DOORBELL_QP.get(value),
                announced: None,
            }),
            (ARM_CQ, 8) => Some(Doorbell::arm_cq(value)),
            (register, 4) => {
                let slot = register.checked_sub(EQ_DOORBELLS)? / EQ_DOORBELL_SIZE;
                let eq = page.checked_mul(EQS_PER_PAGE)?.checked_add(slot)?;
                (slot < EQS_PER_PAGE).then(|| Doorbell::eq_consumed(eq as u64, value))
            }
            _ => None,
        }
    }
}
