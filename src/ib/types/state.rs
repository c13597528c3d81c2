// SPDX-License-Identifier: GPL-2.0

//! The states of a QP, and the transitions between them.

use crate::util::text::named;

named! {
    /// The state of a QP, in the order of `enum ib_qp_state`.
    QpState {
        /// As created.
        Reset = "RESET",
        /// Bound to a port.
        Init = "INIT",
        /// Ready to receive.
        Rtr = "RTR",
        /// Ready to send.
        Rts = "RTS",
        /// Send queue drained: new sends are queued, and not started.
        Sqd = "SQD",
        /// Send queue error: a send has failed, and receives continue.
        Sqe = "SQE",
        /// Error: all requests are flushed.
        Error = "ERR",
    }
}

/// What a driver may answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expect {
    /// It must succeed.
    Grant,
    /// It must fail.
    Refuse,
    /// It may do either.
    Either,
}

impl QpState {
    /// Returns what an InfiniBand or RoCE driver may answer when asked to go on to `next`.
    pub(crate) fn expect(self, next: Self) -> Expect {
        use QpState::*;
        match (self, next) {
            // The specification allows RESET to ERR, and the core's table does not. Many
            // adapters have no SQD for kernel consumers.
            (Reset, Error) | (Rts | Sqd, Sqd) => Expect::Either,
            (_, Reset | Error) | (Reset | Init, Init) | (Init, Rtr) => Expect::Grant,
            (Rtr | Rts | Sqd | Sqe, Rts) => Expect::Grant,
            _ => Expect::Refuse,
        }
    }

    /// Returns the states that a new QP goes through to get here. No verb leads to SQE.
    pub(crate) fn route(self) -> Option<&'static [Self]> {
        use QpState::*;
        Some(match self {
            Reset => &[],
            Init => &[Init],
            Rtr => &[Init, Rtr],
            Rts => &[Init, Rtr, Rts],
            Sqd => &[Init, Rtr, Rts, Sqd],
            Error => &[Init, Rtr, Rts, Error],
            Sqe => return None,
        })
    }
}
