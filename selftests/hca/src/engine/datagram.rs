// SPDX-License-Identifier: GPL-2.0

//! UD, and the management QPs. A datagram that nobody takes is dropped, and its send succeeds.

use super::fabric::{lid, Gid, Global, Route, GRH_SIZE, SM_LID};
use super::format::{opcode, Completion, Destination, Service, Syndrome, Wqe};
use super::memory::Memory;
use super::queue_pair::Special;
use super::{sa, Engine};
use crate::field::{tail, Field};

const ADDRESS_SEGMENT_SIZE: usize = 48;
/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u64 = 1 << 31;
const QP1_QKEY: u64 = 0x8001_0000;

// The headers of a packet that the driver has built.
const LRH_SIZE: usize = 8;
const LRH_SERVICE_LEVEL: Field = Field::bits(8, 4);
const LRH_NEXT_HEADER: Field = Field::bits(14, 2);
const LRH_DLID: Field = Field::bytes(2, 2);
const NEXT_IS_GRH: u64 = 3;
const GRH_DGID: usize = 24;
const BTH_OPCODE: Field = Field::bytes(0, 1);
const BTH_SOLICITED: Field = Field::bits(8, 1);
const BTH_PADDING: Field = Field::bits(10, 2);
const BTH_QP: Field = Field::bytes(5, 3);
const DETH_QKEY: Field = Field::bytes(12, 4);
const BTH_AND_DETH_SIZE: usize = 20;
const UD_SEND_IMMEDIATE: u64 = 0x65;
const IMMEDIATE: Field = Field::bytes(BTH_AND_DETH_SIZE, 4);
const IMMEDIATE_SIZE: usize = 4;
const ICRC_SIZE: usize = 4;
/// More than all the headers and trailers of a packet.
const MAX_OVERHEAD: u64 = 128;

struct Datagram {
    to: Destination,
    payload: Vec<u8>,
    immediate: Option<u64>,
    solicited: bool,
}

#[derive(Clone, Copy)]
struct Source {
    port: u64,
    lid: u64,
    qp: u64,
}

/// Reads a whole packet, from its LRH to its ICRC.
fn parse(packet: &[u8]) -> Option<Datagram> {
    let mut rest = packet.get(LRH_SIZE..)?;
    let mut global = None;
    if LRH_NEXT_HEADER.get(packet) == NEXT_IS_GRH {
        global = Some(Global::to(Gid::at(rest, GRH_DGID)));
        rest = rest.get(GRH_SIZE..)?;
    }
    let immediate = (BTH_OPCODE.get(rest) == UD_SEND_IMMEDIATE).then(|| IMMEDIATE.get(rest));
    let body = tail(rest, BTH_AND_DETH_SIZE);
    let body = tail(body, immediate.map_or(0, |_| IMMEDIATE_SIZE));
    let trailer = ICRC_SIZE.saturating_add(BTH_PADDING.get(rest) as usize);
    Some(Datagram {
        to: Destination {
            route: Route {
                lid: LRH_DLID.get(packet),
                service_level: LRH_SERVICE_LEVEL.get(packet),
                global,
            },
            qp: BTH_QP.get(rest),
            qkey: DETH_QKEY.get(rest),
        },
        payload: body.get(..body.len().checked_sub(trailer)?)?.to_vec(),
        immediate,
        solicited: BTH_SOLICITED.is_set(rest),
    })
}

