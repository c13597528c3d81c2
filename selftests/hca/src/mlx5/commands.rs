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
fn output_with(offset: usize, body: &[u8]) -> Vec<u8> {
    [&vec![0; offset], body].concat()
}

fn context(input: &[u8], offset: usize, size: usize) -> Vec<u8> {
    tail(input, offset).iter().copied().take(size).collect()
}

impl Model {
    pub(super) fn execute(&mut self, opcode: Opcode, input: &[u8]) -> Result<Progress, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let pool = &mut self.pool;
        let number = NUMBER.get(input);
        let created = match opcode {
            AllocPd => resources.pds.create(pool, (), 0)?,
            AllocUar => resources.uars.create(pool, (), 0)?,
            AllocXrcd => resources.xrcds.create(pool, (), 0)?,
            // The driver creates one for its own use, and looks it up in the same table as RMPs.
            CreateXrcSrq => resources.rmps.create(pool, vec![0; RMP_CONTEXT_SIZE], 0)?,
            CreateEq => resources.eqs.create(pool, Eq::new(input)?, 0)?,
            CreateQp => resources.qps.create(pool, Qp::default(), 0)?,
            CreateCq => {
                let context = context(input, HEADER_SIZE, CQ_CONTEXT_SIZE);
                resources.cqs.create(pool, context, 0)?
            }
            CreateRmp => {
                let context = context(input, RMP_CONTEXT, RMP_CONTEXT_SIZE);
                if RMP_LOG_WQE_SIZE.get(&context) > caps::LOG_RECEIVE_WQE_SIZE {
                    return Err(Status::BadParameter);
                }
                resources.rmps.create(pool, context, 0)?
            }
            CreateMkey => {
                let translations = MKEY_TRANSLATIONS.get(input);
                if MKEY_IS_FREE.is_set(input) && translations > 1 << caps::LOG_TRANSLATIONS {
                    return Err(Status::BadParameter);
                }
                let bytes = translations.saturating_mul(TRANSLATION_SIZE);
                resources.mkeys.create(pool, (), bytes)?
            }
            _ => {
                return self
                    .execute_without_pages(opcode, number, input)
                    .map(Progress::Done)
            }
        };
        match created {
            Some(number) => Ok(Progress::Done(build(HEADER_SIZE, &[(NUMBER, number)]))),
            None if resources.can_request_pages() => Ok(Progress::NeedsPages),
            // No EQ takes page requests yet, so a waiting create would never be resumed.
            None => {
                pool.close_request();
                Err(Status::NoResources)
            }
        }
    }

    /// Runs a command that cannot need pages.
    fn execute_without_pages(
        &mut self,
        opcode: Opcode,
        number: u64,
        input: &[u8],
    ) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let pool = &mut self.pool;
        match opcode {
            InitHca => pool.start(),
            TeardownHca => {
                pool.stop();
                *resources = Resources::default();
            }
            // The output of these is empty or all zero.
            EnableHca | DisableHca | SetHcaCap | SetIssi | Nop => {}
            QueryAdapter | QueryVnicEnv | QueryVportCounter => {}
            ModifyHcaVportContext => {
                let context = tail(input, HEADER_SIZE);
                resources.port_capabilities = port::modify(resources.port_capabilities, context);
            }
            ManagePages => return self.manage_pages(input),

            DeallocPd => resources.pds.destroy(pool, number)?,
            DeallocUar => resources.uars.destroy(pool, number)?,
            DeallocXrcd => resources.xrcds.destroy(pool, number)?,
            DestroyEq => resources.eqs.destroy(pool, number)?,
            DestroyQp => resources.qps.destroy(pool, number)?,
            DestroyCq => resources.cqs.destroy(pool, number)?,
            DestroyRmp | DestroyXrcSrq => resources.rmps.destroy(pool, number)?,
            DestroyMkey => resources.mkeys.destroy(pool, number)?,

            Rst2InitQp => self.modify_qp(input, Transition::ResetToInit)?,
            Init2InitQp => self.modify_qp(input, Transition::InitToInit)?,
            Init2RtrQp => self.modify_qp(input, Transition::InitToRtr)?,
            Rtr2RtsQp => self.modify_qp(input, Transition::RtrToRts)?,
            Rts2RtsQp => self.modify_qp(input, Transition::RtsToRts)?,
            Sqerr2RtsQp => self.modify_qp(input, Transition::SqeToRts)?,
            ToErrQp => self.modify_qp(input, Transition::ToError)?,
            ToRstQp => self.modify_qp(input, Transition::ToReset)?,
            ModifyRmp => {
                let limit = RMP_LIMIT.get(tail(input, RMP_CONTEXT));
                RMP_LIMIT.set(resources.rmps.get(number)?, limit);
            }
            _ => return self.query(opcode, number, input),
        }
        Ok(Vec::new())
    }

    fn query(&mut self, opcode: Opcode, number: u64, input: &[u8]) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let mode = MODE.get(input);
        let icm = (!self.hides_icm_usage).then(|| self.pool.in_use());
        Ok(match opcode {
            QueryIssi => build(ISSI_OUTPUT_SIZE, &[(SUPPORTS_ISSI_1, 1)]),
            QueryPages => match mode {
                QUERY_BOOT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, BOOT_PAGES)]),
                QUERY_INIT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, INIT_PAGES)]),
                _ => return Err(Status::BadParameter),
            },
            QueryHcaCap if GENERAL_CAPS.contains(&mode) => {
                output_with(HEADER_SIZE, &caps::general(icm.is_some()))
            }
            QueryHcaCap => Vec::new(),
            QueryHcaVportContext => {
                output_with(HEADER_SIZE, &port::context(resources.port_capabilities))
            }
            QueryHcaVportGid => {
                let mut output = output_with(HEADER_SIZE, &port::gid(TABLE_INDEX.get(input)));
                GID_COUNT.set(&mut output, 1);
                output
            }
            QueryHcaVportPkey => output_with(HEADER_SIZE, &port::pkey(TABLE_INDEX.get(input))),
            AccessReg => output_with(HEADER_SIZE, &port::register(REGISTER_ID.get(input), icm)?),
            MadIfc => {
                let request = tail(input, HEADER_SIZE);
                output_with(HEADER_SIZE, &mad::respond(&IDENTITY, port::PORT, request))
            }
            QueryCq => output_with(HEADER_SIZE, resources.cqs.get(number)?),
            QueryQp => output_with(
                QP_CONTEXT,
                &resources.qps.get(number)?.context(&qpc::LAYOUT),
            ),
            QueryRmp => output_with(RMP_CONTEXT, resources.rmps.get(number)?),
            _ => return Err(Status::BadOpcode),
        })
    }

    fn modify_qp(&mut self, input: &[u8], transition: Transition) -> Result<(), Status> {
        let mask = QP_OPTIONAL_MASK.get(input);
        let given = tail(input, QP_CONTEXT);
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
