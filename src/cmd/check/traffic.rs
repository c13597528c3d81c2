// SPDX-License-Identifier: GPL-2.0

//! The cases that send traffic: plays each script, and shrinks one that fails.

use super::{
    cases::Case,
    contract::{
        scripts::{self, Dice, Script, Writer},
        shrink::shrink,
        Retries, Rule, Setup, Violation,
    },
    executor::{Played, Player},
    keys::Check,
    pair::{Arena, PairFactory},
    port::cannot_send,
    trials::{self, Trials},
};
use crate::{
    drivers::Driver,
    ib::{
        cm::Listener,
        types::{QpType, Quirks},
        AhAttr, Pd, Transport,
    },
    report::{record, Finding, Value},
    run::{Job, Worker},
    sys::{
        compat::{EADDRNOTAVAIL, ENETUNREACH, EOPNOTSUPP},
        LocalAddress, MILLISECOND, SECOND,
    },
    util::text::{errno, text, Named, Text},
};
use core::cell::RefCell;
use kernel::prelude::*;

/// How long a completion or an event may take, at the least.
const PATIENCE: u64 = 5 * SECOND;
/// The same while a script is shrunk, and for a fault that has been reported.
const HASTE: u64 = 150 * MILLISECOND;
/// How often a script that fails is played again to shrink it.
const TRIES: u32 = 48;
/// The most distinct faults that a case waits for.
const MAX_WAITS: usize = 6;

struct Table<'a> {
    site: PairFactory<'a>,
    player: KBox<Player>,
    script: Script,
    breaches: KVVec<Violation>,
    /// How long a completion or an event may take. This outlasts the retries of a QP.
    patience: u64,
}

/// Reports the GID and the P_Key of `path`.
fn describe(job: &Job, path: &AhAttr) -> Result {
    let gid = path.gid.map(|entry| {
        record! { "index": u32::from(entry.index), "value": Text::of(entry.gid), "type": entry.gid_type.name() }
    });
    let pkey = path.pkey.map(|entry| {
        record! { "index": u32::from(entry.index), "value": text!("{:#06x}", entry.pkey) }
    });
    let mut run = job.run.lock();
    run.facts.set("gid", gid)?;
    run.facts.set("pkey", pkey)
}

/// Returns the path from the port to itself, or records why packets would not arrive by it.
#[inline(never)]
fn find_path(job: &Job, check: &Check) -> Result<Option<AhAttr>> {
    let port = job.port()?;
    // Without an IP address, RoCE uses the default GID.
    let endpoint = match port.transport() {
        Transport::Roce => job.endpoint(port, check.conn_params.addr, None)?,
        _ => None,
    };
    let path = match AhAttr::through(port, endpoint.map(|endpoint| endpoint.ip())) {
        Err(EADDRNOTAVAIL) => return cannot_send(job, "has no usable GID").map(|()| None),
        path => path?,
    };
    describe(job, &path)?;

    if !path.pkey.is_some_and(|entry| entry.is_full_member()) {
        let problem = "is a full member of no partition, so it cannot send to itself";
        return cannot_send(job, problem).map(|()| None);
    }
    let needs_route = endpoint.is_none() && port.device().properties().uses_ip_stack;
    if let Some(entry) = path.gid.filter(|_| needs_route) {
        let (ip, interface) = (
            entry.gid.to_canonical(),
            port.interface(&job.net).unwrap_or(0),
        );
        if !job.follow_route(LocalAddress { ip, interface }, ip)? {
            let problem = text!("has no IP address, and no route to its default GID {ip}")?;
            return cannot_send(job, problem).map(|()| None);
        }
    }
    Ok(Some(path))
}

pub(super) fn run(worker: &Worker<'_>, check: &Check, case: Case) -> Result {
    let (job, port) = (worker.job(), worker.job().port()?);
    let (path, listener, retrying) = if port.transport() == Transport::Iwarp {
        let Some(endpoint) = job.endpoint(port, check.conn_params.addr, None)? else {
            return cannot_send(job, "has no IP address");
        };
        (None, Some(Listener::new(endpoint, check.conn_params)?), 0)
    } else {
        let Some(path) = find_path(job, check)? else {
            return Ok(());
        };
        (Some(path), None, Retries::Many.policy(port).max_nanos())
    };
    let pds = [Pd::new(port.device())?, Pd::new(port.device())?];
    let arena = Arena::new(port.device())?;
    let table = RefCell::new(Table {
        site: PairFactory::new(port, &pds, &arena, path.as_ref(), listener.as_ref())?,
        player: Player::new()?,
        script: Script::new()?,
        breaches: KVVec::new(),
        patience: PATIENCE.max(retrying + SECOND),
    });
    let dice = Dice {
        seed: job.common.seed.unwrap_or(0),
        sequences: check.sequences,
    };
    // These cases have the list even if it stays empty.
    Quirks::NONE.report(&mut job.run.lock())?;
    trials::run(worker, check, &|trials| {
        let mut table = table.try_borrow_mut().map_err(|_| EBUSY)?;
        scripts::each(case, dice, &mut |setup, writer| {
            table.trial(trials, setup, writer)
        })
    })
}

