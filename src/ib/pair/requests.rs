// SPDX-License-Identifier: GPL-2.0

//! Posts the requests of a trial, and reads its completions.
//!
//! However wrong a key is, the address beside it lies in our memory or in no memory at all.

use super::{
    regions::{iova, later},
    Pair,
};
use crate::{
    cmd::check::contract::{
        layout, AccessFlags, BadKey, End, Op, Outcome, Posted, Region, Request,
    },
    ib::{qp::view::QKEY, types::Status},
    sys::c,
};
use core::ptr::{from_mut, null, null_mut};
use kernel::{error::to_result, prelude::*};

/// The longest list.
const LIST: usize = 3;
/// Marks our identifiers, so that one which is zeroed or cut short is seen.
const MARK: u64 = 0x7e57 << 48;
/// Turns a key into one of no MR of ours.
const WRONG: u32 = 0x40 << 16;

/// A request that a driver may take for any sort.
#[repr(C)]
union Wr {
    send: c::ib_send_wr,
    recv: c::ib_recv_wr,
    rdma: c::ib_rdma_wr,
    atomic: c::ib_atomic_wr,
    reg: c::ib_reg_wr,
    ud: c::ib_ud_wr,
}

/// Room for one list of requests.
pub(super) struct Scratch([(Wr, [c::ib_sge; layout::MAX_SGES]); LIST]);

// SAFETY: The C structures hold only numbers and raw pointers.
unsafe impl Zeroable for Wr {}
// SAFETY: The same.
unsafe impl Zeroable for Scratch {}

impl Scratch {
    pub(super) fn boxed() -> Result<KBox<Self>> {
        KBox::init(pin_init::init_zeroed::<Self>(), GFP_KERNEL)
    }
}

fn opcode(op: Op) -> c::ib_wr_opcode {
    match op {
        Op::Send | Op::Receive => c::IB_WR_SEND,
        Op::SendImm => c::IB_WR_SEND_WITH_IMM,
        Op::SendInv => c::IB_WR_SEND_WITH_INV,
        Op::Write => c::IB_WR_RDMA_WRITE,
        Op::WriteImm => c::IB_WR_RDMA_WRITE_WITH_IMM,
        Op::Read => c::IB_WR_RDMA_READ,
        Op::ReadInv => c::IB_WR_RDMA_READ_WITH_INV,
        Op::CompareSwap => c::IB_WR_ATOMIC_CMP_AND_SWP,
        Op::FetchAdd => c::IB_WR_ATOMIC_FETCH_AND_ADD,
        Op::Register => c::IB_WR_REG_MR,
        Op::Invalidate => c::IB_WR_LOCAL_INV,
        Op::MaskedCompareSwap => c::IB_WR_MASKED_ATOMIC_CMP_AND_SWP,
        Op::MaskedFetchAdd => c::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD,
        Op::AtomicWrite => c::IB_WR_ATOMIC_WRITE,
        Op::Flush => c::IB_WR_FLUSH,
        Op::BindMw => c::IB_WR_BIND_MW,
        Op::Lso => c::IB_WR_LSO,
    }
}

fn completed_op(opcode: c::ib_wc_opcode) -> Option<Op> {
    Some(match opcode {
        c::IB_WC_SEND => Op::Send,
        c::IB_WC_RDMA_WRITE => Op::Write,
        c::IB_WC_RDMA_READ => Op::Read,
        c::IB_WC_COMP_SWAP => Op::CompareSwap,
        c::IB_WC_FETCH_ADD => Op::FetchAdd,
        c::IB_WC_REG_MR => Op::Register,
        c::IB_WC_LOCAL_INV => Op::Invalidate,
        c::IB_WC_RECV => Op::Receive,
        c::IB_WC_RECV_RDMA_WITH_IMM => Op::WriteImm,
        _ => return None,
    })
}

fn flags(request: &Request) -> c_int {
    let flags = [
        (!request.unsignalled, c::IB_SEND_SIGNALED),
        (request.fence, c::IB_SEND_FENCE),
        (request.solicited, c::IB_SEND_SOLICITED),
        (request.inline, c::IB_SEND_INLINE),
        (request.checksum, c::IB_SEND_IP_CSUM),
    ];
    flags.iter().filter(|it| it.0).map(|it| it.1 as c_int).sum()
}

fn word(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}

