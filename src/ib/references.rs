// SPDX-License-Identifier: GPL-2.0

//! The reference counts that the objects of a device can raise.

use super::Port;
use crate::{sys::c, util::text::named};
use kernel::bindings;

named! {
    /// A reference count that objects of a device can hold.
    Reference {
        /// The registration of the device, which blocks its removal.
        Device = "device",
        /// Its `struct device`, which keeps its memory.
        Kobject = "kobject",
        /// The network interface of the port.
        Netdev = "netdev",
        /// The IPv4 side of that interface.
        InDevice = "in_device",
        /// The interfaces above the port: VLANs, bonds and IPoIB.
        UpperNetdev = "upper_netdev",
        /// The network namespace of the port.
        NetNamespace = "net_namespace",
        /// The entries of the port's GID table.
        Gid = "gid",
        /// The module of the driver.
        Module = "module",
    }
}

impl Port<'_> {
    /// Returns a reference count, or `None` if the port has no such thing.
    pub(crate) fn references(self, reference: Reference) -> Option<i64> {
        let device = self.device().as_ptr();
        match reference {
            // SAFETY: The device is valid by its type invariant.
            Reference::Device => Some(unsafe { c::rdmastress_device_refs(device) }.into()),
            // SAFETY: The device is valid by its type invariant.
            Reference::Kobject => Some(unsafe { c::rdmastress_device_kobject_refs(device) }.into()),
            Reference::Module => {
                let module = self.device().ops().owner;
                // SAFETY: A driver stays loaded until its devices are removed.
                let count = || unsafe { bindings::module_refcount(module.cast()) };
                (!module.is_null()).then(count).map(i64::from)
            }
            Reference::Gid => self.gid_references(),
            Reference::Netdev => {
                // SAFETY: `with_netdev` holds a reference to the netdev.
                let count = self.with_netdev(|netdev| unsafe { c::rdmastress_netdev_refs(netdev) });
                count.map(i64::from)
            }
            Reference::InDevice => {
                let count = self.with_netdev(|netdev| {
                    // SAFETY: `with_netdev` holds a reference to the netdev.
                    unsafe { c::rdmastress_in_device_refs(netdev) }
                });
                count.filter(|&count| count >= 0).map(i64::from)
            }
            Reference::UpperNetdev => {
                // SAFETY: `with_netdev` holds a reference to the netdev.
                let upper = self.with_netdev(|netdev| unsafe { c::rdmastress_upper_refs(netdev) });
                // SAFETY: The device is valid by its type invariant.
                let ipoib = || unsafe { c::rdmastress_ipoib_refs(device) };
                Some(upper.unwrap_or_else(ipoib).into())
            }
            Reference::NetNamespace => {
                let count = |netdev: *mut c::net_device| {
                    // SAFETY: The device is valid, and so is the netdev unless it is null.
                    unsafe { c::rdmastress_net_refs(device, netdev) }
                };
                let own = || count(core::ptr::null_mut());
                Some(self.with_netdev(count).unwrap_or_else(own).into())
            }
        }
    }
}
