// SPDX-License-Identifier: GPL-2.0

//! The cases of `check`, and when each may run.

use crate::{ib::types::Object, util::text::named};

named! {
    /// A case. They run in this order, which leaves for last what is likeliest to kill a worker.
    Case {
        /// Short cycles of PDs, and of each other sort of object in those that follow.
        CyclePd = "cycle-pd",
        /// CQs.
        CycleCq = "cycle-cq",
        /// QPs.
        CycleQp = "cycle-qp",
        /// MRs.
        CycleMr = "cycle-mr",
        /// SRQs.
        CycleSrq = "cycle-srq",
        /// AHs.
        CycleAh = "cycle-ah",
        /// CM IDs.
        CycleCmId = "cycle-cmid",
        /// Connections.
        CycleConn = "cycle-conn",
        /// The advertised maxima.
        Limits = "limits",
        /// Every query.
        Queries = "queries",
        /// Every legal transition of a QP.
        Transitions = "transitions",
        /// Every opcode that the device has, at every size and number of SGEs.
        Opcodes = "opcodes",
        /// Every send flag, and lists of requests.
        Flags = "flags",
        /// Flushing, draining, resetting and destroying queues that hold requests.
        Flush = "flush",
        /// Every way to arm a CQ.
        Arming = "arming",
        /// Traffic on an SRQ, its limit, and resizing it.
        Srq = "srq",
        /// CQs that the core polls in each context, and each completion vector.
        Polling = "polling",
        /// `ib_drain_qp`.
        Drain = "drain",
        /// READs and WRITEs through `rdma_rw`.
        RdmaRw = "rdma-rw",
        /// Payloads around a page boundary, and MRs of each page size.
        Boundaries = "boundaries",
        /// Binds and connects on each address of the host.
        Addresses = "addresses",
        /// Registering and invalidating MRs.
        Regions = "regions",
        /// CQs from the device's shared pool.
        CqPool = "cq-pool",
        /// Multicast through rdma_cm.
        Multicast = "multicast",
        /// Creates of CQs that should fail, and of other objects in those that follow.
        BadCq = "bad-cq",
        /// QPs.
        BadQp = "bad-qp",
        /// MRs.
        BadMr = "bad-mr",
        /// SRQs.
        BadSrq = "bad-srq",
        /// AHs.
        BadAh = "bad-ah",
        /// Queries that should fail.
        BadQueries = "bad-queries",
        /// Every illegal transition of a QP.
        BadTransitions = "bad-transitions",
        /// Modifies with wrong masks or values.
        BadModifies = "bad-modifies",
        /// Binds and listens that should fail.
        BadBinds = "bad-binds",
        /// Connections that fail at each step.
        BadConnects = "bad-connects",
        /// Unsupported opcodes, too many SGEs, and full queues.
        BadRequests = "bad-requests",
        /// Posting in every state.
        BadStates = "bad-states",
        /// Wrong keys and addresses, and MRs used in each state.
        BadKeys = "bad-keys",
        /// Messages that are too long.
        Oversize = "oversize",
        /// Messages for which the responder is not ready.
        NotReady = "not-ready",
        /// Timers and retry counts against each other.
        Timers = "timers",
        /// Running out of PDs, and of each other sort of object in those that follow.
        ExhaustPd = "exhaust-pd",
        /// CQs.
        ExhaustCq = "exhaust-cq",
        /// QPs.
        ExhaustQp = "exhaust-qp",
        /// MRs.
        ExhaustMr = "exhaust-mr",
        /// SRQs.
        ExhaustSrq = "exhaust-srq",
        /// AHs.
        ExhaustAh = "exhaust-ah",
        /// More refused creates than the device has objects.
        Wear = "wear",
        /// Random sequences.
        Random = "random",
        /// Flushes, resets and destroys against traffic and events.
        RaceDestroy = "race-destroy",
        /// The same against timers.
        RaceTimers = "race-timers",
        /// Disconnects against traffic, and connections that are abandoned.
        RaceDisconnect = "race-disconnect",
        /// Leaving groups against joins and datagrams.
        RaceMulticast = "race-multicast",
        /// Misuse of an SRQ that holds receives.
        BadResizes = "bad-resizes",
        /// The cases that [`Case::takes_injection`], once more with each request failed in turn.
        Inject = "inject",
        /// Each sort of object, made by a process. The program runs this and those that follow.
        UserObjects = "user-objects",
        /// Requests, completion channels and resized CQs.
        UserTraffic = "user-traffic",
        /// User MRs, re-registration, windows and on-demand paging.
        UserRegions = "user-regions",
        /// Connections through librdmacm.
        UserCm = "user-cm",
        /// Wrong arguments, and objects that are in use.
        UserMisuse = "user-misuse",
        /// Each wrong PD, right and range.
        UserKeys = "user-keys",
        /// Creates whose replies cannot be written.
        UserReplies = "user-replies",
        /// A process that is killed while it holds everything.
        UserKill = "user-kill",
        /// A CQ of no entries, at which the core warns.
        ZeroCq = "zero-cq",
        /// Queues and MRs of no size, at which mlx5 and mthca warn.
        ZeroSizes = "zero-sizes",
        /// Rules of the specification on which Linux's consumers do not rely.
        Strict = "strict",
        /// An SGE of no bytes among others, at which siw oopses.
        ZeroSge = "zero-sge",
    }
}

/// What a case needs before it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Permission {
    /// Nothing: it uses only legal verbs.
    None,
    /// `force=1`, where a driver's fault could do harm, because it does this.
    Force(&'static str),
    /// That too, and to be named in `only=`, for this reason.
    OnRequest(&'static str),
}

/// The work of another command that a case consists of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OtherCommand {
    /// A `cycle` of at most this many.
    Cycle(Object, u64),
    /// A plain `limits`.
    Survey,
    /// A `limits count=max`.
    Exhaustion(Object),
}