impl Table<'_> {
    fn play(
        &mut self,
        trials: &Trials<'_>,
        setup: Setup,
        writer: &Writer<'_>,
        chosen: u64,
        patience: u64,
    ) -> Result<Played> {
        let (worker, mut played) = (trials.worker, Ok(Played::default()));
        self.player.patience = patience;
        let made = trials.accounting.charge(|| {
            self.site
                .with_pair(setup, &|| worker.check_stop(), &mut |pair| {
                    let written = self.script.write(pair.profile(), setup, writer);
                    played = written.and_then(|()| {
                        self.player
                            .play(worker, pair, setup, self.script.steps(), chosen)
                    });
                    worker.wind_down();
                })
        });
        worker.destroy(());
        made.and(played)
    }

    fn trial(&mut self, trials: &mut Trials<'_>, setup: Setup, writer: &Writer<'_>) -> Result {
        if !trials.next()? {
            return Ok(());
        }
        let chosen = trials.check.steps.unwrap_or(u64::MAX);
        // Once a driver is known to lose things, waiting in full for each would take minutes.
        let waits = self.breaches.iter().filter(|it| it.is_slow()).count();
        let mut played = self.play(
            trials,
            setup,
            writer,
            chosen,
            if waits > 0 { HASTE } else { self.patience },
        );
        let is_new = |it: &Violation| !self.breaches.iter().any(|known| known.resembles(it));
        let suspect = played.ok().and_then(|it| it.violation).filter(is_new);
        if waits > 0 && suspect.is_some_and(|it| it.is_slow()) {
            if waits >= MAX_WAITS {
                trials.count(true);
                return trials.mark_inconclusive(
                    "something else did not come at once, and was not waited for",
                );
            }
            played = self.play(trials, setup, writer, chosen, self.patience);
        }
        trials.count(match played {
            Ok(it) if trials.check.steps.is_some() => it.steps != 0,
            Ok(it) => it.violation.is_some() || self.script.is_tried_by(it.steps),
            Err(error) => error != EOPNOTSUPP,
        });
        match played {
            Err(EOPNOTSUPP)
            | Ok(Played {
                violation: None, ..
            }) => Ok(()),
            Err(error) => trials
                .mark_inconclusive(format_args!("{setup} could not be tried: {}", errno(error))),
            Ok(Played {
                steps,
                violation: Some(violation),
            }) => self.report(trials, setup, writer, steps, violation),
        }
    }

    fn report(
        &mut self,
        trials: &mut Trials<'_>,
        setup: Setup,
        writer: &Writer<'_>,
        steps: u64,
        violation: Violation,
    ) -> Result {
        if self
            .breaches
            .iter()
            .any(|known| known.resembles(&violation))
        {
            return trials.retire();
        }
        self.breaches.push(violation, GFP_KERNEL)?;
        // After a change the path is stale, so the trials that follow would only fail too.
        let job = trials.worker.job();
        if let Some(change) = job.network_change()? {
            let reason = text!("{change} during the run, which can explain: {violation}")?;
            job.run.lock().mark_inconclusive(reason)?;
            return Err(ENETUNREACH);
        }
        let profile = self.script.profile();
        if matches!(violation.rule, Rule::Lost | Rule::Failed(_)) && self.is_cut_off(trials)? {
            let mut run = job.run.lock();
            run.mark_inconclusive(format_args!("not even the plainest message gets from the port to itself, and a route or a filter can be the cause: {violation}"))?;
            return Err(ENETUNREACH);
        }

        let full_patience = self.patience;
        let mut fails = |steps, patience| {
            let played = self.play(trials, setup, writer, steps, patience);
            trials.worker.check_stop()?;
            Ok(played
                .ok()
                .and_then(|it| it.violation)
                .is_some_and(|it| it.resembles(&violation)))
        };
        let tries = TRIES * u32::from(trials.has_room() && trials.check.steps.is_none());
        let short = shrink(steps, tries, |steps| fails(steps, HASTE))?;
        // A slow machine can make a part look as if it failed.
        let steps = if short != steps && (!violation.is_slow() || fails(short, full_patience)?) {
            short
        } else {
            steps
        };

        self.script.write(profile, setup, writer)?;
        let script = self.script.steps().iter().zip(0..u64::BITS);
        let taken = script
            .filter(|(_, bit)| steps >> bit & 1 == 1)
            .map(|(&step, _)| step);
        let listed = Value::list(taken.clone().map(Text::of));
        let facts = record! { "setup": Text::of(setup), "steps": listed }?;
        let mut finding = Finding::new(violation.kind(), violation)?.with_facts(facts);
        let driver = Driver::with_id(trials.port.device().driver_id());
        driver.name_known_fault(&mut finding, |symptom| {
            violation.shows(symptom, setup, taken.clone())
        })?;
        trials.find(finding, Some(steps))
    }

    /// Tells whether the packets of one plain message are lost, which need not be the driver's fault.
    fn is_cut_off(&mut self, trials: &Trials<'_>) -> Result<bool> {
        let mut is_cut_off = false;
        let visit = &mut |setup, writer: &Writer<'_>| {
            let played = self.play(trials, setup, writer, u64::MAX, self.patience)?;
            is_cut_off = played.violation.is_some_and(|it| it.is_silence());
            Ok(())
        };
        match scripts::plainest(QpType::Rc, visit) {
            Err(EOPNOTSUPP) => scripts::plainest(QpType::Ud, visit),
            result => result,
        }?;
        Ok(is_cut_off)
    }
}
