// SPDX-License-Identifier: GPL-2.0

//! The parameters of a connection, whether rdma_cm or `ib_modify_qp` makes it.

use super::RetryPolicy;
use core::net::IpAddr;

/// The parameters of a connection.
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
    /// The retry count after an RNR NAK. 7 means no limit.
    pub(crate) rnr_retry: u8,
    /// The exponent of the ACK timeout. By default rdma_cm derives it from the path.
    pub(crate) ack_timeout: Option<u8>,
    /// The most READs and atomics outstanding in each direction, if the device allows that many.
    pub(crate) max_reads: u8,
    /// The index of the source GID, for `ib_modify_qp`.
    pub(crate) gid: Option<u8>,
    /// The index of the P_Key, likewise.
    pub(crate) pkey: Option<u16>,
    /// The path MTU in bytes, likewise. By default it is the largest that both ports allow.
    pub(crate) mtu: Option<u16>,
    /// Whether rdma_cm is to connect QPs that `ib_modify_qp` could.
    pub(crate) rdma_cm: bool,
}

impl ConnParams {
    /// The parameters that a command does not choose.
    pub(crate) const DEFAULT: Self = Self {
        addr: None,
        tcp_port: 0,
        tos: 0,
        retry: 7,
        // A slow receiver is not a fault, and every wait for a completion has its own time limit.
        rnr_retry: 7,
        ack_timeout: None,
        // Fewer than a send queue of `check` holds, so that it also tests READs that have to wait.
        max_reads: 4,
        gid: None,
        pkey: None,
        mtu: None,
        rdma_cm: false,
    };

    /// [`Self::max_reads`] for the commands that measure throughput.
    pub(crate) const THROUGHPUT_READS: u8 = 16;

    /// The delay that an RNR NAK asks for: 0.64 ms. rdma_cm's default is 655 ms.
    pub(crate) const MIN_RNR_TIMER: u8 = 12;

    /// Tells whether a part of the path is given that rdma_cm would choose by itself.
    pub(crate) fn chooses_path(&self) -> bool {
        self.gid.is_some() || self.pkey.is_some() || self.mtu.is_some()
    }

    /// Returns the ACK timeout for a QP that is connected without rdma_cm: by default 268 ms.
    pub(crate) fn ack_timeout_without_cm(&self) -> u8 {
        self.ack_timeout.unwrap_or(16)
    }

    /// Returns how a QP that is connected without rdma_cm retransmits.
    pub(crate) fn retry_policy_without_cm(&self, uses_kernel_timer: bool) -> RetryPolicy {
        RetryPolicy {
            ack_timeout: self.ack_timeout_without_cm(),
            retry_count: self.retry,
            uses_kernel_timer,
        }
    }
}
