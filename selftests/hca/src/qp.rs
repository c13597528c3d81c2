// SPDX-License-Identifier: GPL-2.0

//! The QP state machine. The adapters differ only in where a context keeps each attribute.

use crate::command::Status;
use crate::field::Field;

/// The states in the encoding that all three adapters use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    SendError = 4,
    Drained = 5,
    Error = 6,
}

const STATE: Field = Field::bits(0, 4);

/// Bits of the mask by which a transition names the optional attributes that it sets.
mod optional {
    pub const REMOTE_READ: u64 = 1 << 1;
    pub const REMOTE_ATOMIC: u64 = 1 << 2;
    pub const REMOTE_WRITE: u64 = 1 << 3;
    pub const PKEY_INDEX: u64 = 1 << 4;
    pub const QKEY: u64 = 1 << 5;
    pub const RNR_TIMER: u64 = 1 << 6;
}

#[derive(Clone, Copy)]
pub enum Transition {
    ResetToInit,
    InitToInit,
    InitToRtr,
    RtrToRts,
    RtsToRts,
    RtsToSqd,
    SqdToSqd,
    SqdToRts,
    SqeToRts,
    ToError,
    ToReset,
}

/// Where a context keeps the attributes that can change after INIT.
pub struct Layout {
    pub size: usize,
    pub remote_read: Field,
    pub remote_atomic: Field,
    pub remote_write: Field,
    pub pkey_index: Field,
    pub qkey: Field,
    pub rnr_timer: Field,
    /// What else INIT to RTR sets: the path and the responder's side.
    pub responder: &'static [Field],
    /// What RTR to RTS sets.
    pub requester: &'static [Field],
}

#[derive(Default)]
pub struct Qp {
    state: State,
    context: Vec<u8>,
}

impl Qp {
    pub fn state(&self) -> State {
        self.state
    }

    /// Enters a state without a command, as a failed work request does.
    pub fn enter(&mut self, state: State) {
        self.state = state;
    }

    /// Makes a transition, and copies from the context `given` the attributes that the transition
    /// requires and the optional ones that `mask` selects.
    pub fn modify(
        &mut self,
        layout: &Layout,
        transition: Transition,
        mask: u64,
        given: &[u8],
    ) -> Result<(), Status> {
        use {State::*, Transition::*};

        self.state = match (transition, self.state) {
            (ToReset, _) => Reset,
            (ToError, _) => Error,
            (ResetToInit, Reset) | (InitToInit, Init) => Init,
            (InitToRtr, Init) => ReadyToReceive,
            (RtrToRts, ReadyToReceive)
            | (RtsToRts, ReadyToSend)
            | (SqdToRts, Drained)
            | (SqeToRts, SendError) => ReadyToSend,
            (RtsToSqd, ReadyToSend) | (SqdToSqd, Drained) => Drained,
            _ => return Err(Status::BadQpState),
        };
        match transition {
            ToReset => self.context.clear(),
            ToError => {}
            ResetToInit => self.context = given.iter().copied().take(layout.size).collect(),
            InitToRtr => {
                // This transition requires the RNR timer, which later ones may change.
                self.copy(layout.responder, given);
                self.copy_optional(layout, mask | optional::RNR_TIMER, given);
            }
            RtrToRts => {
                self.copy(layout.requester, given);
                self.copy_optional(layout, mask, given);
            }
            _ => self.copy_optional(layout, mask, given),
        }
        Ok(())
    }

    fn copy(&mut self, fields: &[Field], given: &[u8]) {
        for field in fields {
            field.set(&mut self.context, field.get(given));
        }
    }

    fn copy_optional(&mut self, layout: &Layout, mask: u64, given: &[u8]) {
        for (bit, field) in [
            (optional::REMOTE_READ, layout.remote_read),
            (optional::REMOTE_ATOMIC, layout.remote_atomic),
            (optional::REMOTE_WRITE, layout.remote_write),
            (optional::PKEY_INDEX, layout.pkey_index),
            (optional::QKEY, layout.qkey),
            (optional::RNR_TIMER, layout.rnr_timer),
        ] {
            if mask & bit != 0 {
                self.copy(&[field], given);
            }
        }
    }

    /// The context as a query reports it.
    pub fn context(&self, layout: &Layout) -> Vec<u8> {
        let mut context = self.context.clone();
        context.resize(layout.size, 0);
        STATE.set(&mut context, self.state as u64);
        context
    }
}

#[cfg(test)]
mod tests {
    use super::{Transition::*, *};

    const UNUSED: Field = Field::bytes(4, 1);
    const LAYOUT: Layout = Layout {
        size: 4,
        remote_read: UNUSED,
        remote_atomic: UNUSED,
        remote_write: UNUSED,
        pkey_index: UNUSED,
        rnr_timer: UNUSED,
        qkey: Field::bytes(1, 1),
        responder: &[Field::bytes(2, 1)],
        requester: &[Field::bytes(3, 1)],
    };

    #[test]
    fn each_transition_sets_only_its_own_attributes() {
        let mut qp = Qp::default();
        qp.modify(&LAYOUT, ResetToInit, 0, &[0, 1, 1, 1]).unwrap();
        qp.modify(&LAYOUT, InitToRtr, 0, &[2; 4]).unwrap();
        qp.modify(&LAYOUT, RtrToRts, 0, &[3; 4]).unwrap();
        assert_eq!(qp.context(&LAYOUT), [0x30, 1, 2, 3]);
        qp.modify(&LAYOUT, RtsToRts, optional::QKEY, &[4; 4])
            .unwrap();
        assert_eq!(qp.context(&LAYOUT), [0x30, 4, 2, 3]);
    }

    #[test]
    fn a_state_cannot_be_skipped() {
        let refused = Qp::default().modify(&LAYOUT, RtrToRts, 0, &[]);
        assert_eq!(refused, Err(Status::BadQpState));
    }
}
