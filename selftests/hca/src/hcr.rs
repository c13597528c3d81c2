// SPDX-License-Identifier: GPL-2.0

//! Arbel and ConnectX-3, which take commands through one host command register (HCR) and keep
//! their contexts in an ICM address space that the driver fills.
//!
//! This file is the register file of BAR 0. [`Chip`] holds all that differs between the two.

mod arbel;
mod commands;
mod connectx3;
mod context;
mod dma;
mod doorbell;
mod eq;
mod mpt;
mod opcode;
mod query;
#[cfg(test)]
mod tests;

pub use arbel::Arbel;
pub use connectx3::ConnectX3;

use std::time::Instant;

use crate::command::{status_code, CommandFilter, Status};
use crate::engine::{self, Cq, Engine, Format, Keys, Memory, QpConfig, Region, Srq};
use crate::fault::{Fault, DOORBELLS_NEED_MTHCA};
use crate::field::{overlay, Field};
use crate::firmware::{Counters, Firmware};
use crate::host::Host;
use crate::icm::PageMap;
use crate::link::Link;
use crate::pci::Identity;
use commands::{Command, Profile, Resources};
use dma::Dma;
use doorbell::Doorbell;
use eq::{EqConfig, Event};
use opcode::Opcode;

const HCR: usize = 0x80680;
const HCR_SIZE: usize = 0x1c;
const HCR_CONTROL_WORD: usize = 0x18;
const RESET: usize = 0xf0010;
// The driver learns of these two from QUERY_FW.
const ERROR_BUFFER: usize = 0x81000;
const CLEAR_INTERRUPT: usize = 0xf00d8;
const MSIX_TABLE: u32 = 0x7c000;
const MSIX_PENDING: u32 = 0x7d000;

const INPUT: Field = Field::bytes(0x00, 8);
const MODIFIER: Field = Field::bytes(0x08, 4);
const OUTPUT: Field = Field::bytes(0x0c, 8);
const TOKEN: Field = Field::bytes(0x14, 2);
const STATUS: Field = Field::word(HCR_CONTROL_WORD, 31, 24);
const GO: Field = Field::word(HCR_CONTROL_WORD, 23, 23);
const WANTS_EVENT: Field = Field::word(HCR_CONTROL_WORD, 22, 22);
const OPCODE_MODIFIER: Field = Field::word(HCR_CONTROL_WORD, 15, 12);
const OPCODE: Field = Field::word(HCR_CONTROL_WORD, 11, 0);

/// The first word of the error buffer after a fatal error: type 0, "internal", and not all zero.
const INTERNAL_ERROR: [u8; 4] = [0, 0, 0, 1];
const CLASS_INFINIBAND: [u8; 3] = [0x0c, 0x06, 0x00];
const UAR_AREA_SIZE: u64 = 8 << 20;

/// What a new object's context may refer to.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    profile: &'a Profile,
    keys: &'a Keys,
}

/// The differences between the two adapters.
pub trait Chip: Sync {
    fn identity(&self) -> &'static Identity;

    /// The fields of QUERY_FW beyond the common ones.
    fn firmware(&self) -> &'static [(Field, u64)];

    /// The fields of QUERY_DEV_LIM beyond the common ones.
    fn limits(&self) -> &'static [(Field, u64)];

    fn format(&self) -> &'static dyn Format;

