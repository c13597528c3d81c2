// SPDX-License-Identifier: GPL-2.0

//! What each command does.

use super::eq::Eq;
use super::opcode::Opcode;
use super::pages::{BOOT_PAGES, INIT_PAGES};
use super::resources::Resources;
use super::rings::{
    self, CQ_CONTEXT, CQ_CONTEXT_SIZE, QUEUE_CONTEXT, QUEUE_CONTEXT_SIZE, WQ_LIMIT,
};
use super::{caps, mkey, port, qpc, Model, IDENTITY};
use crate::command::Status;
use crate::engine::page_entries;
use crate::field::{build, tail, Field};
use crate::host::Host;
use crate::mad;
use crate::qp::Transition;

pub const HEADER_SIZE: usize = 0x10;
const MODE: Field = Field::bits(0x30, 16);
/// In the output of each create, and in the input of each command on an object.
pub const NUMBER: Field = Field::bits(0x48, 24);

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

/// The mode of MODIFY_CQ that sets moderation. The other resizes.
const CQ_MODERATION: u64 = 0;
const QP_OPTIONAL_MASK: Field = Field::bits(0x80, 32);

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
    pub(super) fn execute(
        &mut self,
        host: &Host,
        opcode: Opcode,
        input: &[u8],
    ) -> Result<Progress, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let pool = &mut self.pool;
        let engine = &mut self.engine;
        let created = match opcode {
            AllocPd => resources.pds.create(pool, (), 0)?,
            AllocUar => resources.uars.create(pool, (), 0)?,
            AllocXrcd => resources.xrcds.create(pool, (), 0)?,
            AllocQCounter => resources.counter_sets.create(pool, (), 0)?,
            // The driver creates one for its own use, and looks it up in the same table as RMPs.
            CreateXrcSrq => resources
                .rmps
                .create(pool, vec![0; QUEUE_CONTEXT_SIZE], 0)?,
            CreateEq => resources.eqs.create(pool, Eq::new(input)?, 0)?,
            CreateQp => {
                let created = resources.qps.create(pool, (), 0)?;
                created.inspect(|qp| engine.create_qp(*qp, qpc::config(input)))
            }
            CreateSq => {
                let created = resources.qps.create(pool, (), 0)?;
                created.inspect(|sq| engine.create_qp(*sq, rings::ethernet_sq(input)))
            }
            CreateCq => {
                let context = context(input, CQ_CONTEXT, CQ_CONTEXT_SIZE);
                let created = resources.cqs.create(pool, context, 0)?;
                created.inspect(|cq| _ = engine.cqs.insert(*cq, rings::cq(input)))
            }
            CreateRmp => {
                let srq = rings::srq(input)?;
                let context = context(input, QUEUE_CONTEXT, QUEUE_CONTEXT_SIZE);
                let created = resources.rmps.create(pool, context, 0)?;
                created.inspect(|rmp| _ = engine.srqs.insert(*rmp, srq))
            }
            CreateMkey => {
                let created = resources.mkeys.create(pool, (), mkey::list_size(input)?)?;
                created.inspect(|index| engine.keys.insert(mkey::region(*index, input)))
            }
            _ if opcode.creates_ethernet_object() => resources.ethernet.create(pool, (), 0)?,
            _ => {
                return self
                    .execute_without_pages(host, opcode, input)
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
        host: &Host,
        opcode: Opcode,
        input: &[u8],
    ) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let pool = &mut self.pool;
        let engine = &mut self.engine;
        let number = NUMBER.get(input);
        match opcode {
            InitHca => pool.start(),
            TeardownHca => {
                pool.stop();
                *resources = Resources::default();
                engine.reset();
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
            DestroyQp | DestroySq => {
                resources.qps.destroy(pool, number)?;
                engine.destroy_qp(number);
            }
            DestroyCq => {
                resources.cqs.destroy(pool, number)?;
                engine.cqs.remove(&number);
            }
            DestroyRmp | DestroyXrcSrq => {
                resources.rmps.destroy(pool, number)?;
                engine.srqs.remove(&number);
            }
            DestroyMkey => {
                resources.mkeys.destroy(pool, number)?;
                engine.keys.remove(number);
            }

            Rst2InitQp => self.modify_qp(host, input, Transition::ResetToInit)?,
            Init2InitQp => self.modify_qp(host, input, Transition::InitToInit)?,
            Init2RtrQp => self.modify_qp(host, input, Transition::InitToRtr)?,
            Rtr2RtsQp => self.modify_qp(host, input, Transition::RtrToRts)?,
            Rts2RtsQp => self.modify_qp(host, input, Transition::RtsToRts)?,
            Sqerr2RtsQp => self.modify_qp(host, input, Transition::SqeToRts)?,
            ToErrQp => self.modify_qp(host, input, Transition::ToError)?,
            ToRstQp => self.modify_qp(host, input, Transition::ToReset)?,
            // Events are never delayed, so moderation has no effect.
            ModifyCq if MODE.get(input) == CQ_MODERATION => _ = resources.cqs.get(number)?,
            ModifyCq => return Err(Status::BadParameter),
            ModifyRmp => {
                let srq = engine.srqs.get_mut(&number).ok_or(Status::BadResource)?;
                srq.limit = WQ_LIMIT.get(input);
            }
            _ => return self.query(host, opcode, input),
        }
        Ok(Vec::new())
    }

    fn query(&mut self, host: &Host, opcode: Opcode, input: &[u8]) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let number = NUMBER.get(input);
        let mode = MODE.get(input);
        let link = self.engine.fabric.link();
        let icm = (!self.hides_icm_usage).then(|| self.pool.in_use());
        Ok(match opcode {
            QueryIssi => build(ISSI_OUTPUT_SIZE, &[(SUPPORTS_ISSI_1, 1)]),
            QueryPages => match mode {
                QUERY_BOOT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, BOOT_PAGES)]),
                QUERY_INIT_PAGES => build(HEADER_SIZE, &[(PAGE_COUNT, INIT_PAGES)]),
                _ => return Err(Status::BadParameter),
            },
            QueryHcaCap => output_with(HEADER_SIZE, &caps::query(mode, link, icm.is_some())),
            QueryHcaVportContext => output_with(
                HEADER_SIZE,
                &port::context(link, resources.port_capabilities),
            ),
            QueryHcaVportGid => {
                let mut output = output_with(HEADER_SIZE, &port::gid(TABLE_INDEX.get(input)));
                GID_COUNT.set(&mut output, 1);
                output
            }
            QueryHcaVportPkey => output_with(HEADER_SIZE, &port::pkey(TABLE_INDEX.get(input))),
            AccessReg => output_with(
                HEADER_SIZE,
                &port::register(REGISTER_ID.get(input), link, icm)?,
            ),
            MadIfc => {
                let request = tail(input, HEADER_SIZE);
                output_with(
                    HEADER_SIZE,
                    &mad::respond(&IDENTITY, link, port::PORT, request),
                )
            }
            QueryCq => {
                let mut output = output_with(CQ_CONTEXT, resources.cqs.get(number)?);
                let cq = self.engine.cqs.get(&number).ok_or(Status::BadResource)?;
                rings::describe_cq(&mut output, cq);
                output
            }
            QueryQp => output_with(qpc::CONTEXT, &self.engine.query_qp(number)?),
            QueryRmp => {
                let mut output = output_with(QUEUE_CONTEXT, resources.rmps.get(number)?);
                let limit = self.engine.srqs.get(&number).map_or(0, |srq| srq.limit);
                WQ_LIMIT.set(&mut output, limit);
                output
            }
            _ => self.execute_ethernet(host, opcode, input)?,
        })
    }

    fn modify_qp(
        &mut self,
        host: &Host,
        input: &[u8],
        transition: Transition,
    ) -> Result<(), Status> {
        let mask = QP_OPTIONAL_MASK.get(input);
        let given = tail(input, qpc::CONTEXT);
        self.engine
            .modify_qp(host, NUMBER.get(input), transition, mask, given)
    }

    fn manage_pages(&mut self, input: &[u8]) -> Result<Vec<u8>, Status> {
        let count = PAGE_COUNT.get(input);
        match MODE.get(input) {
            PAGES_CANNOT_GIVE => self.pool.cannot_give(),
            PAGES_GIVE => {
                let listed = page_entries(tail(input, HEADER_SIZE));
                let pages = listed.into_iter().take(count as usize);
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
