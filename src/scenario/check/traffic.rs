// SPDX-License-Identifier: GPL-2.0

//! The cases that send traffic: plays each script, and shrinks one that fails.

use super::{
    play::{Played, Player},
    trials::{self, Trials},
};
use crate::{
    command::check::Check,
    contract::{
        case::Case,
        scripts::{self, Dice, Script, Writer},
        shrink::shrink,
        Breach, Rule, Setup,
    },
    job::Worker,
    report::{record, Finding, Value},
    scenario::exchange::client::endpoint,
    sys::{
        compat::{EADDRNOTAVAIL, ENETUNREACH, EOPNOTSUPP},
        MILLISECOND, SECOND,
    },
    text::{errno, Text},
    verbs::{Arena, Listener, Path, Pd, Site, Transport},
};
use core::cell::RefCell;
use kernel::prelude::*;

/// How long a completion or an event may take.
const PATIENCE: u64 = 5 * SECOND;
/// The same while a script is shrunk, and for a fault that has been reported.
const HASTE: u64 = 150 * MILLISECOND;
/// How often a script that fails is played again to shrink it.
const TRIES: u32 = 48;
/// The most distinct faults that a case waits for.
const MOST_WAITS: usize = 6;

struct Table<'a> {
    site: Site<'a>,
    player: KBox<Player>,
    script: Script,
    breaches: KVVec<Breach>,
}

pub(super) fn run(worker: &Worker<'_>, check: &Check, case: Case) -> Result {
    let (job, port) = (worker.job(), worker.job().port()?);
    let skip = |reason| job.run.lock().skip(reason);
    // InfiniBand needs no IP address.
    let endpoint = match port.transport() {
        Transport::InfiniBand if !port.is_active() => return skip("the port is not active"),
        Transport::InfiniBand => None,
        _ => match endpoint(job, port, check.link.addr, None)? {
            None => return Ok(()),
            found => found,
        },
    };
    let (path, listener) = match Path::through(port, endpoint.map(|it| it.ip())) {
        Err(EOPNOTSUPP) => (
            None,
            Some(Listener::new(endpoint.ok_or(EINVAL)?, check.link)?),
        ),
        Err(EADDRNOTAVAIL) => return skip("the port has no GID for its address"),
        path => (Some(path?), None),
    };
    let pds = [Pd::new(port.device())?, Pd::new(port.device())?];
    let arena = Arena::new(&pds[0])?;
    let table = RefCell::new(Table {
        site: Site::new(port, &pds, &arena, path.as_ref(), listener.as_ref())?,
        player: Player::new()?,
        script: Script::new()?,
        breaches: KVVec::new(),
    });
    let dice = Dice {
        seed: job.common.seed.unwrap_or(0),
        sequences: check.sequences,
    };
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
        let made = trials.audit.charge(|| {
            self.site.with_pair(setup, &|| worker.go_on(), &mut |pair| {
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
            if waits > 0 { HASTE } else { PATIENCE },
        );
        let is_new = |it: &Breach| !self.breaches.iter().any(|known| known.resembles(it));
        let suspect = played.ok().and_then(|it| it.breach).filter(is_new);
        if waits > 0 && suspect.is_some_and(|it| it.is_slow()) {
            if waits >= MOST_WAITS {
                trials.count(true);
                return trials.doubt("something else did not come at once, and was not waited for");
            }
            played = self.play(trials, setup, writer, chosen, PATIENCE);
        }
        trials.count(match played {
            Ok(it) if trials.check.steps.is_some() => it.steps != 0,
            Ok(it) => it.breach.is_some() || self.script.is_tried_by(it.steps),
            Err(error) => error != EOPNOTSUPP,
        });
        match played {
            Err(EOPNOTSUPP) | Ok(Played { breach: None, .. }) => Ok(()),
            Err(error) => {
                trials.doubt(format_args!("{setup} could not be tried: {}", errno(error)))
            }
            Ok(Played {
                steps,
                breach: Some(breach),
            }) => self.report(trials, setup, writer, steps, breach),
        }
    }

    fn report(
        &mut self,
        trials: &mut Trials<'_>,
        setup: Setup,
        writer: &Writer<'_>,
        steps: u64,
        breach: Breach,
    ) -> Result {
        if self.breaches.iter().any(|known| known.resembles(&breach)) {
            return trials.retire();
        }
        self.breaches.push(breach, GFP_KERNEL)?;
        let profile = self.script.profile();
        if matches!(breach.rule, Rule::Lost | Rule::Failed(_)) && self.is_cut_off(trials)? {
            let mut run = trials.worker.job().run.lock();
            run.doubt(format_args!("not even the plainest message gets from the port to itself, and a route or a filter can be the cause: {breach}"))?;
            return Err(ENETUNREACH);
        }

        let mut fails = |steps, patience| {
            let played = self.play(trials, setup, writer, steps, patience);
            trials.worker.go_on()?;
            Ok(played
                .ok()
                .and_then(|it| it.breach)
                .is_some_and(|it| it.resembles(&breach)))
        };
        let tries = TRIES * u32::from(trials.has_room() && trials.check.steps.is_none());
        let short = shrink(steps, tries, |steps| fails(steps, HASTE))?;
        // A slow machine can make a part look as if it failed.
        let steps = if short != steps && (!breach.is_slow() || fails(short, PATIENCE)?) {
            short
        } else {
            steps
        };

        self.script.write(profile, setup, writer)?;
        let script = self.script.steps().iter().zip(0..u64::BITS);
        let taken = script
            .filter(|(_, bit)| steps >> bit & 1 == 1)
            .map(|(step, _)| Text::of(step));
        let facts = record! { "setup": Text::of(setup), "steps": Value::list(taken) }?;
        trials.find(
            Finding::new(breach.kind(), breach)?.with_facts(facts),
            Some(steps),
        )
    }

    /// Tells whether the packets of one plain message are lost, which need not be the driver's fault.
    fn is_cut_off(&mut self, trials: &Trials<'_>) -> Result<bool> {
        let mut is_cut_off = false;
        scripts::plainest(&mut |setup, writer| {
            let played = self.play(trials, setup, writer, u64::MAX, PATIENCE)?;
            is_cut_off = played.breach.is_some_and(|it| it.is_silence());
            Ok(())
        })?;
        Ok(is_cut_off)
    }
}
