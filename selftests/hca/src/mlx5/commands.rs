// SPDX-License-Identifier: GPL-2.0

//! What each command does.

use super::eq::Eq;
use super::opcode::Opcode;
use super::pages::{BOOT_PAGES, INIT_PAGES};
use super::queue::addresses;
use super::resources::Resources;
use super::{caps, port, qpc, Model, IDENTITY};
use crate::command::Status;
use crate::field::{build, tail, Field};
use crate::mad;
use crate::qp::{Qp, Transition};

const HEADER_SIZE: usize = 0x10;
const MODE: Field = Field::bits(0x30, 16);
/// In the output of each create, and in the input of each command on an object.
const NUMBER: Field = Field::bits(0x48, 24);

/// The modes of QUERY_HCA_CAP for the greatest and the current general capabilities.
const GENERAL_CAPS: [u64; 2] = [0, 1];
const ISSI_OUTPUT_SIZE: usize = 0x70;
const SUPPORTS_ISSI_1: Field = Field::bits(0x37e, 1);
const TABLE_INDEX: Field = Field::bits(0x70, 16);
const GID_COUNT: Field = Field::bits(0x60, 16);
const REGISTER_ID: Field = Field::bits(0x50, 16);

const QUERY_BOOT_PAGES: u64 = 1;
const QUERY_INIT_PAGES: u64 = 2;
const PAGES_CANNOT_GIVE: u64 = 0;
const PAGES_GIVE: u64 = 1;
const PAGES_TAKE: u64 = 2;
const PAGE_COUNT: Field = Field::bits(0x60, 32);
const PAGES_RETURNED: Field = Field::bits(0x40, 32);

const MKEY_IS_FREE: Field = Field::bits(0x01, 1).within(HEADER_SIZE);
const MKEY_TRANSLATIONS: Field = Field::bits(0x1a0, 32).within(HEADER_SIZE);
const TRANSLATION_SIZE: u64 = 16;

const CQ_CONTEXT_SIZE: usize = 0x40;
const QP_OPTIONAL_MASK: Field = Field::bits(0x80, 32);
const QP_CONTEXT: usize = 0x18;
const RMP_CONTEXT: usize = 0x20;
const RMP_CONTEXT_SIZE: usize = 0xf0;
const RMP_QUEUE: usize = 0x30;
const RMP_LIMIT: Field = Field::bits(0x30, 16).within(RMP_QUEUE);
const RMP_LOG_WQE_SIZE: Field = Field::bits(0x10c, 4).within(RMP_QUEUE);

pub enum Progress {
    /// The output, which may be shorter than the driver expects: the rest is zero.
    Done(Vec<u8>),
    NeedsPages,
}

/// An output with `body` at byte `offset`.
fn placed(offset: usize, body: &[u8]) -> Vec<u8> {
    [&vec![0; offset], body].concat()
}

fn context(input: &[u8], offset: usize, size: usize) -> Vec<u8> {
    tail(input, offset).iter().copied().take(size).collect()
}

impl Model {
    pub(super) fn execute(&mut self, opcode: Opcode, input: &[u8]) -> Result<Progress, Status> {
        use Opcode::*;

        let (owned, pool) = (&mut self.resources, &mut self.pool);
        let number = NUMBER.get(input);
        let created = match opcode {
            AllocPd => owned.pds.create(pool, (), 0)?,
            AllocUar => owned.uars.create(pool, (), 0)?,
            AllocXrcd => owned.xrcds.create(pool, (), 0)?,
            // The driver makes one for itself, and keeps its number among those of the RMPs.
            CreateXrcSrq => owned.rmps.create(pool, vec![0; RMP_CONTEXT_SIZE], 0)?,
            CreateEq => owned.eqs.create(pool, Eq::new(input)?, 0)?,
            CreateQp => owned.qps.create(pool, Qp::default(), 0)?,
            CreateCq => {
                let context = context(input, HEADER_SIZE, CQ_CONTEXT_SIZE);
                owned.cqs.create(pool, context, 0)?
            }
            CreateRmp => {
                let context = context(input, RMP_CONTEXT, RMP_CONTEXT_SIZE);
                if RMP_LOG_WQE_SIZE.get(&context) > caps::LOG_RECEIVE_WQE_SIZE {
                    return Err(Status::BadParameter);
                }
                owned.rmps.create(pool, context, 0)?
            }
            CreateMkey => {
                let translations = MKEY_TRANSLATIONS.get(input);
                if MKEY_IS_FREE.is_set(input) && translations > 1 << caps::LOG_TRANSLATIONS {
                    return Err(Status::BadParameter);
                }
                let bytes = translations.saturating_mul(TRANSLATION_SIZE);
                owned.mkeys.create(pool, (), bytes)?
            }
            _ => return self.at_once(opcode, number, input).map(Progress::Done),
        };
        match created {
            Some(number) => Ok(Progress::Done(build(HEADER_SIZE, &[(NUMBER, number)]))),
            None if owned.can_request_pages() => Ok(Progress::NeedsPages),
            None => {
                pool.answered();
                Err(Status::NoResources)
            }
        }
    }

