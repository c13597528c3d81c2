// SPDX-License-Identifier: GPL-2.0

//! The trials of the cases that send traffic.
//!
//! The list of trials is the same on every device, but for its completion vectors. The model leaves
//! out the steps that a device cannot take, and, unless the case is for misuse, those that would
//! break a rule on it.

mod keys;
mod legal;
mod misuse;
mod polling;
mod random;

use super::{
    layout, shrink::MAX_STEPS, AccessFlags, DeviceProfile, End, Opcode, PairSetup, Region, Step,
    WrSpec,
};
use crate::{
    cmd::check::cases::{Case, Permission},
    ib::types::{QpState, QpType},
    util::text::Named,
};
use kernel::prelude::*;

/// Adds the steps of a trial to a script.
pub(crate) type ScriptWriter<'a> = dyn Fn(&mut TrialScript) + 'a;
/// Is called with each trial of a case.
pub(crate) type TrialVisitor<'a> = dyn FnMut(PairSetup, &ScriptWriter<'_>) -> Result + 'a;

/// The steps of one trial.
pub(crate) struct TrialScript {
    profile: DeviceProfile,
    setup: PairSetup,
    steps: KVVec<Step>,
    is_truncated: bool,
}

impl TrialScript {
    /// Creates an empty script, and all the memory that it takes.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            profile: DeviceProfile::default(),
            setup: PairSetup::default(),
            steps: KVVec::with_capacity(MAX_STEPS, GFP_KERNEL)?,
            is_truncated: false,
        })
    }

    /// Replaces the steps with those that `writer` has for this device.
    pub(crate) fn write(
        &mut self,
        profile: &DeviceProfile,
        setup: PairSetup,
        writer: &ScriptWriter<'_>,
    ) -> Result {
        self.profile = *profile;
        self.setup = setup;
        self.is_truncated = false;
        // Scripts add to the sizes that a driver has granted, which must not overflow. No request
        // can be as large as this limit.
        let queues = &mut self.profile.queues;
        for size in [
            &mut queues.send_sge,
            &mut queues.recv_sge,
            &mut queues.inline,
        ] {
            *size = (*size).min(1 << 16);
        }
        self.steps.clear();
        writer(self);
        (!self.is_truncated).then_some(()).ok_or(E2BIG)
    }

    /// Returns the device that it was written for.
    pub(crate) fn profile(&self) -> DeviceProfile {
        self.profile
    }

    /// Returns the steps.
    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Tells whether the steps that `taken` has a bit for include a request that the trial is about.
    pub(crate) fn is_tried_by(&self, taken: u64) -> bool {
        let is_preparation =
            |request: WrSpec| matches!(request.op, Opcode::Register | Opcode::Receive);
        let is_work = |step: &Step| {
            step.request()
                .is_some_and(|request| !is_preparation(request))
        };
        let mut steps = self.steps.iter().zip(0..u64::BITS);
        if !self.steps.iter().any(is_work) {
            return taken != 0;
        }
        steps.any(|(step, bit)| is_work(step) && (taken >> bit) & 1 == 1)
    }

    fn step(&mut self, step: Step) -> &mut Self {
        self.is_truncated |=
            self.steps.len() == MAX_STEPS || self.steps.push_within_capacity(step).is_err();
        self
    }

    fn times(&mut self, count: u32, add: impl Fn(&mut Self) -> &mut Self) -> &mut Self {
        (0..count).fold(self, |script, _| add(script))
    }

    /// Returns `request` as a consumer would make it on this transport.
    fn adapt(&self, request: WrSpec) -> WrSpec {
        let via_mr = request.via_mr || request.op.is_read() && self.profile.iwarp;
        WrSpec { via_mr, ..request }
    }

    fn post(&mut self, request: WrSpec) -> &mut Self {
        self.step(Step::Post(End::A, self.adapt(request)))
    }

    fn room_for(&self, bytes: u32) -> WrSpec {
        WrSpec::room_for(bytes, self.setup.qp_type)
    }

    fn receive(&mut self, bytes: u32) -> &mut Self {
        self.step(Step::Post(End::B, self.room_for(bytes)))
    }

    fn deliver(&mut self, request: WrSpec) -> &mut Self {
        self.step(Step::Deliver(self.adapt(request)))
    }

    /// Sends a valid 64-byte message.
    fn message(&mut self) -> &mut Self {
        self.deliver(WrSpec::new(Opcode::Send, 64))
    }

    fn register(&mut self, region: Region, access: AccessFlags) -> &mut Self {
        self.post(WrSpec {
            region,
            access,
            ..WrSpec::new(Opcode::Register, 0)
        })
    }

    fn invalidate(&mut self, region: Region) -> &mut Self {
        self.post(WrSpec {
            region,
            ..WrSpec::new(Opcode::Invalidate, 0)
        })
    }

    /// Registers both MRs.
    fn register_both(&mut self) -> &mut Self {
        if self.setup.qp_type == QpType::Ud {
            return self;
        }
        self.register(Region::Remote, AccessFlags::All)
            .register(Region::Local, AccessFlags::All)
    }

    /// Posts receives that nothing consumes, to see that they are flushed.
    fn spare_receives(&mut self) -> &mut Self {
        self.step(Step::Post(End::A, self.room_for(64))).receive(64)
    }

    fn modify_through(&mut self, end: End, states: &[QpState]) -> &mut Self {
        states
            .iter()
            .fold(self, |script, &state| script.step(Step::Modify(end, state)))
    }

    /// Resets both QPs, and connects them again.
    fn reconnect(&mut self) -> &mut Self {
        self.modify_through(End::A, &[QpState::Reset])
            .modify_through(End::B, &[QpState::Reset]);
        self.modify_through(End::B, &TO_RTS)
            .modify_through(End::A, &TO_RTS)
    }

    /// Returns the length of the longest message.
    fn max_bytes(&self) -> u32 {
        match self.setup.qp_type {
            QpType::Ud => self.profile.mtu,
            _ => layout::MAX_BYTES,
        }
    }

    /// Returns the most SGEs that `op` can have.
    fn max_sges(&self, op: Opcode) -> u32 {
        let queues = &self.profile.queues;
        match op {
            Opcode::Receive => queues.recv_sge,
            _ if op.is_read() => self.profile.read_sge.min(queues.send_sge),
            _ if op.is_atomic() => 1,
            _ => queues.send_sge,
        }
    }
}

