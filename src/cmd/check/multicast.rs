// SPDX-License-Identifier: GPL-2.0

//! The case `multicast`: joins through rdma_cm, and datagrams to a group that only this port is in.

use super::{
    contract::{layout, Opcode, Rule, Violation},
    keys::Check,
    loopback::{self, post, spec_of, Loopback, TrialError, TrialResult},
    trials::{Trials, SMALL},
};
use crate::{
    cmd::support,
    ib::{
        cm::{Endpoint, Group, Member},
        types::{QpState, QpType},
        Ah, AhAttr, Buffer, ConnectAttrs, Cq, Pd, Qp, QpSpec, Span, Transport, WorkRequest, QKEY,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP, PollMode, SECOND},
    util::text::display,
};
use core::net::Ipv4Addr;
use kernel::prelude::*;

/// How long a join may take. The core has given up on the subnet manager by then.
const JOIN_TIMEOUT: u64 = 30 * SECOND;
/// A group of local scope (RFC 2365). No datagram for it leaves a RoCE host, so hosts can share it.
/// rxe never takes the address of a group off its interface, so it is always the same one.
const ROCE_GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 114, 115);
/// The payload of a datagram, and the room for one.
pub(super) const PAYLOAD: Span = Span {
    offset: 0,
    bytes: 64,
};
pub(super) const ROOM: Span = Span {
    offset: 512,
    bytes: PAYLOAD.bytes + layout::GRH,
};

/// What the trials of a case share. Any thread may use it.
pub(super) struct Multicast<'a> {
    pub(super) endpoint: &'a Endpoint<'a>,
    pub(super) address: Ipv4Addr,
    pd: &'a Pd<'a>,
    path: &'a AhAttr,
    buffer: &'a Buffer<'a>,
}

/// Calls `table` until the ledgers have a verdict, if the port can join a group.
#[inline(never)]
pub(super) fn with_group(
    worker: &Worker<'_>,
    check: &Check,
    table: &dyn Fn(&Loopback<'_>, &Multicast<'_>, &mut Trials<'_>) -> Result,
) -> Result {
    let job = worker.job();
    let port = job.port()?;
    if port.transport() == Transport::Iwarp || !port.device().has_multicast() {
        return job.run.lock().skip("the device has no multicast");
    }
    let Some(endpoint) = support::endpoint(job, port, check.conn_params.addr, None)? else {
        return Ok(());
    };
    // On RoCE v2, rdma_cm joins no IPv6 group.
    if !endpoint.ip().is_ipv4() {
        return job.run.lock().skip("the port has no IPv4 address");
    }
    let is_roce = port.transport() == Transport::Roce;
    let address = if is_roce { ROCE_GROUP } else { random_group() };
    let mut member = Member::new(&endpoint)?;
    // On InfiniBand a join fails at once if IPoIB has not joined its own group.
    let is_granted =
        member.join(address, false).is_ok() && matches!(answer(worker, &member)?, Some(Ok(_)));
    if !is_granted && !is_roce {
        return job
            .run
            .lock()
            .skip("the subnet manager does not grant a join");
    }
    // On RoCE this member stays, so that the trials cause no IGMP reports.
    let _member = is_roce.then_some(member);
    let buffer = Buffer::new(port.device(), 1024, 1024)?;
    loopback::run(worker, check, &|loopback, trials| {
        let multicast = Multicast {
            endpoint: &endpoint,
            address,
            pd: &loopback.pd,
            path: loopback.connector.path().ok_or(EINVAL)?,
            buffer: &buffer,
        };
        table(loopback, &multicast, trials)
    })
}

/// Waits for the result of a join, unless no event comes.
#[inline(never)]
fn answer(worker: &Worker<'_>, member: &Member<'_>) -> Result<Option<Result<Group>>> {
    let is_answered = |_| Ok::<_, Error>(member.answer().is_some());
    worker.wait_until(JOIN_TIMEOUT, PollMode::Backoff, is_answered)?;
    Ok(member.answer())
}

/// Returns a group that no other host is likely to share, even with the same seed.
fn random_group() -> Ipv4Addr {
    let [third, fourth, ..] = sys::random().to_ne_bytes();
    Ipv4Addr::new(239, 255, third % 255, fourth)
}

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    with_group(worker, check, &|loopback, multicast, trials| {
        for (what, is_send_only) in [("joining a group", false), ("joining only to send", true)] {
            loopback.trial(trials, &what, &|| {
                let mut member = Member::new(multicast.endpoint)?;
                multicast.join(worker, &mut member, false)?;
                // One identifier leaves and joins again, and the other is destroyed as a member.
                let mut other = Member::new(multicast.endpoint)?;
                multicast.join(worker, &mut other, is_send_only)?;
                other.leave(multicast.address);
                multicast.join(worker, &mut other, is_send_only)?;
                member.leave(multicast.address);
                Ok(())
            })?;
        }
        for receivers in [1, 3] {
            let what = display(|f| write!(f, "a datagram to a group of {receivers} QPs"));
            loopback.trial(trials, &what, &|| deliver(loopback, multicast, receivers))?;
        }
        Ok(())
    })
}

