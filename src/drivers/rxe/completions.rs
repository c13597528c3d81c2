// SPDX-License-Identifier: GPL-2.0

//! The completions that rxe writes, in the form that their consumer polls.

use crate::{
    drivers::internals::{
        boxed,
        queues::{CompletionDecoder, CompletionHooks, FailedRequest},
    },
    ib::types::Status,
    sys::layout::Address,
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::DetailedError,
    },
};

const POST: Function = Function(c"rdma_rxe:rxe_cq_post");

pub(super) const HOOKS: CompletionHooks = CompletionHooks {
    functions: &[POST],
    decoder: |types| Ok(boxed(RxeCompletions::new(types)?)?),
};

struct RxeCompletions {
    arguments: [Argument; 2],
    ib_cq: Member,
    is_user: Member,
    /// Both forms begin alike, up to this.
    status: Member,
    user_qp: Member,
    kernel_qp: Member,
    qp_number: Member,
}

impl RxeCompletions {
    fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            arguments: POST.entry_arguments(types, ["cq", "cqe"])?,
            ib_cq: types.structure("rxe_cq.ibcq", "ib_cq")?,
            is_user: types.number("rxe_cq.is_user")?,
            status: types.number("rxe_cqe.uibwc.status")?,
            user_qp: types.number("rxe_cqe.uibwc.qp_num")?,
            kernel_qp: types.pointer("rxe_cqe.ibwc.qp", "ib_qp")?,
            qp_number: types.number("ib_qp.qp_num")?,
        })
    }
}

impl CompletionDecoder for RxeCompletions {
    fn failed_request(&self, call: &Call<'_>) -> Option<FailedRequest> {
        let [cq, entry] = self.arguments.map(|argument| Address(call.get(argument)));
        let status = Status(entry.number(self.status)? as u32);
        if status == Status::SUCCESS || status == Status::FLUSHED {
            return None;
        }
        let qp = match cq.number(self.is_user)? {
            0 => entry.follow(self.kernel_qp)?.number(self.qp_number)?,
            _ => entry.number(self.user_qp)?,
        };
        Some(FailedRequest {
            status,
            cq: cq.plus(self.ib_cq.offset),
            qp: qp as u32,
        })
    }
}
