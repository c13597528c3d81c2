// SPDX-License-Identifier: GPL-2.0

//! Counts the asynchronous events of the device.

use crate::{
    ib::{AsyncEvent, Subscriber},
    report::{record, Run, Value},
    sys::{self, log, MILLISECOND},
    util::text::{display, Text},
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The most pairs of a kind and a port. One place more is kept for a fatal error.
const MAX_TALLIES: usize = 256;

struct Tally {
    event: AsyncEvent,
    count: u64,
    /// How many of them the kernel log has been told of.
    logged: u64,
    first: u64,
    last: u64,
}

#[pin_data]
pub(super) struct Events {
    #[pin]
    tallies: Mutex<KVVec<Tally>>,
    uncounted: AtomicU64,
}

impl Events {
    pub(super) fn new() -> Result<Arc<Self>> {
        let tallies = KVVec::with_capacity(MAX_TALLIES + 1, GFP_KERNEL)?;
        let events = pin_init!(Self {
            tallies <- new_mutex!(tallies),
            uncounted: AtomicU64::new(0),
        });
        Arc::pin_init(events, GFP_KERNEL)
    }

    /// Logs the events that are new, and returns how many there have been in all.
    pub(super) fn log(&self, title: &str) -> u64 {
        let mut tallies = self.tallies.lock();
        for tally in tallies.iter_mut().filter(|it| it.logged != it.count) {
            let (name, port) = (tally.event.name(), tally.event.port);
            let place = display(|f| port.map_or(Ok(()), |it| write!(f, " on port {it}")));
            log!(
                pr_info,
                "{title}: event: {name}{place} ({} so far)",
                tally.count
            );
            tally.logged = tally.count;
        }
        tallies
            .iter()
            .map(|it| it.count)
            .fold(0, u64::saturating_add)
    }

    /// Reports the events of a watch that began at `start`.
    pub(super) fn report(&self, start: u64, run: &mut Run) -> Result {
        let (tallies, ms) = (self.tallies.lock(), |time: u64| {
            time.saturating_sub(start) / MILLISECOND
        });
        if tallies.iter().any(|it| it.event.is_fatal()) {
            run.mark_inconclusive(
                "the device reported a fatal error, after which it reports no overruns",
            )?;
        }
        let rows = tallies.iter().map(|tally| {
            record! {
                "event": Text::of(tally.event.name()),
                "code": tally.event.code,
                "port": tally.event.port,
                "count": tally.count,
                "first_ms": ms(tally.first),
                "last_ms": ms(tally.last),
            }
        });
        run.facts.set("events", Value::list(rows))?;
        match self.uncounted.load(Relaxed) {
            0 => Ok(()),
            count => run.note(format_args!("{count} more events are not listed")),
        }
    }
}

impl Subscriber for Events {
    fn event(&self, event: AsyncEvent) {
        let (mut tallies, now) = (self.tallies.lock(), sys::now());
        if let Some(tally) = tallies.iter_mut().find(|it| it.event == event) {
            (tally.count, tally.last) = (tally.count.saturating_add(1), now);
            return;
        }
        let tally = Tally {
            event,
            count: 1,
            logged: 0,
            first: now,
            last: now,
        };
        let has_room = tallies.len() < MAX_TALLIES || event.is_fatal();
        if !has_room || tallies.push_within_capacity(tally).is_err() {
            self.uncounted.fetch_add(1, Relaxed);
        }
    }
}
