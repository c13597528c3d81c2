// SPDX-License-Identifier: GPL-2.0

//! `pingpong`, `bw` and `serve`: traffic between two sides, on this host or on two.
//!
//! A run is a series of passes. Each makes its connections, does all the work and destroys them,
//! so the ledgers are read when nothing is in flight.

mod bw;
pub(super) mod client;
mod held;
mod kit;
mod line;
mod pingpong;
mod porter;
mod score;
pub(super) mod serve;
mod side;
mod stop;

use super::{choose_port, consent, Target};
use crate::{
    command::exchange::{Exchange, Peer},
    job::{Job, Scenario},
    ledger::{self, Aim, Plan, Tally},
    refusal::{refusal, Refusal},
    shape::Object,
    sys,
    text::{joined, size},
    traffic::terms::{Pingpong, Terms},
    verbs::{Device, Port},
};
use client::Client;
use kernel::prelude::*;

/// Bytes and messages that a `pingpong` has in flight on rxe or siw by default. More would overflow
/// the queues of the network stack.
const SOFT_BURST: (u32, u32) = (1 << 20, 256);
/// The default `ack_timeout` of a `pingpong` there, about 2 s. The CPU does the adapter's work, so
/// an ACK waits behind all the other QPs.
const SOFT_ACK_TIMEOUT: u8 = 19;
/// The same for a light load within one host, about 0.5 s. Its retries run out sooner, and so a
/// stall is reported sooner.
const SOFT_LIGHT_ACK_TIMEOUT: u8 = 17;

/// Returns the run for a `pingpong` or a `bw`.
pub(super) fn plan(
    mut exchange: Exchange,
    target: &Target<'_>,
    devices: &[Device],
) -> Result<KBox<dyn Scenario>, Refusal> {
    let port = target.port;
    let other = match exchange.peer {
        Peer::Remote(_) => None,
        Peer::Local(None, None) => Some(port),
        Peer::Local(None, number) => Some(choose_port("peer_port", number, port.device())?),
        Peer::Local(Some(name), number) => {
            let device = devices.iter().find(|it| it.name() == name).ok_or_else(|| {
                let names = joined(devices.iter().map(Device::name), ", ");
                refusal!(
                    ENODEV,
                    "peer={name}: no such device; give an IP address, or choose from {names}"
                )
            })?;
            Some(choose_port("peer_port", number, device)?)
        }
    };
    let sides = [Some(port), other];
    let sides = sides.iter().flatten().copied();
    let software = sides.clone().any(|it| it.device().is_software());

    match &mut exchange.terms {
        Terms::Bw(terms) => terms.capped &= software,
        Terms::Pingpong(terms) => {
            if exchange.open_qps {
                lower_qps(terms, sides.clone(), target.budget);
            }
            if exchange.open_cqs {
                let room = sides.clone().map(|it| it.device().largest().cqe).min();
                terms.cqs = terms.fewest_cqs(room.unwrap_or(0));
            }
            if software {
                let burst = (SOFT_BURST.0 / terms.size).clamp(1, SOFT_BURST.1);
                exchange.burst.get_or_insert(burst);
                let is_light = other.is_some() && terms.qps <= burst / 4;
                let ack_timeout = if is_light {
                    SOFT_LIGHT_ACK_TIMEOUT
                } else {
                    SOFT_ACK_TIMEOUT
                };
                exchange.link.ack_timeout.get_or_insert(ack_timeout);
            }
        }
    }

    let terms = &exchange.terms;
    for side in sides.clone() {
        check_limits(terms, side)?;
        if let Terms::Bw(bw) = terms {
            let (cqe, safe) = (bw.cqe, bw.safe_cqe());
            if cqe < safe {
                consent::check(
                    side.device(),
                    exchange.force,
                    format_args!("cqe={cqe} can overrun where cqe={safe} cannot"),
                )?;
            }
        }
    }
    check_budget(terms, sides, target.budget)?;
    let other = other.map(|it| (it.device().adapter().clone(), it.number()));
    Ok(KBox::new(Client { exchange, other }, GFP_KERNEL)?)
}

