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
mod cq;
mod device;
mod events;
pub(crate) mod factory;
mod gid;
mod handlers;
pub(crate) mod misuse;
mod mr;
mod pair;
mod pd;
mod port;
mod qp;
mod references;
mod restrack;
mod srq;
pub(crate) mod types;

pub(crate) use ah::{Ah, AhAttr};
pub(crate) use buffer::{Access, Buffer, Span};
pub(crate) use client::{Adapter, Client, UserOnlyDevice};
pub(crate) use cq::{Batch, Cq, BATCH};
pub(crate) use device::{Device, Resource};
pub(crate) use events::{AsyncEvent, Subscriber, Subscription};
pub(crate) use handlers::Events;
pub(crate) use mr::Mr;
pub(crate) use pair::{arena::Arena, Pair, Site};
pub(crate) use pd::Pd;
pub(crate) use port::{Port, Transport};
pub(crate) use qp::{
    post::Opcode,
    view::{BadQpAttr, ConnectAttrs, QpView},
    Qp, QpSpec,
};
pub(crate) use references::Reference;
pub(crate) use restrack::{CqInfo, QpInfo, Registry};
pub(crate) use srq::Srq;

use kernel::{error::from_err_ptr, prelude::*};

/// The owner that `rdma resource` shows for our objects.
pub(crate) const OWNER: &CStr = c"rdmastress";

/// The pointer inside a wrapper.
struct Handle<T>(*mut T);

// SAFETY: Verbs objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: The verbs are reentrant (Documentation/infiniband/core_locking.rst), and the wrappers
// take `&mut self` for those that must not run at once on one object.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a create returned.
    fn new(created: *mut T) -> Result<Self> {
        match from_err_ptr(created)? {
            object if object.is_null() => Err(EFAULT),
            object => Ok(Self(object)),
        }
    }
}
