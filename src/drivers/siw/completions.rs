// SPDX-License-Identifier: GPL-2.0

//! The completions that siw writes, which have statuses of its own.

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

const SEND: Function = Function(c"siw:siw_sqe_complete");
const RECEIVE: Function = Function(c"siw:siw_rqe_complete");

/// The `enum ib_wc_status` for each `enum siw_wc_status`. Both are part of the kernel's ABI.
const STATUSES: [u32; 10] = [0, 1, 4, 2, 5, 7, 8, 10, 9, 21];

pub(super) const HOOKS: CompletionHooks = CompletionHooks {
    functions: &[SEND, RECEIVE],
    decoder: |types| Ok(boxed(SiwCompletions::new(types)?)?),
};

struct SiwCompletions {
    /// The arguments of each function, and the CQ that it writes to.
    send: ([Argument; 2], Member),
    receive: ([Argument; 2], Member),
    qp_number: Member,
}

impl SiwCompletions {
    fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        let names = ["qp", "status"];
        Ok(Self {
            send: (
                SEND.entry_arguments(types, names)?,
                types.pointer("siw_qp.base_qp.send_cq", "ib_cq")?,
            ),
            receive: (
                RECEIVE.entry_arguments(types, names)?,
                types.pointer("siw_qp.base_qp.recv_cq", "ib_cq")?,
            ),
            qp_number: types.number("siw_qp.base_qp.qp_num")?,
        })
    }
}

impl CompletionDecoder for SiwCompletions {
    fn failed_request(&self, call: &Call<'_>) -> Option<FailedRequest> {
        let ([qp, status], cq) = if call.function == SEND {
            self.send
        } else {
            self.receive
        };
        let status = Status(*STATUSES.get(call.get(status) as usize)?);
        if status == Status::SUCCESS || status == Status::FLUSHED {
            return None;
        }
        let qp = Address(call.get(qp));
        Some(FailedRequest {
            status,
            cq: qp.follow(cq)?,
            qp: qp.number(self.qp_number)? as u32,
        })
    }
}
