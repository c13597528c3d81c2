// SPDX-License-Identifier: GPL-2.0

//! Whether the port can carry a case's traffic.
//!
//! A case that the port's set-up keeps from running is inconclusive. If it were skipped, the check
//! would pass without having sent anything.

use super::{cases::Case, keys::Check};
use crate::{
    cmd::support,
    ib::{cm::Endpoint, Transport},
    run::Job,
};
use core::fmt;
use kernel::prelude::*;

/// Records that the case cannot run. `problem` completes a sentence about the port.
pub(super) fn cannot_send(job: &Job, problem: impl fmt::Display) -> Result {
    let port = job.port()?;
    let number = port.number();
    let device = port.device().name();
    job.run.lock().mark_inconclusive(format_args!(
        "port {number} of {device} {problem}; skip=traffic leaves out the cases that send packets"
    ))
}

/// Tells whether the port has the state and the address that `case` needs, and if not records why.
#[inline(never)]
pub(super) fn is_ready(job: &Job, check: &Check, case: Case) -> Result<bool> {
    let port = job.port()?;
    if case.needs_transport() && !support::has_transport(job, port)? {
        return Ok(false);
    }
    if !case.sends_traffic() {
        return Ok(true);
    }
    if !port.is_active() {
        let state = port.state_name();
        cannot_send(job, format_args!("is not active: its state is {state}"))?;
        return Ok(false);
    }
    let needs_address = match port.transport() {
        // Only IPoIB gives the port an address, and many fabrics do without. The cases that need
        // rdma_cm are then skipped.
        Transport::InfiniBand => false,
        Transport::Roce => case.tests_connections() || check.conn_params.addr.is_some(),
        Transport::Iwarp | Transport::Ethernet => true,
    };
    if !needs_address || Endpoint::find(port, &job.net, check.conn_params.addr)?.is_some() {
        return Ok(true);
    }
    match check.conn_params.addr {
        Some(ip) => job
            .run
            .lock()
            .mark_inconclusive(format_args!("addr={ip} is not an address of this port")),
        None => cannot_send(job, "has no IP address"),
    }?;
    Ok(false)
}
