// SPDX-License-Identifier: GPL-2.0

//! RC and UC: one request, from the requester's WQE to the responder's memory and back.

use super::format::{opcode, Completion, Event, QpEvent, Service, Syndrome, Wqe};
use super::keys::access;
use super::memory::{gather, scatter, Memory, Span};
use super::send::Failure;
use super::wqe::{scatter_list, total_length, Segment, SEGMENT_SIZE};
use super::Engine;
use crate::field::Field;
use crate::qp::State;

// The remote address segment, and the atomic segment after it.
const REMOTE_ADDRESS: Field = Field::bytes(0x00, 8);
const REMOTE_KEY: Field = Field::bytes(0x08, 4);
const SWAP_OR_ADD: Field = Field::bytes(0x10, 8);
const COMPARE: Field = Field::bytes(0x18, 8);

const ATOMIC_SIZE: u64 = 8;
const PSN_MASK: u64 = 0xff_ffff;

/// A request as the responder gets it.
struct Request<'a> {
    wqe: &'a Wqe,
    /// The segments between the control segment and the data.
    header: &'a [u8],
    /// The right that it needs of the responder, or 0 for a send.
    right: u64,
    payload: Vec<u8>,
    /// The length of the payload, or of what is to be read.
    length: u64,
    source_qp: u64,
    source_lid: u64,
    service_level: u64,
}

/// Why the responder did not act on a request.
enum Refusal {
    /// With the responder's RNR timer.
    NotReady(u64),
    /// A fault that consumed no receive, which RC reports by an event.
    Violation(QpEvent),
    /// A fault that the completion of a receive has reported.
    Receive(Syndrome),
}

impl Engine {
    pub(super) fn send_connected(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        wqe: &Wqe,
    ) -> Result<u64, Failure> {
        use opcode::*;

        let qp = self.qps.get(&number).ok_or(Syndrome::Flushed)?;
        let is_reliable = qp.config.service == Service::Rc;
        let (right, header_size) = match wqe.opcode {
            SEND | SEND_IMMEDIATE | SEND_INVALIDATE => (0, 0),
            WRITE | WRITE_IMMEDIATE => (access::REMOTE_WRITE, SEGMENT_SIZE),
            READ if is_reliable => (access::REMOTE_READ, SEGMENT_SIZE),
            COMPARE_SWAP | FETCH_ADD if is_reliable => (access::ATOMIC, 2 * SEGMENT_SIZE),
            _ => return Err(Syndrome::LocalQpOperation.into()),
        };
        let (header, data) = wqe.split(header_size)?;
        let pd = qp.attributes.pd;
        let limit = self.format.limits().message;
        let (payload, sink) = match right {
            access::REMOTE_READ | access::ATOMIC => (Vec::new(), scatter_list(data)),
            _ => (self.keys.load(memory, pd, data, limit)?, Vec::new()),
        };
        let length = match right {
            access::REMOTE_READ => total_length(&sink),
            access::ATOMIC => ATOMIC_SIZE,
            _ => payload.len() as u64,
        };
        if length > limit {
            return Err(Syndrome::LocalLength.into());
        }
        let request = Request {
            wqe,
            header,
            right,
            payload,
            length,
            source_qp: number,
            source_lid: self.fabric.source_lid(qp.attributes.port),
            service_level: qp.attributes.route.service_level,
        };

        let peer = self.peer(number);
        if !is_reliable {
            // UC has no acknowledgements, so its sender never learns of a loss or a refusal.
            if let Some(peer) = peer {
                _ = self.respond(memory, peer, &request);
            }
            return Ok(length);
        }
        let peer = peer.ok_or(Failure::Unanswered)?;
        if let Some(left) = &mut self.answers_left {
            *left = left.checked_sub(1).ok_or(Failure::Unanswered)?;
        }
        let response = self.respond(memory, peer, &request);
        let response = response.map_err(|refusal| self.negative_acknowledgement(peer, refusal))?;
        self.advance_psns(number, peer);
        self.keys.store(memory, pd, &sink, 0, &response)?;
        Ok(length)
    }

    /// The QP that accepts the next message of QP `number`, if there is one.
    fn peer(&self, number: u64) -> Option<u64> {
        let qp = self.qps.get(&number)?;
        let ours = &qp.attributes;
        let peer = self.qps.get(&ours.remote_qp)?;
        let theirs = &peer.attributes;
        let service = qp.config.service;
        let accepts = peer.can_receive()
            && peer.config.service == service
            && self.fabric.port_at(&ours.route) == Some(theirs.port)
            && theirs.remote_qp == number
            && (service == Service::Uc
                || theirs.receive_psn == ours.send_psn
                    && self.fabric.port_at(&theirs.route) == Some(ours.port));
        accepts.then_some(ours.remote_qp)
    }

