// SPDX-License-Identifier: GPL-2.0

//! The two sides of a pass agree on the path of their data QPs.
//!
//! The client sends its end, and the server answers with one that suits it. Between hosts both start
//! from the path of the control connection, for which rdma_cm has asked the routing tables or the
//! subnet manager.

use super::{
    error::PassError,
    model::{
        diagnosis::PathFailure,
        wire::{Message, PathEnd},
        Role,
    },
    pass::Pass,
    side::ConnectMode,
};
use crate::{
    cmd::support::about_port,
    ib::{
        cm::CmId,
        types::{
            path::{choose_pkey, match_gid, GidEntry, PortAddress},
            ConnParams,
        },
        AhAttr, Transport,
    },
    sys::{
        self,
        compat::{EADDRNOTAVAIL, EHOSTUNREACH},
    },
    util::text::{display, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The default ACK timeout within one host, about 0.5 s. It is what rdma_cm chooses on RoCE.
const DEFAULT_ACK_TIMEOUT: u8 = 17;

/// What each QP of a side is connected with.
pub(super) struct DataPath {
    pub(super) ah_attr: KBox<AhAttr>,
    pub(super) conn_params: ConnParams,
    /// The seed of the first PSNs, which is the same on both sides.
    pub(super) psn_seed: u64,
}

/// Exchanges the ends of the path with the peer, and resolves it.
#[inline(never)]
pub(super) fn agree(pass: &Pass<'_>) -> Result<KBox<DataPath>, PassError> {
    let control = control_path(pass)?;
    let [own, peer] = exchange_ends(pass, control.as_deref())?;
    check_ends(pass, &own.address, &peer.address)?;
    let ah_attr = resolve(pass, control, &own.address, &peer.address)?;

    let asked = pass.side.conn_params;
    let mtu = ah_attr.summary.mtu;
    if let Some(asked) = asked.mtu.filter(|&asked| asked > mtu) {
        return Err(PassError::inconclusive(format_args!(
            "mtu={asked} is more than the {mtu} that the path allows"
        )));
    }
    let max_reads = own.address.max_reads.min(peer.address.max_reads);
    let path = DataPath {
        ah_attr,
        conn_params: ConnParams {
            retry: own.retry,
            ack_timeout: Some(own.ack_timeout),
            max_reads: asked.max_reads.min(max_reads),
            ..asked
        },
        psn_seed: own.psn_seed,
    };
    Ok(KBox::new(path, GFP_KERNEL)?)
}

/// Returns the path of the control connection, if the peer is on another host.
pub(super) fn control_path(pass: &Pass<'_>) -> Result<Option<KBox<AhAttr>>, PassError> {
    let path = pass.channel.connection().map(CmId::path).transpose();
    path.map_err(PassError::failed_to(
        "get the path of the control connection",
    ))
}

/// Returns this side's end, and the peer's.
///
/// The steps have frames of their own, so that little is on the stack while the channel is polled.
fn exchange_ends(
    pass: &Pass<'_>,
    control: Option<&AhAttr>,
) -> Result<[KBox<PathEnd>; 2], PassError> {
    if pass.role == Role::Client {
        let own = client_end(pass, control)?;
        send(pass, &own);
        return Ok([own, wait(pass)?]);
    }
    let peer = wait(pass)?;
    let own = server_end(pass, control, &peer)?;
    send(pass, &own);
    Ok([own, peer])
}

#[inline(never)]
fn client_end(pass: &Pass<'_>, control: Option<&AhAttr>) -> Result<KBox<PathEnd>, PassError> {
    let conn_params = &pass.side.conn_params;
    let connection = pass.channel.connection();
    let of_control = || connection.map(|id| id.retry_policy(conn_params).ack_timeout);
    let ack_timeout = conn_params.ack_timeout.or_else(of_control);
    let end = PathEnd {
        address: client_address(pass, control)?,
        psn_seed: sys::random(),
        retry: conn_params.retry,
        ack_timeout: ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT),
    };
    Ok(KBox::new(end, GFP_KERNEL)?)
}

#[inline(never)]
fn server_end(
    pass: &Pass<'_>,
    control: Option<&AhAttr>,
    client: &PathEnd,
) -> Result<KBox<PathEnd>, PassError> {
    let address = server_address(pass, control, &client.address)?;
    Ok(KBox::new(PathEnd { address, ..*client }, GFP_KERNEL)?)
}

#[inline(never)]
fn send(pass: &Pass<'_>, end: &PathEnd) {
    pass.channel.send(&Message::Path(*end));
}

#[inline(never)]
fn wait(pass: &Pass<'_>) -> Result<KBox<PathEnd>, PassError> {
    let take = || pass.channel.peer_path.take();
    let end = pass.channel.wait_for("send its address", take)?;
    Ok(KBox::new(end, GFP_KERNEL)?)
}

/// Returns the address of this side's port, with the GID and the P_Key of these indices.
fn address(pass: &Pass<'_>, gid: Option<u8>, pkey: Option<u16>) -> Result<PortAddress, PassError> {
    pass.port
        .address(gid, pkey)
        .map_err(|problem| match problem.errno {
            EADDRNOTAVAIL => PassError::inconclusive(about_port(pass.port, problem)),
            error => PassError::failed_to("get the address of its port")(error),
        })
}

/// Returns the client's address. What its keys leave open is as on the control connection.
#[inline(never)]
pub(super) fn client_address(
    pass: &Pass<'_>,
    control: Option<&AhAttr>,
) -> Result<PortAddress, PassError> {
    let asked = &pass.side.conn_params;
    let gid = asked.gid.or_else(|| Some(control?.summary.gid?.index));
    let pkey = asked.pkey.or_else(|| Some(control?.summary.pkey?.index));
    let mut own = address(pass, gid, pkey)?;
    own.mtu = own.mtu.min(asked.mtu.unwrap_or(u16::MAX));
    // Two InfiniBand ports of one host can be on different subnets, which have the same LIDs.
    // A GRH keeps a stranger that has the peer's LID from taking the packets.
    own.needs_grh |= pass.side.is_local && !pass.side.is_loopback;
    Ok(own)
}

/// Returns the server's address. What its keys leave open is chosen to suit the client's.
#[inline(never)]
fn server_address(
    pass: &Pass<'_>,
    control: Option<&AhAttr>,
    client: &PortAddress,
) -> Result<PortAddress, PassError> {
    let asked = &pass.side.conn_params;
    let of_control = control.and_then(|path| path.summary.gid.zip(path.dgid()));
    let gid = match (asked.gid, client.gid, of_control) {
        (Some(index), ..) => Some(index),
        (_, Some(peer), Some((own, dgid))) if peer.gid == dgid && own.can_reach(&peer) => {
            Some(own.index)
        }
        (_, Some(peer), _) if client.needs_grh => {
            let own = match_gid(&pass.port.gids()?, &peer);
            Some(own.ok_or_else(|| no_matching_gid(pass, &peer))?.index)
        }
        _ => None,
    };
    let reaches_client = |&own: &_| client.pkey.is_some_and(|peer| peer.can_reach(own));
    let pkey = || choose_pkey(pass.port.pkeys().filter(reaches_client));
    address(pass, gid, asked.pkey.or_else(|| Some(pkey()?.index)))
}

fn show(entry: &GidEntry) -> impl fmt::Display + '_ {
    display(|f| write!(f, "{} ({})", entry.gid, entry.gid_type))
}