impl Engine {
    pub(super) fn send_datagram(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        wqe: &Wqe,
    ) -> Result<u64, Syndrome> {
        let qp = self.qps.get(&number).ok_or(Syndrome::Flushed)?;
        let immediate = match wqe.opcode {
            opcode::SEND => None,
            opcode::SEND_IMMEDIATE => Some(wqe.immediate()),
            _ => return Err(Syndrome::LocalQpOperation),
        };
        let pd = qp.attributes.pd;
        let mtu = self.fabric.mtu(self.format.limits().mtu);
        let datagram = if qp.config.service == Service::Mlx {
            let (_, data) = wqe.split(0)?;
            let packet = self
                .keys
                .load(memory, pd, data, mtu.saturating_add(MAX_OVERHEAD))?;
            parse(&packet).ok_or(Syndrome::LocalQpOperation)?
        } else {
            let (address, data) = wqe.split(ADDRESS_SEGMENT_SIZE)?;
            let mut to = self.format.destination(address);
            if to.qkey & OWN_QKEY != 0 {
                to.qkey = qp.config.special.map_or(qp.qkey, |_| QP1_QKEY);
            }
            Datagram {
                to,
                payload: self.keys.load(memory, pd, data, mtu)?,
                immediate,
                solicited: wqe.is_solicited(),
            }
        };
        let source = Source {
            port: qp.attributes.port,
            lid: self.fabric.source_lid(qp.attributes.port),
            qp: qp.config.special.map_or(number, |special| special.qp),
        };
        if self.fabric.reaches_sm(&datagram.to.route) {
            self.ask_sa(memory, source, &datagram);
        } else {
            self.deliver(memory, source, &datagram);
        }
        Ok(datagram.payload.len() as u64)
    }

    fn ask_sa(&mut self, memory: &dyn Memory, client: Source, request: &Datagram) -> Option<()> {
        if request.to.qp != 1 {
            return None;
        }
        let response = Datagram {
            to: Destination {
                route: Route {
                    lid: lid(client.port),
                    ..Route::default()
                },
                qp: client.qp,
                qkey: QP1_QKEY,
            },
            payload: sa::respond(&request.payload, self.format.limits().mtu)?,
            immediate: None,
            solicited: false,
        };
        let source = Source {
            lid: SM_LID,
            qp: 1,
            ..client
        };
        self.deliver(memory, source, &response)
    }

    /// Returns `None` if the datagram is dropped.
    fn deliver(&mut self, memory: &dyn Memory, source: Source, datagram: &Datagram) -> Option<()> {
        let Datagram { to, payload, .. } = datagram;
        let port = self.fabric.port_at(&to.route)?;
        let number = match to.qp {
            qp @ (0 | 1) => *self.special_qps.get(&Special { port, qp })?,
            number => number,
        };
        let qp = self.qps.get(&number)?;
        let is_addressed = match qp.config.special {
            None => to.qkey == qp.qkey,
            Some(Special { qp: 0, .. }) => to.qp == 0 && source.qp == 0,
            Some(_) => to.qp == 1 && to.qkey == QP1_QKEY,
        };
        let takes_datagrams = matches!(qp.config.service, Service::Ud | Service::Mlx);
        if !(is_addressed && takes_datagrams && qp.can_receive() && qp.attributes.port == port) {
            return None;
        }
        let header = match &to.route.global {
            Some(global) => Some(self.fabric.header(source.port, global, payload.len())?),
            None => None,
        };
        let receive = self.take_receive(memory, number)?;

        // The place of the GRH is counted, but left as it was, if the datagram has none.
        let (skip, bytes) = match &header {
            Some((_, grh)) => (0, [grh.as_slice(), payload].concat()),
            None => (GRH_SIZE as u64, payload.clone()),
        };
        let stored = self
            .keys
            .store(memory, receive.pd, &receive.list, skip, &bytes);
        let message = Completion {
            opcode: datagram
                .immediate
                .map_or(opcode::SEND, |_| opcode::SEND_IMMEDIATE),
            error: stored.err(),
            length: skip.saturating_add(bytes.len() as u64),
            immediate: datagram.immediate.unwrap_or(0),
            solicited: datagram.solicited,
            source_qp: source.qp,
            source_lid: source.lid,
            service_level: to.route.service_level,
            header: header.map(|(kind, _)| kind),
            ..Completion::default()
        };
        self.complete_receive(memory, number, &receive, message);
        Some(())
    }
}