/// The states through which a QP goes from RESET to RTS.
const TO_RTS: [QpState; 3] = [QpState::Init, QpState::Rtr, QpState::Rts];

/// Returns the opcodes of a send queue.
fn opcodes() -> impl Iterator<Item = Opcode> {
    Opcode::ALL
        .iter()
        .copied()
        .filter(|&op| op != Opcode::Receive)
}

/// The opcodes that carry data, and leave the MRs as they are.
pub(crate) const DATA_OPCODES: [Opcode; 7] = [
    Opcode::Send,
    Opcode::SendImm,
    Opcode::Write,
    Opcode::WriteImm,
    Opcode::Read,
    Opcode::CompareSwap,
    Opcode::FetchAdd,
];

/// Returns the default setup for each QP type.
fn each_qp_type() -> impl Iterator<Item = PairSetup> {
    QpType::ALL.iter().map(|&qp_type| PairSetup {
        qp_type,
        ..PairSetup::default()
    })
}

/// What decides the list of a case's trials.
#[derive(Clone, Copy)]
pub(crate) struct ScriptParams {
    /// The seed of the run.
    pub(crate) seed: u64,
    /// How many random sequences there are.
    pub(crate) sequences: u32,
    /// How many completion vectors the device has.
    pub(crate) vectors: u16,
}

/// Gives `visit` the simplest trial on `qp_type`, which shows whether traffic gets through at all.
pub(crate) fn simplest(qp_type: QpType, visit: &mut TrialVisitor<'_>) -> Result {
    let setup = PairSetup {
        qp_type,
        ..PairSetup::default()
    };
    visit(setup, &|script| _ = script.message())
}

/// Gives `visit` each trial of `case`, which has none if it sends no traffic.
pub(crate) fn each(case: Case, params: ScriptParams, visit: &mut TrialVisitor<'_>) -> Result {
    let misuse = case.permission() != Permission::None && case != Case::CqPool;
    let strict = matches!(case, Case::Strict | Case::ZeroSge);
    let any_opcode = matches!(case, Case::BadRequests | Case::BadStates | Case::Random);
    let visit = &mut |setup, writer: &ScriptWriter<'_>| {
        visit(
            PairSetup {
                misuse,
                any_opcode,
                strict,
                ..setup
            },
            writer,
        )
    };
    // These are not inlined, since the frame of the largest would be under every trial.
    match case {
        Case::Opcodes => legal::opcodes(visit),
        Case::Flags => legal::flags(visit),
        Case::Flush => legal::flush(visit),
        Case::Arming => legal::arming(visit),
        Case::Srq => legal::srq(visit),
        Case::Regions => legal::regions(visit),
        Case::Polling => polling::contexts(params.vectors, visit),
        Case::Drain => polling::drain(visit),
        Case::CqPool => polling::pool(params.vectors, visit),
        Case::BadRequests => misuse::requests(visit),
        Case::BadStates => misuse::states(visit),
        Case::BadKeys => keys::keys(visit),
        Case::Oversize => misuse::oversize(visit),
        Case::NotReady => misuse::not_ready(visit),
        Case::BadResizes => misuse::resizes(visit),
        Case::Strict => misuse::strict(visit),
        Case::ZeroSge => misuse::empty_sges(visit),
        Case::Random => random::sequences(params, visit),
        _ => Ok(()),
    }
}