impl<'a> Multicast<'a> {
    /// Starts a join.
    pub(super) fn start_join(&self, member: &mut Member<'_>, is_send_only: bool) -> TrialResult {
        match member.join(self.address, is_send_only) {
            Ok(()) => Ok(()),
            Err(ENOMEM) => Err(ENOMEM.into()),
            Err(error) => Err(Rule::VerbFailed("rdma_join_multicast", error).into()),
        }
    }

    /// Joins the group, and waits for the event.
    #[inline(never)]
    pub(super) fn join(
        &self,
        worker: &Worker<'_>,
        member: &mut Member<'_>,
        is_send_only: bool,
    ) -> TrialResult<KBox<Group>> {
        self.start_join(member, is_send_only)?;
        let has_subnet_manager = self.endpoint.port().transport() == Transport::InfiniBand;
        match answer(worker, member)? {
            Some(Ok(group)) => Ok(KBox::new(group, GFP_KERNEL)?),
            // That may lack such members, or refuse the group.
            Some(Err(_)) if has_subnet_manager && is_send_only => Err(EOPNOTSUPP.into()),
            Some(Err(error)) if has_subnet_manager => Err(error.into()),
            Some(Err(error)) => Err(Rule::VerbFailed("joining a group", error).into()),
            None => Err(Rule::MissingEvent("RDMA_CM_EVENT_MULTICAST_JOIN").into()),
        }
    }

    /// Returns an AH for `group`, or fails with `EOPNOTSUPP` if a datagram should not be sent.
    #[inline(never)]
    pub(super) fn ah(&self, member: &Member<'_>, group: &Group) -> Result<Ah<'a>> {
        let port = self.endpoint.port();
        // An Ethernet switch may flood an adapter's datagram to other hosts.
        let stays_local =
            port.transport() == Transport::InfiniBand || port.device().properties().uses_ip_stack;
        if !stays_local || member.pkey_index()? != self.path.pkey_index() {
            return Err(EOPNOTSUPP);
        }
        Ah::new(self.pd, &group.path(self.path))
    }

    /// Creates a UD QP in RTS.
    #[inline(never)]
    pub(super) fn qp<'b>(&'b self, cq: &'b Cq<'b>, ah: Option<&'b Ah<'b>>) -> Result<KBox<Qp<'b>>> {
        let spec = QpSpec {
            qp_type: QpType::Ud,
            buffer: Some(self.buffer),
            ah,
            ..QpSpec::new(self.endpoint.port(), self.pd, cq, SMALL)
        };
        let qp = KBox::new(Qp::new(&spec)?, GFP_KERNEL)?;
        qp.advance(QpState::Rts, &ConnectAttrs::to(&qp, Some(self.path)))?;
        Ok(qp)
    }
}

/// Returns a SEND to the group of the QP's AH.
pub(super) fn datagram(id: u64) -> WorkRequest<'static> {
    WorkRequest {
        remote_qpn: Group::QPN,
        remote_qkey: QKEY,
        ..WorkRequest::new(Opcode::Send, id, &PAYLOAD)
    }
}

/// Each attached QP gets a datagram once, and none after it has been detached.
#[inline(never)]
fn deliver(loopback: &Loopback<'_>, multicast: &Multicast<'_>, receivers: usize) -> TrialResult {
    let device = loopback.port.device();
    let mut member = Member::new(multicast.endpoint)?;
    let group = multicast.join(loopback.worker, &mut member, false)?;
    let ah = multicast.ah(&member, &group)?;
    let send_cq = Cq::new(device, 16)?;
    let sender = multicast.qp(&send_cq, Some(&ah))?;

    let mut cqs = KVec::new();
    let mut qps = KVec::new();
    let mut attachments = KVec::new();
    for _ in 0..receivers {
        cqs.push(Cq::new(device, 16)?, GFP_KERNEL)?;
    }
    for cq in &cqs {
        qps.push(multicast.qp(cq, None)?, GFP_KERNEL)?;
    }
    for qp in &qps {
        attachments.push(group.attach(qp).map_err(attach_error)?, GFP_KERNEL)?;
    }

    let receive = |id| WorkRequest::new(Opcode::Receive, id, &ROOM);
    let spec = spec_of(&receive(0));
    for qp in &qps {
        post(qp, &receive(0))?;
    }
    for round in 0..=receivers {
        loopback.execute(&sender, &send_cq, &datagram(0))?;
        let next = round as u64 + 1;
        for (cq, qp) in cqs.iter().zip(&qps).take(attachments.len()) {
            if loopback.succeed(cq, round as u64, &spec)?.bytes != ROOM.bytes {
                return Err(Violation::of(spec, Rule::WrongField("byte_len")).into());
            }
            post(qp, &receive(next))?;
        }
        // Every QP now has a receive, which only a stray datagram can complete.
        sys::sleep(2);
        for (index, cq) in cqs.iter().enumerate() {
            let waiting = next.min((receivers - index) as u64);
            if let Some(stray) = loopback.poll(cq, waiting, &spec)? {
                return Err(Violation::of(spec, Rule::CompletedEarly(stray.status)).into());
            }
        }
        attachments.pop();
    }
    loopback.worker.begin_teardown();
    Ok(())
}

/// Says what it means that `ib_attach_mcast` has failed with `error`.
pub(super) fn attach_error(error: Error) -> TrialError {
    match error {
        // An adapter has room for only so many groups.
        ENOMEM | EOPNOTSUPP => error.into(),
        _ => Rule::VerbFailed("ib_attach_mcast", error).into(),
    }
}
