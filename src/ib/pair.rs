// SPDX-License-Identifier: GPL-2.0

//! Two QPs of one port, on which the steps of a trial are taken.

pub(crate) mod arena;
mod regions;
mod requests;

pub(crate) use arena::Arena;

use super::{
    cm::Listener,
    types::{QpCap, QpState, QpType},
    Ah, AhAttr, Batch, ConnectAttrs, Cq, Device, Events, Pd, Port, Qp, QpSpec, QpView, Srq,
    Transport,
};
use crate::{
    cmd::check::contract::{End, EventCounts, Profile, Region, Setup, MAX_REQUESTS},
    sys::{
        c,
        compat::{unsigned, EOPNOTSUPP},
    },
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;
use regions::Regions;
use requests::Scratch;

/// The requests that each queue is asked to hold.
const DEPTH: u32 = 15;
/// The most entries that a request is asked to hold.
const WIDTH: u32 = 32;
/// The first packet number. The third packet wraps around.
const FIRST_PSN: u32 = 0xff_fffe;

/// What all pairs of a case share.
pub(crate) struct Site<'a> {
    port: Port<'a>,
    /// The PD of the MRs, and another.
    pds: &'a [Pd<'a>; 2],
    arena: &'a Arena<'a>,
    /// How QPs are connected, by modifying them or else through rdma_cm.
    path: Option<&'a AhAttr>,
    listener: Option<&'a Listener<'a>>,
    queues: QpCap,
    scratch: KBox<Scratch>,
    batch: KBox<Batch>,
}

/// The objects of one trial.
pub(crate) struct Pair<'a, 'b> {
    qps: [QpView<'a>; 2],
    cqs: [&'a Cq<'a>; 2],
    pds: [&'a Pd<'a>; 2],
    events: [&'a Events; 3],
    srq: Option<&'a Srq<'a>>,
    ah: Option<&'a Ah<'a>>,
    arena: &'a Arena<'a>,
    regions: &'a Regions<'b>,
    path: Option<&'a AhAttr>,
    scratch: Option<&'a mut Scratch>,
    batch: &'a mut Batch,
    setup: Setup,
    profile: Profile,
}

impl<'a> Site<'a> {
    /// Finds the widest QPs that the device grants. iWARP needs a listener, and the others a path.
    pub(crate) fn new(
        port: Port<'a>,
        pds: &'a [Pd<'a>; 2],
        arena: &'a Arena<'a>,
        path: Option<&'a AhAttr>,
        listener: Option<&'a Listener<'a>>,
    ) -> Result<Self> {
        let (device, largest) = (port.device(), port.device().largest().queues);
        let cq = &Cq::new(device, 1)?;
        let sized = |(width, inline): (u32, u32)| QpCap {
            send_wr: DEPTH,
            recv_wr: DEPTH,
            send_sge: width.min(largest.send_sge),
            recv_sge: width.min(largest.recv_sge),
            inline,
            rdma_ctxs: 0,
        };
        let is_granted = |&queues: &QpCap| {
            let spec = QpSpec::new(port, &pds[0], cq, queues);
            // A type of QP that the device lacks sets no limit for the others.
            let is_granted = |qp_type| {
                matches!(
                    Qp::new(&QpSpec { qp_type, ..spec }),
                    Ok(_) | Err(EOPNOTSUPP)
                )
            };
            // A datagram's header takes the room of some entries.
            is_granted(QpType::Rc) && (path.is_none() || is_granted(QpType::Ud))
        };
        let mut choices = [(WIDTH, 64), (WIDTH, 0), (WIDTH / 2, 64), (4, 32), (2, 0)]
            .map(sized)
            .into_iter();
        Ok(Self {
            queues: choices.find(is_granted).unwrap_or(sized((1, 0))),
            port,
            pds,
            arena,
            path,
            listener,
            scratch: Scratch::boxed()?,
            batch: Batch::boxed()?,
        })
    }

    fn profile(&self, queues: QpCap) -> Profile {
        let (device, iwarp) = (
            self.port.device(),
            self.port.transport() == Transport::Iwarp,
        );
        let attrs = device.attrs();
        let has = |flag: c::ib_device_cap_flags| attrs.device_cap_flags & flag as u64 != 0;
        let reads = device.reads().1 > 0;
        let driver = *device.properties();
        Profile {
            iwarp,
            queues,
            read_sge: u32::from(reads) * unsigned(attrs.max_sge_rd).max(1),
            mtu: self
                .path
                .map_or(1024, |it| 128 << it.mtu.min(c::IB_MTU_4096)),
            regions: has(c::IB_DEVICE_MEM_MGT_EXTENSIONS) && device.ops().alloc_mr.is_some(),
            atomics: !iwarp
                && attrs.atomic_cap != c::IB_ATOMIC_NONE
                && !driver.quirks.has(super::types::Quirk::NoKernelAtomics),
            resizes: has(c::IB_DEVICE_SRQ_RESIZE),
            driver,
        }
    }

    /// Makes a pair, and destroys it after `body`. Fails with `EOPNOTSUPP` if there are none such.
    ///
    /// `check_stop` is called while a connection is waited for.
    pub(crate) fn with_pair(
        &mut self,
        setup: Setup,
        check_stop: &dyn Fn() -> Result,
        body: &mut dyn FnMut(&mut Pair<'_, '_>),
    ) -> Result {
        let (port, device) = (self.port, self.port.device());
        let needs_path =
            setup.qp_type != QpType::Rc || setup.shut || setup.retries != Default::default();
        if needs_path && self.path.is_none() {
            return Err(EOPNOTSUPP);
        }
        // Each of these outlives the QPs, whose requests refer to it.
        let pds = [&self.pds[0], &self.pds[usize::from(setup.stranger)]];
        let events = Counters::new(device)?;
        let regions = Regions::new(pds[0], self.arena);
        let new_cq = || Cq::counted(device, 2 * MAX_REQUESTS as u32, None);
        let cqs = [new_cq()?, new_cq()?];
        let width = self.queues.recv_sge.min(device.largest_srq().recv_sge);
        let srq = setup
            .srq
            .then(|| Srq::create(pds[1], (DEPTH, width), 0, Some(&events.each[2])))
            .transpose()?;
        let path = self.path.filter(|_| setup.qp_type == QpType::Ud);
        let ah = path.map(|path| Ah::new(pds[0], path)).transpose()?;
        let specs = [End::A, End::B].map(|end| QpSpec {
            qp_type: setup.qp_type,
            signal_all: setup.signal_all,
            srq: srq.as_ref().filter(|_| end == End::B).map(|(srq, _)| srq),
            ..QpSpec::new(port, pds[end as usize], &cqs[end as usize], self.queues)
        });

        let (connection, a, b);
        let (qps, [on_a, on_b], mut queues) = match self.listener.filter(|_| !setup.unconnected) {
            Some(listener) => {
                let listener: &Listener<'_> = listener;
                connection = listener.connect_pair(&specs[0], &specs[1], check_stop)?;
                let ends = [&connection.client, &connection.server];
                let qps = [ends[0].view()?, ends[1].view()?];
                (qps, ends.map(|it| it.qp_events()), qps[0].query()?.queues)
            }
            None => {
                (a, b) = (
                    Qp::counted(&specs[0], &events.each[0])?,
                    Qp::counted(&specs[1], &events.each[1])?,
                );
                (
                    [a.0.view(), b.0.view()],
                    [&events.each[0], &events.each[1]],
                    a.1,
                )
            }
        };
        if let Some((_, granted)) = &srq {
            (queues.recv_wr, queues.recv_sge) = (granted.recv_wr, granted.recv_sge);
        }
        let mut pair = Pair {
            profile: self.profile(queues),
            qps,
            cqs: [&cqs[0], &cqs[1]],
            pds,
            events: [on_a, on_b, &events.each[2]],
            srq: srq.as_ref().map(|(srq, _)| srq),
            ah: ah.as_ref(),
            arena: self.arena,
            regions: &regions,
            path: self.path,
            scratch: Some(&mut self.scratch),
            batch: &mut self.batch,
            setup,
        };
        if self.path.is_some() && !setup.unconnected {
            for end in [End::B, End::A] {
                pair.qp(end).walk(
                    QpState::Reset,
                    &[QpState::Init, QpState::Rtr, QpState::Rts],
                    &pair.wiring(end, 0),
                )?;
            }
        }
        body(&mut pair);
        Ok(())
    }
}

/// The events of both QPs and of the SRQ.
struct Counters<'a> {
    each: ManuallyDrop<KBox<[Events; 3]>>,
    device: &'a Device,
}

