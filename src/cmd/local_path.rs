// SPDX-License-Identifier: GPL-2.0

//! Chooses how a run connects QPs, and the address from which a port sends within this host.

use super::support;
use crate::{
    ib::{
        types::{
            path::{choose_gid, PortAddress},
            ConnParams,
        },
        Port, Transport,
    },
    run::Job,
    sys::{compat::EADDRNOTAVAIL, LocalAddress},
    util::error::{error, DetailedError},
};
use core::net::IpAddr;
use kernel::prelude::*;

/// The address of a port, and the IP address that its GID was chosen by.
pub(super) struct LocalEnd {
    pub(super) address: PortAddress,
    pub(super) ip: Option<IpAddr>,
}

/// Refuses keys that choose a path, if `port` has no such choice.
#[inline(never)]
pub(super) fn check_keys(port: Port<'_>, conn_params: &ConnParams) -> Result<(), DetailedError> {
    if port.transport() == Transport::Iwarp && conn_params.chooses_path() {
        let name = port.device().name();
        return Err(error!(
            EINVAL,
            "gid=, pkey= and mtu= are for InfiniBand and RoCE, and {name} is iWARP"
        ));
    }
    Ok(())
}

/// Tells whether QPs within this host are connected through rdma_cm.
pub(super) fn uses_cm(port: Port<'_>, conn_params: &ConnParams) -> bool {
    let asks_subnet_manager = conn_params.addr.is_some() || conn_params.tos != 0;
    match port.transport() {
        Transport::Iwarp => true,
        // Only a path record says what an IPoIB address or a type of service means for a path.
        Transport::InfiniBand if asks_subnet_manager && !conn_params.chooses_path() => true,
        _ => conn_params.rdma_cm,
    }
}

/// Returns the address from which `port` sends to itself, or to another port if not `is_loopback`.
///
/// Fails with `EADDRNOTAVAIL` if packets would not arrive. The message then completes a sentence
/// about the port.
#[inline(never)]
pub(super) fn choose(
    job: &Job,
    port: Port<'_>,
    conn_params: &ConnParams,
    is_loopback: bool,
) -> Result<LocalEnd, DetailedError> {
    // Without an IP address, RoCE uses the default GID.
    let endpoint = match (port.transport(), conn_params.gid) {
        (Transport::Roce, None) => job.endpoint(port, conn_params.addr, None)?,
        _ => None,
    };
    let ip = endpoint.map(|endpoint| endpoint.ip());
    let gid = match ip {
        Some(_) => {
            let entry = choose_gid(&port.gids()?, ip);
            let entry = entry.ok_or_else(|| error!(EADDRNOTAVAIL, "has no usable GID"))?;
            Some(entry.index)
        }
        None => conn_params.gid,
    };
    let address = port.address(gid, conn_params.pkey)?;
    if is_loopback {
        check_membership(&address, conn_params)?;
    }
    if ip.is_none() && port.device().properties().uses_ip_stack {
        check_route(job, port, &address, conn_params)?;
    }
    Ok(LocalEnd { address, ip })
}

#[inline(never)]
fn check_membership(address: &PortAddress, conn_params: &ConnParams) -> Result<(), DetailedError> {
    match conn_params.pkey {
        _ if address.pkey.is_some_and(|entry| entry.is_full_member()) => Ok(()),
        Some(index) => Err(error!(
            EADDRNOTAVAIL,
            "is a limited member with pkey={index}, so it cannot send to itself"
        )),
        None => Err(error!(
            EADDRNOTAVAIL,
            "is a full member of no partition, so it cannot send to itself"
        )),
    }
}

#[inline(never)]
fn check_route(
    job: &Job,
    port: Port<'_>,
    address: &PortAddress,
    conn_params: &ConnParams,
) -> Result<(), DetailedError> {
    let Some(ip) = address.gid.map(|entry| entry.gid.to_canonical()) else {
        return Ok(());
    };
    let interface = port.interface(&job.net).unwrap_or(0);
    match conn_params.gid {
        _ if job.monitor_route(LocalAddress { ip, interface }, ip)? => Ok(()),
        Some(index) => Err(error!(
            EADDRNOTAVAIL,
            "has no route to its GID {ip}, of index {index}"
        )),
        None => Err(error!(
            EADDRNOTAVAIL,
            "has no IP address, and no route to its default GID {ip}"
        )),
    }
}

/// Like [`choose`], but records why the port cannot send. The run is skipped, unless it is a key
/// that asks for what the port does not have.
#[inline(never)]
pub(super) fn find(
    job: &Job,
    port: Port<'_>,
    conn_params: &ConnParams,
    is_loopback: bool,
) -> Result<Option<KBox<LocalEnd>>> {
    let is_usable = match conn_params.addr {
        Some(ip) => support::endpoint(job, port, Some(ip), None)?.is_some(),
        None => support::is_active(job, port)?,
    };
    if !is_usable {
        return Ok(None);
    }
    match choose(job, port, conn_params, is_loopback) {
        Ok(end) => Ok(Some(KBox::new(end, GFP_KERNEL)?)),
        Err(problem) => record_problem(job, port, conn_params, &problem).map(|()| None),
    }
}

#[inline(never)]
fn record_problem(
    job: &Job,
    port: Port<'_>,
    conn_params: &ConnParams,
    problem: &DetailedError,
) -> Result {
    if problem.errno != EADDRNOTAVAIL {
        return Err(problem.errno);
    }
    let reason = support::about_port(port, problem);
    if conn_params.chooses_path() {
        job.run.lock().mark_inconclusive(reason)
    } else {
        job.run.lock().skip(reason)
    }
}
