// SPDX-License-Identifier: GPL-2.0

//! Owning wrappers for the kernel verbs.
//!
//! An object borrows what it depends on, so destroying things in the wrong order does not compile.
//! Dropping an object destroys it. A destroy that fails is recorded on the [`Device`].

pub(crate) mod abi;
mod ah;
mod buffer;
mod client;
mod cm;
mod connection;
mod cq;
mod device;
mod door;
mod endpoint;
mod events;
mod gid;
mod handlers;
mod inbox;
mod mishap;
pub(crate) mod misuse;
mod mr;
mod pair;
mod pd;
mod port;
mod post;
mod qp;
mod references;
mod srq;
mod view;

pub(crate) use ah::{Ah, Path};
pub(crate) use buffer::{Access, Buffer, Span};
pub(crate) use client::{Adapter, Client};
pub(crate) use cm::CmId;
pub(crate) use connection::{Connection, Listener};
pub(crate) use cq::{Batch, Cq, BATCH};
pub(crate) use device::{Device, Resource};
pub(crate) use door::{Dialled, Door, Request};
pub(crate) use endpoint::Endpoint;
pub(crate) use events::{AsyncEvent, Subscriber, Subscription};
pub(crate) use handlers::Events;
pub(crate) use mishap::{BadBind, Mishap};
pub(crate) use mr::Mr;
pub(crate) use pair::{Arena, Pair, Site};
pub(crate) use pd::Pd;
pub(crate) use port::{Port, Transport};
pub(crate) use post::Verb;
pub(crate) use qp::{Qp, QpSpec};
pub(crate) use references::Reference;
pub(crate) use srq::Srq;
pub(crate) use view::{QpView, Spoil, Wiring};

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