    // Each of these reads the context of a new object.
    fn region(&self, tables: Tables<'_>, entry: &[u8]) -> Result<Region, Status>;
    fn eq(&self, tables: Tables<'_>, context: &[u8]) -> Result<EqConfig, Status>;
    fn cq(&self, tables: Tables<'_>, memory: &dyn Memory, context: &[u8]) -> Result<Cq, Status>;
    fn srq(&self, tables: Tables<'_>, context: &[u8]) -> Result<Srq, Status>;
    fn qp(&self, tables: Tables<'_>, number: u64, context: &[u8]) -> Result<QpConfig, Status>;

    /// Reads a write to BAR 2.
    fn uar_doorbell(&self, offset: usize, value: &[u8]) -> Option<Doorbell>;

    /// Reads a write to BAR 0.
    fn register_doorbell(&self, _offset: usize, _value: &[u8]) -> Option<Doorbell> {
        None
    }

    /// Whether a send doorbell describes a WQE, beside naming its QP.
    fn announces_sends(&self) -> bool {
        false
    }
}

pub struct Model {
    chip: &'static dyn Chip,
    hcr: [u8; HCR_SIZE],
    failed: bool,
    resources: Resources,
    engine: Engine,
    icm: PageMap,
    filter: CommandFilter,
    /// How many more send doorbells of RC QPs are read, under `fault doorbells`.
    doorbells_left: Option<u64>,
}

impl Model {
    pub fn new(chip: &'static dyn Chip, link: Link) -> Self {
        Self {
            chip,
            hcr: [0; HCR_SIZE],
            failed: false,
            resources: Resources::default(),
            engine: Engine::new(chip.format(), link),
            icm: PageMap::default(),
            filter: CommandFilter::default(),
            doorbells_left: None,
        }
    }

    fn deliver_events(&mut self, host: &Host) {
        let eqs = &mut self.resources.eqs;
        for event in self.engine.take_events() {
            match event {
                engine::Event::Completion { eq, .. } => eqs.post_to(host, eq, event.into()),
                _ => eqs.post(host, event.into()),
            }
        }
    }

    /// Runs the command in the HCR. The toggle bit of ConnectX-3 stays as the driver wrote it.
    fn run_command(&mut self, host: &Host) {
        let code = OPCODE.get(&self.hcr);
        let outcome = Opcode::decode(code).and_then(|opcode| {
            if !self.filter.allows(code) {
                return Err(opcode.refusal());
            }
            let command = Command {
                host,
                opcode,
                opcode_modifier: OPCODE_MODIFIER.get(&self.hcr),
                input: INPUT.get(&self.hcr),
                modifier: MODIFIER.get(&self.hcr),
                output: OUTPUT.get(&self.hcr),
            };
            self.execute(&command)
        });
        self.filter.count(&outcome);
        self.deliver_events(host);

        let status = status_code(&outcome);
        let output = outcome.unwrap_or(0);
        OUTPUT.set(&mut self.hcr, output);
        STATUS.set(&mut self.hcr, status);
        GO.set(&mut self.hcr, 0);
        if WANTS_EVENT.is_set(&self.hcr) {
            let event = Event::command(TOKEN.get(&self.hcr), status, output);
            self.resources.eqs.post(host, event);
        }
    }
}

impl Firmware for Model {
    fn identity(&self) -> &'static Identity {
        self.chip.identity()
    }

    fn read(&mut self, offset: usize, data: &mut [u8]) {
        overlay(data, offset, &self.hcr, HCR);
        if self.failed {
            overlay(data, offset, &INTERNAL_ERROR, ERROR_BUFFER);
        }
    }

    fn write(&mut self, host: &Host, offset: usize, value: [u8; 4]) {
        if offset == RESET {
            self.reset();
        }
        overlay(&mut self.hcr, HCR, &value, offset);
        // The driver writes the control word last, so the rest of the command is in place.
        if offset == HCR + HCR_CONTROL_WORD && GO.is_set(&self.hcr) {
            self.run_command(host);
        }
        if let Some(doorbell) = self.chip.register_doorbell(offset, &value) {
            self.ring(host, doorbell);
        }
    }

    fn doorbell(&mut self, host: &Host, offset: usize, value: &[u8]) {
        if let Some(doorbell) = self.chip.uar_doorbell(offset, value) {
            self.ring(host, doorbell);
        }
    }

    fn tick(&mut self, host: &Host, now: Instant) {
        let icm = &self.icm;
        self.engine.tick(&Dma { host, icm }, now);
        self.deliver_events(host);
    }

    fn has_timers(&self) -> bool {
        self.engine.has_timers()
    }

    fn reset(&mut self) {
        self.hcr = [0; HCR_SIZE];
        self.failed = false;
        self.forget_objects();
        self.icm.unmap_all();
    }

    fn counters(&self) -> Counters {
        [self.icm.counters(), self.filter.counters()].concat()
    }

    fn objects(&self) -> Counters {
        self.counts()
    }

    fn mark(&mut self) {
        self.icm.mark();
        self.filter.mark();
    }

    fn page_map(&self) -> Option<&PageMap> {
        Some(&self.icm)
    }

    fn inject(&mut self, host: &Host, fault: Fault) -> Result<String, String> {
        match fault {
            Fault::Lose(_) | Fault::Late(_) => {
                return Err("only mlx5 firmware decides when pages go back to the host".into());
            }
            Fault::Limit(pages) => self.icm.limit = Some(pages),
            Fault::Refuse { command, every } => {
                self.filter.refuse(Opcode::NAMES, &command, every)?
            }
            Fault::Overrun(wanted) => {
                let cqn = self.resources.cqs.cq_to_overrun(wanted)?;
                self.resources.eqs.post(host, Event::overrun(cqn));
                return Ok(format!("{cqn:#x}\n"));
            }
            Fault::Doorbells(_) if !self.chip.announces_sends() => {
                return Err(DOORBELLS_NEED_MTHCA.into());
            }
            Fault::Doorbells(count) => self.doorbells_left = Some(count),
            // Nothing is answered after a fatal error, which only a reset ends.
            Fault::Vanish(_) if self.failed => {}
            Fault::Vanish(messages) => self.engine.answers_left = Some(messages),
            // Commands and flushes still complete: mthca would wait for each one of its teardown.
            Fault::Fatal => {
                self.failed = true;
                self.engine.answers_left = Some(0);
            }
            Fault::None => {
                self.doorbells_left = None;
                self.engine.answers_left = self.failed.then_some(0);
                self.icm.limit = None;
                self.filter.refuse_none();
            }
        }
        Ok(String::new())
    }
}
