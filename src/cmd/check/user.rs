// SPDX-License-Identifier: GPL-2.0

//! The group `user`, which only a process can run.
//!
//! Each case is admitted here like any other, and is then skipped. Its fact `for_process` tells the
//! program how to run it; `tools/user/src/protocol.rs` describes the fields.

use super::{cases::Case, keys::Check, traffic::find_path};
use crate::{
    cmd::local_path,
    ib::Transport,
    report::record,
    run::Job,
    util::text::{display, Named, Text},
};
use kernel::prelude::*;

/// Leaves `case` to the program, unless the port cannot carry its traffic.
#[inline(never)]
pub(super) fn delegate(job: &Job, check: &Check, case: Case, may_misuse: bool) -> Result {
    let port = job.port()?;
    let is_iwarp = port.transport() == Transport::Iwarp;
    if case.sends_traffic() && !is_iwarp && find_path(job, check)?.is_none() {
        return Ok(());
    }
    describe(job, check, case, may_misuse)?;
    job.run
        .lock()
        .skip("it needs a process; run check with the rdmastress program")
}

#[inline(never)]
fn describe(job: &Job, check: &Check, case: Case, may_misuse: bool) -> Result {
    let port = job.port()?;
    let is_iwarp = port.transport() == Transport::Iwarp;
    let address = match port.transport() {
        Transport::Ethernet => None,
        _ => job
            .endpoint(port, check.conn_params.addr, None)?
            .map(|endpoint| endpoint.address()),
    };
    // The cases that send only a little leave that out where it might not arrive.
    let end = local_path::choose(job, port, &check.conn_params, true).ok();
    let gid = end
        .as_ref()
        .and_then(|end| end.address.gid.filter(|_| end.address.needs_grh));
    let pkey = end.as_ref().and_then(|end| end.address.pkey);
    let has_path = if is_iwarp {
        address.is_some()
    } else {
        end.is_some()
    };
    let is_active = port.is_active() && has_path;
    let track = display(|f| {
        write!(
            f,
            "track until=verdict coverage={}",
            u8::from(check.coverage)
        )?;
        check
            .inject
            .map_or(Ok(()), |inject| write!(f, "{inject} force=1"))?;
        write!(f, "{}", job.common)
    });
    let fact = record! {
        "case": case.name(),
        "track": Text::of(track),
        "device": Text::of(port.device().name()),
        "port": port.number(),
        "driver_id": port.device().driver_id(),
        "is_iwarp": is_iwarp,
        "gid_index": gid.map(|entry| u32::from(entry.index)),
        "pkey_index": pkey.map(|entry| u32::from(entry.index)),
        "address": address.map(|address| Text::of(address.ip)),
        "interface": address.map(|address| address.interface),
        "is_active": is_active,
        "may_misuse": may_misuse,
        "force": check.force,
        "injects": check.inject.is_some(),
        "trial": check.trial,
        "steps": check.steps,
    };
    job.run.lock().facts.set("for_process", fact)
}
