// SPDX-License-Identifier: GPL-2.0

//! What a traffic run demands of each local device, and its admission.

use super::{
    keys::Exchange,
    model::{params::TestParams, Role},
};
use crate::{
    cmd::admission::{Admission, Cost, Count, Demand, Policy},
    ib::{
        types::{CreateRequest, Field, Object, ObjectAttrs, CONNECTION_END_BYTES},
        Port,
    },
    ledger,
    util::error::{error, DetailedError},
};
use kernel::prelude::*;

/// The devices of this host that a run uses.
pub(super) struct LocalDevices<'a> {
    port: Port<'a>,
    pub(super) own: KBox<Admission>,
    /// How many of the two sides are on the run's own device.
    own_sides: u64,
    /// The other device, if the server is on one.
    peer: Option<(Port<'a>, KBox<Admission>)>,
}

impl<'a> LocalDevices<'a> {
    #[inline(never)]
    pub(super) fn new(port: Port<'a>, other: Option<Port<'a>>, policy: Policy) -> Result<Self> {
        let admission = |port| KBox::new(Admission::new(port, policy), GFP_KERNEL);
        let is_own = |other: &Port<'_>| other.device().as_ptr() == port.device().as_ptr();
        let peer = match other.filter(|other| !is_own(other)) {
            Some(other) => Some((other, admission(other)?)),
            None => None,
        };
        Ok(Self {
            port,
            own: admission(port)?,
            own_sides: 1 + u64::from(other.as_ref().is_some_and(is_own)),
            peer,
        })
    }

    /// Fills in the default numbers of QPs and CQs, admits `exchange`, and returns its demand.
    ///
    /// `cost` is that of a QP of the run's own device.
    pub(super) fn admit(
        &self,
        exchange: &mut Exchange,
        cost: Cost,
    ) -> Result<Demand, DetailedError> {
        loop {
            match &mut exchange.params {
                TestParams::Pingpong(params) if exchange.open_cqs => {
                    let max_cqe = self.admissions().map(|side| side.caps.safe_cqe()).min();
                    params.cqs = params.fewest_cqs(max_cqe.unwrap_or(0));
                }
                _ => (),
            }
            let result = self.check(&exchange.params, cost);
            let qps = demand(&exchange.params, self.port, self.own_sides).request;
            let free = self.admissions().map(|side| side.free(&qps)).min();
            let share = free.unwrap_or(0) / 2 / self.own_sides.max(1);
            // Whatever is allowed, the default leaves other consumers half of each device.
            let is_too_many = u64::from(exchange.params.qps()) >= share || result.is_err();
            match &mut exchange.params {
                TestParams::Pingpong(params)
                    if exchange.open_qps && is_too_many && params.qps > 1 =>
                {
                    params.qps -= params.qps.div_ceil(16);
                    params.cqs = params.cqs.min(params.qps);
                }
                // The default depths are for one QP, and many may not fit in a CQ or the budget.
                TestParams::Bw(params)
                    if exchange.open_depths && result.is_err() && params.qps > 1 =>
                {
                    if !params.halve_depths() {
                        return result;
                    }
                }
                _ => return result,
            }
        }
    }

    fn admissions(&self) -> impl Iterator<Item = &Admission> {
        let peer = self.peer.iter().map(|(_, admission)| &**admission);
        Iterator::chain([&*self.own].into_iter(), peer)
    }

    fn check(&self, params: &TestParams, cost: Cost) -> Result<Demand, DetailedError> {
        let mut own = demand(params, self.port, self.own_sides);
        check_side(params, self.port, Role::Client, &self.own)?;
        if self.own_sides > 1 {
            check_side(params, self.port, Role::Server, &self.own)?;
        }
        if let Some((port, admission)) = &self.peer {
            check_side(params, *port, Role::Server, admission)?;
            admission.admit(&demand(params, *port, 1), Cost::Pending)?;
            // The sides share one budget, and only the run's own device is sampled.
            own.bytes_per_run += params.estimate();
        }
        self.own.admit(&own, cost).map(|_| own)
    }
}

/// Returns what `sides` sides on `port` make the kernel allocate.
pub(super) fn demand(params: &TestParams, port: Port<'_>, sides: u64) -> Demand {
    let request = CreateRequest::new(Object::Qp, params.largest_attrs());
    let srq_bytes = srq(params).map_or(0, |srq| srq.attrs.estimate(Object::Srq));
    // The QP and the CQ of the control connection are small, and are counted with the buffers.
    Demand {
        request,
        count: Count::Exactly(u64::from(params.qps()) * sides),
        cqs: u64::from(params.cqs()) * sides,
        bytes_per_object: CONNECTION_END_BYTES
            + ledger::overhead(port, Object::Conn) / sides.max(1),
        bytes_per_run: (params.buffer_bytes() + srq_bytes) * sides,
    }
}

/// Returns the SRQ of a side, if it has one.
fn srq(params: &TestParams) -> Option<CreateRequest> {
    match params {
        TestParams::Pingpong(pingpong) if pingpong.srq => Some(CreateRequest::new(
            Object::Srq,
            ObjectAttrs::MIN.with(Field::RecvWr, pingpong.qps),
        )),
        _ => None,
    }
}

/// Checks what [`demand`] leaves out: the advertised sizes, the SRQ, a global rkey, and a CQ that
/// can overrun.
pub(super) fn check_side(
    params: &TestParams,
    port: Port<'_>,
    role: Role,
    admission: &Admission,
) -> Result<(), DetailedError> {
    check_limits(params, port)?;
    let device = port.device();
    if params.exposes_memory(role) && !device.has_fast_registration() && !admission.policy.force {
        let name = device.name();
        return Err(error!(
            EPERM,
            "RDMA to {name} needs a global rkey, which exposes all memory; add force=1 to allow it"
        ));
    }
    if let Some(srq) = srq(params) {
        admission.admit(&Demand::new(srq, Count::Exactly(1)), Cost::Estimated)?;
    }
    match params {
        TestParams::Bw(bw) if bw.cqe < bw.safe_cqe() => {
            let cqe = bw.cqe;
            let safe = bw.safe_cqe();
            admission.allow(format_args!(
                "cqe={cqe} can overrun where cqe={safe} cannot"
            ))
        }
        _ => Ok(()),
    }
}

/// Refuses sizes above those that the device advertises.
fn check_limits(params: &TestParams, port: Port<'_>) -> Result<(), DetailedError> {
    let device = port.device();
    let attrs = params.attrs(1);
    let largest = device.largest();
    let name = device.name();
    let srq = srq(params).map_or(0, |srq| srq.get(Field::RecvWr));
    let asked = attrs.queues;
    let max = largest.queues;
    let limits = [
        ("entries in a CQ", attrs.cqe, largest.cqe),
        ("sends on a QP", asked.send_wr, max.send_wr),
        ("receives on a QP", asked.recv_wr, max.recv_wr),
        ("receives on an SRQ", srq, device.largest_srq().recv_wr),
    ];
    // A limit of 0 means that the device lacks the object. The run is skipped when it creates one.
    match limits
        .iter()
        .find(|(_, asked, max)| asked > max && *max > 0)
    {
        Some((what, asked, max)) => Err(error!(
            EINVAL,
            "this needs {asked} {what}, and {name} allows {max}"
        )),
        None => Ok(()),
    }
}
