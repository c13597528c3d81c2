// SPDX-License-Identifier: GPL-2.0

//! Executes the steps of a script through libibverbs, and tells the model what happened.

use crate::{
    cmd::check::contract::{
        layout, BadKey, DeviceProfile, End, EventCounts, Model, Opcode, Posted, Region, Rule, Step,
        TrialCompletion, Violation, WrSpec,
    },
    ib::types::{QpCap, QpState, Status},
    pair::{sge, wait_for, Pair, QKEY},
    regions::{wrong_key, Arena, Backing, Regions},
    trials::Failure,
};
use rdmastress_verbs::{c, Errno, RecvWr, Refused, SendWr, UdAddress, Wc};
use std::{thread, time::Duration};

/// The upper bits of every `wr_id`, so that one which a driver zeroes or truncates is noticed.
const ID_MAGIC: u64 = 0x7e57 << 48;
/// How long the device gets for work that no completion will show.
const SILENT_WORK_TIME: Duration = Duration::from_millis(2);

/// Why a script ends early.
pub enum Stop {
    Violation(Violation),
    /// A verb has failed that the model does not judge.
    Other(Failure),
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Other(errno.into())
    }
}

/// Returns `errno` as the model has it.
fn error(errno: Errno) -> kernel::error::Error {
    kernel::error::Error::from_errno(-(errno as i32))
}

fn must_succeed<T>(verb: &'static str, result: Result<T, Errno>) -> Result<T, Violation> {
    result.map_err(|errno| Rule::VerbFailed(verb, error(errno)).into())
}

/// Returns what the device and these QPs can do.
pub fn profile(pair: &Pair<'_>, backing: Backing) -> DeviceProfile {
    let port = pair.port;
    let granted = pair.a.qp.granted;
    let receives = pair.srq.as_ref().map(|srq| srq.granted);
    let read_sge = port.attrs.orig_attr.max_sge_rd.max(1) as u32;
    DeviceProfile {
        iwarp: port.target.is_iwarp,
        queues: QpCap {
            send_wr: granted.max_send_wr,
            recv_wr: receives.map_or(granted.max_recv_wr, |srq| srq.max_wr),
            send_sge: granted.max_send_sge,
            recv_sge: receives.map_or(granted.max_recv_sge, |srq| srq.max_sge),
            inline: granted.max_inline_data,
            rdma_ctxs: 0,
        },
        read_sge: read_sge * u32::from(port.reads() > 0),
        mtu: 128
            << port
                .port_attrs
                .active_mtu
                .clamp(c::IBV_MTU_256, c::IBV_MTU_4096),
        regions: true,
        is_process: true,
        has_window: backing.window_type() == Some(c::IBV_MW_TYPE_2),
        atomics: port.has_atomics()
            && (backing != Backing::OnDemand || port.pages_on_demand(c::IBV_ODP_SUPPORT_ATOMIC)),
        resizes: port.has(c::IBV_DEVICE_SRQ_RESIZE),
        driver: port.driver().properties,
    }
}

/// One execution of a script.
pub struct Executor<'a> {
    model: &'a mut Model,
    pair: &'a Pair<'a>,
    regions: Regions<'a>,
    events: EventCounts,
    /// A copy of the arena, to compare with the model.
    memory: Vec<u8>,
    timeout: Duration,
    /// The steps that have been executed, a bit for each.
    pub executed: u64,
    /// Whether something has been waited for in vain.
    pub has_timed_out: bool,
}

impl<'a> Executor<'a> {
    /// `timeout` is how long to wait for a completion or an event that is due.
    pub fn new(
        model: &'a mut Model,
        pair: &'a Pair<'a>,
        arena: &'a Arena,
        backing: Backing,
        timeout: Duration,
    ) -> Result<Self, Errno> {
        let profile = profile(pair, backing);
        let memory = model.begin(profile, pair.setup).to_vec();
        arena.memory.write(0, &memory)?;
        let regions = Regions::new(pair, arena, backing, profile.atomics);
        Ok(Self {
            model,
            pair,
            regions,
            events: EventCounts::default(),
            memory,
            timeout,
            executed: 0,
            has_timed_out: false,
        })
    }

