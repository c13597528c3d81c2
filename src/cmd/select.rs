// SPDX-License-Identifier: GPL-2.0

//! Finds the devices and ports that `dev=`, `port=` and `peer=` name.

use crate::{
    ib::{Client, Device, Port, UserOnlyDevice},
    parse::Suggestion,
    run::keys::Common,
    sys::Net,
    util::{
        error::{error, DetailedError},
        name::DeviceName,
        text::{display, joined, text, Text},
    },
};
use kernel::{prelude::*, sync::Arc};

/// The devices that the writer of a command can see.
pub(crate) struct VisibleDevices<'a> {
    /// Those that can be tested.
    pub(crate) devices: &'a [Device],
    /// Those that have no kernel verbs.
    pub(crate) user_only: &'a [UserOnlyDevice],
    /// The writer's network namespace.
    pub(crate) net: &'a Net,
    /// The source of all devices, for a run that follows their coming and going.
    pub(crate) client: &'a Arc<Client>,
}

/// The names of a key that gives a device, and of the one that gives its port.
#[derive(Clone, Copy)]
pub(super) struct KeyNames {
    pub(super) device: &'static str,
    pub(super) port: &'static str,
    /// What the first takes besides the name of a device.
    pub(super) otherwise: &'static str,
}

const DEV_KEYS: KeyNames = KeyNames {
    device: "dev",
    port: "port",
    otherwise: "all",
};

impl<'a> VisibleDevices<'a> {
    /// Returns a port of each device that a command is to run on.
    pub(super) fn ports_for(&self, common: &Common) -> Result<KVec<Port<'a>>, DetailedError> {
        let mut ports = KVec::new();
        match (common.dev, self.devices, self.user_only) {
            (_, [], [first, ..]) => {
                let named = common.dev.and_then(|name| self.find_user_only(name));
                return Err(no_kernel_verbs(named.unwrap_or(first)));
            }
            (_, [], []) => {
                let example = "rdma link add rxe0 type rxe netdev eth0";
                return Err(error!(
                    ENODEV,
                    "there is no RDMA device; load a driver, or try: {example}"
                ));
            }
            // A device that is really called "all" must remain testable by itself.
            (Some(name), ..) if !name.is_all() || self.find_device(name).is_some() => {
                ports.push(self.find_port(DEV_KEYS, name, common.port)?, GFP_KERNEL)?
            }
            (None, [_, _, ..], _) => {
                let names = joined(self.devices.iter().map(Device::name), ", ");
                return Err(error!(
                    EINVAL,
                    "there are several devices; set dev= to one of {names}, all"
                ));
            }
            _ => return self.all_ports(common),
        }
        Ok(ports)
    }

    /// Returns a port of every device.
    pub(super) fn all_ports(&self, common: &Common) -> Result<KVec<Port<'a>>, DetailedError> {
        let mut ports = KVec::new();
        for device in self.devices {
            ports.push(choose_port(DEV_KEYS.port, common.port, device)?, GFP_KERNEL)?;
        }
        Ok(ports)
    }

    /// Returns the port that `name` and `number` select.
    ///
    /// `name` is a device, `DEVICE/PORT` as the `rdma` tool writes it, `DEVICE:PORT` as UCX and
    /// NCCL do, or a network interface.
    pub(super) fn find_port(
        &self,
        keys: KeyNames,
        name: DeviceName,
        number: Option<u32>,
    ) -> Result<Port<'a>, DetailedError> {
        // The name of a device may itself contain a colon, or be that of an interface.
        if let Some(device) = self.find_device(name) {
            return choose_port(keys.port, number, device);
        }
        let with_port = split_port(name);
        let bare_name = with_port.map_or(name, |(device, _)| device);
        let port = match with_port.zip(self.find_device(bare_name)) {
            Some(((_, suffix), device)) => choose_port(keys.port, Some(suffix), device)?,
            None => match self.port_of_interface(keys, name)? {
                Some(port) => port,
                None => return Err(self.no_such_device(keys, name, bare_name)),
            },
        };
        match number.filter(|&number| number != port.number()) {
            Some(number) => Err(error!(
                EINVAL,
                "{}={name} is port {}, but {}={number} is given too",
                keys.device,
                port.number(),
                keys.port
            )),
            None => Ok(port),
        }
    }

    fn find_device(&self, name: DeviceName) -> Option<&'a Device> {
        self.devices.iter().find(|device| device.name() == name)
    }

    fn find_user_only(&self, name: DeviceName) -> Option<&'a UserOnlyDevice> {
        self.user_only.iter().find(|device| device.name == name)
    }

    #[inline(never)]
    fn port_of_interface(
        &self,
        keys: KeyNames,
        name: DeviceName,
    ) -> Result<Option<Port<'a>>, DetailedError> {
        let terminated = text!("{name}\0")?;
        let interface = CStr::from_bytes_with_nul(terminated.as_bytes()).map_err(|_| EINVAL)?;
        let show = |port: Port<'a>| {
            display(move |f| write!(f, "{}/{}", port.device().name(), port.number()))
        };
        let mut found = None;
        for device in self.devices {
            for port in device
                .ports()
                .filter(|port| port.has_interface(self.net, interface))
            {
                // rxe and siw can share an interface with each other and with its adapter.
                if let Some(first) = found.replace(port) {
                    return Err(error!(
                        EINVAL,
                        "{}={name} is ambiguous: both {} and {} are on that interface",
                        keys.device,
                        show(first),
                        show(port)
                    ));
                }
            }
        }
        Ok(found)
    }

    #[inline(never)]
    fn no_such_device(
        &self,
        keys: KeyNames,
        name: DeviceName,
        bare_name: DeviceName,
    ) -> DetailedError {
        if let Some(device) = self.find_user_only(bare_name) {
            return no_kernel_verbs(device);
        }
        let names = self.devices.iter().map(Device::name);
        let typed = bare_name.as_str().unwrap_or_default();
        let hint = Suggestion::new(typed, names.clone().flat_map(Text::of));
        error!(
            ENODEV,
            "{}={name}: no such device{hint}; choose from {}, {}",
            keys.device,
            joined(names, ", "),
            keys.otherwise
        )
    }
}

/// Splits `mlx5_0/1` or `mlx5_0:1`.
fn split_port(name: DeviceName) -> Option<(DeviceName, u32)> {
    let (device, port) = name.as_str()?.rsplit_once(['/', ':'])?;
    DeviceName::new(device.as_bytes()).zip(port.parse().ok())
}

fn no_kernel_verbs(device: &UserOnlyDevice) -> DetailedError {
    let UserOnlyDevice { name, driver } = device;
    error!(
        ENODEV,
        "{name} ({driver}) has no kernel verbs, so only user processes can use it"
    )
}

/// Returns the port with this `number`, or else the first that is active, or else the first.
pub(super) fn choose_port<'a>(
    key: &str,
    number: Option<u32>,
    device: &'a Device,
) -> Result<Port<'a>, DetailedError> {
    let port = match number {
        Some(number) => Port::new(device, number),
        None => {
            let active = device.ports().find(|port| port.is_active());
            active.or(device.ports().next())
        }
    };
    port.ok_or_else(|| {
        error!(
            EINVAL,
            "{key}={}: {} has no such port; choose from {}",
            number.unwrap_or_default(),
            device.name(),
            joined(device.ports().map(Port::number), ", ")
        )
    })
}
