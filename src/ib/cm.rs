// SPDX-License-Identifier: GPL-2.0

//! Owning wrappers for rdma_cm.

mod bad_connect;
mod connection;
mod endpoint;
mod events;
mod id;
mod listener;

pub(crate) use bad_connect::{BadBind, BadConnect};
pub(crate) use connection::{Connection, Listener};
pub(crate) use endpoint::Endpoint;
pub(crate) use id::CmId;
pub(crate) use listener::{Dialled, Door, Request};
