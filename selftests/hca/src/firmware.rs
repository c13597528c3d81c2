// SPDX-License-Identifier: GPL-2.0

//! What a model offers to the PCI function around it and to the control window.

use std::time::Instant;

use crate::fault::Fault;
use crate::host::Host;
use crate::icm::PageMap;
use crate::pci::Identity;

/// Named figures, in the order in which they are reported.
pub type Figures = Vec<(&'static str, u64)>;

pub trait Firmware: Send {
    fn identity(&self) -> &'static Identity;

    /// Reads BAR 0 into `data`, which arrives zeroed.
    fn read(&mut self, offset: usize, data: &mut [u8]);

    /// Writes one 32-bit register of BAR 0.
    fn write(&mut self, host: &Host, offset: usize, value: [u8; 4]);

    /// Forgets every object and page. Cumulative figures and standing faults remain.
    fn reset(&mut self);

    /// Does whatever has become due while the driver was silent.
    fn tick(&mut self, _host: &Host, _now: Instant) {}

    fn figures(&self) -> Figures;

    /// How many objects of each type the firmware owns.
    fn objects(&self) -> Figures;

    /// Restarts the cumulative figures.
    fn mark(&mut self);

    /// The ICM address space, on models that have one.
    fn page_map(&self) -> Option<&PageMap> {
        None
    }

    /// Offers or withholds the firmware's own figure for ICM in use.
    fn offer_figure(&mut self, _offered: bool) -> Result<(), String> {
        Err("only mlx5 firmware has an ICM figure of its own".into())
    }

    /// Applies a fault. Returns what to tell the user, or why the model cannot have it.
    fn inject(&mut self, host: &Host, fault: Fault) -> Result<String, String>;
}
