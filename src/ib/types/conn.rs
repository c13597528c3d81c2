// SPDX-License-Identifier: GPL-2.0

//! The parameters of a connection.

use core::net::IpAddr;

/// How to make connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ConnParams {
    /// The local address.
    pub(crate) addr: Option<IpAddr>,
    /// The port to listen on, or 0 for any.
    pub(crate) tcp_port: u16,
    /// The type of service.
    pub(crate) tos: u8,
    /// The transport's retry count.
    pub(crate) retry: u8,
    /// The exponent of the ACK timeout.
    pub(crate) ack_timeout: Option<u8>,
}
