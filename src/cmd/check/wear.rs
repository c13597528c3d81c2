// SPDX-License-Identifier: GPL-2.0

//! The case `wear`: has more creates refused than the device has objects.
//!
//! A driver whose error path forgets to lower its count of objects then refuses a valid create.

use super::{
    keys::Check,
    trials::{self, small, Trials, VerbResult},
};
use crate::{
    ib::types::{Expect::Grant, Field, Object},
    run::Worker,
    sys::compat::EOPNOTSUPP,
    util::text::text,
};
use core::cell::Cell;
use kernel::prelude::*;

/// A device that advertises more objects than this would take minutes, and is not tried.
const MAX_OBJECTS: u64 = 1 << 17;

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    // Once is enough, and the other cases have shown the ledgers these error paths.
    let is_first_round = Cell::new(true);
    trials::run(worker, check, &|trials| {
        table(trials, is_first_round.replace(false))
    })
}

fn table(trials: &mut Trials<'_>, is_first_round: bool) -> Result {
    let Trials {
        worker,
        parents,
        port,
        ..
    } = *trials;
    let device = port.device();
    let create = |request| parents.factory(request).try_one().map(drop);
    let max = device.largest();
    let max_srq = device.largest_srq();
    let too_large = [
        (Object::Cq, Field::Cqe, max.cqe.saturating_add(1)),
        (
            Object::Qp,
            Field::RecvSge,
            max.queues.recv_sge.saturating_mul(2),
        ),
        (
            Object::Srq,
            Field::RecvSge,
            max_srq.recv_sge.saturating_mul(2),
        ),
    ];
    for (object, field, size) in too_large {
        let valid = small(object);
        let count = device
            .max_count(object)
            .filter(|&count| count <= MAX_OBJECTS);
        let what = text!(
            "creating a {} after {} were refused",
            object.noun(),
            count.unwrap_or(0)
        )?;
        trials.attempt(Grant, what, || {
            let count = count.ok_or(EOPNOTSUPP)?;
            create(valid)?;
            for _ in (0..count).take_while(|_| is_first_round) {
                worker.check_stop()?;
                // A device that grants this has no refusal to repeat.
                create(valid.with(field, size)).err().ok_or(EOPNOTSUPP)?;
            }
            Ok(match create(valid) {
                Ok(()) => VerbResult::Granted,
                Err(_) => VerbResult::Wrong(
                    "refusals-use-objects",
                    "it failed, so refusals use the objects up",
                ),
            })
        })?;
    }
    Ok(())
}
