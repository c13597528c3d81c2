// SPDX-License-Identifier: GPL-2.0

//! Skips a run that needs something which its port does not have.
//!
//! Most runs learn that from a create that fails with `EOPNOTSUPP`. These checks are for where
//! it would look like a missing address instead, or where the run would never get to the create.

use crate::{
    ib::{
        cm::Endpoint,
        factory::Parents,
        types::{CreateRequest, Object, ObjectAttrs},
        Port, Transport,
    },
    run::Job,
    sys::compat::EOPNOTSUPP,
    util::text::{display, text},
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// Why a run that makes connections is skipped.
pub(super) const NO_RC: &str = "the driver does not support RC QPs for the kernel";

/// Tells whether `port` has an RDMA transport, and if not skips the run.
#[inline(never)]
pub(super) fn has_transport(job: &Job, port: Port<'_>) -> Result<bool> {
    if port.transport() != Transport::Ethernet {
        return Ok(true);
    }
    let number = port.number();
    let device = port.device().name();
    job.run.lock().skip(format_args!(
        "port {number} of {device} is plain Ethernet, with no RDMA transport; RoCE may be off"
    ))?;
    Ok(false)
}

/// Displays a sentence about `port`, which `predicate` completes.
pub(super) fn about_port<'a>(
    port: Port<'a>,
    predicate: impl fmt::Display + 'a,
) -> impl fmt::Display + 'a {
    let name = port.device().name();
    display(move |f| write!(f, "port {} of {name} {predicate}", port.number()))
}

/// Tells whether `port` is active and has an RDMA transport, and if not skips the run.
#[inline(never)]
pub(super) fn is_active(job: &Job, port: Port<'_>) -> Result<bool> {
    if !has_transport(job, port)? {
        return Ok(false);
    }
    let is_active = port.is_active();
    if !is_active {
        job.run.lock().skip(about_port(port, "is not active"))?;
    }
    Ok(is_active)
}

/// Returns the address of `port` to use, or records why there is none.
///
/// `wanted` and `toward` are as for [`Job::endpoint`].
#[inline(never)]
pub(super) fn endpoint<'a>(
    job: &'a Job,
    port: Port<'a>,
    wanted: Option<IpAddr>,
    toward: Option<IpAddr>,
) -> Result<Option<Endpoint<'a>>> {
    if !is_active(job, port)? {
        return Ok(None);
    }
    let found = job.endpoint(port, wanted, toward)?;
    let name = text!("port {} of {}", port.number(), port.device().name())?;
    let mut run = job.run.lock();
    match (found, wanted, toward) {
        (Some(_), ..) => return Ok(found),
        (_, Some(ip), _) => {
            run.mark_inconclusive(format_args!("addr={ip} is not an address of {name}"))
        }
        (_, _, Some(IpAddr::V4(_))) => run.skip(format_args!("{name} has no IPv4 address")),
        (_, _, Some(IpAddr::V6(_))) => run.skip(format_args!("{name} has no IPv6 address")),
        _ => run.skip(format_args!("{name} has no IP address")),
    }
    .map(|()| None)
}

/// Tells whether the kernel may get RC QPs on `port`, and if not skips the run.
#[inline(never)]
pub(super) fn has_rc(job: &Job, port: Port<'_>) -> Result<bool> {
    let create = || {
        let request = CreateRequest::new(Object::Qp, ObjectAttrs::MIN);
        let parents = Parents::new(port, &request)?;
        parents.factory(request).try_one()
    };
    // Any other refusal is for the run itself to explain.
    if create() != Err(EOPNOTSUPP) {
        return Ok(true);
    }
    job.run.lock().skip(NO_RC)?;
    Ok(false)
}
