// SPDX-License-Identifier: GPL-2.0

//! The terms in which a driver's file describes its private structures and functions.
//!
//! Everything is given by name, and is looked up in the BTF of the loaded module. A name that is
//! missing, or that has another type, is an error and never a wrong reading.

pub(crate) mod cq_state;
pub(super) mod hcr;
pub(crate) mod icm;
pub(super) mod icm_table;
pub(crate) mod numbers;
pub(crate) mod queues;

use super::{FragilePath, DRIVERS};
use crate::{
    ib::Device,
    sys::{
        compat::ENODATA,
        layout::{Address, Layouts},
    },
    trace::Function,
    util::{
        btf::Types,
        error::{error, DetailedError},
    },
};
use icm::IcmHooks;
use kernel::prelude::*;
use numbers::NumberSource;
use queues::Queues;

/// The private structures and functions of one driver.
pub(crate) struct Internals {
    /// The module that registers the RDMA device.
    pub(crate) module: &'static str,
    /// The way from the `ib_device` to the driver's own device, in the types of `module`.
    pub(super) device: &'static [Hop],
    /// The module that declares the driver's own device, if that is another.
    pub(super) core_module: Option<&'static str>,
    /// How to count its object numbers.
    pub(crate) numbers: Option<NumberSource>,
    /// How to follow its ICM and its firmware commands.
    pub(crate) icm: Option<IcmHooks>,
    /// How to read its CQs and QPs, and to catch an overrun.
    pub(crate) queues: Option<Queues>,
    /// The faults that injected failures run into.
    pub(super) fragile_paths: &'static [FragilePath],
}

impl Internals {
    /// Those of a driver of which nothing is known.
    pub(super) const UNKNOWN: Self = Self {
        module: "",
        device: &[],
        core_module: None,
        numbers: None,
        icm: None,
        queues: None,
        fragile_paths: &[],
    };

    /// Returns those of every driver in the table.
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> + Clone {
        DRIVERS.iter().map(|driver| &driver.internals)
    }

    /// Returns those of the module that runs `device`.
    ///
    /// BTF and hooks go by the module's name, so that decides, and not the driver's ID. A vendor's
    /// version of a module is matched whatever its ID, and a built-in driver is not.
    pub(crate) fn of(device: &Device) -> &'static Self {
        let known = Self::all().find(|internals| device.has_driver(internals.module));
        known.unwrap_or(&Self::UNKNOWN)
    }

    /// Finds the driver's own structure for `device`.
    pub(crate) fn locate<'a>(
        &self,
        device: &Device,
        layouts: &'a Layouts,
    ) -> Result<DriverDevice<'a>, DetailedError> {
        let mut types = layouts.of(self.module)?;
        let address = Hop::follow(self.device, Address(device.as_ptr() as u64), &types)?;
        if let Some(core_module) = self.core_module {
            types = layouts.of(core_module)?;
        }
        Ok(DriverDevice { address, types })
    }
}

/// A driver's own structure for a device, such as an `mthca_dev` or an `mlx5_core_dev`.
pub(crate) struct DriverDevice<'a> {
    /// Where it is.
    pub(crate) address: Address,
    /// The types of the module that declares it.
    pub(super) types: Types<'a>,
}

/// The way from one structure of a driver to another. Each names a member and its type.
#[derive(Clone, Copy)]
pub(crate) enum Hop {
    /// To the structure in which the present one is this member.
    Container(&'static str, &'static str),
    /// To where this member points.
    Pointer(&'static str, &'static str),
    /// To an element of this array.
    Element(&'static str, &'static str, u64),
}

impl Hop {
    /// Takes `hops` from the structure at `start`. Fails with `ENODATA` at a null pointer.
    pub(super) fn follow(
        hops: &[Self],
        start: Address,
        types: &Types<'_>,
    ) -> Result<Address, DetailedError> {
        hops.iter().try_fold(start, |address, hop| match *hop {
            Self::Container(path, name) => Ok(address.container(types.structure(path, name)?)),
            Self::Pointer(path, name) => {
                match address.follow(types.pointer(path, name)?).ok_or(EFAULT)? {
                    Address::NULL => Err(error!(ENODATA, "this function has no {path}")),
                    target => Ok(target),
                }
            }
            Self::Element(path, name, index) => {
                let element = address.element(types.structure(path, name)?, index);
                element.ok_or_else(|| error!(EINVAL, "{path} has no element {index}"))
            }
        })
    }
}

/// Functions of a driver to hook as they return, and the decoder `D` for those calls.
pub(crate) struct CallHooks<D: ?Sized> {
    /// The functions.
    pub(crate) functions: &'static [Function],
    /// Creates the decoder for one device.
    pub(crate) decoder: fn(&DriverDevice<'_>) -> Result<KBox<D>, DetailedError>,
}

/// Moves a decoder to the heap. Unlike `KBox::new`, this also builds in the host tests.
pub(super) fn boxed<D>(decoder: D) -> Result<KBox<D>> {
    KBox::init(decoder, GFP_KERNEL)
}
