// SPDX-License-Identifier: GPL-2.0

//! Two QPs of one port, on which the steps of a trial are executed.

mod arena;
mod regions;
mod requests;

pub(super) use arena::Arena;

use super::{
    connector::{Connector, Qps},
    contract::{DeviceProfile, End, EventCounts, PairSetup, Region, MAX_REQUESTS},
};
use crate::{
    ib::{
        cm::Listener,
        types::{QpCap, QpState, QpType, Quirk},
        Ah, AhAttr, ConnectAttrs, Cq, Pd, Port, Qp, QpSpec, Span, Srq, Transport, WcBatch, WrChain,
    },
    sys::compat::EOPNOTSUPP,
};
use kernel::prelude::*;
use regions::Regions;

/// The requests that each queue is asked to hold.
const DEPTH: u32 = 15;
/// The SGEs and the inline bytes to ask for, in order of preference.
const SIZES: [(u32, u32); 5] = [(32, 64), (32, 0), (16, 64), (4, 32), (2, 0)];

/// Makes the pairs of a case, and holds what they share.
pub(super) struct PairFactory<'a> {
    port: Port<'a>,
    /// The PD of the MRs, and another.
    pds: &'a [Pd<'a>; 2],
    arena: &'a Arena<'a>,
    /// How QPs are connected: by modifying them, or else through rdma_cm.
    path: Option<&'a AhAttr>,
    listener: Option<&'a Listener<'a>>,
    queues: QpCap,
    // These are allocated once, so that no trial's audit counts them.
    chain: KBox<WrChain>,
    spans: KVec<Span>,
    batch: KBox<WcBatch>,
}

/// The objects of one trial.
pub(super) struct Pair<'a> {
    // The QPs are dropped first, since a request that they still hold may point to an MR.
    // Both are boxed, since they are on the stack while they are made.
    qps: KBox<Qps<'a>>,
    regions: KBox<Regions<'a>>,
    cqs: &'a [Cq<'a>; 2],
    srq: Option<&'a Srq<'a>>,
    arena: &'a Arena<'a>,
    path: Option<&'a AhAttr>,
    chain: &'a mut WrChain,
    spans: &'a mut KVec<Span>,
    batch: &'a mut WcBatch,
    setup: PairSetup,
    profile: DeviceProfile,
}

/// Returns the most SGEs and inline bytes that the device grants to every type of QP in use.
fn largest_queues(port: Port<'_>, pd: &Pd<'_>, uses_ud: bool) -> Result<QpCap> {
    let advertised = port.device().largest().queues;
    let cq = Cq::new(port.device(), 1)?;
    let sized = |(sges, inline): (u32, u32)| QpCap {
        send_wr: DEPTH,
        recv_wr: DEPTH,
        send_sge: sges.min(advertised.send_sge),
        recv_sge: sges.min(advertised.recv_sge),
        inline,
        rdma_ctxs: 0,
    };
    let is_granted = |queues, qp_type| {
        let spec = QpSpec {
            qp_type,
            ..QpSpec::new(port, pd, &cq, queues)
        };
        // A type of QP that the device lacks sets no limit for the others.
        matches!(Qp::new(&spec), Ok(_) | Err(EOPNOTSUPP))
    };
    // A datagram's header takes the room of some SGEs.
    let found = SIZES.into_iter().map(sized).find(|&queues| {
        is_granted(queues, QpType::Rc) && (!uses_ud || is_granted(queues, QpType::Ud))
    });
    Ok(found.unwrap_or(sized((1, 0))))
}

/// Returns what the device of `port` can do, with QPs that were granted `queues`.
#[inline(never)]
fn profile(port: Port<'_>, path: Option<&AhAttr>, mtu: u16, queues: QpCap) -> DeviceProfile {
    let device = port.device();
    let iwarp = port.transport() == Transport::Iwarp;
    let driver = *device.properties();
    DeviceProfile {
        iwarp,
        queues,
        read_sge: device.max_read_sges(),
        mtu: match mtu {
            0 => path.map_or(1024, AhAttr::mtu_bytes),
            _ => mtu.into(),
        },
        regions: device.has_fast_registration(),
        is_process: false,
        has_window: false,
        atomics: !iwarp && device.has_atomics() && !driver.quirks.has(Quirk::NoKernelAtomics),
        resizes: device.resizes_srqs(),
        driver,
    }
}

