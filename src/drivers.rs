// SPDX-License-Identifier: GPL-2.0

//! What is known of each driver that its devices do not advertise. Nothing here touches a device.
//!
//! A [`Quirk`] changes what `check` asks of a driver. A [`KnownFault`] changes no verdict: it is
//! found like any other, and the finding then names it. A driver that has no file gets
//! [`Driver::UNKNOWN`], which assumes what is safe on any hardware and excuses nothing.

pub(crate) mod allocators;
mod fault;

mod bnxt_re;
mod cxgb4;
mod erdma;
mod hfi1;
mod hns;
mod irdma;
mod mana;
mod mlx4;
mod mlx5;
mod qedr;
pub(crate) mod rxe;
pub(crate) mod siw;

pub(crate) use fault::{KnownFault, Symptom};

use crate::{
    ib::types::{Properties, Quirk, Quirks},
    report::Finding,
    util::text::Named,
};
use kernel::prelude::*;

/// The properties of a driver.
#[derive(Debug)]
pub(crate) struct Driver {
    /// Its `enum rdma_driver_id`. That is part of the kernel's ABI, and unlike the name of a
    /// module it is still there when the driver is built in.
    id: u32,
    /// What its devices do not advertise.
    pub(crate) properties: Properties,
    /// Those that it reports. Where two fit a finding, the first is named.
    pub(crate) known_faults: &'static [KnownFault],
}

/// Every driver that has a file.
pub(crate) const DRIVERS: [&Driver; 12] = [
    &bnxt_re::DRIVER,
    &cxgb4::DRIVER,
    &erdma::DRIVER,
    &hfi1::DRIVER,
    &hns::DRIVER,
    &irdma::DRIVER,
    &mana::DRIVER,
    &mlx4::DRIVER,
    &mlx5::DRIVER,
    &qedr::DRIVER,
    &rxe::DRIVER,
    &siw::DRIVER,
];

impl Driver {
    /// A driver of which nothing is known.
    pub(crate) const UNKNOWN: Self = Self {
        id: 0,
        properties: Properties::UNKNOWN,
        known_faults: &[],
    };

    /// Returns the driver with this `enum rdma_driver_id`.
    pub(crate) fn with_id(id: u32) -> &'static Self {
        let known = DRIVERS.into_iter().find(|driver| driver.id == id);
        known.unwrap_or(&Self::UNKNOWN)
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
