// SPDX-License-Identifier: GPL-2.0

//! What is known of each driver that its devices do not advertise.
//!
//! Each driver has one file and one row in [`DRIVERS`], and no other part of the module tests for a
//! particular driver. A driver without a file gets [`Driver::UNKNOWN`], which assumes only what is
//! safe on any hardware.
//!
//! A [`Quirk`] changes what a run asks of a driver. A [`KnownFault`] changes no verdict: it is
//! found like any other fault, and the finding then names it.

pub(crate) mod arithmetic;
mod fault;
pub(crate) mod internals;

mod bnxt_re;
mod cxgb4;
mod erdma;
mod hfi1;
mod hns;
mod ionic;
mod irdma;
mod mana;
mod mlx4;
mod mlx5;
mod mthca;
mod qedr;
pub(crate) mod rxe;
pub(crate) mod siw;

pub(crate) use fault::{FragilePath, KnownFault, Symptom};
pub(crate) use internals::Internals;

use crate::{
    ib::{
        types::{Properties, Quirk, Quirks},
        Device,
    },
    report::Finding,
    util::text::Named,
};
use kernel::prelude::*;

/// Every driver that has a file.
pub(crate) static DRIVERS: &[Driver] = &[
    bnxt_re::DRIVER,
    cxgb4::DRIVER,
    erdma::DRIVER,
    hfi1::DRIVER,
    hns::DRIVER,
    ionic::DRIVER,
    irdma::DRIVER,
    mana::DRIVER,
    mlx4::DRIVER,
    mlx5::DRIVER,
    mthca::DRIVER,
    qedr::DRIVER,
    rxe::DRIVER,
    siw::DRIVER,
];

/// Returns the fragile error paths of every driver.
pub(crate) fn fragile_paths() -> impl Iterator<Item = &'static FragilePath> {
    Internals::all().flat_map(|internals| internals.fragile_paths)
}

/// All that is known of one driver.
pub(crate) struct Driver {
    /// Its `enum rdma_driver_id`. That is part of the kernel's ABI, and unlike the name of a
    /// module it is still there when the driver is built in.
    pub(crate) id: u32,
    /// Its properties and quirks.
    pub(crate) properties: Properties,
    /// The faults of the unmodified driver. Where two fit a finding, the first is named.
    pub(crate) known_faults: &'static [KnownFault],
    /// How it arrives at its size limits, if that is known.
    pub(crate) arithmetic: Option<arithmetic::Arithmetic>,
    /// Its private structures and functions. [`Internals::of`] finds them by the module's name.
    pub(crate) internals: Internals,
}

impl Driver {
    /// A driver of which nothing is known.
    const UNKNOWN: Self = Self {
        id: 0,
        properties: Properties::UNKNOWN,
        known_faults: &[],
        arithmetic: None,
        internals: Internals::UNKNOWN,
    };

    /// Returns the driver with this `enum rdma_driver_id`.
    pub(crate) fn with_id(id: u32) -> &'static Self {
        let known = DRIVERS.iter().find(|driver| driver.id == id);
        known.unwrap_or(&Self::UNKNOWN)
    }

    /// Returns the driver of `device`.
    pub(crate) fn of(device: &Device) -> &'static Self {
        Self::with_id(device.driver_id())
    }

    /// Adds to `finding` the known fault of this driver whose symptom it `shows`, if there is one.
    pub(crate) fn name_known_fault(
        &self,
        finding: &mut Finding,
        shows: impl Fn(Symptom) -> bool,
    ) -> Result {
        let Some(fault) = self.known_faults.iter().find(|fault| shows(fault.symptom)) else {
            return Ok(());
        };
        finding.facts.set("known_fault", fault.symptom.name())?;
        finding.facts.set("known_cause", fault.cause)
    }
}
