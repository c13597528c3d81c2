// SPDX-License-Identifier: GPL-2.0

//! A context on the device under test, and what the trials need to know of its port.

use crate::{
    drivers::{Driver, Symptom},
    protocol::Target,
    trials::{grant, Failure, Outcome, Trials},
    util::text::Named,
};
use rdmastress_verbs::{c, CompChannel, Context, Cq, Device, Errno, Interface, Pd, QpSpec};
use std::{
    net::{IpAddr, SocketAddr, SocketAddrV6},
    path::Path,
};

/// The sizes of a QP, where they do not matter.
pub const SMALL: c::ibv_qp_cap = c::ibv_qp_cap {
    max_send_wr: 4,
    max_recv_wr: 4,
    max_send_sge: 1,
    max_recv_sge: 1,
    max_inline_data: 0,
};

/// Returns the device called `name`, or why a process cannot use it.
pub fn find_device(name: &str) -> Result<Device, String> {
    let found =
        Device::find(name).map_err(|error| format!("libibverbs cannot be loaded: {error}"))?;
    found.ok_or_else(|| {
        if Path::new("/sys/class/infiniband_verbs").exists() {
            format!("libibverbs has no provider for {name}, or its node is not in /dev/infiniband")
        } else {
            "the module ib_uverbs is not loaded".into()
        }
    })
}

pub struct Port {
    pub target: Target,
    pub device: Device,
    pub context: Context,
    pub attrs: c::ibv_device_attr_ex,
    pub port_attrs: c::ibv_port_attr,
    /// The way from the port to itself. iWARP has none.
    pub path: Option<c::ibv_ah_attr>,
    pub pd: Pd,
    pub other_pd: Pd,
    pub cq: Cq,
    pub channel: CompChannel,
}

impl Port {
    pub fn open(device: Device, target: &Target) -> Outcome<Self> {
        let context = device.open().map_err(|errno| {
            Failure::Inconclusive(format!("{} cannot be opened: {errno:?}", target.device))
        })?;
        Self::of_context(context, device, target)
    }

    fn of_context(context: Context, device: Device, target: &Target) -> Outcome<Self> {
        let port_attrs = grant("ibv_query_port", context.query_port(target.port))?;
        let mut path = c::ibv_ah_attr {
            dlid: port_attrs.lid,
            port_num: target.port,
            ..Default::default()
        };
        if let Some(index) = target.gid_index {
            path.is_global = 1;
            path.grh.sgid_index = index;
            path.grh.hop_limit = 1;
            path.grh.dgid.raw = grant(
                "ibv_query_gid",
                context.query_gid(target.port, index.into()),
            )?;
        }
        Ok(Self {
            target: target.clone(),
            device,
            attrs: grant("ibv_query_device_ex", context.query_device())?,
            port_attrs,
            path: target.pkey_index.map(|_| path),
            pd: grant("ibv_alloc_pd", Pd::new(&context))?,
            other_pd: grant("ibv_alloc_pd", Pd::new(&context))?,
            cq: grant("ibv_create_cq", Cq::new(&context, 16, None, 0))?,
            channel: grant("ibv_create_comp_channel", CompChannel::new(&context))?,
            context,
        })
    }

    /// Runs the trials of `work` in another context, which uses `interface`.
    ///
    /// They are left out if the provider needs more than that interface has. Any other failure to
    /// open the context has to end the case, since the later trials would get other numbers.
    pub fn through(
        &self,
        interface: Interface,
        trials: &mut Trials<'_>,
        work: impl FnOnce(&mut Trials<'_>, &Self),
    ) -> Outcome {
        if !trials.wants_more() {
            return Ok(());
        }
        let outcome = interface.apply(|| {
            let context = grant("ibv_open_device", self.device.open())?;
            work(
                trials,
                &Self::of_context(context, self.device, &self.target)?,
            );
            Ok(())
        });
        match outcome {
            Err(Failure::Unsupported(_)) => {
                trials.leave_out();
                Ok(())
            }
            _ => outcome
                .map_err(|failure| failure.during(format_args!("opening a context {interface}"))),
        }
    }

    pub fn driver(&self) -> &'static Driver {
        Driver::with_id(self.target.driver_id)
    }

    pub fn has_known_fault(&self, symptom: Symptom) -> bool {
        self.driver()
            .known_faults
            .iter()
            .any(|fault| fault.symptom == symptom)
    }

    /// Adds to `failure` the known fault of the driver whose symptom it `shows`, if there is one.
    pub fn name_known_fault(&self, failure: Failure, shows: impl Fn(Symptom) -> bool) -> Failure {
        match self
            .driver()
            .known_faults
            .iter()
            .find(|fault| shows(fault.symptom))
        {
            Some(fault) => failure
                .with("known_fault", fault.symptom.name())
                .with("known_cause", fault.cause),
            None => failure,
        }
    }

    /// Tells whether the device advertises any of `flags`.
    pub fn has(&self, flags: c::ibv_device_cap_flags) -> bool {
        self.attrs.orig_attr.device_cap_flags & flags != 0
    }

    pub fn has_windows(&self, mw_type: c::ibv_mw_type) -> bool {
        match mw_type {
            c::IBV_MW_TYPE_1 => self.has(c::IBV_DEVICE_MEM_WINDOW),
            _ => self.has(c::IBV_DEVICE_MEM_WINDOW_TYPE_2A | c::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        }
    }

    pub fn has_atomics(&self) -> bool {
        !self.target.is_iwarp && self.attrs.orig_attr.atomic_cap != c::IBV_ATOMIC_NONE
    }

    /// Tells whether RC QPs can do all of `operations` on pages that come on demand.
    pub fn pages_on_demand(&self, operations: c::ibv_odp_transport_cap_bits) -> bool {
        let caps = self.attrs.odp_caps;
        caps.general_caps & u64::from(c::IBV_ODP_SUPPORT) != 0
            && caps.per_transport_caps.rc_odp_caps & operations == operations
    }

    /// Returns the most READs that a QP has outstanding in each direction.
    pub fn reads(&self) -> u8 {
        let attrs = &self.attrs.orig_attr;
        attrs
            .max_qp_rd_atom
            .min(attrs.max_qp_init_rd_atom)
            .clamp(0, 4) as u8
    }

    /// Describes a small QP.
    pub fn qp_spec(&self, qp_type: c::ibv_qp_type) -> QpSpec<'_> {
        QpSpec {
            pd: &self.pd,
            cq: &self.cq,
            srq: None,
            qp_type,
            cap: SMALL,
            signal_all: false,
            send_ops: 0,
        }
    }

    pub fn require_path(&self) -> Result<c::ibv_ah_attr, Errno> {
        self.path.ok_or(Errno::EOPNOTSUPP)
    }

    /// Returns the port's address, with `port` for rdma_cm.
    pub fn socket_address(&self, port: u16) -> Outcome<SocketAddr> {
        match self.target.address {
            Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => {
                Ok(SocketAddrV6::new(ip, port, 0, self.target.interface.unwrap_or(0)).into())
            }
            Some(ip) => Ok((ip, port).into()),
            None => Err(Failure::Unsupported("the port has no IP address".into())),
        }
    }
}
