// SPDX-License-Identifier: GPL-2.0

//! The record of ICM on mlx5: anonymous pages that the firmware asks for and gives back.
//!
//! Objects are charged in bytes. The firmware's target is its start-up pages, plus as many
//! multiples of `STEP_PAGES` as the charges need. Once all page requests are answered, the pages
//! held therefore depend only on the live objects.

use std::time::{Duration, Instant};

use crate::command::Status;
use crate::firmware::Counters;
use crate::host::PAGE_SIZE;
use crate::icm::MAX_PAGES;

pub const BOOT_PAGES: u64 = 8;
pub const INIT_PAGES: u64 = 256;
const START_PAGES: u64 = BOOT_PAGES + INIT_PAGES;
/// The part of the start-up pages that the firmware uses itself.
const OWN_PAGES: u64 = 136;
const STEP_PAGES: u64 = 64;

#[derive(Default)]
pub struct Faults {
    /// Bytes that stay charged when an object is destroyed.
    pub lose: u64,
    /// How long after the last create or destroy pages are offered back.
    pub late: Duration,
    pub limit: Option<u64>,
}

#[derive(Default)]
pub struct Pool {
    pub faults: Faults,
    held: Vec<u64>,
    /// Whether the adapter is between INIT_HCA and TEARDOWN_HCA.
    running: bool,
    /// Bytes of live objects.
    charged: u64,
    lost: u64,
    /// Bytes that the waiting creates want.
    wanted: u64,
    /// Whether the driver has yet to answer a request. There is one at a time.
    request_pending: bool,
    host_out_of_memory: bool,
    /// The time of the last create or destroy. Those clear it, and the next `request` sets it.
    idle_since: Option<Instant>,
    given: u64,
    returned: u64,
}

impl Pool {
    fn held(&self) -> u64 {
        self.held.len() as u64
    }

    fn limit(&self) -> u64 {
        self.faults.limit.unwrap_or(MAX_PAGES).min(MAX_PAGES)
    }

    /// The pages that would be in use with `more` bytes charged.
    fn need(&self, more: u64) -> u64 {
        let bytes = self.charged.saturating_add(self.lost).saturating_add(more);
        bytes.div_ceil(PAGE_SIZE).saturating_add(OWN_PAGES)
    }

    /// The pages in use, as the firmware reports them. It holds more than it uses.
    pub fn in_use(&self) -> u64 {
        if self.running {
            self.need(0)
        } else {
            0
        }
    }

    /// The pages that the firmware will hold once its requests are answered.
    fn target(&self) -> u64 {
        if !self.running {
            return 0;
        }
        let beyond = self.need(self.wanted).saturating_sub(START_PAGES);
        let stepped = beyond
            .next_multiple_of(STEP_PAGES)
            .saturating_add(START_PAGES);
        // A limit does not take away pages that are in use already.
        let floor = self.in_use().min(self.held());
        stepped.min(self.limit()).max(floor)
    }

    /// Charges for a new object. Returns false if the host must first give more pages.
    pub fn charge(&mut self, bytes: u64) -> Result<bool, Status> {
        let need = self.need(bytes);
        if need > self.limit() {
            return Err(Status::ExceedsLimit);
        }
        if need > self.held() {
            self.wanted = self.wanted.saturating_add(bytes);
            return Ok(false);
        }
        self.charged = self.charged.saturating_add(bytes);
        self.idle_since = None;
        Ok(true)
    }

    pub fn uncharge(&mut self, bytes: u64) {
        self.charged = self.charged.saturating_sub(bytes);
        self.lost = self.lost.saturating_add(self.faults.lose);
        self.idle_since = None;
    }

    /// How many pages to ask for now, or to offer if negative.
    pub fn request(&mut self, now: Instant) -> Option<i64> {
        let idle = now.duration_since(*self.idle_since.get_or_insert(now));
        if self.request_pending || !self.running {
            return None;
        }
        let change = (self.target() as i64).saturating_sub(self.held() as i64);
        // Waiting creates are retried only when a request is answered, so while there are any,
        // request at least one page.
        let change = match change {
            ..=0 if self.wanted != 0 => 1,
            ..0 if idle < self.faults.late => 0,
            change => change,
        };
        self.request_pending = change != 0;
        self.request_pending.then_some(change)
    }

    pub fn give(&mut self, pages: Vec<u64>) -> Result<(), Status> {
        let count = pages.len() as u64;
        if self.held().saturating_add(count) > MAX_PAGES {
            return Err(Status::ExceedsLimit);
        }
        self.given = self.given.saturating_add(count);
        self.held.extend(pages);
        Ok(())
    }

    /// The host has no memory for the pages that were asked for.
    pub fn cannot_give(&mut self) {
        self.host_out_of_memory = true;
    }

    /// Hands back at most `count` pages: fewer if some have come into use since they were offered.
    pub fn take(&mut self, count: u64) -> Vec<u64> {
        let count = count.min(self.held().saturating_sub(self.target()));
        self.returned = self.returned.saturating_add(count);
        self.held
            .split_off(self.held().saturating_sub(count) as usize)
    }

    /// Closes the open request; the waiting creates must ask again. Returns whether the host said
    /// that it had no memory.
    pub fn close_request(&mut self) -> bool {
        self.request_pending = false;
        self.wanted = 0;
        std::mem::take(&mut self.host_out_of_memory)
    }

    pub fn start(&mut self) {
        self.running = true;
    }

    /// After this every page can be taken, the lost ones too.
    pub fn stop(&mut self) {
        self.running = false;
        self.charged = 0;
        self.lost = 0;
        self.close_request();
    }

    pub fn reset(&mut self) {
        self.stop();
        self.take(u64::MAX);
    }

    pub fn mark(&mut self) {
        self.given = 0;
        self.returned = 0;
    }

    pub fn counters(&self) -> Counters {
        vec![
            ("held", self.held()),
            ("mapped", self.given),
            ("unmapped", self.returned),
            ("icm", self.in_use()),
            ("target", self.target()),
        ]
    }
}

#[cfg(test)]
mod tests;
