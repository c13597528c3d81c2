// SPDX-License-Identifier: GPL-2.0

//! What a model offers to the PCI function around it and to the control window.

use std::time::Instant;

use crate::fault::Fault;
use crate::host::Host;
use crate::icm::PageMap;
use crate::pci::Identity;

/// Named counters, in the order in which they are reported.
pub type Counters = Vec<(&'static str, u64)>;

pub trait Firmware: Send {
    fn identity(&self) -> &'static Identity;

    /// Reads BAR 0 into `data`, which arrives zeroed.
    fn read(&mut self, offset: usize, data: &mut [u8]);

    /// Writes one 32-bit register of BAR 0.
    fn write(&mut self, host: &Host, offset: usize, value: [u8; 4]);

    /// Takes a write to BAR 2, or one to BAR 0 that is not 32 bits wide, whole and in order.
    /// `offset` counts from the start of the BAR; no adapter has doorbells in both.
    fn doorbell(&mut self, _host: &Host, _offset: usize, _value: &[u8]) {}

    /// Forgets every object and page. Cumulative counters and injected faults remain.
    fn reset(&mut self);

    /// Called periodically, for work that is triggered by time and not by a command.
    fn tick(&mut self, _host: &Host, _now: Instant) {}

    /// Whether a work request waits for a tick. Ticks come every 2 ms while one does.
    fn has_timers(&self) -> bool {
        false
    }

    fn counters(&self) -> Counters;

    /// How many objects of each type the firmware owns.
    fn objects(&self) -> Counters;

    /// Zeroes the cumulative counters.
    fn mark(&mut self);

    /// The ICM address space, on models that have one.
    fn page_map(&self) -> Option<&PageMap> {
        None
    }

    /// Sets whether the firmware has the register that reports how much ICM it uses.
    fn set_reports_icm_usage(&mut self, _enabled: bool) -> Result<(), String> {
        Err("only mlx5 firmware has an ICM figure of its own".into())
    }

    /// Applies a fault. Returns what to tell the user, or why the model does not support it.
    fn inject(&mut self, host: &Host, fault: Fault) -> Result<String, String>;
}
