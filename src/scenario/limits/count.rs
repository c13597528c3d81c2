// SPDX-License-Identifier: GPL-2.0

//! `limits count=max`: how many objects can exist, and what runs out.
//!
//! This is a `cycle` that asks for more than the device should have, at least twice.

use super::claims;
use crate::{
    command::{
        cycle::{Cycle, Link, Order},
        limits::Limits,
    },
    job::{Scenario, Worker},
    ledger::{self, Aim, Books},
    refusal::Refusal,
    report::{record, Run},
    scenario::{consent, Target},
    shape::{Object, QpState},
    sizing::Request,
    text::{errno, text, Named, Text},
    verbs::Port,
};
use core::fmt;
use kernel::prelude::*;

/// The most objects that a round asks for.
const MOST: u64 = 1 << 24;

/// The count of one sort of object.
struct Count {
    limits: Limits,
    cycle: Cycle,
    /// Whether the budget decided how many are asked for.
    budgeted: bool,
}

/// Calls `add` with the run for each sort of object that `limits` asks for.
pub(super) fn plan(
    limits: Limits,
    link: Link,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), Refusal> {
    let (device, asked) = (target.port.device(), limits.request);
    let harm =
        "count=max starves the other consumers of a device and drives it into its error paths";
    consent::check(device, limits.force, harm)?;

    let claims = claims(target.port);
    let objects = Object::ALL.iter().filter(|&&it| it != Object::All);
    for &object in objects.filter(|&&it| [it, Object::All].contains(&asked.object)) {
        let request = Request { object, ..asked };
        let each = claims.estimate(&request);
        let room = target
            .budget
            .saturating_sub(claims.footprint(&request) - each);
        let fit = room / each.saturating_add(ledger::overhead(target.port, object));
        // The real count can lie above the advertised one.
        let reach = device.most(object).map_or(MOST, |most| most + most / 8 + 1);
        let count = Count {
            limits: Limits { request, ..limits },
            cycle: Cycle {
                object,
                count: Some(fit.min(reach).clamp(1, MOST)),
                rounds: None,
                order: Order::Fifo,
                threads: 1,
                qp: Some((asked.service, QpState::Reset)),
                shape: asked.shape,
                link,
                force: true,
            },
            budgeted: fit < reach.min(MOST),
        };
        add(KBox::new(count, GFP_KERNEL)?)?;
    }
    Ok(())
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.fmt(f)
    }
}

impl Scenario for Count {
    fn title(&self) -> Result<Text> {
        text!("limits obj={} count=max", self.cycle.object)
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let job = worker.job();
        let result = self.cycle.rounds(worker, Aim::Fill, 1);
        let (port, mut run) = (job.port()?, job.run.lock());
        if let Some(books) = &*job.books.lock() {
            self.describe(books, port, &mut run)?;
        }
        result
    }
}

impl Count {
    fn describe(&self, books: &Books, port: Port<'_>, run: &mut Run) -> Result {
        let (object, mut grants) = (self.cycle.object, books.grants());
        let (Some(first), again) = (grants.next(), grants.next_back()) else {
            return Ok(());
        };
        let (last, error) = again.unwrap_or(first);
        let evidence = books.refusal().filter(|_| error.is_some());
        let bound = match (error, self.budgeted) {
            (Some(_), _) => "refused",
            (None, true) => "budget",
            (None, false) => "untried",
        };
        let count = record! {
            "advertised": port.device().most(object),
            "first": first.0,
            "again": again.map(|(granted, _)| granted),
            "held_by_others": evidence.map(|it| it.foreign),
            "bound": bound,
            "errno": error.map(|error| Text::of(errno(error))),
            "ran_out": evidence.map(|it| it.shortage().name()),
        };
        run.facts.set("count", count)?;
        let each = claims(port).estimate(&self.limits.request);
        run.facts.set("estimated_bytes", each)?;

        let noun = object.noun();
        match error.zip(evidence) {
            // The audit explains a run that got nothing.
            Some(_) if last == 0 => Ok(()),
            Some((error, evidence)) => run.note(format_args!(
                "after {last} {noun}s a create fails with {}: {}",
                errno(error),
                evidence.explanation()
            )),
            None if self.budgeted => run.note(format_args!(
                "the memory budget allows only {last} {noun}s, so the device's limit was not \
                 reached; raise mem= to go on"
            )),
            None => run.note(format_args!(
                "{last} {noun}s were granted, and no more asked for"
            )),
        }
    }
}
