// SPDX-License-Identifier: GPL-2.0

//! Arbel and ConnectX-3, which take commands through one host command register (HCR) and keep
//! their contexts in an ICM address space that the driver fills.
//!
//! This file is the register file of BAR 0. [`Chip`] holds all that differs between the two.

mod arbel;
mod commands;
mod connectx3;
mod eq;
mod opcode;
mod query;

pub use arbel::Arbel;
pub use connectx3::ConnectX3;

use crate::command::{status_code, CommandFilter, Status};
use crate::fault::Fault;
use crate::field::{overlay, Field};
use crate::firmware::{Counters, Firmware};
use crate::host::Host;
use crate::icm::PageMap;
use crate::pci::Identity;
use crate::qp;
use commands::{Command, Resources};
use eq::Event;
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
const OPCODE: Field = Field::word(HCR_CONTROL_WORD, 11, 0);

/// The first word of the error buffer after a fatal error: type 0, "internal", and not all zero.
const INTERNAL_ERROR: [u8; 4] = [0, 0, 0, 1];
const CLASS_INFINIBAND: [u8; 3] = [0x0c, 0x06, 0x00];
const UAR_AREA_SIZE: u64 = 8 << 20;

/// The differences between the two adapters.
pub trait Chip: Sync {
    fn identity(&self) -> &'static Identity;

    /// The fields of QUERY_FW beyond the common ones.
    fn firmware(&self) -> &'static [(Field, u64)];

    /// The fields of QUERY_DEV_LIM beyond the common ones.
    fn limits(&self) -> &'static [(Field, u64)];

    fn qp_layout(&self) -> &'static qp::Layout;

    /// Reads the context of a new EQ.
    fn eq(&self, resources: &mut Resources, context: &[u8]) -> Result<eq::EqConfig, Status>;
}

pub struct Model {
    chip: &'static dyn Chip,
    hcr: [u8; HCR_SIZE],
    failed: bool,
    resources: Resources,
    icm: PageMap,
    filter: CommandFilter,
}

impl Model {
    pub fn new(chip: &'static dyn Chip) -> Self {
        Self {
            chip,
            hcr: [0; HCR_SIZE],
            failed: false,
            resources: Resources::default(),
            icm: PageMap::default(),
            filter: CommandFilter::default(),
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
                input: INPUT.get(&self.hcr),
                modifier: MODIFIER.get(&self.hcr),
                output: OUTPUT.get(&self.hcr),
            };
            self.execute(&command)
        });
        self.filter.count(&outcome);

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
    }

    fn reset(&mut self) {
        self.hcr = [0; HCR_SIZE];
        self.failed = false;
        self.resources = Resources::default();
        self.icm.unmap_all();
    }

    fn counters(&self) -> Counters {
        [self.icm.counters(), self.filter.counters()].concat()
    }

    fn objects(&self) -> Counters {
        self.resources.counts()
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
            // Commands still complete: mthca would wait a minute for each one of its teardown.
            Fault::Fatal => self.failed = true,
            Fault::None => {
                self.icm.limit = None;
                self.filter.refuse_none();
            }
        }
        Ok(String::new())
    }
}
