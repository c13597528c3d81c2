// SPDX-License-Identifier: GPL-2.0

//! The ICM that an adapter holds, and the creates that its firmware has refused.

use crate::{
    drivers::{
        internals::{
            icm::{CounterUnit, IcmHooks, PastRefusals},
            DriverDevice,
        },
        Internals,
    },
    ib::Device,
    ledger::{
        analysis::shortage::Shortage,
        census::{Census, HeldType},
    },
    report::{record, Record, Run, Value},
    run::Worker,
    sys::layout::Layouts,
    util::{error::DetailedError, text::Named},
};
use kernel::prelude::*;

/// Reports what the driver of `device` has on record, if its structures are known.
#[inline(never)]
pub(super) fn report(
    worker: &Worker<'_>,
    device: &Device,
    layouts: &Layouts,
    census: &Census,
) -> Result {
    let internals = Internals::of(device);
    let Some(hooks) = &internals.icm else {
        return Ok(());
    };
    let run = &worker.job().run;
    let driver = match worker.outside_verbs(|| internals.locate(device, layouts)) {
        Ok(driver) => driver,
        Err(why) => return run.lock().note(format_args!("ICM cannot be seen: {why}")),
    };
    match read_icm(hooks, &driver, device) {
        Ok((icm, doubtful_pages)) => report_icm(icm, doubtful_pages, &mut run.lock()),
        Err(why) => run.lock().note(format_args!("ICM cannot be seen: {why}")),
    }?;
    match hooks.past_refusals.map(|read| read(&driver)) {
        None => Ok(()),
        Some(Ok(refusals)) => report_refusals(&refusals, census, &mut run.lock()),
        Some(Err(why)) => {
            let mut run = run.lock();
            run.note(format_args!(
                "the firmware's refusals cannot be seen: {why}"
            ))
        }
    }
}

fn report_icm(icm: Record, doubtful_pages: u16, run: &mut Run) -> Result {
    if doubtful_pages > 1 {
        run.note(format_args!(
            "the window of doorbell records has been full, and {doubtful_pages} of its pages are \
             unmapped; a driver that does not map them again has far fewer CQs and QPs for \
             kernel consumers than are shown as free, which cycle would show"
        ))?;
    }
    run.facts.set("icm", icm)
}

/// Returns the facts, and the doorbell pages that the driver may have lost.
#[inline(never)]
fn read_icm(
    hooks: &IcmHooks,
    driver: &DriverDevice<'_>,
    device: &Device,
) -> Result<(Record, u16), DetailedError> {
    if let Some(why) = (hooks.absent)(device) {
        return Err(DetailedError::new(ENODEV, why));
    }
    let decoder = (hooks.pages.decoder)(driver)?;
    let pages = decoder
        .lent_pages()
        .filter(|_| decoder.why_hidden().is_none());
    let mut facts = record! { "lent_pages": pages }?;
    for counter in hooks.counters {
        if counter.unit != CounterUnit::Numbers {
            facts.set(counter.key, decoder.read(counter.unit, device)?)?;
        }
    }
    Ok((facts, decoder.doubtful_doorbell_pages().unwrap_or(0)))
}

/// The driver does not record when a command was refused, so none of these is a finding.
#[inline(never)]
fn report_refusals(refusals: &[PastRefusals], census: &Census, run: &mut Run) -> Result {
    let cause = |refusals: &PastRefusals| match refusals.is_for_doorbells {
        _ if !refusals.is_shortage => None,
        true => Some(Shortage::DoorbellPages),
        false => Some(Shortage::Firmware),
    };
    let rows = refusals.iter().map(|refusals| {
        record! {
            "command": refusals.command,
            "count": refusals.count,
            "last_status": u32::from(refusals.status),
            "cause": cause(refusals).map(Named::name),
        }
    });
    run.facts.set("refused_commands", Value::list(rows))?;
    for refusals in refusals.iter().filter(|refusals| refusals.is_shortage) {
        let (lack, held_type) = if refusals.is_for_doorbells {
            ("doorbell pages", Some(HeldType::Context))
        } else {
            ("resources", None)
        };
        run.note(format_args!(
            "the firmware has refused {} for lack of {lack}, and may still; {}",
            refusals.command,
            census.name_largest(held_type)
        ))?;
    }
    Ok(())
}
