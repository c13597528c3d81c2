// SPDX-License-Identifier: GPL-2.0

//! Owning wrappers for rdma_cm.
//!
//! A client calls [`connect`], and a server takes each [`ConnectRequest`] from its [`Listener`].
//! [`Listener::connect_pair`] does both on one thread.

mod bad_bind;
mod bad_connect;
mod connection;
mod endpoint;
mod events;
mod id;
mod listener;
mod multicast;

pub(crate) use bad_bind::BadBind;
pub(crate) use bad_connect::BadConnect;
pub(crate) use connection::{connect, ConnectReply, Connection};
pub(crate) use endpoint::Endpoint;
pub(crate) use id::CmId;
pub(crate) use listener::{ConnectRequest, Listener};
pub(crate) use multicast::{Group, Member};
