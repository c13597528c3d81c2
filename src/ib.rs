// SPDX-License-Identifier: GPL-2.0

//! Owning wrappers for the kernel verbs.
//!
//! An object borrows what it depends on, so destroying things in the wrong order does not compile.
//! Dropping an object destroys it. A destroy that fails is recorded on the [`Device`].

pub(crate) mod abi;
mod ah;
pub(crate) mod allocator;
mod buffer;
mod client;
pub(crate) mod cm;
mod counters;
mod cq;
mod device;
mod events;
pub(crate) mod factory;
mod gid;
mod history;
mod link;
pub(crate) mod misuse;
mod mr;
mod pd;
mod port;
mod qp;
mod references;
mod register;
mod restrack;
mod srq;
pub(crate) mod types;

pub(crate) use ah::{Ah, AhAttr};
pub(crate) use buffer::{Buffer, Span};
pub(crate) use client::{Adapter, Client, UserOnlyDevice};
pub(crate) use counters::EventCounters;
pub(crate) use cq::{Completions, Cq, WcBatch};
pub(crate) use device::{Device, Resource};
pub(crate) use events::{event_name, AsyncEvent, ObjectEvent, Subscriber, Subscription};
pub(crate) use mr::{MappedMr, Mr, MrKeys};
pub(crate) use pd::Pd;
pub(crate) use port::{Link, Port, Transport};
pub(crate) use qp::{
    modify::{BadQpAttr, ConnectAttrs, QKEY},
    owned::OwnedQp,
    post::{wrong_key, Access, WorkRequest, WrChain},
    rw::{Pages, Transfer, TransferSpec},
    shared::SharedQp,
    Qp, QpSpec,
};
pub(crate) use references::Reference;
pub(crate) use restrack::{CqInfo, ObjectInfo, Owner, QpInfo, Restrack, RestrackLayout};
pub(crate) use srq::Srq;

use kernel::{error::from_err_ptr, prelude::*};

/// The owner that `rdma resource` shows for our objects.
pub(crate) const OWNER: &CStr = c"rdmastress";

/// The pointer inside a wrapper, whose own invariant says for how long it is valid.
struct Handle<T>(*mut T);

// SAFETY: A verbs object may be used and destroyed by any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: Drivers must be reentrant, even on one object (Documentation/infiniband/core_locking.rst).
// The core is not: it replaces the GID reference of an AH or a QP without a lock when that is
// modified. So `Ah::modify` takes `&mut self`, and `Qp` is not `Sync`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    fn as_ptr(&self) -> *mut T {
        self.0
    }

    /// Takes what a create returned, which may be an `ERR_PTR`. Null is a driver's bug.
    fn new(created: *mut T) -> Result<Self> {
        let object = from_err_ptr(created)?;
        if object.is_null() {
            return Err(EFAULT);
        }
        Ok(Self(object))
    }
}
