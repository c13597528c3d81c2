// SPDX-License-Identifier: GPL-2.0

//! Fills and checks the messages of a `bw` with `verify=1`.
//!
//! Each message has contents of its own, and a place of its own until it has been checked. The target
//! of READs cannot know when one has ended, so it fills its places once, and the requester clears its
//! own before each post.

use crate::{
    cmd::traffic::{
        model::{
            bw::{split_id, BwState},
            params::{Bw, Op},
            payload::Payload,
            BadCompletion, CompletionFault, Role,
        },
        pass::Pass,
    },
    ib::{types::Completion, Buffer},
};
use kernel::prelude::*;

pub(super) struct Verifier<'a> {
    pass: &'a Pass<'a>,
    params: &'a Bw,
    buffer: &'a Buffer<'a>,
    /// A copy of the message that is being written or checked.
    message: KVVec<u8>,
}

impl<'a> Verifier<'a> {
    /// Also fills what the peer is to READ.
    #[inline(never)]
    pub(super) fn new(
        pass: &'a Pass<'a>,
        params: &'a Bw,
        buffer: &'a Buffer<'a>,
    ) -> Result<KBox<Self>> {
        let mut verifier = Self {
            pass,
            params,
            buffer,
            message: KVVec::from_elem(0, params.size as usize, GFP_KERNEL)?,
        };
        if params.op == Op::Read && params.is_target(pass.role) {
            for qp in 0..params.qps {
                for number in 0..params.slots() {
                    pass.channel.poll().map_err(|_| EINTR)?;
                    verifier.write_source(qp, number, params.size)?;
                }
            }
        }
        Ok(KBox::new(verifier, GFP_KERNEL)?)
    }

    fn payload(&self, qp: u32, number: u64, sender: Role) -> Payload {
        let round = match self.params.op {
            Op::Read => self.params.slot(number),
            Op::Send | Op::Write => number,
        };
        Payload {
            seed: self.pass.side.test.seed,
            qp,
            round: round as u32,
            sender,
        }
    }

    fn write_source(&mut self, qp: u32, number: u64, bytes: u32) -> Result {
        let payload = self.payload(qp, number, self.pass.role);
        let message = self.message.get_mut(..bytes as usize).ok_or(ERANGE)?;
        payload.write(message);
        let [source, _] = self.params.offsets(qp, number);
        self.buffer.write(source as usize, message)
    }

    /// Prepares message `number` of `qp`, which is about to be posted.
    #[inline(never)]
    pub(super) fn fill(&mut self, qp: u32, number: u64, bytes: u32) -> Result {
        self.pass.worker.beat();
        if self.params.op != Op::Read {
            return self.write_source(qp, number, bytes);
        }
        let message = self.message.get_mut(..bytes as usize).ok_or(ERANGE)?;
        message.fill(0);
        let [_, sink] = self.params.offsets(qp, number);
        self.buffer.write(sink as usize, message)
    }

    /// Checks the message that a good `completion` has delivered, if any. A READ has `read_bytes`.
    #[inline(never)]
    pub(super) fn check(
        &mut self,
        state: &BwState,
        completion: Completion,
        read_bytes: u32,
    ) -> Result<(), BadCompletion> {
        let (qp, number) = split_id(completion.id);
        let bytes = match self.params.op {
            _ if completion.is_receive() => state.arrived_size(qp),
            Op::Read => Some(read_bytes),
            Op::Send | Op::Write => return Ok(()),
        };
        self.pass.worker.beat();
        let payload = self.payload(qp, number, self.pass.role.peer());
        let [_, sink] = self.params.offsets(qp, number);
        // The state has checked the identifier, so the message is in the buffer.
        let stray = || state.failure(CompletionFault::Stray, completion);
        let message = bytes.and_then(|bytes| self.message.get_mut(..bytes as usize));
        let message = message.ok_or_else(stray)?;
        self.buffer
            .read(sink as usize, message)
            .map_err(|_| stray())?;
        let completion = Completion {
            bytes: message.len() as u32,
            ..completion
        };
        payload
            .check(message)
            .map_err(|corruption| state.failure(CompletionFault::Corrupt(corruption), completion))
    }
}