    /// Executes those of `steps` that `chosen` has a bit for, and then flushes both QPs.
    pub fn execute(&mut self, steps: &[Step], chosen: u64) -> Result<(), Stop> {
        for (step, index) in steps.iter().zip(0..u64::BITS) {
            // The model leaves out a step whose result it could not predict.
            if chosen & (1 << index) == 0 || !self.model.can_predict(step) {
                continue;
            }
            self.executed |= 1 << index;
            if *step == Step::Destroy {
                return Ok(());
            }
            self.take(*step)?;
        }
        // Flushing makes a completion due for every request that is left.
        self.take(Step::Wait)?;
        self.take(Step::Modify(End::A, QpState::Error))?;
        self.take(Step::Modify(End::B, QpState::Error))?;
        self.settle()
    }

    fn take(&mut self, step: Step) -> Result<(), Stop> {
        let pair = self.pair;
        let modify_srq = |requests, limit| {
            let srq = pair.srq.as_ref().ok_or(Errno::EINVAL);
            srq.and_then(|srq| srq.modify(requests, limit))
                .map_err(error)
        };
        match step {
            Step::Post(_, request) | Step::Deliver(request) if request.op.is_local() => {
                match request.op {
                    Opcode::Register => self.regions.register(request.region, request.access),
                    _ => self.regions.invalidate(request.region),
                }?;
                self.model.on_registration_verb(request);
            }
            Step::Post(end, request) => self.post(end, &[request])?,
            Step::PostInList(end, request) => self.post(end, &Model::list(request))?,
            Step::Deliver(request) => {
                if let Some(receive) = self.model.receive_for(&request) {
                    self.post(End::B, &[receive])?;
                }
                // The receive may have been refused, or consumed by an earlier message.
                if self.model.can_predict(&Step::Post(End::A, request)) {
                    self.post(End::A, &[request])?;
                }
            }
            Step::Modify(end, to) => {
                let result = pair.modify(end, self.model.state(end), to, self.model.epoch());
                self.model.on_modify(end, to, result.map_err(error))?;
            }
            Step::Arm(end, arming) => {
                must_succeed("ibv_req_notify_cq", pair.side(end).cq.arm(arming.solicited))?;
                self.model.on_arm(end, arming);
            }
            Step::Deregister(region) => {
                self.regions.deregister(region);
                self.model.on_deregister(region);
            }
            Step::SetSrqLimit(limit) => self
                .model
                .on_srq_limit(limit, modify_srq(None, Some(limit)))?,
            Step::ResizeSrq(size) => self
                .model
                .on_srq_resize(size, modify_srq(Some(size), None))?,
            Step::Pipeline | Step::Wait => self.model.set_pipelining(step == Step::Pipeline),
            // The others are verbs that only the kernel has.
            _ => return Err(Errno::EOPNOTSUPP.into()),
        }
        if self.model.is_pipelining() {
            return Ok(());
        }
        self.settle()
    }

    fn sges(&mut self, end: End, id: usize, request: &WrSpec) -> Vec<c::ibv_sge> {
        let arena = self.regions.arena;
        let [mr, mr_of_other_pd] = &arena.mrs;
        let whole = if end == End::B && self.pair.setup.other_pd {
            mr_of_other_pd
        } else {
            mr
        };
        // The SGEs of an inline request hold the addresses that the process uses.
        let local = (request.via_mr && !request.inline).then(|| self.regions.keys(Region::Local));
        let mut key = local.map_or(whole.lkey(), |local| local.lkey);
        if request.bad_key == BadKey::WrongLkey {
            key = wrong_key(key);
        }
        let entries = layout::entries(id, request).map(|range| {
            let mut entry = sge(&arena.memory, range.start, range.len(), key);
            if let Some(local) = local {
                entry.addr = local.start + (range.start - layout::LOCAL.start) as u64;
            }
            entry
        });
        entries.collect()
    }