    /// Only the difference of the two PSNs matters, so a message counts as one packet.
    fn advance_psns(&mut self, requester: u64, responder: u64) {
        let advance = |psn: &mut u64| *psn = psn.wrapping_add(1) & PSN_MASK;
        if let Some(qp) = self.qps.get_mut(&requester) {
            advance(&mut qp.attributes.send_psn);
        }
        if let Some(qp) = self.qps.get_mut(&responder) {
            advance(&mut qp.attributes.receive_psn);
        }
    }

    /// What an RC responder's refusal does to it, and what its requester is told.
    fn negative_acknowledgement(&mut self, responder: u64, refusal: Refusal) -> Failure {
        Failure::Error(match refusal {
            Refusal::NotReady(timer) => return Failure::NotReady(timer),
            Refusal::Violation(event) => {
                self.fail(responder, Some(event));
                match event {
                    QpEvent::AccessViolation => Syndrome::RemoteAccess,
                    QpEvent::InvalidRequest => Syndrome::RemoteInvalidRequest,
                    _ => Syndrome::RemoteOperation,
                }
            }
            Refusal::Receive(Syndrome::LocalLength) => Syndrome::RemoteInvalidRequest,
            Refusal::Receive(_) => Syndrome::RemoteOperation,
        })
    }

    /// The responder's side. Returns what a read or an atomic sends back.
    fn respond(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        request: &Request<'_>,
    ) -> Result<Vec<u8>, Refusal> {
        const FATAL: Refusal = Refusal::Violation(QpEvent::Fatal);

        let qp = self.qps.get_mut(&number).ok_or(FATAL)?;
        if !std::mem::replace(&mut qp.is_established, true) && qp.state() == State::ReadyToReceive {
            let event = QpEvent::Established;
            self.events.push(Event::Qp { qp: number, event });
        }
        let (pd, rights, rnr_timer) = (qp.attributes.pd, qp.access, qp.rnr_timer);
        let target = self.target(memory, pd, rights, request)?;

        let wqe = request.wqe;
        let mut receive = None;
        if request.right == 0 || wqe.opcode == opcode::WRITE_IMMEDIATE {
            let taken = self.take_receive(memory, number);
            receive = Some(taken.ok_or(Refusal::NotReady(rnr_timer))?);
        }
        let response = access_memory(memory, &target, request);
        let Some(receive) = receive else {
            return response.ok_or(Refusal::Violation(QpEvent::AccessViolation));
        };

        let mut outcome = match request.right {
            0 => self
                .keys
                .store(memory, receive.pd, &receive.list, 0, &request.payload),
            _ => response.map(drop).ok_or(Syndrome::LocalProtection),
        };
        let invalidates = outcome.is_ok() && wqe.opcode == opcode::SEND_INVALIDATE;
        if invalidates && !self.keys.invalidate(pd, wqe.immediate()) {
            outcome = Err(Syndrome::KeyChangeRefused);
        }
        let message = Completion {
            opcode: wqe.opcode,
            error: outcome.err(),
            length: request.length,
            immediate: if wqe.opcode == opcode::SEND {
                0
            } else {
                wqe.immediate()
            },
            solicited: wqe.is_solicited(),
            source_qp: request.source_qp,
            source_lid: request.source_lid,
            service_level: request.service_level,
            ..Completion::default()
        };
        self.complete_receive(memory, number, &receive, message);
        outcome.map(|()| Vec::new()).map_err(Refusal::Receive)
    }

    /// The memory that a request names at a responder with `pd` and `rights`. A send names none.
    fn target(
        &self,
        memory: &dyn Memory,
        pd: u64,
        rights: u64,
        request: &Request<'_>,
    ) -> Result<Vec<Span>, Refusal> {
        if request.right == 0 {
            return Ok(Vec::new());
        }
        let segment = Segment {
            key: REMOTE_KEY.get(request.header),
            address: REMOTE_ADDRESS.get(request.header),
            length: request.length,
        };
        let is_unaligned = request.right == access::ATOMIC && segment.address % ATOMIC_SIZE != 0;
        if rights & request.right == 0 || is_unaligned {
            return Err(Refusal::Violation(QpEvent::InvalidRequest));
        }
        let spans = self.keys.translate(memory, pd, segment, request.right);
        spans.ok_or(Refusal::Violation(QpEvent::AccessViolation))
    }
}

/// Does the RDMA or atomic part of a request, and returns what it read.
fn access_memory(memory: &dyn Memory, target: &[Span], request: &Request<'_>) -> Option<Vec<u8>> {
    if request.right == access::REMOTE_WRITE {
        return scatter(memory, target, &request.payload)
            .ok()
            .map(|()| Vec::new());
    }
    let bytes = gather(memory, target).ok()?;
    if request.right == access::ATOMIC {
        let old = u64::from_le_bytes(bytes.as_slice().try_into().ok()?);
        let operand = SWAP_OR_ADD.get(request.header);
        let new = match request.wqe.opcode {
            opcode::FETCH_ADD => old.wrapping_add(operand),
            _ if old == COMPARE.get(request.header) => operand,
            _ => return Some(bytes),
        };
        scatter(memory, target, &new.to_le_bytes()).ok()?;
    }
    Some(bytes)
}