impl Pair<'_, '_> {
    fn describe(&self, end: End, id: usize, request: &Request, list: &mut [c::ib_sge]) -> Result {
        // SAFETY: The PD is valid, and its key is constant.
        let dma_key = unsafe { (*self.pds[end as usize].raw.0).local_dma_lkey };
        let mr_key = request
            .via_mr
            .then(|| self.regions.key(Region::Local))
            .transpose()?;
        let wrong = WRONG * u32::from(request.twist == BadKey::WrongLkey);
        // An adapter would take the CPU addresses of an inline request for places to write to.
        let is_safe =
            !request.inline || self.profile.driver.uses_cpu_addresses || !request.op.scatters();
        let list = list
            .get_mut(..request.sges as usize)
            .filter(|_| is_safe)
            .ok_or(EINVAL)?;
        for (sge, range) in list.iter_mut().zip(layout::entries(id, request)) {
            let (memory, address) = self.arena.locate(&range)?;
            let addr = match mr_key {
                _ if request.inline => memory as u64,
                Some(_) => iova(Region::Local) + range.start as u64,
                None => address,
            };
            *sge = c::ib_sge {
                addr,
                length: range.len() as u32,
                lkey: mr_key.unwrap_or(dma_key) ^ wrong,
            };
        }
        Ok(())
    }

    fn rkey(&self, region: Region, twist: BadKey) -> Result<u32> {
        let key = self.regions.key(region)?;
        Ok(match twist {
            BadKey::WrongRkey => key ^ WRONG,
            BadKey::StaleRkey => later(key, -1),
            _ => key,
        })
    }

    fn access(&self, rights: AccessFlags) -> c_int {
        let write = c::IB_ACCESS_LOCAL_WRITE | c::IB_ACCESS_REMOTE_WRITE;
        let (read, atomic) = (
            c::IB_ACCESS_REMOTE_READ,
            c::IB_ACCESS_REMOTE_ATOMIC * u32::from(self.profile.atomics),
        );
        (match rights {
            AccessFlags::All => write | read | atomic,
            AccessFlags::NoRead => write | atomic,
            AccessFlags::ReadOnly => read,
            AccessFlags::NoAtomic => write | read,
        }) as c_int
    }

    /// Returns a send request, but for its identifier, its entries and its successor.
    fn build(&self, id: usize, request: &Request, is_idle: bool) -> Result<Wr> {
        let (op, twist, mut all) = (request.op, request.twist, <Wr as Zeroable>::zeroed());
        let mut wr = c::ib_send_wr {
            opcode: opcode(op),
            send_flags: flags(request),
            ..Default::default()
        };
        wr.ex.invalidate_rkey = match op {
            Op::SendInv => self.rkey(Region::Remote, twist)?,
            Op::ReadInv => self.rkey(Region::Local, BadKey::None)?,
            Op::Invalidate => self.rkey(request.region, twist)?,
            _ => layout::immediate(id).to_be(),
        };
        let remote_addr = match twist {
            BadKey::Wrap => u64::MAX - 7,
            _ => iova(Region::Remote).wrapping_add_signed(layout::reach(id, request) as i64),
        };
        if let Some(ah) = self.ah.filter(|_| op != Op::Register) {
            let remote_qkey = QKEY + u32::from(twist == BadKey::WrongQkey);
            all.ud = c::ib_ud_wr {
                wr,
                ah: ah.raw.0,
                remote_qpn: self.qp(End::B).number(),
                remote_qkey,
                ..Default::default()
            };
        } else if op == Op::Register {
            // A datagram QP would take the MR for an AH.
            self.ah.map_or(Ok(()), |_| Err(EINVAL))?;
            let (mr, key) = self.regions.prepare(request.region, id, is_idle)?;
            all.reg = c::ib_reg_wr {
                wr,
                mr,
                key,
                access: self.access(request.rights),
            };
        } else if op.is_atomic() {
            let is_swap = matches!(op, Op::CompareSwap | Op::MaskedCompareSwap);
            all.atomic = c::ib_atomic_wr {
                wr,
                remote_addr,
                rkey: self.rkey(Region::Remote, twist)?,
                compare_add: word(if is_swap {
                    layout::FIRST
                } else {
                    layout::ADDED
                }),
                swap: word(layout::SWAPPED),
                ..Default::default()
            };
        } else {
            let rkey = op
                .is_remote()
                .then(|| self.rkey(Region::Remote, twist))
                .transpose()?;
            all.rdma = c::ib_rdma_wr {
                wr,
                remote_addr,
                rkey: rkey.unwrap_or(WRONG),
            };
        }
        Ok(all)
    }

