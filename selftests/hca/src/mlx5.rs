// SPDX-License-Identifier: GPL-2.0

//! ConnectX-5 with one port, InfiniBand or Ethernet, for `mlx5_core` and `mlx5_ib`.
//!
//! This file is the register file of BAR 0 and the dispatch and completion of commands. Fields are
//! given by bit position and width, as in `include/linux/mlx5/mlx5_ifc.h`.

mod caps;
mod commands;
mod eq;
mod ethernet;
mod format;
mod mkey;
mod opcode;
mod pages;
mod port;
mod qpc;
mod queue;
mod resources;
mod rings;
#[cfg(test)]
mod tests;

use std::time::Instant;

use crate::command::{CommandFilter, Status};
use crate::engine::{self, CqError, Engine};
use crate::fault::{Fault, DOORBELLS_NEED_MTHCA};
use crate::field::{fill, overlay, Field};
use crate::firmware::{Counters, Firmware};
use crate::host::{Host, PAGE_SIZE};
use crate::link::Link;
use crate::pci::Identity;
use commands::Progress;
use eq::Event;
use opcode::Opcode;
use pages::Pool;
use queue::Command;
use resources::Resources;

const IDENTITY: Identity = Identity {
    name: "mlx5",
    device: 0x1017,
    class: [0x02, 0x07, 0x00],
    bar2_size: 0,
    msix_table: 0x2000,
    msix_pending: 0x3000,
};

// `struct mlx5_init_seg`, at the start of BAR 0.
const SEGMENT_SIZE: usize = 0x1014;
const VERSION_MINOR: Field = Field::bytes(0x00, 2);
const VERSION_MAJOR: Field = Field::bytes(0x02, 2);
const INTERFACE_REVISION: Field = Field::bytes(0x04, 2);
const QUEUE_ADDRESS_HIGH: usize = 0x10;
const QUEUE_ADDRESS_LOW: usize = 0x14;
const INTERFACE_STATE: Field = Field::word(QUEUE_ADDRESS_LOW, 10, 8);
const QUEUE_LOG_SLOTS: Field = Field::word(QUEUE_ADDRESS_LOW, 7, 4);
const QUEUE_LOG_SLOT_SIZE: Field = Field::word(QUEUE_ADDRESS_LOW, 3, 0);
const COMMAND_DOORBELL: usize = 0x18;
const HEALTH_SYNDROME: Field = Field::bytes(0x23d, 1);
const HEALTH_COUNTER: Field = Field::bytes(0x1010, 4);

const INTERFACE_DISABLED: u64 = 1;
const SYNDROME_INTERNAL_ERROR: u64 = 1;

// Doorbells in each UAR page. The pages before the first hold the segment and the MSI-X table.
const FIRST_UAR: u64 = 4;
const UAR_CQ_ARM: u64 = 0x20;
const UAR_EQ_ARM: u64 = 0x40;
const UAR_EQ_UPDATE: u64 = 0x48;
/// The first of the send doorbells. A BlueFlame copy of a WQE begins with one, and the rest of it
/// is ignored.
const UAR_SEND: u64 = 0x800;
const UAR_SEND_STRIDE: u64 = 0x100;

pub struct Model {
    queue_address: [u8; 8],
    /// Rises with each read, since the driver takes a constant value for hung firmware.
    heartbeat: u64,
    failed: bool,
    hides_icm_usage: bool,
    resources: Resources,
    engine: Engine,
    pool: Pool,
    /// Creates that wait for the host to give pages.
    waiting: Vec<Command>,
    filter: CommandFilter,
}

impl Model {
    pub fn new(link: Link) -> Self {
        Self {
            queue_address: [0; 8],
            heartbeat: 0,
            failed: false,
            hides_icm_usage: false,
            resources: Resources::default(),
            engine: Engine::new(&format::ConnectX5, link),
            pool: Pool::default(),
            waiting: Vec::new(),
            filter: CommandFilter::default(),
        }
    }

    fn deliver_events(&mut self, host: &Host) {
        for event in self.engine.take_events() {
            self.resources.report(host, event);
        }
    }

    fn process_doorbell(&mut self, host: &Host, slots: u32) {
        let queue = u64::from_be_bytes(self.queue_address);
        for slot in (0..queue::SLOTS).filter(|slot| slots & (1 << slot) != 0) {
            match Command::fetch(host, queue, slot) {
                Ok(command) => self.accept(host, command),
                Err(_) => eprintln!("rdmastress-hca: command slot {slot} is malformed"),
            }
        }
    }

    fn accept(&mut self, host: &Host, command: Command) {
        let opcode = Opcode::decode(command.code());
        let succeeded = match opcode {
            Ok(opcode) if !self.filter.allows(command.code()) => {
                self.finish(host, &command, Err(opcode.refusal()));
                false
            }
            _ => self.run(host, command),
        };
        // MANAGE_PAGES answers the page request, so the waiting creates can now run or fail.
        if opcode == Ok(Opcode::ManagePages) {
            let out_of_pages = self.pool.close_request() || !succeeded;
            for command in std::mem::take(&mut self.waiting) {
                if out_of_pages {
                    self.finish(host, &command, Err(Status::NoResources));
                } else {
                    self.run(host, command);
                }
            }
            if out_of_pages {
                // An immediate new request would fail too, in a loop. The next tick makes one.
                return;
            }
        }
        self.tick(host, Instant::now());
    }

