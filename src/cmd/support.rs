// SPDX-License-Identifier: GPL-2.0

//! Skips a run that needs something which its port does not have.
//!
//! Most runs learn that from a create that fails with `EOPNOTSUPP`. This is for what they would
//! otherwise take for a missing address, or would never come to try.

use crate::{
    ib::{Cq, Pd, Port, Qp, QpSpec, Transport},
    run::Job,
    sys::compat::EOPNOTSUPP,
};
use kernel::prelude::*;

/// Why a run that makes connections is skipped.
pub(super) const NO_RC: &str = "the driver does not support RC QPs for the kernel";

/// Tells whether `port` has an RDMA transport, and if not skips the run.
#[inline(never)]
pub(super) fn has_transport(job: &Job, port: Port<'_>) -> Result<bool> {
    if port.transport() != Transport::Ethernet {
        return Ok(true);
    }
    let (number, device) = (port.number(), port.device().name());
    job.run.lock().skip(format_args!(
        "port {number} of {device} is plain Ethernet, with no RDMA transport; RoCE may be off"
    ))?;
    Ok(false)
}

/// Tells whether the kernel may get RC QPs on `port`, and if not skips the run.
#[inline(never)]
pub(super) fn has_rc(job: &Job, port: Port<'_>) -> Result<bool> {
    let create = || {
        let (pd, cq) = (Pd::new(port.device())?, Cq::new(port.device(), 1)?);
        let spec = QpSpec::smallest(port, &pd, &cq);
        Qp::new(&spec).map(drop)
    };
    // Any other refusal is for the run itself to explain.
    if create() != Err(EOPNOTSUPP) {
        return Ok(true);
    }
    job.run.lock().skip(NO_RC)?;
    Ok(false)
}