    /// Runs a command that cannot need pages.
    fn at_once(&mut self, opcode: Opcode, number: u64, input: &[u8]) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let (owned, pool) = (&mut self.resources, &mut self.pool);
        match opcode {
            InitHca => pool.start(),
            TeardownHca => {
                pool.stop();
                *owned = Resources::default();
            }
            // These need no answer, or one of zeros.
            EnableHca | DisableHca | SetHcaCap | SetIssi | Nop => {}
            QueryAdapter | QueryVnicEnv | QueryVportCounter => {}
            ModifyHcaVportContext => {
                let context = tail(input, HEADER_SIZE);
                owned.port_capabilities = port::modify(owned.port_capabilities, context);
            }
            ManagePages => return self.manage_pages(input),

            DeallocPd => owned.pds.destroy(pool, number)?,
            DeallocUar => owned.uars.destroy(pool, number)?,
            DeallocXrcd => owned.xrcds.destroy(pool, number)?,
            DestroyEq => owned.eqs.destroy(pool, number)?,
            DestroyQp => owned.qps.destroy(pool, number)?,
            DestroyCq => owned.cqs.destroy(pool, number)?,
            DestroyRmp | DestroyXrcSrq => owned.rmps.destroy(pool, number)?,
            DestroyMkey => owned.mkeys.destroy(pool, number)?,

            Rst2InitQp => self.modify_qp(input, Transition::ResetToInit)?,
            Init2InitQp => self.modify_qp(input, Transition::InitToInit)?,
            Init2RtrQp => self.modify_qp(input, Transition::InitToRtr)?,
            Rtr2RtsQp => self.modify_qp(input, Transition::RtrToRts)?,
            Rts2RtsQp => self.modify_qp(input, Transition::RtsToRts)?,
            ToErrQp => self.modify_qp(input, Transition::ToError)?,
            ToRstQp => self.modify_qp(input, Transition::ToReset)?,
            ModifyRmp => {
                let limit = RMP_LIMIT.get(tail(input, RMP_CONTEXT));
                RMP_LIMIT.set(owned.rmps.get(number)?, limit);
            }
            _ => return self.query(opcode, number, input),
        }
        Ok(Vec::new())
    }

    fn query(&mut self, opcode: Opcode, number: u64, input: &[u8]) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let (owned, mode) = (&mut self.resources, MODE.get(input));
        let icm = (!self.figure_withheld).then(|| self.pool.in_use());
        Ok(match opcode {
            QueryIssi => build(ISSI_OUTPUT_SIZE, &[(SUPPORTS_ISSI_1, 1)]),
            QueryPages => match mode {
                QUERY_BOOT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, BOOT_PAGES)]),
                QUERY_INIT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, INIT_PAGES)]),
                _ => return Err(Status::BadParameter),
            },
            QueryHcaCap if GENERAL_CAPS.contains(&mode) => {
                placed(HEADER_SIZE, &caps::general(icm.is_some()))
            }
            QueryHcaCap => Vec::new(),
            QueryHcaVportContext => placed(HEADER_SIZE, &port::context(owned.port_capabilities)),
            QueryHcaVportGid => {
                let mut output = placed(HEADER_SIZE, &port::gid(TABLE_INDEX.get(input)));
                GID_COUNT.set(&mut output, 1);
                output
            }
            QueryHcaVportPkey => placed(HEADER_SIZE, &port::pkey(TABLE_INDEX.get(input))),
            AccessReg => placed(HEADER_SIZE, &port::register(REGISTER_ID.get(input), icm)?),
            MadIfc => {
                let request = tail(input, HEADER_SIZE);
                placed(HEADER_SIZE, &mad::respond(&IDENTITY, port::PORT, request))
            }
            QueryCq => placed(HEADER_SIZE, owned.cqs.get(number)?),
            QueryQp => placed(QP_CONTEXT, &owned.qps.get(number)?.context(&qpc::LAYOUT)),
            QueryRmp => placed(RMP_CONTEXT, owned.rmps.get(number)?),
            _ => return Err(Status::BadOpcode),
        })
    }

    fn modify_qp(&mut self, input: &[u8], transition: Transition) -> Result<(), Status> {
        let (mask, given) = (QP_OPTIONAL_MASK.get(input), tail(input, QP_CONTEXT));
        let qp = self.resources.qps.get(NUMBER.get(input))?;
        qp.modify(&qpc::LAYOUT, transition, mask, given)
    }

    fn manage_pages(&mut self, input: &[u8]) -> Result<Vec<u8>, Status> {
        let count = PAGE_COUNT.get(input);
        match MODE.get(input) {
            PAGES_CANNOT_GIVE => self.pool.cannot_give(),
            PAGES_GIVE => {
                let pages = addresses(input, HEADER_SIZE).take(count as usize);
                self.pool.give(pages.collect())?;
            }
            PAGES_TAKE => {
                let pages = self.pool.take(count);
                let mut output = build(HEADER_SIZE, &[(PAGES_RETURNED, pages.len() as u64)]);
                output.extend(pages.into_iter().flat_map(u64::to_be_bytes));
                return Ok(output);
            }
            _ => return Err(Status::BadParameter),
        }
        Ok(Vec::new())
    }
}
