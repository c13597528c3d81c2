// SPDX-License-Identifier: GPL-2.0

//! The statuses of completions, by name and with their likely causes.

use core::fmt;

const NOT_RC: &str = "an RC QP cannot have this status, so the driver is at fault";

/// The name, meaning and likely cause of each `enum ib_wc_status`.
#[rustfmt::skip]
const STATUSES: [(&str, &str, &str); 22] = [
    ("SUCCESS", "success",
     "nothing went wrong"),
    ("LOC_LEN_ERR", "local length error",
     "a message was longer than its receive, or than the port allows"),
    ("LOC_QP_OP_ERR", "local QP operation error",
     "the request does not suit the QP, or the driver built it wrongly"),
    ("LOC_EEC_OP_ERR", "local EE context operation error", NOT_RC),
    ("LOC_PROT_ERR", "local protection error",
     "a local key or a DMA mapping does not cover the buffer"),
    ("WR_FLUSH_ERR", "flushed",
     "the QP was already in error, or the connection had been closed"),
    ("MW_BIND_ERR", "memory management error",
     "an MR could not be registered"),
    ("BAD_RESP_ERR", "bad response",
     "the peer answered with an unexpected opcode"),
    ("LOC_ACCESS_ERR", "local access error",
     "the peer wrote to memory that does not allow it"),
    ("REM_INV_REQ_ERR", "remote invalid request",
     "the receive at the peer was too short, or it allows fewer READs or no such operation"),
    ("REM_ACCESS_ERR", "remote access error",
     "the peer has no such key, or its MR is too short or does not allow this"),
    ("REM_OP_ERR", "remote operation error",
     "the peer could not carry out the request; see its own report"),
    ("RETRY_EXC_ERR", "transport retry counter exceeded",
     "the peer has stopped, left or cannot be reached, or ack_timeout is too short for the path"),
    ("RNR_RETRY_EXC_ERR", "RNR retry counter exceeded",
     "the peer posted no receive in time"),
    ("LOC_RDD_VIOL_ERR", "local RDD violation", NOT_RC),
    ("REM_INV_RD_REQ_ERR", "remote invalid RD request", NOT_RC),
    ("REM_ABORT_ERR", "aborted by the peer",
     "the peer gave up on the operation"),
    ("INV_EECN_ERR", "invalid EE context number", NOT_RC),
    ("INV_EEC_STATE_ERR", "invalid EE context state", NOT_RC),
    ("FATAL_ERR", "fatal error",
     "the adapter has failed; see dmesg"),
    ("RESP_TIMEOUT_ERR", "response timeout",
     "the peer did not answer in time"),
    ("GENERAL_ERR", "general error",
     "the driver does not say; see the vendor code and dmesg"),
];

/// How a request ended. A driver may give any number.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Status(pub(crate) u32);

impl Status {
    /// It was carried out.
    pub(crate) const SUCCESS: Self = Self(0);
    /// The message was longer than its receive.
    pub(crate) const LENGTH_ERROR: Self = Self(1);
    /// It was discarded because its QP is in error.
    pub(crate) const FLUSHED: Self = Self(5);
    /// The peer did not answer.
    pub(crate) const RETRY_EXCEEDED: Self = Self(12);
    /// The peer posted no receive.
    pub(crate) const RNR_RETRY_EXCEEDED: Self = Self(13);

    /// Returns its name, meaning and likely cause.
    fn describe(self) -> (&'static str, &'static str, &'static str) {
        let unknown = ("UNKNOWN", "unknown status", "the driver made the status up");
        STATUSES.get(self.0 as usize).copied().unwrap_or(unknown)
    }

    /// Returns the name, without `IB_WC_`.
    pub(crate) fn name(self) -> &'static str {
        let (name, _, _) = self.describe();
        name
    }

    /// Tells whether what a peer sends, or fails to send, can lead to it.
    pub(crate) fn peer_could_cause(self) -> bool {
        let name = self.name();
        name.starts_with("REM_")
            || name.ends_with("RETRY_EXC_ERR")
            || matches!(
                name,
                "LOC_LEN_ERR"
                    | "WR_FLUSH_ERR"
                    | "BAD_RESP_ERR"
                    | "LOC_ACCESS_ERR"
                    | "RESP_TIMEOUT_ERR"
            )
    }

    /// Says what usually leads to it.
    pub(crate) fn cause(self) -> &'static str {
        let (_, _, cause) = self.describe();
        cause
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, meaning, _) = self.describe();
        write!(f, "{name} (status {}, {meaning})", self.0)
    }
}
