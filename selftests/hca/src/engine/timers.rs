// SPDX-License-Identifier: GPL-2.0

//! One timer for each QP that waits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Timers {
    by_qp: BTreeMap<u64, Instant>,
    by_time: BTreeSet<(Instant, u64)>,
}

impl Timers {
    pub fn is_empty(&self) -> bool {
        self.by_qp.is_empty()
    }

    pub fn start(&mut self, qp: u64, delay: Duration) {
        self.cancel(qp);
        if let Some(time) = Instant::now().checked_add(delay) {
            self.by_qp.insert(qp, time);
            self.by_time.insert((time, qp));
        }
    }

    pub fn cancel(&mut self, qp: u64) {
        if let Some(time) = self.by_qp.remove(&qp) {
            self.by_time.remove(&(time, qp));
        }
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<u64> {
        let due = self.by_time.range(..=(now, u64::MAX));
        let due: Vec<u64> = due.map(|(_, qp)| *qp).collect();
        for qp in &due {
            self.cancel(*qp);
        }
        due
    }
}
