// SPDX-License-Identifier: GPL-2.0

//! Notices changes of the network during a run, so that the driver is not blamed for what follows.
//!
//! Ports and interfaces announce their changes. Addresses and routes are polled by the supervisor.

use super::{Job, Worker};
use crate::{
    ib::{AsyncEvent, Port, Subscriber, Subscription},
    report::{Kind, Run},
    sys::{c, LocalAddress, NetdevEvent, NetdevSubscriber, NetdevSubscription, Route},
    util::text::{named, text, Named},
};
use core::{
    net::IpAddr,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The findings that a change of the network can cause on a healthy driver.
const SYMPTOMS: [Kind; 5] = [
    Kind::Capacity,
    Kind::Conformance,
    Kind::Data,
    Kind::LostCompletion,
    Kind::Overrun,
];

named! {
    /// A change that can cause packet loss or make a verb fail. An earlier one can cause a later one.
    NetworkChange {
        /// The port or its interface went down.
        LinkDown = "the port went down",
        /// An address that the run uses was removed.
        Address = "the port lost its IP address",
        /// The interface's MTU.
        Mtu = "the MTU changed",
        /// The interface's hardware address.
        Mac = "the MAC address changed",
        /// The active port of a bond.
        Failover = "the bond failed over",
        /// The port's LID.
        Lid = "the LID changed",
        /// The port's partitions.
        Pkey = "the P_Key table changed",
        /// Another subnet manager took over, or one restarted.
        SubnetManager = "the subnet manager changed",
        /// An entry was added to the port's GID table, or removed.
        Gid = "the GID table changed",
        /// The route between the two ends.
        Route = "the route changed",
    }
}

/// Two ends of the run's traffic, and the route between them when the run chose them.
struct Flow {
    from: LocalAddress,
    to: IpAddr,
    route: Option<Route>,
}

/// The parts of the network that a run relies on.
#[derive(Default)]
struct Dependencies {
    interfaces: KVec<u32>,
    addresses: KVec<IpAddr>,
    flows: KVec<Flow>,
    /// The generation of the routes when `flows` were last compared with them.
    generation: Option<u32>,
}

/// What has happened to the network under a run.
#[pin_data]
pub(super) struct NetworkMonitor {
    /// A bit for each [`NetworkChange`].
    changes: AtomicU32,
    /// The driver can have caused this, so it excuses no finding.
    had_fatal_error: AtomicBool,
    #[pin]
    dependencies: Mutex<Dependencies>,
}

impl NetworkMonitor {
    pub(super) fn new() -> Result<Arc<Self>> {
        let monitor = pin_init!(Self {
            changes: AtomicU32::new(0),
            had_fatal_error: AtomicBool::new(false),
            dependencies <- new_mutex!(Dependencies::default()),
        });
        Arc::pin_init(monitor, GFP_KERNEL)
    }

    fn record(&self, change: NetworkChange) {
        self.changes.fetch_or(1 << change as u32, Relaxed);
    }

    fn changes(&self) -> impl Iterator<Item = NetworkChange> {
        let changes = self.changes.load(Relaxed);
        let all = NetworkChange::ALL.iter().copied();
        all.filter(move |&change| changes >> change as u32 & 1 == 1)
    }
}

impl NetdevSubscriber for NetworkMonitor {
    fn netdev_event(&self, interface: u32, event: NetdevEvent) {
        if self.dependencies.lock().interfaces.contains(&interface) {
            self.record(match event {
                NetdevEvent::Down => NetworkChange::LinkDown,
                NetdevEvent::Mtu => NetworkChange::Mtu,
                NetdevEvent::Mac => NetworkChange::Mac,
                NetdevEvent::Failover => NetworkChange::Failover,
            });
        }
    }
}

/// Records the events of one port.
pub(crate) struct PortEvents {
    port: u32,
    /// A port that was down from the start may say so again, which is no change.
    was_active: bool,
    network: Arc<NetworkMonitor>,
}

impl Subscriber for PortEvents {
    fn event(&self, event: AsyncEvent) {
        if event.is_fatal() {
            self.network.had_fatal_error.store(true, Relaxed);
        }
        if event.port != Some(self.port) {
            return;
        }
        self.network.record(match event.code {
            c::IB_EVENT_PORT_ERR if self.was_active => NetworkChange::LinkDown,
            c::IB_EVENT_LID_CHANGE => NetworkChange::Lid,
            c::IB_EVENT_PKEY_CHANGE => NetworkChange::Pkey,
            c::IB_EVENT_SM_CHANGE | c::IB_EVENT_CLIENT_REREGISTER => NetworkChange::SubnetManager,
            c::IB_EVENT_GID_CHANGE => NetworkChange::Gid,
            _ => return,
        });
    }
}

impl Job {
    /// Monitors `port` and its interface, for as long as the result lives.
    pub(crate) fn monitor_port<'a>(&self, port: Port<'a>) -> Result<Subscription<'a, PortEvents>> {
        if let Some(interface) = port.interface(&self.net) {
            let mut dependencies = self.network.dependencies.lock();
            dependencies.interfaces.push(interface, GFP_KERNEL)?;
        }
        let events = PortEvents {
            port: port.number(),
            was_active: port.is_active(),
            network: self.network.clone(),
        };
        Subscription::new(port.device(), Arc::new(events, GFP_KERNEL)?)
    }

    /// Monitors `address` and its interface, which may be a VLAN or IPoIB above the port.
    pub(super) fn monitor_address(&self, address: LocalAddress) -> Result {
        let mut dependencies = self.network.dependencies.lock();
        dependencies
            .interfaces
            .push(address.interface, GFP_KERNEL)?;
        Ok(dependencies.addresses.push(address.ip, GFP_KERNEL)?)
    }

    /// Monitors the route from `from` to `to`, and tells whether there is one.
    pub(crate) fn monitor_route(&self, from: LocalAddress, to: IpAddr) -> Result<bool> {
        let mut dependencies = self.network.dependencies.lock();
        let route = self.net.route(from, to)?;
        dependencies
            .flows
            .push(Flow { from, to, route }, GFP_KERNEL)?;
        Ok(route.is_some())
    }

    /// Returns the change that best explains a failure, if the network has changed so far.
    pub(crate) fn network_change(&self) -> Result<Option<NetworkChange>> {
        poll(self)?;
        Ok(self.network.changes().next())
    }
}

