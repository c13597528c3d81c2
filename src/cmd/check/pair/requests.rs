// SPDX-License-Identifier: GPL-2.0

//! Turns the requests of a script into work requests, and completions into the model's terms.

use super::{arena, regions::iova, Pair};
use crate::{
    cmd::check::contract::{layout, AccessFlags, BadKey, End, Region, TrialCompletion, WrSpec},
    ib::{
        types::{Opcode, Posted},
        wrong_key, Access, WorkRequest, WrChain, QKEY,
    },
};
use kernel::prelude::*;

/// The most requests that a step posts as one chain.
const MAX_CHAIN: usize = 3;
/// The upper bits of every `wr_id`, so that one which a driver zeroes or truncates is noticed.
const ID_MAGIC: u64 = 0x7e57 << 48;

static_assert!(MAX_CHAIN * layout::MAX_SGES <= WrChain::MAX_SGES);

/// Returns a word whose bytes are all `byte`.
fn word(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}

impl<'a> Pair<'a> {
    fn rkey(&mut self, region: Region, bad_key: BadKey) -> Result<u32> {
        let rkey = self.regions.keys(region)?.rkey;
        Ok(match bad_key {
            BadKey::WrongRkey => wrong_key(rkey),
            // Each registration increments the low byte.
            BadKey::StaleRkey => rkey & !0xff | rkey.wrapping_sub(1) & 0xff,
            _ => rkey,
        })
    }

    fn access(&self, flags: AccessFlags) -> Access {
        let write = flags != AccessFlags::ReadOnly;
        Access {
            local_write: write,
            remote_write: write,
            remote_read: flags != AccessFlags::NoRead,
            remote_atomic: self.profile.atomics && write && flags != AccessFlags::NoAtomic,
        }
    }

    /// Returns the work request for `request`, without its spans and the MR that it registers.
    fn work_request(&mut self, id: usize, request: &WrSpec) -> Result<WorkRequest<'a>> {
        let opcode = request.op;
        let bad_key = request.bad_key;
        let local_mr = request.via_mr.then(|| self.regions.keys(Region::Local));
        let invalidate_rkey = match opcode {
            Opcode::SendInv => self.rkey(Region::Remote, bad_key)?,
            Opcode::ReadInv => self.rkey(Region::Local, BadKey::None)?,
            Opcode::Invalidate => self.rkey(request.region, bad_key)?,
            _ => 0,
        };
        let rkey = if opcode.is_remote() {
            self.rkey(Region::Remote, bad_key)?
        } else {
            wrong_key(0)
        };
        let remote_addr = match bad_key {
            BadKey::Wrap => u64::MAX - 7,
            _ => {
                iova(Region::Remote).wrapping_add_signed(layout::remote_offset(id, request) as i64)
            }
        };
        let compare_add = match opcode {
            Opcode::CompareSwap | Opcode::MaskedCompareSwap => layout::FIRST,
            _ => layout::ADDED,
        };
        Ok(WorkRequest {
            id: ID_MAGIC | id as u64,
            opcode,
            spans: &[],
            local_mr: local_mr.transpose()?,
            wrong_lkey: bad_key == BadKey::WrongLkey,
            unsignalled: request.unsignalled,
            fence: request.fence,
            solicited: request.solicited,
            inline: request.inline,
            checksum: request.checksum,
            immediate: layout::immediate(id),
            invalidate_rkey,
            remote_addr,
            rkey,
            compare_add: word(compare_add),
            swap: word(layout::SWAPPED),
            remote_qpn: self.qps.get(End::B)?.number(),
            remote_qkey: QKEY + u32::from(bad_key == BadKey::WrongQkey),
            registration: None,
        })
    }

    /// Posts one chain of sends or of receives, whose identifiers start at `first_id`.
    ///
    /// `is_mr_invalid` says that an MR which they register is not registered now.
    #[inline(never)]
    pub(in crate::cmd::check) fn post(
        &mut self,
        end: End,
        first_id: usize,
        requests: &[WrSpec],
        is_mr_invalid: bool,
    ) -> Result<Posted> {
        if requests.len() > MAX_CHAIN {
            return Err(E2BIG);
        }
        // A whole chain would take too much of the stack.
        let mut wrs = KVec::from_elem(WorkRequest::default(), requests.len(), GFP_KERNEL)?;
        self.spans.clear();
        for ((wr, request), id) in wrs.iter_mut().zip(requests).zip(first_id..) {
            if request.op == Opcode::Register {
                self.regions
                    .prepare_registration(request.region, is_mr_invalid)?;
            }
            *wr = self.work_request(id, request)?;
            for range in layout::entries(id, request) {
                let pushed = self.spans.push_within_capacity(arena::span(range));
                pushed.map_err(|_| E2BIG)?;
            }
        }

        // The spans and the MRs can be borrowed only now that they no longer change.
        let mut spans = self.spans.as_slice();
        for (wr, request) in wrs.iter_mut().zip(requests) {
            let count = request.sges as usize;
            (wr.spans, spans) = spans.split_at_checked(count).ok_or(E2BIG)?;
            let mr = self.regions.mr(request.region);
            wr.registration = mr.map(|mr| (mr, self.access(request.access)));
        }
        self.qps.get(end)?.post_chain(self.chain, &wrs)
    }

    /// Calls `each` with every completion in the CQ of `end`, until it fails.
    ///
    /// The outer error is that of `ib_poll_cq`.
    pub(in crate::cmd::check) fn drain<E>(
        &mut self,
        end: End,
        mut each: impl FnMut(&TrialCompletion) -> Result<(), E>,
    ) -> Result<Result<usize, E>> {
        let qp = self.qps.get(end)?.address();
        let requester_qpn = self.qps.get(End::A)?.number();
        let is_remote_rkey = |rkey| self.regions.has_rkey(Region::Remote, rkey);
        // The model fails at the first completion too many, so no limit is needed.
        self.cqs[end as usize].drain(self.batch, None, |mut completions| {
            completions.try_for_each(|completion| {
                each(&TrialCompletion {
                    id: u8::try_from(completion.id ^ ID_MAGIC).ok().map(usize::from),
                    status: completion.status,
                    names_qp: completion.qp == qp,
                    op: completion.opcode,
                    bytes: completion.bytes,
                    immediate: completion.immediate,
                    invalidated: completion.invalidated_rkey.map(is_remote_rkey),
                    from_requester: completion.src_qp == requester_qpn,
                })
            })
        })
    }
}