impl<'a> Counters<'a> {
    #[inline(never)]
    fn new(device: &'a Device) -> Result<Self> {
        let each = ManuallyDrop::new(KBox::new(Default::default(), GFP_KERNEL)?);
        Ok(Self { each, device })
    }
}

impl Drop for Counters<'_> {
    fn drop(&mut self) {
        // An object that could not be destroyed may still raise events.
        if self.device.failed_destroys().is_none() {
            // SAFETY: This is the last use.
            unsafe { ManuallyDrop::drop(&mut self.each) }
        }
    }
}

impl Pair<'_, '_> {
    /// Returns what the device and these QPs can do.
    pub(crate) fn profile(&self) -> Profile {
        self.profile
    }

    /// Returns the memory.
    pub(crate) fn arena(&self) -> &Arena<'_> {
        self.arena
    }

    /// Returns the CQ of `end`.
    pub(crate) fn cq(&self, end: End) -> &Cq<'_> {
        self.cqs[end as usize]
    }

    /// Returns the SRQ.
    pub(crate) fn srq(&self) -> Result<&Srq<'_>> {
        self.srq.ok_or(EINVAL)
    }

    fn qp(&self, end: End) -> QpView<'_> {
        self.qps[end as usize]
    }

    /// Packets of an earlier connection must not fit a later one.
    fn wiring(&self, end: End, epoch: u32) -> ConnectAttrs<'_> {
        let peer = if end == End::A { End::B } else { End::A };
        ConnectAttrs {
            psn: FIRST_PSN.wrapping_add(epoch << 16),
            retries: self.setup.retries,
            shut: self.setup.shut && end == End::B,
            ..ConnectAttrs::to(self.qp(peer), self.path)
        }
    }

    /// Moves a QP from one state to another, for the connection of this `epoch`.
    pub(crate) fn modify(&self, end: End, from: QpState, to: QpState, epoch: u32) -> Result {
        self.qp(end).modify(from, to, &self.wiring(end, epoch))
    }

    /// Deregisters an MR. Fails with `EBUSY` if a request to register it has not completed.
    pub(crate) fn free(&self, region: Region) -> Result {
        self.regions.free(region)
    }

    /// Returns how many of each event have come.
    pub(crate) fn heard(&self) -> EventCounts {
        let [a, b, srq] = self.events;
        EventCounts {
            completions: self
                .cqs
                .map(|cq| cq.events().map_or(0, Events::completions)),
            overruns: self.cqs.iter().map(|cq| u64::from(cq.overruns())).sum(),
            drained: a.count(c::IB_EVENT_SQ_DRAINED).into(),
            last_wqe: b.count(c::IB_EVENT_QP_LAST_WQE_REACHED).into(),
            limit: srq.count(c::IB_EVENT_SRQ_LIMIT_REACHED).into(),
        }
    }
}