/// Calls `work`, and meanwhile monitors the network under the job of `worker`.
pub(super) fn monitor(worker: &Worker<'_>, work: impl FnOnce() -> Result) -> Result {
    let job = worker.job();
    if job.scenario.only_observes() {
        return work();
    }
    let _port_events = job.monitor_port(job.port()?)?;
    // Any task on the machine can hold the RTNL lock, for which the driver is not to blame.
    let netdev_events =
        worker.outside_verbs(|| NetdevSubscription::new(&job.net, job.network.clone()))?;
    let result = work();
    worker.outside_verbs(|| drop(netdev_events));
    result
}

/// Checks whether `job` still has its addresses and routes. iWARP has no event for either.
pub(super) fn poll(job: &Job) -> Result {
    let mut dependencies = job.network.dependencies.lock();
    if !dependencies.addresses.is_empty() {
        let present = job.net.addresses()?;
        let is_gone = |&ip: &IpAddr| present.iter().all(|address| address.ip != ip);
        if dependencies.addresses.iter().any(is_gone) {
            job.network.record(NetworkChange::Address);
        }
    }
    // A lookup can cache a route, which holds a reference to the interface. The ledgers would
    // count that reference, so routes are looked up only after the tables have changed.
    let generation = Some(job.net.route_generation());
    if dependencies.generation != generation {
        for flow in &dependencies.flows {
            if job.net.route(flow.from, flow.to)? != flow.route {
                job.network.record(NetworkChange::Route);
            }
        }
        dependencies.generation = generation;
    }
    Ok(())
}

/// Makes inconclusive those findings of `run` that a change of the network could have caused.
pub(super) fn withdraw_symptoms(job: &Job, run: &mut Run) -> Result {
    // Changes that were recorded earlier count even if this last poll fails.
    let polled = poll(job);
    if job.network.had_fatal_error.load(Relaxed) {
        run.note("the device reported a fatal error during the run")?;
    }
    for change in job.network.changes() {
        let cause = text!("{change} during the run")?;
        run.withdraw(&SYMPTOMS, &cause)?;
        run.note(cause)?;
    }
    polled
}