/// Lowers the default number of QPs to fit the budget, and to leave others half of each device.
fn lower_qps<'a>(terms: &mut Pingpong, sides: impl Iterator<Item = Port<'a>> + Clone, budget: u64) {
    let most = sides
        .clone()
        .filter_map(|it| it.device().most(Object::Qp))
        .min();
    let most = most.map_or(u64::MAX, |it| it / 2 / sides.clone().count() as u64);
    while terms.qps > 1
        && (u64::from(terms.qps) > most || needs(&Terms::Pingpong(*terms), sides.clone()) > budget)
    {
        terms.qps -= terms.qps.div_ceil(16);
        terms.cqs = terms.cqs.min(terms.qps);
    }
}

/// Returns the most memory that `sides` and their ledgers take.
fn needs<'a>(terms: &Terms, sides: impl Iterator<Item = Port<'a>> + Clone) -> u64 {
    let ledgers = sides
        .clone()
        .next()
        .map_or(0, |port| ledger::overhead(port, Object::Conn));
    terms.estimate() * sides.count() as u64 + ledgers * terms.connections()
}

fn check_budget<'a>(
    terms: &Terms,
    sides: impl Iterator<Item = Port<'a>> + Clone,
    budget: u64,
) -> Result<(), Refusal> {
    match needs(terms, sides) {
        needed if needed > budget => Err(refusal!(
            E2BIG,
            "this {} could take {}, over the memory budget of {}; ask for less, or raise mem=",
            terms.name(),
            size(needed),
            size(budget)
        )),
        _ => Ok(()),
    }
}

/// Refuses sizes above those that the device advertises.
fn check_limits(terms: &Terms, port: Port<'_>) -> Result<(), Refusal> {
    let (device, shape) = (port.device(), terms.shape(1));
    let (largest, name) = (device.largest(), device.name());
    let srq = match terms {
        Terms::Pingpong(it) if it.srq => it.qps,
        _ => 0,
    };
    let limits = [
        (
            "QPs",
            terms.connections(),
            device.most(Object::Qp).unwrap_or(0),
        ),
        ("entries in a CQ", shape.cqe.into(), largest.cqe.into()),
        (
            "sends on a QP",
            shape.queues.send_wr.into(),
            largest.queues.send_wr.into(),
        ),
        (
            "receives on a QP",
            shape.queues.recv_wr.into(),
            largest.queues.recv_wr.into(),
        ),
        (
            "receives on an SRQ",
            srq.into(),
            device.largest_srq().recv_wr.into(),
        ),
    ];
    // What a device has none of is skipped when it is tried.
    match limits
        .iter()
        .find(|(_, asked, most)| asked > most && *most > 0)
    {
        Some((what, asked, most)) => Err(refusal!(
            EINVAL,
            "this needs {asked} {what}, and {name} allows {most}"
        )),
        None => Ok(()),
    }
}

/// Returns the plan of the audit for `passes` on `terms`, with `sides` on this host.
fn audit_plan(job: &Job, terms: &Terms, passes: Option<u16>, sides: u64) -> Plan {
    let unaudited = job.common.accounts.is_empty().then_some(1);
    Plan {
        aim: Aim::Cycle,
        object: Object::Conn,
        count: terms.connections(),
        bytes: terms.estimate() * sides,
        rounds: passes.map(u64::from).or(unaudited),
        lap_objects: 1,
    }
}

/// Calls `pass` for each of `rounds`, as one lap of an audit.
fn lap(job: &Job, terms: &Terms, rounds: u64, pass: &mut dyn FnMut() -> Result) -> Result<Tally> {
    let start = sys::now();
    (0..rounds).try_for_each(|_| pass())?;
    // The last line of progress was charged to the pass.
    job.set_progress("between passes");
    Ok(Tally {
        rounds,
        objects: terms.connections() * rounds,
        granted: terms.connections(),
        refusal: None,
        nanos: sys::now().saturating_sub(start),
    })
}
