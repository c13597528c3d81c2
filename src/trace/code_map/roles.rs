// SPDX-License-Identifier: GPL-2.0

//! What each loaded module is to the RDMA stack, going by the symbols that it uses.

use super::Module;
use crate::util::text::Text;
use kernel::prelude::*;

/// The modules that carry out the kernel's verbs, besides the driver.
pub(crate) const CORE_MODULES: &[&str] = &["ib_core", "ib_cm", "iw_cm", "rdma_cm", "rdmavt"];

/// What a module is to the RDMA stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// The RDMA core, or the driver of a device that is under test.
    Provider,
    /// A module that uses the core, however indirectly, or that the user has named.
    Consumer,
    /// A module that such a driver uses, as `mlx5_ib` does `mlx5_core`. It may also serve others,
    /// such as Ethernet, so it counts only when it is called by one of the above.
    Helper,
}

impl Role {
    /// Undoes a cast to an integer.
    #[inline(always)]
    pub(super) fn from_bits(bits: u64) -> Self {
        match bits {
            0 => Self::Provider,
            1 => Self::Consumer,
            _ => Self::Helper,
        }
    }
}

/// The modules whose role their dependencies do not show.
#[derive(Default)]
pub(crate) struct Selection {
    /// The drivers of the devices that are under test.
    pub(crate) drivers: KVec<Text>,
    /// Further modules to follow.
    pub(crate) others: KVec<Text>,
}

/// Tells whether a module has some role, given the modules that have one so far.
type Rule<'a> = dyn Fn(&Module, &[(&Module, Role)]) -> bool + 'a;

impl Selection {
    /// Returns those of `loaded` that have a role.
    pub(crate) fn roles<'a>(&self, loaded: &'a [Module]) -> Result<KVec<(&'a Module, Role)>> {
        let mut roles = KVec::new();
        let mut add_all = |role, selects: &Rule<'_>| -> Result {
            // Each pass finds the modules that are one dependency further away.
            loop {
                let before = roles.len();
                for module in loaded {
                    let has_role = |(other, _): &(&Module, Role)| core::ptr::eq(*other, module);
                    if !roles.iter().any(has_role) && selects(module, &roles) {
                        roles.push((module, role), GFP_KERNEL)?;
                    }
                }
                if roles.len() == before {
                    return Ok(());
                }
            }
        };
        add_all(Role::Provider, &|module, _| {
            CORE_MODULES.contains(&&*module.name) || self.drivers.contains(&module.name)
        })?;
        add_all(Role::Consumer, &|module, roles| {
            let uses = |(other, _): &(&Module, Role)| module.uses.contains(&other.name);
            &*module.name != "rdmastress" && roles.iter().any(uses)
        })?;
        // After the above, so that the users of a named module are not followed with it.
        add_all(Role::Consumer, &|module, _| {
            self.others.contains(&module.name)
        })?;
        add_all(Role::Helper, &|module, roles| {
            roles.iter().any(|(user, role)| {
                let is_of_driver = *role == Role::Helper || self.drivers.contains(&user.name);
                is_of_driver && user.uses.contains(&module.name)
            })
        })?;
        Ok(roles)
    }
}
