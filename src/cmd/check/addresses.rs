// SPDX-License-Identifier: GPL-2.0

//! The case `addresses`: binds to each IP address of the host, and connects on those of the port.

use super::{
    keys::Check,
    trials::{self, Trials, VerbResult},
};
use crate::{
    ib::{
        cm::{Endpoint, Listener},
        types::Expect,
        Link, Port, Transport,
    },
    run::Worker,
    sys::{
        compat::{EADDRNOTAVAIL, EOPNOTSUPP},
        LocalAddress, Net,
    },
    util::text::text,
};
use core::net::IpAddr;
use kernel::prelude::*;

/// The most addresses that are tried. A host of containers can have thousands.
const MAX_ADDRESSES: usize = 64;

/// Returns whether rdma_cm must bind `address` to a port, must not bind it to `port`, or may.
#[inline(never)]
fn expectation(port: Port<'_>, net: &Net, address: LocalAddress) -> Result<Expect> {
    // Only a link-local address says which interface is meant, if several have it.
    let is_scoped = matches!(address.ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let all = net.addresses()?;
    let is_same = |other: &&LocalAddress| {
        other.ip == address.ip && (!is_scoped || other.interface == address.interface)
    };
    if all.iter().filter(is_same).count() != 1 || !net.is_usable(address) {
        return Ok(Expect::Either);
    }
    Ok(match port.link_to(net, address.interface) {
        // A RoCE port serves what its GID table has room for.
        Link::Own | Link::Vlan
            if port.transport() == Transport::Roce && !port.has_gid(address.ip)? =>
        {
            Expect::Either
        }
        Link::Own | Link::Vlan => Expect::Grant,
        Link::Stacked => Expect::Either,
        Link::Unrelated => Expect::Refuse,
    })
}

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    let port = job.port()?;
    // The port's own addresses come first. rdma_cm binds a loopback address to no port at all.
    let mut addresses = KVec::new();
    let all = job.net.addresses()?;
    for is_unrelated in [false, true] {
        for &address in all.iter().filter(|address| !address.ip.is_loopback()) {
            if is_unrelated == (port.link_to(&job.net, address.interface) == Link::Unrelated) {
                addresses.push(address, GFP_KERNEL)?;
            }
        }
    }
    if addresses.is_empty() {
        return job.run.lock().skip("the host has no IP address");
    }
    if addresses.len() > MAX_ADDRESSES {
        let note = text!(
            "only {MAX_ADDRESSES} of {} addresses were tried",
            addresses.len()
        )?;
        job.run.lock().note(note)?;
    }
    trials::run(worker, check, &|trials| {
        let mut tried = addresses.iter().take(MAX_ADDRESSES);
        tried.try_for_each(|&address| {
            let endpoint = Endpoint::at(port, &job.net, address);
            bind(trials, &endpoint)?;
            connect(trials, &endpoint)
        })
    })
}

#[inline(never)]
fn bind(trials: &mut Trials<'_>, endpoint: &Endpoint<'_>) -> Result {
    let (port, net) = (trials.port, &trials.worker.job().net);
    let address = endpoint.address();
    let what = text!(
        "binding to {} of interface {}",
        address.ip,
        address.interface
    )?;
    trials.attempt(Expect::Either, what, || {
        let expect = expectation(port, net, address)?;
        let bound = endpoint.try_bind()?;
        // The address may have come or gone meanwhile.
        if expect != expectation(port, net, address)? {
            return Ok(bound.into());
        }
        Ok(match (expect, bound) {
            (_, Err(ENOMEM)) => return Err(ENOMEM),
            // Another device on the same interface may take the address.
            (Expect::Grant, Err(_)) => VerbResult::Wrong(
                "own-address-refused",
                "it failed, although that is the port's interface or a VLAN on it",
            ),
            (Expect::Refuse, Ok(true)) => VerbResult::Wrong(
                "foreign-address-bound",
                "rdma_cm chose this port, which has nothing to do with that interface",
            ),
            _ => bound.into(),
        })
    })
}

#[inline(never)]
fn connect(trials: &mut Trials<'_>, endpoint: &Endpoint<'_>) -> Result {
    let Trials {
        worker,
        check,
        port,
        spec,
        ..
    } = *trials;
    let address = endpoint.address();
    let what = text!(
        "connecting on {} of interface {}",
        address.ip,
        address.interface
    )?;
    let is_served = || {
        let is_own = expectation(port, &worker.job().net, address)? == Expect::Grant;
        Ok::<_, Error>(is_own && endpoint.try_bind()? == Ok(true))
    };
    trials.attempt(Expect::Grant, what, || {
        if !is_served()? {
            return Err(EOPNOTSUPP);
        }
        let listener = KBox::new(Listener::new(*endpoint, check.conn_params)?, GFP_KERNEL)?;
        match listener.connect_pair(&spec, &spec, &|| worker.check_stop()) {
            Ok(_) => Ok(VerbResult::Granted),
            // These say that the address did not resolve to the port.
            Err(error @ (EADDRNOTAVAIL | ENODEV)) if is_served()? => Ok(VerbResult::Refused(error)),
            // A route or a packet filter can be the cause of any other error.
            Err(error) => Err(error),
        }
    })
}
