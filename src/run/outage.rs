// SPDX-License-Identifier: GPL-2.0

//! Notices that the network changed under a run, so that the driver is not blamed for what followed.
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
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// What a healthy driver shows during an outage.
const SYMPTOMS: [Kind; 5] = [
    Kind::Capacity,
    Kind::Conformance,
    Kind::Data,
    Kind::LostCompletion,
    Kind::Overrun,
];

named! {
    /// A change that can cost packets or make a verb fail. An earlier one can cause a later one.
    Change {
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
pub(super) struct Outage {
    /// A bit for each [`Change`].
    changes: AtomicU32,
    #[pin]
    dependencies: Mutex<Dependencies>,
}

impl Outage {
    pub(super) fn new() -> Result<Arc<Self>> {
        let outage = pin_init!(Self {
            changes: AtomicU32::new(0),
            dependencies <- new_mutex!(Dependencies::default()),
        });
        Arc::pin_init(outage, GFP_KERNEL)
    }

    fn record(&self, change: Change) {
        self.changes.fetch_or(1 << change as u32, Relaxed);
    }

    fn changes(&self) -> impl Iterator<Item = Change> {
        let (changes, all) = (self.changes.load(Relaxed), Change::ALL.iter().copied());
        all.filter(move |&change| changes >> change as u32 & 1 == 1)
    }
}

impl NetdevSubscriber for Outage {
    fn netdev_event(&self, interface: u32, event: NetdevEvent) {
        if self.dependencies.lock().interfaces.contains(&interface) {
            self.record(match event {
                NetdevEvent::Down => Change::LinkDown,
                NetdevEvent::Mtu => Change::Mtu,
                NetdevEvent::Mac => Change::Mac,
                NetdevEvent::Failover => Change::Failover,
            });
        }
    }
}

/// Records the events of one port.
pub(crate) struct PortEvents {
    port: u32,
    was_active: bool,
    outage: Arc<Outage>,
}

impl Subscriber for PortEvents {
    fn event(&self, event: AsyncEvent) {
        if event.port != Some(self.port) {
            return;
        }
        self.outage.record(match event.code {
            c::IB_EVENT_PORT_ERR if self.was_active => Change::LinkDown,
            c::IB_EVENT_LID_CHANGE => Change::Lid,
            c::IB_EVENT_PKEY_CHANGE => Change::Pkey,
            c::IB_EVENT_SM_CHANGE | c::IB_EVENT_CLIENT_REREGISTER => Change::SubnetManager,
            c::IB_EVENT_GID_CHANGE => Change::Gid,
            _ => return,
        });
    }
}

impl Job {
    /// Follows `port` and its interface, for as long as the result lives.
    pub(crate) fn follow_port<'a>(&self, port: Port<'a>) -> Result<Subscription<'a, PortEvents>> {
        if let Some(interface) = port.interface(&self.net) {
            let mut dependencies = self.outage.dependencies.lock();
            dependencies.interfaces.push(interface, GFP_KERNEL)?;
        }
        let events = PortEvents {
            port: port.number(),
            was_active: port.is_active(),
            outage: self.outage.clone(),
        };
        Subscription::new(port.device(), Arc::new(events, GFP_KERNEL)?)
    }

    /// Follows `address` and its interface, which may be a VLAN or IPoIB above the port.
    pub(super) fn follow_address(&self, address: LocalAddress) -> Result {
        let mut dependencies = self.outage.dependencies.lock();
        dependencies
            .interfaces
            .push(address.interface, GFP_KERNEL)?;
        Ok(dependencies.addresses.push(address.ip, GFP_KERNEL)?)
    }

    /// Follows the route from `from` to `to`, and tells whether there is one.
    pub(crate) fn follow_route(&self, from: LocalAddress, to: IpAddr) -> Result<bool> {
        let mut dependencies = self.outage.dependencies.lock();
        let route = self.net.route(from, to)?;
        dependencies
            .flows
            .push(Flow { from, to, route }, GFP_KERNEL)?;
        Ok(route.is_some())
    }

    /// Returns the change that best explains a failure, if the network has changed so far.
    pub(crate) fn network_change(&self) -> Result<Option<Change>> {
        poll(self)?;
        Ok(self.outage.changes().next())
    }
}

/// Calls `work`, and meanwhile follows the network under the job of `worker`.
pub(super) fn follow(worker: &Worker<'_>, work: impl FnOnce() -> Result) -> Result {
    let job = worker.job();
    if job.scenario.only_observes() {
        return work();
    }
    let _port_events = job.follow_port(job.port()?)?;
    // Any task on the machine can hold the RTNL lock, for which the driver is not to blame.
    let netdev_events = worker.aside(|| NetdevSubscription::new(&job.net, job.outage.clone()))?;
    let result = work();
    worker.aside(|| drop(netdev_events));
    result
}

/// Looks whether `job` still has its addresses and routes. iWARP has no event for either.
pub(super) fn poll(job: &Job) -> Result {
    let mut dependencies = job.outage.dependencies.lock();
    if !dependencies.addresses.is_empty() {
        let present = job.net.addresses()?;
        let is_gone = |&ip: &IpAddr| present.iter().all(|address| address.ip != ip);
        if dependencies.addresses.iter().any(is_gone) {
            job.outage.record(Change::Address);
        }
    }
    // A lookup can cache a route, which holds a reference to the interface. So that the ledgers do
    // not see that, there is none while the tables stay the same.
    let generation = Some(job.net.route_generation());
    if dependencies.generation != generation {
        for flow in &dependencies.flows {
            if job.net.route(flow.from, flow.to)? != flow.route {
                job.outage.record(Change::Route);
            }
        }
        dependencies.generation = generation;
    }
    Ok(())
}

/// Has `run` allow for the changes of the network, if there were any.
pub(super) fn allow_for(job: &Job, run: &mut Run) -> Result {
    let polled = poll(job);
    for change in job.outage.changes() {
        let cause = text!("{change} during the run")?;
        run.withdraw(&SYMPTOMS, &cause)?;
        run.note(cause)?;
    }
    polled
}
