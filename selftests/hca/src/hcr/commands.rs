// SPDX-License-Identifier: GPL-2.0

//! What each command does.

use super::dma::Dma;
use super::eq::{Event, EventQueues};
use super::mpt::MptTable;
use super::opcode::Opcode;
use super::{query, Model, Tables};
use crate::command::Status;
use crate::field::{build, put, tail, Field};
use crate::firmware::Counters;
use crate::host::{Host, PAGE_SHIFT, PAGE_SIZE};
use crate::icm::Segment;
use crate::mad;
use crate::objects::Table;
use crate::qp::Transition;

const MAILBOX_SIZE: usize = 4096;
/// The bits of a modifier that hold an object's number.
const NUMBER_MASK: u64 = 0xff_ffff;
/// The bits of MAD_IFC's modifier that hold the port.
const PORT_MASK: u64 = 0xff;
/// In the modifier of RTS2SQD_QP.
const WANTS_DRAINED_EVENT: u64 = 1 << 31;
/// The opcode modifier of MODIFY_CQ that moves a CQ to another ring.
const RESIZE_CQ: u64 = 0;
/// What SET_ICM_SIZE asks for, whatever the size.
const AUXILIARY_PAGES: u64 = 64;

const INIT_HCA_MPT_BASE: Field = Field::bytes(0xf0, 8);
const INIT_HCA_LOG_MPTS: Field = Field::bytes(0xfb, 1);
const INIT_HCA_MTT_BASE: Field = Field::bytes(0x100, 8);
const INIT_HCA_LOG_UAR_CONTEXT_PAGES: Field = Field::word(0x128, 20, 16);
const INIT_HCA_UAR_CONTEXT_BASE: Field = Field::bytes(0x138, 8);

const SEGMENT_SIZE: usize = 16;
const SEGMENT_ICM_PAGE: Field = Field::bits(0, 52);
const SEGMENT_HOST_PAGE: Field = Field::bits(64, 52);
const SEGMENT_LOG_PAGES: Field = Field::word(0x0c, 5, 0);

const SRQ_CONTEXT_SIZE: usize = 0x40;
const SRQ_LIMIT: Field = Field::bytes(0x1c, 2);
const QP_MAILBOX_SIZE: usize = 0x200;
const QP_OPTIONAL_MASK: Field = Field::bytes(0, 4);
const QP_CONTEXT: usize = 8;

pub struct Command<'a> {
    pub host: &'a Host,
    pub opcode: Opcode,
    pub opcode_modifier: u64,
    /// A value or the address of a mailbox, by opcode.
    pub input: u64,
    pub modifier: u64,
    /// The address of the mailbox for the reply.
    pub output: u64,
}

impl Command<'_> {
    fn number(&self) -> u64 {
        self.modifier & NUMBER_MASK
    }

    fn mailbox(&self) -> Result<Vec<u8>, Status> {
        Ok(self.host.read(self.input, MAILBOX_SIZE)?)
    }

    fn reply(&self, bytes: &[u8]) -> Result<(), Status> {
        Ok(self.host.write(self.output, bytes)?)
    }

    fn segments(&self) -> Result<Vec<Segment>, Status> {
        let count = usize::try_from(self.modifier)
            .ok()
            .filter(|count| *count <= MAILBOX_SIZE / SEGMENT_SIZE)
            .ok_or(Status::BadParameter)?;
        let segment = |entry| Segment {
            icm: SEGMENT_ICM_PAGE.get(entry),
            host: SEGMENT_HOST_PAGE.get(entry),
            pages: 1 << SEGMENT_LOG_PAGES.get(entry),
        };
        let mailbox = self.mailbox()?;
        let entries = mailbox.chunks_exact(SEGMENT_SIZE).take(count);
        Ok(entries.map(segment).collect())
    }
}

/// The ICM addresses of the tables that contexts refer to, from INIT_HCA.
#[derive(Default)]
pub struct Profile {
    pub mtt_base: u64,
    /// Arbel's doorbell records, and how many bytes of them each UAR has.
    pub uar_context_base: u64,
    pub uar_context_size: u64,
}

/// What the driver has handed to the firmware, beside what the engine holds. PDs and AHs never
/// reach it, and a QP belongs to the driver while it is in RESET.
#[derive(Default)]
pub struct Resources {
    profile: Profile,
    mpts: MptTable,
    pub eqs: EventQueues,
    pub cqs: Table<()>,
}

impl Model {
    pub(super) fn counts(&self) -> Counters {
        vec![
            ("cq", self.resources.cqs.count()),
            ("qp", self.engine.qp_count()),
            ("srq", self.engine.srqs.len() as u64),
            ("mr", self.resources.mpts.count()),
            ("eq", self.resources.eqs.count()),
        ]
    }

    pub(super) fn forget_objects(&mut self) {
        self.resources = Resources::default();
        self.engine.reset();
    }