    fn send_request(&mut self, id: usize, request: &WrSpec) -> Result<SendWr<'a>, Errno> {
        let opcode = match request.op {
            Opcode::Send => c::IBV_WR_SEND,
            Opcode::SendImm => c::IBV_WR_SEND_WITH_IMM,
            Opcode::SendInv => c::IBV_WR_SEND_WITH_INV,
            Opcode::Write => c::IBV_WR_RDMA_WRITE,
            Opcode::WriteImm => c::IBV_WR_RDMA_WRITE_WITH_IMM,
            Opcode::Read => c::IBV_WR_RDMA_READ,
            Opcode::CompareSwap => c::IBV_WR_ATOMIC_CMP_AND_SWP,
            Opcode::FetchAdd => c::IBV_WR_ATOMIC_FETCH_AND_ADD,
            _ => return Err(Errno::EOPNOTSUPP),
        };
        if request.op == Opcode::SendInv {
            self.regions.on_remote_invalidation();
        }
        let remote = self.regions.keys(Region::Remote);
        let rkey = match request.bad_key {
            BadKey::WrongRkey => wrong_key(remote.rkey),
            // Each bind increments the low byte.
            BadKey::StaleRkey => (remote.rkey & !0xff) | (remote.rkey.wrapping_sub(1) & 0xff),
            _ => remote.rkey,
        };
        let remote_addr = match request.bad_key {
            BadKey::Wrap => u64::MAX - 7,
            _ => remote
                .start
                .wrapping_add_signed(layout::remote_offset(id, request) as i64),
        };
        let flags = [
            (c::IBV_SEND_SIGNALED, !request.unsignalled),
            (c::IBV_SEND_FENCE, request.fence),
            (c::IBV_SEND_SOLICITED, request.solicited),
        ];
        let operand = if request.op == Opcode::CompareSwap {
            layout::FIRST
        } else {
            layout::ADDED
        };
        let pair = self.pair;
        Ok(SendWr {
            id: ID_MAGIC | id as u64,
            opcode,
            flags: flags
                .iter()
                .map(|&(flag, is_set)| flag * u32::from(is_set))
                .sum(),
            sges: self.sges(End::A, id, request),
            inline: request.inline.then_some(&self.regions.arena.memory),
            immediate: layout::immediate(id),
            invalidate_rkey: rkey,
            remote_addr,
            rkey,
            compare_add: u64::from_ne_bytes([operand; 8]),
            swap: u64::from_ne_bytes([layout::SWAPPED; 8]),
            ud: pair.ah.as_ref().map(|ah| UdAddress {
                ah,
                qpn: pair.b.qp.number(),
                qkey: QKEY + u32::from(request.bad_key == BadKey::WrongQkey),
            }),
        })
    }

    /// Posts one list of sends or of receives.
    fn post(&mut self, end: End, requests: &[WrSpec]) -> Result<(), Stop> {
        let pair = self.pair;
        let numbered = (self.model.next_id()..).zip(requests);
        let result = if requests.iter().all(|request| request.op == Opcode::Receive) {
            let list = numbered.map(|(id, request)| RecvWr {
                id: ID_MAGIC | id as u64,
                sges: self.sges(end, id, request),
            });
            let list: Vec<_> = list.collect();
            match pair.srq.as_ref().filter(|_| end == End::B) {
                Some(srq) => srq.post(&list),
                None => pair.side(end).qp.post_recv(&list),
            }
        } else {
            let list = numbered.map(|(id, request)| self.send_request(id, request));
            pair.side(end)
                .qp
                .post_send(&list.collect::<Result<Vec<_>, _>>()?)
        };
        let posted = match result {
            Ok(()) => Posted::All,
            Err(Refused { errno, index }) => Posted::Refused(error(errno), index),
        };
        Ok(self.model.on_post(end, requests, posted)?)
    }

    fn count_events(&mut self) {
        let Pair {
            port, a, b, srq, ..
        } = self.pair;
        let events = &mut self.events;
        while let Some(cq) = port.channel.next_event() {
            for (count, side) in events.completions.iter_mut().zip([a, b]) {
                *count += u64::from(cq == side.cq.address());
            }
        }
        while let Some(event) = port.context.next_event() {
            let is_about = |address| u64::from(event.element == address);
            match event.event_type {
                c::IBV_EVENT_CQ_ERR => {
                    events.overruns += is_about(a.cq.address()) + is_about(b.cq.address())
                }
                c::IBV_EVENT_SQ_DRAINED => events.drained += is_about(a.qp.address()),
                c::IBV_EVENT_QP_LAST_WQE_REACHED => events.last_wqe += is_about(b.qp.address()),
                c::IBV_EVENT_SRQ_LIMIT_REACHED => {
                    events.limit += srq.as_ref().map_or(0, |srq| is_about(srq.address()))
                }
                _ => (),
            }
        }
    }

    fn completion(&mut self, end: End, wc: Wc) -> TrialCompletion {
        let remote = self.regions.keys(Region::Remote);
        TrialCompletion {
            id: u8::try_from(wc.id ^ ID_MAGIC).ok().map(usize::from),
            status: Status(wc.status),
            names_qp: wc.qp == self.pair.side(end).qp.number(),
            op: match wc.opcode {
                c::IBV_WC_SEND => Some(Opcode::Send),
                c::IBV_WC_RDMA_WRITE => Some(Opcode::Write),
                c::IBV_WC_RDMA_READ => Some(Opcode::Read),
                c::IBV_WC_COMP_SWAP => Some(Opcode::CompareSwap),
                c::IBV_WC_FETCH_ADD => Some(Opcode::FetchAdd),
                c::IBV_WC_RECV => Some(Opcode::Receive),
                c::IBV_WC_RECV_RDMA_WITH_IMM => Some(Opcode::WriteImm),
                _ => None,
            },
            bytes: wc.bytes,
            immediate: wc.immediate,
            invalidated: wc.invalidated_rkey.map(|rkey| rkey == remote.rkey),
            from_requester: wc.src_qp == self.pair.a.qp.number(),
        }
    }

    /// Gives the model the new completions and events, and returns what is due and has not come.
    fn poll(&mut self) -> Result<Option<Violation>, Stop> {
        // The events are read before the CQs, so that each has its completion in the model.
        self.count_events();
        for end in [End::A, End::B] {
            while let Some(wc) = must_succeed("ibv_poll_cq", self.pair.side(end).cq.poll())? {
                let completion = self.completion(end, wc);
                self.model.on_completion(end, &completion)?;
            }
        }
        let model = &mut *self.model;
        model.check_events(&self.events)?;
        let missing = model
            .missing_completion()
            .or_else(|| model.missing_event(&self.events));
        if missing.is_some() || !model.may_have_written() {
            return Ok(missing);
        }
        self.regions.arena.memory.read(0, &mut self.memory)?;
        // A wrong byte is final, unless data may still arrive after the last completion.
        match model.check_memory(&self.memory) {
            Some(violation) if !model.may_write_late() => Err(violation.into()),
            missing => Ok(missing),
        }
    }

    fn wait(&mut self) -> Result<(), Stop> {
        let mut missing = None;
        wait_for(self.timeout, || {
            missing = self.poll()?;
            Ok::<_, Stop>(missing.is_none().then_some(()))
        })?;
        self.has_timed_out = missing.is_some();
        missing.map_or(Ok(()), |violation| Err(violation.into()))
    }

    /// Waits for everything that is due, and checks it.
    fn settle(&mut self) -> Result<(), Stop> {
        self.wait()?;
        if self.model.may_be_busy() {
            thread::sleep(SILENT_WORK_TIME);
            self.wait()?;
        }
        self.model.on_quiescent();
        Ok(())
    }
}