impl<'a> PairFactory<'a> {
    pub(super) fn new(
        port: Port<'a>,
        pds: &'a [Pd<'a>; 2],
        arena: &'a Arena<'a>,
        connector: &'a Connector<'a>,
    ) -> Result<Self> {
        let path = connector.path();
        Ok(Self {
            port,
            pds,
            arena,
            path,
            listener: connector.listener(),
            queues: largest_queues(port, &pds[0], path.is_some())?,
            chain: WrChain::new()?,
            spans: KVec::with_capacity(WrChain::MAX_SGES, GFP_KERNEL)?,
            batch: WcBatch::new()?,
        })
    }

    /// Makes a pair, and destroys it after `body`. Fails with `EOPNOTSUPP` if the device has none.
    ///
    /// `check_stop` is called while a connection is waited for.
    pub(super) fn with_pair(
        &mut self,
        setup: PairSetup,
        check_stop: &dyn Fn() -> Result,
        body: &mut dyn FnMut(&mut Pair<'_>),
    ) -> Result {
        let needs_path = setup.qp_type != QpType::Rc
            || setup.no_remote_access
            || setup.retries != Default::default()
            || setup.first_psn != Default::default();
        let max_mtu = self.path.map_or(0, AhAttr::mtu_bytes);
        if needs_path && self.path.is_none() || u32::from(setup.mtu) > max_mtu {
            return Err(EOPNOTSUPP);
        }
        let cqs = self.create_cqs(setup)?;
        let srq_and_grant = setup
            .srq
            .then(|| self.create_srq(setup, &cqs))
            .transpose()?;
        let srq = srq_and_grant.as_deref().map(|(srq, _)| srq);
        let ud_path = self.path.filter(|_| setup.qp_type == QpType::Ud);
        let ah = ud_path
            .map(|path| Ah::new(&self.pds[0], path))
            .transpose()?;
        let specs = self.specs(setup, &cqs, srq, ah.as_ref())?;

        let (qps, mut granted) = match self.listener.filter(|_| !setup.unconnected) {
            Some(listener) => Qps::connect(&specs, listener, check_stop),
            None => Qps::create(&specs),
        }?;
        if let Some((_, srq_grant)) = srq_and_grant.as_deref() {
            granted.recv_wr = srq_grant.recv_wr;
            granted.recv_sge = srq_grant.recv_sge;
        }
        let mut pair = self.new_pair(setup, qps, &cqs, srq, &granted)?;
        if pair.path.is_some() && !setup.unconnected {
            pair.connect()?;
        }
        body(&mut pair);
        Ok(())
    }

    /// The result is boxed, since it would be on the stack during every verb.
    #[inline(never)]
    fn new_pair<'b>(
        &'b mut self,
        setup: PairSetup,
        qps: KBox<Qps<'b>>,
        cqs: &'b [Cq<'b>; 2],
        srq: Option<&'b Srq<'b>>,
        granted: &QpCap,
    ) -> Result<KBox<Pair<'b>>> {
        let pair = Pair {
            qps,
            regions: Regions::new(&self.pds[0], &cqs[End::A as usize], self.arena)?,
            cqs,
            srq,
            arena: self.arena,
            path: self.path,
            chain: &mut self.chain,
            spans: &mut self.spans,
            batch: &mut self.batch,
            setup,
            profile: profile(self.port, self.path, setup.mtu, *granted),
        };
        Ok(KBox::new(pair, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn create_cqs(&self, setup: PairSetup) -> Result<KBox<[Cq<'a>; 2]>> {
        // Only an RC QP can be drained, as one on a pooled CQ must be.
        if setup.cq.is_pooled() && setup.qp_type != QpType::Rc {
            return Err(EOPNOTSUPP);
        }
        let entries = 2 * MAX_REQUESTS as u16;
        let create = || Cq::of_kind(self.port.device(), setup.cq, entries, setup.vector);
        Ok(KBox::new([create()?, create()?], GFP_KERNEL)?)
    }

    /// Creates the SRQ of end B, and returns it with the sizes that it was granted.
    #[inline(never)]
    fn create_srq<'b>(
        &self,
        setup: PairSetup,
        cqs: &'b [Cq<'b>; 2],
    ) -> Result<KBox<(Srq<'b>, QpCap)>>
    where
        'a: 'b,
    {
        let max_sges = self.port.device().largest_srq().recv_sge;
        let sges = self.queues.recv_sge.min(max_sges);
        let pd = self.pds_of(setup)[End::B as usize];
        let cq = &cqs[End::B as usize];
        let srq_and_grant = Srq::for_cq(pd, DEPTH, sges, &self.arena.buffer, cq)?;
        Ok(KBox::new(srq_and_grant, GFP_KERNEL)?)
    }

    /// Describes the QP of each end. The result is boxed, since it outlives every verb of a trial.
    #[inline(never)]
    fn specs<'b>(
        &self,
        setup: PairSetup,
        cqs: &'b [Cq<'b>; 2],
        srq: Option<&'b Srq<'b>>,
        ah: Option<&'b Ah<'b>>,
    ) -> Result<KBox<[QpSpec<'b>; 2]>>
    where
        'a: 'b,
    {
        let pds = self.pds_of(setup);
        let specs = [End::A, End::B].map(|end| QpSpec {
            qp_type: setup.qp_type,
            signal_all: setup.signal_all,
            srq: srq.filter(|_| end == End::B),
            buffer: Some(&self.arena.buffer),
            ah,
            ..QpSpec::new(
                self.port,
                pds[end as usize],
                &cqs[end as usize],
                self.queues,
            )
        });
        Ok(KBox::new(specs, GFP_KERNEL)?)
    }

    /// Returns the PD of each end.
    fn pds_of(&self, setup: PairSetup) -> [&'a Pd<'a>; 2] {
        [&self.pds[0], &self.pds[usize::from(setup.other_pd)]]
    }
}

