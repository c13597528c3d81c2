// SPDX-License-Identifier: GPL-2.0

//! What each command does.

use super::eq::EventQueues;
use super::opcode::Opcode;
use super::{query, Model};
use crate::command::Status;
use crate::field::{build, put, tail, Field};
use crate::firmware::Counters;
use crate::host::{Host, PAGE_SHIFT};
use crate::icm::Segment;
use crate::mad;
use crate::objects::Table;
use crate::qp::{Qp, Transition};

const MAILBOX_SIZE: usize = 4096;
/// The bits of a modifier that hold an object's number.
const NUMBER_MASK: u64 = 0xff_ffff;
/// The bits of MAD_IFC's modifier that hold the port.
const PORT_MASK: u64 = 0xff;
/// What SET_ICM_SIZE asks for, whatever the size.
const AUXILIARY_PAGES: u64 = 64;

const INIT_HCA_LOG_MPTS: Field = Field::bytes(0xfb, 1);
const INIT_HCA_MTT_BASE: Field = Field::bytes(0x100, 8);

const SEGMENT_SIZE: usize = 16;
const SEGMENT_ICM_PAGE: Field = Field::bits(0, 52);
const SEGMENT_HOST_PAGE: Field = Field::bits(64, 52);
const SEGMENT_LOG_PAGES: Field = Field::word(0x0c, 5, 0);

const MPT_MTT_ADDRESS: Field = Field::bytes(0x2c, 8);
const SRQ_CONTEXT_SIZE: usize = 0x40;
const SRQ_LIMIT: Field = Field::bytes(0x1c, 2);
const QP_MAILBOX_SIZE: usize = 0x200;
const QP_OPTIONAL_MASK: Field = Field::bytes(0, 4);
const QP_CONTEXT: usize = 8;

pub struct Command<'a> {
    pub host: &'a Host,
    pub opcode: Opcode,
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

/// What the driver has handed to the firmware. PDs and AHs never reach it.
#[derive(Default)]
pub struct Resources {
    pub log_mpts: u64,
    /// The ICM address of the memory translation table.
    pub mtt_base: u64,
    /// Memory regions, each with the ICM address of its translations on Arbel.
    pub mpts: Table<u64>,
    pub eqs: EventQueues,
    pub cqs: Table<()>,
    /// SRQs, each with its limit.
    srqs: Table<u64>,
    /// The QPs that are out of RESET. The rest belong to the driver.
    qps: Table<Qp>,
}

impl Resources {
    pub fn counts(&self) -> Counters {
        vec![
            ("cq", self.cqs.count()),
            ("qp", self.qps.count()),
            ("srq", self.srqs.count()),
            ("mr", self.mpts.count()),
            ("eq", self.eqs.count()),
        ]
    }
}

impl Model {
    /// Runs a command, and returns its immediate output.
    pub(super) fn execute(&mut self, command: &Command<'_>) -> Result<u64, Status> {
        use Opcode::*;

        let resources = &mut self.resources;
        let number = command.number();
        match command.opcode {
            QueryFw => command.reply(&query::firmware(self.chip))?,
            QueryDevCap => command.reply(&query::limits(self.chip))?,
            QueryPort => command.reply(&query::port())?,
            QueryAdapter | QueryHca | DiagRprt => command.reply(&[0; query::REPLY_SIZE])?,
            MadIfc => {
                let port = command.modifier & PORT_MASK;
                let request = command.mailbox()?;
                command.reply(&mad::respond(self.chip.identity(), port, &request))?;
            }
            EnableLam => return Err(Status::NoAttachedMemory),
            SetIcmSize => return Ok(AUXILIARY_PAGES),
            InitHca => {
                let profile = command.mailbox()?;
                resources.log_mpts = INIT_HCA_LOG_MPTS.get(&profile);
                resources.mtt_base = INIT_HCA_MTT_BASE.get(&profile);
            }
            CloseHca => *resources = Resources::default(),
            // The model needs no memory of its own and has no ports to set up.
            MapFa | UnmapFa | MapIcmAux | UnmapIcmAux | RunFw | ModStatCfg | InitPort
            | ClosePort | SetPort | ConfSpecialQp | SyncTpt | Nop => {}

            MapIcm => self.icm.map(&command.segments()?)?,
            UnmapIcm => {
                let first = command.input >> PAGE_SHIFT;
                self.icm.unmap(first, command.modifier);
            }

            Sw2HwMpt => {
                let translations = MPT_MTT_ADDRESS.get(&command.mailbox()?);
                resources.mpts.insert(number, translations);
            }
            Hw2SwMpt => _ = resources.mpts.remove(number)?,

            Sw2HwEq => {
                let config = self.chip.eq(resources, &command.mailbox()?)?;
                resources
                    .eqs
                    .create(command.host, &self.icm, number, config)?;
            }
            Hw2SwEq => resources.eqs.destroy(number)?,
            MapEq => resources.eqs.route(command.modifier, command.input)?,

            Sw2HwCq => resources.cqs.insert(number, ()),
            ModifyCq => _ = resources.cqs.get(number)?,
            Hw2SwCq => resources.cqs.remove(number)?,

            Sw2HwSrq => resources.srqs.insert(number, 0),
            ArmSrq => *resources.srqs.get(number)? = command.input,
            QuerySrq => {
                let limit = *resources.srqs.get(number)?;
                command.reply(&build(SRQ_CONTEXT_SIZE, &[(SRQ_LIMIT, limit)]))?;
            }
            Hw2SwSrq => _ = resources.srqs.remove(number)?,

            Rst2InitQp => {
                resources.qps.insert(number, Qp::default());
                self.modify_qp(command, Transition::ResetToInit)?;
            }
            Init2InitQp => self.modify_qp(command, Transition::InitToInit)?,
            Init2RtrQp => self.modify_qp(command, Transition::InitToRtr)?,
            Rtr2RtsQp => self.modify_qp(command, Transition::RtrToRts)?,
            Rts2RtsQp => self.modify_qp(command, Transition::RtsToRts)?,
            Rts2SqdQp => self.modify_qp(command, Transition::RtsToSqd)?,
            Sqd2SqdQp => self.modify_qp(command, Transition::SqdToSqd)?,
            Sqd2RtsQp => self.modify_qp(command, Transition::SqdToRts)?,
            ToErrQp => self.modify_qp(command, Transition::ToError)?,
            // This is also sent for QPs that never left RESET, so a missing one is no error.
            ToRstQp => _ = resources.qps.remove(number),
            QueryQp => {
                let context = resources.qps.get(number)?.context(self.chip.qp_layout());
                let mut reply = [0; QP_MAILBOX_SIZE];
                put(&mut reply, QP_CONTEXT, &context);
                command.reply(&reply)?;
            }
        }
        Ok(0)
    }

    fn modify_qp(&mut self, command: &Command<'_>, transition: Transition) -> Result<(), Status> {
        let mailbox = command.mailbox()?;
        self.resources.qps.get(command.number())?.modify(
            self.chip.qp_layout(),
            transition,
            QP_OPTIONAL_MASK.get(&mailbox),
            tail(&mailbox, QP_CONTEXT),
        )
    }
}
