// SPDX-License-Identifier: GPL-2.0

//! The states in which an error leaves the two QPs.

use crate::{
    cmd::check::contract::{End, Model, Rule, Violation},
    ib::types::{QpState, QpType, Status},
};

/// What the specification says of a QP's state after an error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum StateAfter {
    /// Nothing, or it has been checked.
    #[default]
    Any,
    /// It is the one that the QP was last put in.
    Unchanged,
    Error,
    /// SQE, or else ERR, to which drivers without that state go.
    SendError,
    /// A message that is too long for its receive is dropped. Adapters fail the QP instead, and
    /// give the receive a length error.
    UnchangedOrLengthError,
}

/// Where a request has failed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Failure {
    AtRequester,
    /// The responder has no receive for it, or does not let it in.
    Refused,
    /// Its receive is too short.
    TooLong,
    /// Its receive has a bad key.
    BadReceive,
}

impl Model {
    /// Predicts the states after `failure`, which was the only thing in flight.
    pub(super) fn expect_states(&mut self, failure: Failure) {
        use StateAfter::*;
        let [a, b] = match (self.setup.qp_type, failure) {
            // An iWARP QP has states of its own.
            _ if self.profile.iwarp => [Any, Any],
            (QpType::Rc, Failure::AtRequester) => [Error, Unchanged],
            (QpType::Rc, _) => [Error, Error],
            (_, Failure::AtRequester) => [SendError, Unchanged],
            (_, Failure::Refused) => [Unchanged, Unchanged],
            (_, Failure::TooLong) if self.may_fail_at_long_message() => [Unchanged, Any],
            (_, Failure::TooLong) => [Unchanged, UnchangedOrLengthError],
            (_, Failure::BadReceive) => [Unchanged, Any],
        };
        self.qp_mut(End::A).state_after = a;
        self.qp_mut(End::B).state_after = b;
    }

    /// Notes a completion from the CQ of `end`.
    pub(super) fn on_status(&mut self, end: End, status: Status) {
        let state_after = &mut self.qp_mut(end).state_after;
        if *state_after == StateAfter::UnchangedOrLengthError && status == Status::LENGTH_ERROR {
            *state_after = StateAfter::Any;
        }
    }

    /// Tells whether the state of the QP of `end` is to be checked now.
    pub(crate) fn is_state_due(&self, end: End) -> bool {
        self.qp(end).state_after != StateAfter::Any
    }

    /// Says what is wrong if a query gives `state`. A driver may take a while to change it.
    pub(crate) fn wrong_state(&self, end: End, state: QpState) -> Option<Violation> {
        let qp = self.qp(end);
        let expected = match qp.state_after {
            StateAfter::Any => state,
            StateAfter::Unchanged | StateAfter::UnchangedOrLengthError => qp.state,
            StateAfter::SendError if state != QpState::Error => QpState::Sqe,
            StateAfter::SendError | StateAfter::Error => QpState::Error,
        };
        (state != expected).then(|| Rule::WrongState(end, state, expected).into())
    }

    /// Notes that both states have been checked.
    pub(crate) fn on_states_checked(&mut self) {
        self.qps
            .iter_mut()
            .for_each(|qp| qp.state_after = StateAfter::Any);
    }
}