    /// Posts one list of sends or of receives, whose identifiers start at `first`.
    ///
    /// `is_idle` says that an MR which they register is not registered now.
    pub(crate) fn post(
        &mut self,
        end: End,
        first: usize,
        requests: &[Request],
        is_idle: bool,
    ) -> Result<Posted> {
        let is_receive = requests.first().ok_or(EINVAL)?.op == Op::Receive;
        let scratch = self.scratch.take().ok_or(EBUSY)?;
        let built = self.link(scratch, end, first, requests, is_idle);
        let posted = built.map(|head| {
            let (qp, mut bad) = (self.qp(end).raw, null::<Wr>());
            let srq = self.srq.filter(|_| end == End::B);
            // SAFETY: The queue is valid, the list is copied at once, and all that it refers to
            // outlives the queue.
            let result = to_result(unsafe {
                match srq {
                    _ if !is_receive => {
                        c::rdmastress_post_send(qp, head.cast(), from_mut(&mut bad).cast())
                    }
                    Some(srq) => c::rdmastress_post_srq_recv(
                        srq.raw.0,
                        head.cast(),
                        from_mut(&mut bad).cast(),
                    ),
                    None => c::rdmastress_post_recv(qp, head.cast(), from_mut(&mut bad).cast()),
                }
            });
            let mut list = scratch.0.iter().take(requests.len());
            let place = list.position(|(wr, _)| core::ptr::eq(wr, bad));
            result.map_or_else(|error| Posted::Refused(error, place), |()| Posted::All)
        });
        self.scratch = Some(scratch);
        posted
    }

    /// Builds the list in `scratch`, and returns its head.
    fn link(
        &self,
        scratch: &mut Scratch,
        end: End,
        first: usize,
        requests: &[Request],
        is_idle: bool,
    ) -> Result<*mut Wr> {
        let slots = scratch.0.get_mut(..requests.len()).ok_or(E2BIG)?;
        let mut next = null_mut::<Wr>();
        for (index, ((wr, list), request)) in slots.iter_mut().zip(requests).enumerate().rev() {
            let id = first + index;
            self.describe(end, id, request, list)?;
            let (wr_id, sg_list, num_sge) =
                (MARK | id as u64, list.as_mut_ptr(), request.sges as c_int);
            if request.op == Op::Receive {
                let mut recv = c::ib_recv_wr {
                    next: next.cast(),
                    sg_list,
                    num_sge,
                    ..Default::default()
                };
                recv.__bindgen_anon_1.wr_id = wr_id;
                wr.recv = recv;
            } else {
                *wr = self.build(id, request, is_idle)?;
                // SAFETY: Every sort of send request begins with this.
                let send = unsafe { &mut wr.send };
                (send.next, send.sg_list, send.num_sge) = (next.cast(), sg_list, num_sge);
                send.__bindgen_anon_1.wr_id = wr_id;
            }
            next = wr;
        }
        Ok(next)
    }

    /// Gives `take` some completions of `end`, and tells whether there were any.
    pub(crate) fn poll(&mut self, end: End, take: &mut dyn FnMut(&Outcome)) -> Result<bool> {
        let (qp, requester) = (self.qp(end).raw, self.qp(End::A).number());
        let polled = self.cqs[end as usize].take(self.batch)?;
        for wc in polled {
            // SAFETY: All members of both unions are plain numbers.
            let (id, extra) = unsafe { (wc.__bindgen_anon_1.wr_id, wc.ex.invalidate_rkey) };
            let id = u8::try_from(id ^ MARK).ok().map(usize::from);
            let has = |flag: c::ib_wc_flags| wc.wc_flags as u32 & flag != 0;
            id.iter().for_each(|&id| self.regions.completed(id));
            take(&Outcome {
                id,
                status: Status(wc.status),
                names_qp: wc.qp == qp,
                op: completed_op(wc.opcode),
                bytes: wc.byte_len,
                immediate: has(c::IB_WC_WITH_IMM).then(|| u32::from_be(extra)),
                invalidated: has(c::IB_WC_WITH_INVALIDATE)
                    .then(|| self.regions.key(Region::Remote) == Ok(extra)),
                from_requester: wc.src_qp == requester,
            });
        }
        Ok(!polled.is_empty())
    }
}
