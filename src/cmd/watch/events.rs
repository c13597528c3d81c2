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

/// The most pairs of an event type and a port. One more entry is reserved for a fatal error.
const MAX_COUNTS: usize = 256;

/// The events of one type on one port.
struct EventCount {
    event: AsyncEvent,
    count: u64,
    /// How many of them have been logged.
    logged: u64,
    /// The times of the first and the latest.
    first: u64,
    last: u64,
}

#[pin_data]
pub(super) struct EventCounter {
    #[pin]
    counts: Mutex<KVVec<EventCount>>,
    uncounted: AtomicU64,
}

impl EventCounter {
    pub(super) fn new() -> Result<Arc<Self>> {
        let counts = KVVec::with_capacity(MAX_COUNTS + 1, GFP_KERNEL)?;
        let events = pin_init!(Self {
            counts <- new_mutex!(counts),
            uncounted: AtomicU64::new(0),
        });
        Arc::pin_init(events, GFP_KERNEL)
    }

    /// Logs the events that are new, and returns how many there have been in all.
    pub(super) fn log(&self, title: &str) -> u64 {
        let mut counts = self.counts.lock();
        for entry in counts
            .iter_mut()
            .filter(|entry| entry.logged != entry.count)
        {
            let name = entry.event.name();
            let port = entry.event.port;
            let on_port = display(|f| port.map_or(Ok(()), |port| write!(f, " on port {port}")));
            log!(
                pr_info,
                "{title}: event: {name}{on_port} ({} so far)",
                entry.count
            );
            entry.logged = entry.count;
        }
        counts
            .iter()
            .map(|entry| entry.count)
            .fold(0, u64::saturating_add)
    }

    /// Reports the events of a watch that began at `start`.
    #[inline(never)]
    pub(super) fn report(&self, start: u64, run: &mut Run) -> Result {
        let counts = self.counts.lock();
        let ms = |time: u64| time.saturating_sub(start) / MILLISECOND;
        if counts.iter().any(|entry| entry.event.is_fatal()) {
            run.mark_inconclusive(
                "the device reported a fatal error, after which it reports no overruns",
            )?;
        }
        let rows = counts.iter().map(|entry| {
            record! {
                "event": Text::of(entry.event.name()),
                "code": entry.event.code,
                "port": entry.event.port,
                "count": entry.count,
                "first_ms": ms(entry.first),
                "last_ms": ms(entry.last),
            }
        });
        run.facts.set("events", Value::list(rows))?;
        match self.uncounted.load(Relaxed) {
            0 => Ok(()),
            count => run.note(format_args!("{count} more events are not listed")),
        }
    }
}

impl Subscriber for EventCounter {
    fn event(&self, event: AsyncEvent) {
        let mut counts = self.counts.lock();
        let now = sys::now();
        if let Some(entry) = counts.iter_mut().find(|entry| entry.event == event) {
            entry.count = entry.count.saturating_add(1);
            entry.last = now;
            return;
        }
        let entry = EventCount {
            event,
            count: 1,
            logged: 0,
            first: now,
            last: now,
        };
        let has_room = counts.len() < MAX_COUNTS || event.is_fatal();
        if !has_room || counts.push_within_capacity(entry).is_err() {
            self.uncounted.fetch_add(1, Relaxed);
        }
    }
}
