// SPDX-License-Identifier: GPL-2.0

//! An adapter with the simplest layouts that the engine allows, and what a driver does to it.

use std::cell::RefCell;
use std::time::{Duration, Instant};

pub use crate::engine::*;
use crate::field::{build, Field};
use crate::host::BadAddress;
pub use crate::link::Link;
use crate::qp::Layout;
pub use crate::qp::{State, Transition};

pub const PD: u64 = 7;
/// Allows everything on `DATA`, by bus address.
pub const KEY: u64 = 0x1200;
pub const DATA: u64 = 0x8_0000;
pub const DATA_SIZE: u64 = 0x1_0000;
pub const QKEY_VALUE: u64 = 0x1111;
pub const MTU: u64 = 2048;
pub const SLOTS: u64 = 8;
pub const SRQ: u64 = 9;
/// Two QPs, each with a CQ of the same number.
pub const A: u64 = 2;
pub const B: u64 = 3;
pub const REGISTER: u64 = 0x40;

// The context.
pub const RIGHTS: Field = Field::bytes(1, 1);
const QKEY: Field = Field::bytes(4, 4);
const REMOTE_QP: Field = Field::bytes(8, 1);
pub const DLID: Field = Field::bytes(9, 1);
pub const RECEIVE_PSN: Field = Field::bytes(10, 1);
pub const TIMEOUT: Field = Field::bytes(11, 1);
pub const RETRIES: Field = Field::bytes(12, 1);
pub const RNR_RETRIES: Field = Field::bytes(13, 1);

const LOG_STRIDE: u64 = 9;
// Where each QP's or SRQ's things are, from its number shifted left by 14.
const SENDS: u64 = 0;
const RECEIVES: u64 = 0x1000;
const CQES: u64 = 0x2000;
const SEND_RECORD: u64 = 0x3000;
const RECEIVE_RECORD: u64 = 0x3004;
const CQ_RECORD: u64 = 0x3008;

fn place(number: u64, what: u64) -> u64 {
    (number << 14) + what
}

pub struct Ram(RefCell<Vec<u8>>);

impl Memory for Ram {
    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        let ram = self.0.borrow();
        let bytes = ram
            .get(address as usize..)
            .and_then(|rest| rest.get(..length));
        bytes.map(Vec::from).ok_or(BadAddress)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.read(address, bytes.len())?;
        self.0.borrow_mut()[address as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        self.write(address, entry)
    }

    fn locate_icm(&self, address: u64) -> Result<u64, BadAddress> {
        Ok(DATA + address)
    }
}

thread_local! {
    /// Each completion that has been encoded. A CQE holds its position here.
    static ENCODED: RefCell<Vec<Completion>> = const { RefCell::new(Vec::new()) };
}

struct Plain;

impl Format for Plain {
    fn limits(&self) -> &'static Limits {
        &Limits {
            mtu: MTU,
            message: 1 << 30,
            receive_header: 16,
        }
    }

    fn qp_layout(&self) -> &'static Layout {
        const LAYOUT: Layout = Layout {
            size: 16,
            remote_atomic: Field::bits(11, 1),
            remote_write: Field::bits(12, 1),
            remote_read: Field::bits(13, 1),
            pkey_index: Field::bytes(2, 1),
            rnr_timer: Field::bytes(3, 1),
            qkey: QKEY,
            responder: &[],
            requester: &[],
        };
        &LAYOUT
    }

    fn attributes(&self, context: &[u8]) -> Attributes {
        Attributes {
            pd: PD,
            port: 1,
            remote_qp: REMOTE_QP.get(context),
            route: Route {
                lid: DLID.get(context),
                ..Route::default()
            },
            ack_timeout: TIMEOUT.get(context),
            retries: RETRIES.get(context),
            rnr_retries: RNR_RETRIES.get(context),
            send_psn: 0,
            receive_psn: RECEIVE_PSN.get(context),
        }
    }

    fn next_send(&self, memory: &dyn Memory, queue: &SendQueue) -> Result<Option<Wqe>, BadAddress> {
        if queue.posted(memory)? == 0 {
            return Ok(None);
        }
        let head = queue.ring.read(memory, queue.index, 16)?;
        Ok(Some(Wqe {
            opcode: queue.announced.map_or(head[3].into(), |wqe| wqe.opcode),
            bytes: queue
                .ring
                .read(memory, queue.index, u64::from(head[7]) * 16)?,
            slots: 1,
        }))
    }

    fn destination(&self, segment: &[u8]) -> Destination {
        let gid = Gid::at(segment, 16);
        Destination {
            route: Route {
                lid: segment[0].into(),
                service_level: 0,
                global: (gid != Gid(0)).then(|| Global::to(gid)),
            },
            qp: segment[1].into(),
            qkey: QKEY.get(segment),
        }
    }

    /// Registers two pages of `DATA` in reverse order, from address 0x10800.
    fn key_change(&self, wqe: &Wqe) -> Option<KeyChange> {
        (wqe.opcode == REGISTER).then(|| KeyChange {
            key: wqe.immediate(),
            variant: Some(wqe.immediate()),
            expects_free: Some(true),
            is_free: Some(false),
            start: Some(0x10800),
            length: Some(0x1000),
            access_mask: u64::MAX,
            access: access::REMOTE_WRITE,
            pages: Some(PageList::Inline(vec![DATA + 0x3003, DATA + 0x2003])),
            ..KeyChange::default()
        })
    }

    fn srq_link(&self, entry: &[u8], _log_stride: u64) -> u64 {
        entry[0].into()
    }

    fn cqe(&self, completion: &Completion, lap: u64) -> Vec<u8> {
        ENCODED.with_borrow_mut(|encoded| {
            encoded.push(completion.clone());
            vec![encoded.len() as u8, lap as u8]
        })
    }
}

