// SPDX-License-Identifier: GPL-2.0

//! Reads other consumers' CQs, as far as the layouts of the core and the driver are known.

use super::{layout::QueueLayout, view::WatchedCq};
use crate::{
    drivers::internals::cq_state::CqState,
    ib::{CqInfo, Device, Restrack, RestrackLayout},
    report::Run,
    sys::layout::{Address, Layouts},
    util::{btf::Member, error::DetailedError},
};
use kernel::{prelude::*, sync::Arc};

/// Where the core keeps the asynchronous events of a process's CQ, which are all errors.
struct UserEvents {
    object: Member,
    unread: Member,
    first_unread: Member,
    read: Member,
}

impl UserEvents {
    #[inline(never)]
    fn new(layouts: &Layouts) -> Result<Self, DetailedError> {
        let types = layouts.of("ib_uverbs")?;
        Ok(Self {
            object: types.pointer("ib_cq.uobject", "ib_ucq_object")?,
            unread: types.structure("ib_ucq_object.uevent.event_list", "list_head")?,
            first_unread: types.pointer("ib_ucq_object.uevent.event_list.next", "list_head")?,
            read: types.number("ib_ucq_object.uevent.events_reported")?,
        })
    }

    /// Tells whether the `ib_cq` at `cq` has ever had one.
    fn any(&self, cq: Address) -> Option<bool> {
        let object = cq.follow(self.object)?;
        let has_unread = object.follow(self.first_unread)? != object.plus(self.unread.offset);
        Some(has_unread || object.number(self.read)? != 0)
    }
}

/// The CQs of one device. Once it is open, it can be used in any context.
pub(in crate::cmd) struct CqReader {
    pub(super) restrack: Restrack,
    pub(super) layout: Result<KBox<QueueLayout>, DetailedError>,
    user_events: Result<UserEvents, DetailedError>,
}

impl CqReader {
    /// Fails only if not even the core's lists can be read.
    #[inline(never)]
    pub(in crate::cmd) fn open(
        device: &Device,
        layouts: &Layouts,
    ) -> Result<Arc<Self>, DetailedError> {
        let reader = Self {
            restrack: Restrack::open(device, RestrackLayout::new(layouts)?)?,
            layout: QueueLayout::of(device, layouts),
            user_events: UserEvents::new(layouts),
        };
        Ok(Arc::new(reader, GFP_KERNEL)?)
    }

    pub(super) fn layout(&self) -> Option<&QueueLayout> {
        self.layout.as_deref().ok()
    }

    /// Says why the driver's structures cannot be read, if they cannot.
    pub(in crate::cmd) fn why_no_layout(&self) -> Option<&DetailedError> {
        self.layout.as_ref().err()
    }

    /// Reads the rest of what is known of a CQ. `is_overrunning` says that it is overrunning now.
    pub(super) fn cq(&self, info: CqInfo, is_overrunning: bool) -> WatchedCq {
        let events = self.user_events.as_ref().ok();
        let events = events.filter(|_| info.owner.pid.is_some());
        let has_overrun = is_overrunning
            .then_some(true)
            .or_else(|| events?.any(info.address));
        WatchedCq {
            number: self.layout().and_then(|layout| layout.number(info.address)),
            state: self.state(&info, has_overrun == Some(true)),
            has_overrun,
            interface: self.restrack.ipoib_interface(&info),
            ..WatchedCq::new(info)
        }
    }

    /// Reads the indices of a CQ.
    pub(super) fn state(&self, info: &CqInfo, has_overrun: bool) -> Option<CqState> {
        self.layout()?.state(info, has_overrun)
    }

    /// Notes why the state of some CQs cannot be read, on a driver whose layout is known.
    pub(super) fn note_unreadable(&self, has_user_cqs: bool, run: &mut Run) -> Result {
        if let Some(Err(why)) = self.layout().map(|layout| &layout.decoder) {
            run.note(format_args!("the indices of CQs cannot be seen: {why}"))?;
        }
        if !has_user_cqs {
            return Ok(());
        }
        if let Err(why) = &self.user_events {
            run.note(format_args!("earlier overruns cannot be seen: {why}"))?;
        }
        match self.layout().and_then(|layout| layout.queues.user_cqs) {
            Some(note) => run.note(note),
            None => Ok(()),
        }
    }
}
