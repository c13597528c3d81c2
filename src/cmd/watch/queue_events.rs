// SPDX-License-Identifier: GPL-2.0

//! Counts the events of other consumers' QPs and SRQs, and their requests that fail.
//!
//! None is a finding: a consumer gets them whenever its peer goes away.

use super::{
    reader::CqReader,
    slots::{self, Slots},
    verbs::pointer,
};
use crate::{
    ib::{event_name, types::Status, ObjectEvent, Owner},
    report::{record, Run, Value},
    sys::{self, log, MILLISECOND},
    trace::{Call, EntryHandler, EntryHooks, Function},
    util::{
        error::DetailedError,
        text::{display, Text},
    },
};
use kernel::{prelude::*, sync::Arc};

/// The most sorts in each of the two lists.
const MAX_SORTS: usize = 128;

/// The core passes the events of every QP on through this. Its first argument is the event.
const QP_EVENT: Function = Function(c"ib_core:__ib_qp_event_handler");
/// The same for a process's SRQ. Those of a kernel consumer go straight to its own handler.
const SRQ_EVENT: Function = Function(c"ib_uverbs:ib_uverbs_srq_event_handler");

/// The first event or failure of one sort for one owner.
struct First {
    time: u64,
    owner: Owner,
    /// Absent for an SRQ.
    qp: Option<u32>,
    /// An `enum ib_event_type` or `enum ib_wc_status`.
    code: u32,
}

pub(super) struct QueueEvents {
    reader: Arc<CqReader>,
    events: Slots<First>,
    failures: Slots<First>,
}

impl QueueEvents {
    #[inline(never)]
    pub(super) fn new(reader: Arc<CqReader>) -> Result<Arc<Self>> {
        let events = Self {
            reader,
            events: Slots::new(MAX_SORTS, || Ok(()))?,
            failures: Slots::new(MAX_SORTS, || Ok(()))?,
        };
        Ok(Arc::new(events, GFP_KERNEL)?)
    }

    /// Starts to count.
    #[inline(never)]
    pub(super) fn hook(this: &Arc<Self>) -> Result<EntryHooks<Self>, DetailedError> {
        let layout = this.reader.layout();
        let completions = layout.map_or(&[][..], |layout| layout.completion_functions());
        let functions = Iterator::chain([QP_EVENT, SRQ_EVENT].iter(), completions);
        EntryHooks::of_existing(functions.copied(), this.clone())
    }

    fn record(&self, call: &Call<'_>) -> Option<()> {
        let restrack = &self.reader.restrack;
        let (list, owner, qp, code) = if call.function == QP_EVENT {
            let event = ObjectEvent::read(pointer(call, 0))?;
            let qp = restrack.qp(event.object)?;
            (&self.events, qp.owner, Some(qp.number), event.code)
        } else if call.function == SRQ_EVENT {
            let event = ObjectEvent::read(pointer(call, 0))?;
            let owner = restrack.srq_owner(event.object)?;
            (&self.events, owner, None, event.code)
        } else {
            let failed = self.reader.layout()?.failed_request(call)?;
            let cq = restrack.cq(failed.cq)?;
            // A pool's CQ does not belong to the consumer.
            let qp = restrack.qp_numbered(failed.qp);
            let owner = qp.map_or(cq.owner, |qp| qp.owner);
            (&self.failures, owner, Some(failed.qp), failed.status.0)
        };
        list.record(slots::key(&(owner, code)), |()| First {
            time: sys::now(),
            owner,
            qp,
            code,
        });
        Some(())
    }

    /// Logs the sorts after the first `logged` of each list, and counts them there.
    #[inline(never)]
    pub(super) fn log(&self, title: &str, logged: &mut [usize; 2]) {
        for (_, first) in self.events.iter().skip(logged[0]) {
            let object = display(|f| match first.qp {
                Some(number) => write!(f, "QP {number}"),
                None => f.write_str("an SRQ"),
            });
            let (name, owner) = (event_name(first.code), first.owner);
            log!(pr_info, "{title}: event: {name} on {object} of {owner}");
            logged[0] += 1;
        }
        for (_, first) in self.failures.iter().skip(logged[1]) {
            let (status, owner) = (Status(first.code), first.owner);
            let qp = first.qp.unwrap_or_default();
            log!(
                pr_info,
                "{title}: completion: {status} on QP {qp} of {owner}"
            );
            logged[1] += 1;
        }
    }

    /// Reports those of a watch that began at `start`.
    #[inline(never)]
    pub(super) fn report(&self, start: u64, run: &mut Run) -> Result {
        let describe = |first: &First, count: u64| {
            record! {
                "owner": Text::of(first.owner.name()),
                "pid": first.owner.pid,
                "qp": first.qp,
                "count": count,
                "first_ms": first.time.saturating_sub(start) / MILLISECOND,
                "code": first.code,
            }
        };
        let events = self.events.iter().map(|(slot, first)| {
            let mut row = describe(first, slot.count())?;
            row.set("event", Text::of(event_name(first.code)))?;
            Ok::<_, Error>(row)
        });
        run.facts.set("queue_events", Value::list(events))?;
        let failures = self.failures.iter().map(|(slot, first)| {
            let mut row = describe(first, slot.count())?;
            row.set("status", Status(first.code).name())?;
            Ok::<_, Error>(row)
        });
        let layout = self.reader.layout();
        let are_seen = layout.is_some_and(|layout| !layout.completion_functions().is_empty());
        let failures = are_seen.then(|| Value::list(failures));
        run.facts.set("error_completions", failures)?;
        match self
            .events
            .unrecorded()
            .saturating_add(self.failures.unrecorded())
        {
            0 => Ok(()),
            count => run.note(format_args!(
                "{count} more events of queues and error completions are not listed"
            )),
        }
    }
}

impl EntryHandler for QueueEvents {
    fn entered(&self, call: &Call<'_>) {
        self.record(call);
    }
}