    /// Runs a command, or queues it until the host gives pages. Returns false if it failed.
    fn run(&mut self, host: &Host, command: Command) -> bool {
        let opcode = Opcode::decode(command.code());
        let outcome = match opcode.and_then(|opcode| self.execute(host, opcode, &command.input)) {
            Ok(Progress::NeedsPages) => {
                self.waiting.push(command);
                return true;
            }
            Ok(Progress::Done(output)) => Ok(output),
            Err(status) => Err(status),
        };
        let succeeded = outcome.is_ok();
        self.finish(host, &command, outcome);
        succeeded
    }

    fn finish(&mut self, host: &Host, command: &Command, outcome: Result<Vec<u8>, Status>) {
        self.filter.count(&outcome);
        self.deliver_events(host);
        if command.complete(host, outcome).is_err() {
            eprintln!("rdmastress-hca: a reply lies outside guest memory");
        }
        // The driver polls for the command that creates the queue for these events.
        let polled = Opcode::decode(command.code()) == Ok(Opcode::CreateEq)
            && eq::takes_commands(&command.input);
        if !polled {
            self.resources.post(host, Event::command(command.slot));
        }
    }
}

impl Firmware for Model {
    fn identity(&self) -> &'static Identity {
        &IDENTITY
    }

    fn read(&mut self, offset: usize, data: &mut [u8]) {
        self.heartbeat = self.heartbeat.wrapping_add(1);
        let mut segment = [0; SEGMENT_SIZE];
        let fields = [
            (VERSION_MAJOR, 16),
            (VERSION_MINOR, 35),
            (INTERFACE_REVISION, 5),
            (QUEUE_LOG_SLOTS, queue::SLOTS.ilog2().into()),
            (QUEUE_LOG_SLOT_SIZE, queue::SLOT_SIZE.ilog2().into()),
            (HEALTH_COUNTER, self.heartbeat),
        ];
        fill(&mut segment, &fields);
        if self.failed {
            INTERFACE_STATE.set(&mut segment, INTERFACE_DISABLED);
            HEALTH_SYNDROME.set(&mut segment, SYNDROME_INTERNAL_ERROR);
        }
        overlay(data, offset, &segment, 0);
    }

    fn write(&mut self, host: &Host, offset: usize, value: [u8; 4]) {
        overlay(&mut self.queue_address, QUEUE_ADDRESS_HIGH, &value, offset);
        match offset {
            // A new command queue means a new driver, and ends a fatal error.
            QUEUE_ADDRESS_LOW => self.reset(),
            COMMAND_DOORBELL if !self.failed => {
                self.process_doorbell(host, u32::from_be_bytes(value))
            }
            _ => self.doorbell(host, offset, &value),
        }
    }

    fn doorbell(&mut self, host: &Host, offset: usize, value: &[u8]) {
        if offset as u64 / PAGE_SIZE < FIRST_UAR {
            return;
        }
        match (offset as u64 % PAGE_SIZE, value.len()) {
            (UAR_EQ_ARM, 4) => self.resources.ring_eq(host, value, true),
            (UAR_EQ_UPDATE, 4) => self.resources.ring_eq(host, value, false),
            (UAR_CQ_ARM, 8) => {
                let (cq, arm) = format::arm(value);
                self.engine.arm_cq(cq, arm);
            }
            (register @ UAR_SEND.., 8..) if register % UAR_SEND_STRIDE == 0 => {
                self.engine.ring(host, format::DOORBELL_QP.get(value), None)
            }
            _ => {}
        }
        self.deliver_events(host);
    }

    fn reset(&mut self) {
        self.failed = false;
        self.resources = Resources::default();
        self.engine.reset();
        self.waiting.clear();
        self.pool.reset();
    }

    fn tick(&mut self, host: &Host, now: Instant) {
        self.engine.tick(host, now);
        self.deliver_events(host);
        if self.resources.can_request_pages() {
            if let Some(pages) = self.pool.request(now) {
                self.resources.post(host, Event::page_request(pages));
            }
        }
    }

    fn has_timers(&self) -> bool {
        self.engine.has_timers()
    }

    fn counters(&self) -> Counters {
        [self.pool.counters(), self.filter.counters()].concat()
    }

    fn objects(&self) -> Counters {
        self.resources.counts()
    }

    fn mark(&mut self) {
        self.pool.mark();
        self.filter.mark();
    }

    fn set_reports_icm_usage(&mut self, enabled: bool) -> Result<(), String> {
        self.hides_icm_usage = !enabled;
        Ok(())
    }

    fn inject(&mut self, host: &Host, fault: Fault) -> Result<String, String> {
        match fault {
            Fault::Lose(bytes) => self.pool.faults.lose = bytes,
            Fault::Late(delay) => self.pool.faults.late = delay,
            Fault::Limit(pages) => self.pool.faults.limit = Some(pages),
            Fault::Refuse { command, every } => {
                self.filter.refuse(Opcode::NAMES, &command, every)?
            }
            Fault::Vanish(messages) => self.engine.answers_left = Some(messages),
            Fault::Doorbells(_) => {
                return Err(DOORBELLS_NEED_MTHCA.into());
            }
            Fault::Overrun(wanted) => {
                let cq = self.resources.cq_to_overrun(wanted)?;
                let error = CqError::Overrun;
                self.resources.report(host, engine::Event::Cq { cq, error });
                return Ok(format!("{cq:#x}\n"));
            }
            // After a fatal error the driver frees its pages without MANAGE_PAGES, so drop them.
            Fault::Fatal => {
                self.reset();
                self.failed = true;
            }
            Fault::None => {
                self.engine.answers_left = None;
                self.pool.faults = pages::Faults::default();
                self.filter.refuse_none();
            }
        }
        self.tick(host, Instant::now());
        Ok(String::new())
    }
}