fn ring(number: u64, what: u64) -> Ring {
    Ring {
        buffer: Buffer {
            pages: Pages::List(vec![place(number, what)]),
            log_page_size: 12,
        },
        offset: 0,
        log_slots: SLOTS.ilog2().into(),
        log_stride: LOG_STRIDE,
    }
}

pub fn region(key: u64) -> Region {
    Region {
        key,
        pd: PD,
        start: DATA,
        length: DATA_SIZE,
        access: 0x1f,
        buffer: None,
        is_free: false,
        max_pages: None,
    }
}

pub fn data(key: u64, address: u64, length: u64) -> Vec<u8> {
    let word = (length << 32) | key;
    [word.to_be_bytes(), address.to_be_bytes()].concat()
}

pub fn remote(key: u64, address: u64) -> Vec<u8> {
    [address.to_be_bytes(), (key << 32).to_be_bytes()].concat()
}

pub fn inline(bytes: &[u8]) -> Vec<u8> {
    let mut segment = [&((1 << 31) | bytes.len() as u32).to_be_bytes(), bytes].concat();
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

pub fn address(lid: u64, qp: u64, qkey: u64, gid: Gid) -> Vec<u8> {
    let head = build(16, &[(Field::bytes(0, 2), (lid << 8) | qp), (QKEY, qkey)]);
    [head, gid.0.to_be_bytes().to_vec(), vec![0; 16]].concat()
}

pub const SIGNALLED: u8 = 8;
pub const SOLICITED: u8 = 2;

pub struct Rig {
    pub engine: Engine,
    pub ram: Ram,
}

impl Rig {
    pub fn new(link: Link) -> Self {
        let mut engine = Engine::new(&Plain, link);
        engine.keys.insert(region(KEY));
        let record = Record::Bus(place(SRQ, RECEIVE_RECORD));
        engine
            .srqs
            .insert(SRQ, Srq::new(ring(SRQ, RECEIVES), record, PD));
        let ram = Ram(RefCell::new(vec![0; (DATA + DATA_SIZE) as usize]));
        Self { engine, ram }
    }

    /// `A` and `B` in RTS, of which `A` has `settings`.
    pub fn pair(service: Service, settings: &[(Field, u64)]) -> Self {
        let mut rig = Self::new(Link::InfiniBand);
        rig.create(A, service, |_| {});
        rig.create(B, service, |_| {});
        rig.connect(A, B, settings);
        rig.connect(B, A, &[]);
        rig
    }

    pub fn create(&mut self, number: u64, service: Service, adjust: impl Fn(&mut QpConfig)) {
        let record = |what| Record::Bus(place(number, what));
        let cq = Cq::new(ring(number, CQES), record(CQ_RECORD), 0);
        self.engine.cqs.insert(number, cq);
        let sends = SendQueue::new(ring(number, SENDS), Some(record(SEND_RECORD)), false);
        let mut config = QpConfig {
            service,
            special: None,
            sends: Some(sends),
            receives: Receives::Own {
                ring: ring(number, RECEIVES),
                record: record(RECEIVE_RECORD),
            },
            send_cq: number,
            receive_cq: number,
        };
        adjust(&mut config);
        self.engine.create_qp(number, config);
    }

    pub fn ready_to_receive(&mut self, number: u64, peer: u64, settings: &[(Field, u64)]) {
        let defaults = [(RIGHTS, 0x1c), (QKEY, QKEY_VALUE), (DLID, 1), (TIMEOUT, 14)];
        let context = build(
            16,
            &[&defaults[..], &[(REMOTE_QP, peer)], settings].concat(),
        );
        for transition in [Transition::ResetToInit, Transition::InitToRtr] {
            self.engine
                .modify_qp(&self.ram, number, transition, 0, &context)
                .unwrap();
        }
    }

    pub fn connect(&mut self, number: u64, peer: u64, settings: &[(Field, u64)]) {
        self.ready_to_receive(number, peer, settings);
        self.modify(number, Transition::RtrToRts);
    }

    pub fn modify(&mut self, number: u64, transition: Transition) {
        self.engine
            .modify_qp(&self.ram, number, transition, 0, &[])
            .unwrap();
    }

    pub fn is_in(&self, number: u64, state: State) -> bool {
        self.engine.query_qp(number).unwrap()[0] >> 4 == state as u8
    }

    /// Advances a doorbell record, and returns what it was.
    fn advance(&self, record: u64) -> u64 {
        let count = Record::Bus(record).read(&self.ram).unwrap();
        self.put(record, &(count as u32 + 1).to_be_bytes());
        count
    }

    pub fn write_wqe(&self, qp: u64, opcode: u64, flags: u8, immediate: u64, segments: &[Vec<u8>]) {
        let mut wqe = [
            build(16, &[(Field::bytes(12, 4), immediate)]),
            segments.concat(),
        ]
        .concat();
        (wqe[3], wqe[7], wqe[11]) = (opcode as u8, (wqe.len() / 16) as u8, flags);
        let slot = self.advance(place(qp, SEND_RECORD)) % SLOTS;
        self.put(place(qp, SENDS) + (slot << LOG_STRIDE), &wqe);
    }

    pub fn post(&mut self, qp: u64, opcode: u64, flags: u8, immediate: u64, segments: &[Vec<u8>]) {
        self.write_wqe(qp, opcode, flags, immediate, segments);
        self.engine.ring(&self.ram, qp, None);
    }

    pub fn send(&mut self, qp: u64, opcode: u64, segments: &[Vec<u8>]) {
        self.post(qp, opcode, SIGNALLED, 0, segments);
    }

    /// Posts to a QP, or to `SRQ`, whose list takes every third entry.
    pub fn receive(&self, queue: u64, segments: &[Vec<u8>]) {
        let step = if queue == SRQ { 3 } else { 1 };
        let slot = self.advance(place(queue, RECEIVE_RECORD)) * step % SLOTS;
        let link = vec![((slot + step) % SLOTS) as u8; 16];
        let wqe = [link, segments.concat(), data(0x100, 0, 0)].concat();
        self.put(place(queue, RECEIVES) + (slot << LOG_STRIDE), &wqe);
    }

    pub fn poll(&self, cq: u64) -> Vec<Completion> {
        let mut completions = Vec::new();
        loop {
            let index = Record::Bus(place(cq, CQ_RECORD)).read(&self.ram).unwrap();
            let end = place(cq, CQES) + ((index % SLOTS + 1) << LOG_STRIDE);
            let entry = self.get(end - 2, 2);
            if entry[0] == 0 || u64::from(entry[1]) != index / SLOTS % 2 {
                return completions;
            }
            completions.push(ENCODED.with_borrow(|all| all[usize::from(entry[0]) - 1].clone()));
            self.advance(place(cq, CQ_RECORD));
        }
    }

    pub fn errors(&self, cq: u64) -> Vec<Option<Syndrome>> {
        self.poll(cq).iter().map(|entry| entry.error).collect()
    }

    /// Lets each running timer expire once.
    pub fn wait(&mut self) {
        self.engine
            .tick(&self.ram, Instant::now() + Duration::from_secs(3600));
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.ram.write(address, bytes).unwrap();
    }

    pub fn get(&self, address: u64, length: usize) -> Vec<u8> {
        self.ram.read(address, length).unwrap()
    }
}