impl Pair<'_> {
    /// Takes both QPs to RTS, connected to each other.
    #[inline(never)]
    fn connect(&self) -> Result {
        for end in [End::B, End::A] {
            let attrs = self.connect_attrs(end, 0)?;
            self.qps.get(end)?.advance(QpState::Rts, &attrs)?;
        }
        Ok(())
    }

    /// Returns what the device and these QPs can do.
    pub(super) fn profile(&self) -> DeviceProfile {
        self.profile
    }

    pub(super) fn arena(&self) -> &Arena<'_> {
        self.arena
    }

    pub(super) fn cq(&self, end: End) -> &Cq<'_> {
        &self.cqs[end as usize]
    }

    pub(super) fn srq(&self) -> Result<&Srq<'_>> {
        self.srq.ok_or(EINVAL)
    }

    fn connect_attrs(&self, end: End, epoch: u32) -> Result<ConnectAttrs<'_>> {
        let peer = if end == End::A { End::B } else { End::A };
        Ok(ConnectAttrs {
            // Packets of an earlier connection must not fit a later one.
            psn: self.setup.first_psn.value().wrapping_add(epoch << 16),
            mtu: (self.setup.mtu > 0).then_some(self.setup.mtu),
            params: self.setup.retries.conn_params(),
            remote_access: !self.setup.no_remote_access || end == End::A,
            ..ConnectAttrs::to(self.qps.get(peer)?, self.path)
        })
    }

    /// Moves a QP from one state to another. `epoch` counts the connections that it has had.
    pub(super) fn modify(&self, end: End, from: QpState, to: QpState, epoch: u32) -> Result {
        let attrs = self.connect_attrs(end, epoch)?;
        self.qps.get(end)?.modify(from, to, &attrs)
    }

    /// Asks the driver for the state of a QP.
    pub(super) fn state(&self, end: End) -> Result<QpState> {
        self.qps.get(end)?.query().map(|queried| queried.state)
    }

    /// Calls `ib_drain_qp`.
    pub(super) fn drain_qp(&self, end: End) -> Result {
        self.qps.get(end)?.drain()
    }

    /// Deregisters an MR. Fails with `EBUSY` if a registration has not completed.
    pub(super) fn free(&mut self, region: Region) -> Result {
        self.regions.free(region)
    }

    /// Returns how many of each event have come.
    pub(super) fn event_counts(&self) -> EventCounts {
        let events = |end| self.qps.get(end).map(Qp::events);
        let limit = self.srq.map_or(0, |srq| srq.events().srq_limit_reached());
        EventCounts {
            completions: self.cqs.each_ref().map(|cq| cq.events().completions()),
            overruns: self.cqs.iter().map(|cq| u64::from(cq.overruns())).sum(),
            drained: events(End::A).map_or(0, |events| events.sq_drained().into()),
            last_wqe: events(End::B).map_or(0, |events| events.last_wqe_reached().into()),
            limit: limit.into(),
        }
    }
}