impl Case {
    /// The cases that send packets, and so need an active port. They are the group `traffic`.
    pub(crate) const TRAFFIC: &'static [Self] = &[
        Self::CycleConn,
        Self::Opcodes,
        Self::Flags,
        Self::Flush,
        Self::Arming,
        Self::Srq,
        Self::Polling,
        Self::Drain,
        Self::RdmaRw,
        Self::Boundaries,
        Self::Addresses,
        Self::Regions,
        Self::CqPool,
        Self::Multicast,
        Self::BadConnects,
        Self::BadRequests,
        Self::BadStates,
        Self::BadKeys,
        Self::Oversize,
        Self::NotReady,
        Self::Timers,
        Self::Random,
        Self::RaceDestroy,
        Self::RaceTimers,
        Self::RaceDisconnect,
        Self::RaceMulticast,
        Self::BadResizes,
        Self::UserTraffic,
        Self::UserRegions,
        Self::UserCm,
        Self::UserKeys,
    ];

    /// Tells whether the case sends packets.
    pub(crate) fn sends_traffic(self) -> bool {
        // These two are left out of the group, so that `only=traffic` does not ask for them.
        Self::TRAFFIC.contains(&self) || matches!(self, Self::Strict | Self::ZeroSge)
    }

    /// Tells whether the case is of the group `user`, which only a process can run.
    pub(crate) fn needs_process(self) -> bool {
        (Self::UserObjects..=Self::UserKill).contains(&self)
    }

    /// Tells whether the case has nothing to try on a port that has no QPs, AHs or addresses.
    pub(crate) fn needs_transport(self) -> bool {
        use Case::*;
        let is_about_qps = matches!(
            self,
            CycleQp | Transitions | BadQp | BadTransitions | ExhaustQp
        );
        let is_about_addresses = matches!(self, CycleAh | CycleCmId | BadAh | BadBinds | ExhaustAh);
        self.sends_traffic() || is_about_qps || is_about_addresses
    }

    /// Tells whether the case is about rdma_cm, which needs an IP address.
    pub(crate) fn tests_connections(self) -> bool {
        use Case::*;
        matches!(
            self,
            CycleConn
                | Addresses
                | Multicast
                | BadConnects
                | RaceDisconnect
                | RaceMulticast
                | UserCm
        )
    }

    /// Tells whether failures can be injected into the case's work.
    ///
    /// The others take too long for that to be done hundreds of times, or fail by themselves.
    pub(crate) fn takes_injection(self) -> bool {
        let is_short = matches!(self.other_command(), None | Some(OtherCommand::Cycle(..)));
        let is_on_request = matches!(self.permission(), Permission::OnRequest(_));
        let is_timed =
            self == Self::Timers || (Self::RaceDestroy..=Self::RaceMulticast).contains(&self);
        if self.needs_process() {
            return self == Self::UserObjects;
        }
        is_short
            && !is_on_request
            && !is_timed
            && !matches!(self, Self::Wear | Self::Random | Self::Inject)
    }

    /// Returns the work of another command that the case consists of, unless it has trials.
    pub(crate) fn other_command(self) -> Option<OtherCommand> {
        use OtherCommand::{Cycle, Exhaustion, Survey};
        Some(match self {
            Self::CyclePd => Cycle(Object::Pd, 512),
            // An adapter's pages of doorbells are lost only by bursts that span several.
            Self::CycleCq => Cycle(Object::Cq, 1024),
            Self::CycleQp => Cycle(Object::Qp, 512),
            Self::CycleMr => Cycle(Object::Mr, 512),
            Self::CycleSrq => Cycle(Object::Srq, 512),
            Self::CycleAh => Cycle(Object::Ah, 512),
            Self::CycleCmId => Cycle(Object::CmId, 512),
            Self::CycleConn => Cycle(Object::Conn, 32),
            Self::Limits => Survey,
            Self::ExhaustPd => Exhaustion(Object::Pd),
            Self::ExhaustCq => Exhaustion(Object::Cq),
            Self::ExhaustQp => Exhaustion(Object::Qp),
            Self::ExhaustMr => Exhaustion(Object::Mr),
            Self::ExhaustSrq => Exhaustion(Object::Srq),
            Self::ExhaustAh => Exhaustion(Object::Ah),
            _ => return None,
        })
    }

    /// Returns what the case needs before it runs.
    pub(crate) fn permission(self) -> Permission {
        match self {
            _ if self <= Self::Regions => Permission::None,
            Self::CqPool => Permission::Force("the pool keeps its CQs until the device is removed"),
            Self::UserObjects
            | Self::UserTraffic
            | Self::UserRegions
            | Self::UserCm
            | Self::UserKill => Permission::None,
            Self::Multicast => {
                Permission::Force("it joins multicast groups, which the fabric sees")
            }
            Self::ZeroCq => Permission::OnRequest("a healthy kernel warns"),
            Self::ZeroSizes => Permission::OnRequest("an unmodified mlx5 or mthca warns"),
            Self::ZeroSge => Permission::OnRequest("an unmodified siw oopses"),
            Self::Strict => {
                Permission::OnRequest("it checks rules on which Linux's consumers do not rely")
            }
            _ if matches!(self.other_command(), Some(OtherCommand::Exhaustion(_))) => {
                Permission::Force("it starves other consumers")
            }
            _ => Permission::Force("it drives the device into its error paths"),
        }
    }
}