    /// Runs a command, and returns its immediate output.
    pub(super) fn execute(&mut self, command: &Command<'_>) -> Result<u64, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let engine = &mut self.engine;
        let tables = Tables {
            profile: &resources.profile,
            keys: &engine.keys,
        };
        let dma = Dma {
            host: command.host,
            icm: &self.icm,
        };
        let number = command.number();
        match command.opcode {
            QueryFw => command.reply(&query::firmware(self.chip))?,
            QueryDevCap => command.reply(&query::limits(self.chip))?,
            QueryPort => command.reply(&query::port())?,
            QueryAdapter | QueryHca | DiagRprt => command.reply(&[0; query::REPLY_SIZE])?,
            MadIfc => {
                let port = command.modifier & PORT_MASK;
                let request = command.mailbox()?;
                let link = engine.fabric.link();
                command.reply(&mad::respond(self.chip.identity(), link, port, &request))?;
            }
            EnableLam => return Err(Status::NoAttachedMemory),
            SetIcmSize => return Ok(AUXILIARY_PAGES),
            InitHca => {
                let profile = command.mailbox()?;
                engine.keys.set_log_size(INIT_HCA_LOG_MPTS.get(&profile));
                resources.mpts = MptTable::at(INIT_HCA_MPT_BASE.get(&profile));
                resources.profile = Profile {
                    mtt_base: INIT_HCA_MTT_BASE.get(&profile),
                    uar_context_base: INIT_HCA_UAR_CONTEXT_BASE.get(&profile),
                    uar_context_size: PAGE_SIZE << INIT_HCA_LOG_UAR_CONTEXT_PAGES.get(&profile),
                };
            }
            CloseHca => self.forget_objects(),
            // The model needs no memory of its own and has no ports to set up.
            MapFa | UnmapFa | MapIcmAux | UnmapIcmAux | RunFw | ModStatCfg | InitPort
            | ClosePort | SetPort | ConfSpecialQp | Nop => {}

            MapIcm => self.icm.map(&command.segments()?)?,
            UnmapIcm => {
                let first = command.input >> PAGE_SHIFT;
                self.icm.unmap(first, command.modifier);
                resources.mpts.forget_unmapped(&self.icm);
            }

            Sw2HwMpt => {
                let entry = command.mailbox()?;
                engine.keys.insert(self.chip.region(tables, &entry)?);
                resources.mpts.take(number, &entry);
            }
            Hw2SwMpt => {
                resources.mpts.release(&dma, number)?;
                engine.keys.remove(number);
            }
            SyncTpt => {
                let entries = resources.mpts.take_returned(&dma)?;
                let regions = entries.iter().map(|entry| self.chip.region(tables, entry));
                for region in regions.collect::<Result<Vec<_>, _>>()? {
                    engine.keys.insert(region);
                }
            }

            Sw2HwEq => {
                let config = self.chip.eq(tables, &command.mailbox()?)?;
                resources.eqs.create(&dma, number, config)?;
            }
            Hw2SwEq => resources.eqs.destroy(number)?,
            MapEq => resources.eqs.route(command.modifier, command.input)?,

            Sw2HwCq => {
                let cq = self.chip.cq(tables, &dma, &command.mailbox()?)?;
                engine.cqs.insert(number, cq);
                resources.cqs.insert(number, ());
            }
            ModifyCq if command.opcode_modifier == RESIZE_CQ => return Err(Status::BadOpcode),
            // Moderation may delay an event, and need not.
            ModifyCq => _ = resources.cqs.get(number)?,
            Hw2SwCq => {
                resources.cqs.remove(number)?;
                engine.cqs.remove(&number);
            }

            Sw2HwSrq => {
                let srq = self.chip.srq(tables, &command.mailbox()?)?;
                engine.srqs.insert(number, srq);
            }
            ArmSrq => {
                let srq = engine.srqs.get_mut(&number).ok_or(Status::BadResource)?;
                srq.limit = command.input;
            }
            QuerySrq => {
                let srq = engine.srqs.get(&number).ok_or(Status::BadResource)?;
                command.reply(&build(SRQ_CONTEXT_SIZE, &[(SRQ_LIMIT, srq.limit)]))?;
            }
            Hw2SwSrq => _ = engine.srqs.remove(&number).ok_or(Status::BadResource)?,

            Rst2InitQp => {
                let mailbox = command.mailbox()?;
                let config = self.chip.qp(tables, number, tail(&mailbox, QP_CONTEXT))?;
                engine.create_qp(number, config);
                self.modify_qp(command, Transition::ResetToInit)?;
            }
            Init2InitQp => self.modify_qp(command, Transition::InitToInit)?,
            Init2RtrQp => self.modify_qp(command, Transition::InitToRtr)?,
            Rtr2RtsQp => self.modify_qp(command, Transition::RtrToRts)?,
            Rts2RtsQp => self.modify_qp(command, Transition::RtsToRts)?,
            SqErr2RtsQp => self.modify_qp(command, Transition::SqeToRts)?,
            Rts2SqdQp => {
                self.modify_qp(command, Transition::RtsToSqd)?;
                // Messages move whole, so none is under way.
                if command.modifier & WANTS_DRAINED_EVENT != 0 {
                    self.resources
                        .eqs
                        .post(command.host, Event::drained(number));
                }
            }
            Sqd2SqdQp => self.modify_qp(command, Transition::SqdToSqd)?,
            Sqd2RtsQp => self.modify_qp(command, Transition::SqdToRts)?,
            ToErrQp => self.modify_qp(command, Transition::ToError)?,
            // This is also sent for QPs that never left RESET, so a missing one is no error.
            ToRstQp => engine.destroy_qp(number),
            QueryQp => {
                let context = engine.query_qp(number)?;
                let mut reply = [0; QP_MAILBOX_SIZE];
                put(&mut reply, QP_CONTEXT, &context);
                command.reply(&reply)?;
            }
        }
        Ok(0)
    }

    fn modify_qp(&mut self, command: &Command<'_>, transition: Transition) -> Result<(), Status> {
        let mailbox = command.mailbox()?;
        let dma = Dma {
            host: command.host,
            icm: &self.icm,
        };
        let mask = QP_OPTIONAL_MASK.get(&mailbox);
        let context = tail(&mailbox, QP_CONTEXT);
        self.engine
            .modify_qp(&dma, command.number(), transition, mask, context)
    }
}