#[inline(never)]
fn no_matching_gid(pass: &Pass<'_>, peer: &GidEntry) -> PassError {
    let problem = display(|f| write!(f, "has no GID that can answer {}", show(peer)));
    let reason = Text::of(about_port(pass.port, problem));
    PassError::Unreachable(reason.unwrap_or_default(), PathFailure::Unresolved)
}

/// Fails if packets cannot pass between the two addresses, or a client must not have them sent there.
#[inline(never)]
fn check_ends(pass: &Pass<'_>, own: &PortAddress, peer: &PortAddress) -> Result<(), PassError> {
    let refuse = |reason: fmt::Arguments<'_>| Err(PassError::inconclusive(reason));
    let pkeys = own.pkey.zip(peer.pkey);
    if !pkeys.is_some_and(|(own, peer)| own.can_reach(peer)) {
        let [own, peer] = [own, peer].map(|end| end.pkey.map_or(0, |entry| entry.pkey));
        return refuse(format_args!(
            "the P_Keys {own:#06x} and {peer:#06x} are not of one partition with a full member"
        ));
    }
    let has_grh = own.needs_grh || peer.needs_grh;
    let Some((own, peer)) = own.gid.zip(peer.gid).filter(|_| has_grh) else {
        return Ok(());
    };
    if !own.can_reach(&peer) {
        let [own, peer] = [&own, &peer].map(show);
        return refuse(format_args!("the GID {own} cannot reach {peer}"));
    }
    let ip = peer.gid.to_canonical();
    match pass.side.mode {
        _ if pass.side.is_local => Ok(()),
        // The packets would go to other QPs of this host.
        _ if own.gid == peer.gid => refuse(format_args!("both hosts have the GID {}", own.gid)),
        ConnectMode::Passive(filter)
            if pass.port.transport() == Transport::Roce && !filter.allows(ip) =>
        {
            refuse(format_args!("the client's GID {ip} is not in allow="))
        }
        _ => Ok(()),
    }
}

/// Returns the address vector from `own` to `peer`.
#[inline(never)]
fn resolve(
    pass: &Pass<'_>,
    control: Option<KBox<AhAttr>>,
    own: &PortAddress,
    peer: &PortAddress,
) -> Result<KBox<AhAttr>, PassError> {
    // A neighbour can take seconds to answer, which is not the driver's doing.
    let resolved = pass.worker.outside_verbs(|| match control {
        Some(mut path) => path.set_ends(pass.port, own, peer).map(|()| path),
        None => {
            let path = AhAttr::between(pass.port, own, peer, pass.side.conn_params.tos)?;
            Ok(KBox::new(path, GFP_KERNEL)?)
        }
    });
    resolved.map_err(|error| match (error, own.gid.zip(peer.gid)) {
        (EHOSTUNREACH, Some((own, peer))) => pass.side.unreachable(
            format_args!(
                "could not resolve the next hop from {} to {}",
                own.gid.to_canonical(),
                peer.gid.to_canonical()
            ),
            Some(PathFailure::Unresolved),
        ),
        _ => PassError::failed_to("make an address vector")(error),
    })
}
