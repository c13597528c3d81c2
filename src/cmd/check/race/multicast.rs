// SPDX-License-Identifier: GPL-2.0

//! Leaving a multicast group against the join, and detaching from one against its datagrams.

use super::{pace, requests::Requests, Race};
use crate::{
    cmd::check::{
        contract::{Opcode, Rule},
        loopback::{Loopback, TrialError, TrialResult},
        multicast::{attach_error, datagram, Multicast, ROOM},
    },
    drivers::Symptom,
    ib::{
        cm::{Group, Member},
        types::Quirk,
        Ah, Cq, WcBatch, WorkRequest,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP},
    util::random::Random,
};
use kernel::prelude::*;

const THREADS: usize = 3;

/// Half of the time does nothing, and otherwise sleeps for up to a millisecond.
fn dither(random: &mut Random) {
    if random.below(2) == 0 {
        sys::sleep_micros(8 << random.below(8));
    }
}

/// Each thread joins the same group, and leaves it or destroys its identifier without waiting.
#[inline(never)]
pub(super) fn joins(
    race: &Race<'_>,
    worker: &Worker<'_>,
    multicast: &Multicast<'_>,
) -> TrialResult {
    race.in_parallel(worker, THREADS, &|worker, thread| {
        race.repeat(worker, thread, &mut |random| {
            let mut member = Member::new(multicast.endpoint)?;
            loop {
                pace(worker)?;
                multicast.start_join(&mut member, random.below(4) == 0)?;
                dither(random);
                race.count_teardowns(1);
                if random.below(3) == 0 {
                    break;
                }
                worker.destroying(|| member.leave(multicast.address));
            }
            worker.destroy(member);
            Ok(())
        })
    })
}

/// Each thread attaches a QP to the same group, sends to that, and detaches and destroys the QP.
#[inline(never)]
pub(super) fn attachments(
    race: &Race<'_>,
    loopback: &Loopback<'_>,
    multicast: &Multicast<'_>,
) -> TrialResult {
    let mut member = Member::new(multicast.endpoint)?;
    let group = multicast.join(loopback.worker, &mut member, false)?;
    let ah = match multicast.ah(&member, &group) {
        Err(EOPNOTSUPP) => None,
        ah => Some(ah?),
    };
    let device = loopback.port.device();
    let keeps_member = race.avoids(device, Quirk::LastDetachLosesQp);
    let cq = Cq::new(device, 1)?;
    let qp = multicast.qp(&cq, None)?;
    let _attachment = keeps_member.then(|| group.attach(&qp)).transpose()?;
    race.in_parallel(loopback.worker, THREADS, &|worker, thread| {
        let cq = Cq::new(device, 16)?;
        let mut batch = WcBatch::new()?;
        race.repeat(worker, thread, &mut |random| {
            let requests = Requests::new(race.totals)?;
            attach_once(
                worker,
                multicast,
                (&group, ah.as_ref()),
                &cq,
                &requests,
                random,
            )?;
            race.count_teardowns(1);
            requests.poll(&cq, &mut batch)
        })
    })
}

#[inline(never)]
fn attach_once(
    worker: &Worker<'_>,
    multicast: &Multicast<'_>,
    (group, ah): (&Group, Option<&Ah<'_>>),
    cq: &Cq<'_>,
    requests: &Requests<'_>,
    random: &mut Random,
) -> TrialResult {
    let qp = multicast.qp(cq, ah)?;
    let post = |request: &WorkRequest<'_>| qp.post(request);
    let attachment = group.attach(&qp).map_err(attach_error)?;
    for _ in 0..random.below(4) {
        requests.post(0, WorkRequest::new(Opcode::Receive, 0, &ROOM), &post)?;
        if ah.is_some() {
            requests.post(1, datagram(0), &post)?;
        }
    }
    dither(random);
    let detached = worker.destroying(|| attachment.detach());
    worker.destroy(qp);
    detached.map_err(|error| {
        let failed = TrialError::from(Rule::VerbFailed("ib_detach_mcast", error));
        match error {
            EINVAL => failed.showing(Symptom::AttachRacesDetach),
            _ => failed,
        }
    })
}
