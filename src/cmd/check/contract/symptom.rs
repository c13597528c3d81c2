// SPDX-License-Identifier: GPL-2.0

//! Recognises the symptoms of known faults in a trial that has failed.
//!
//! Each test looks at the steps as well as the violation, so that another fault of the same driver
//! is not taken for the known one.

use super::{
    violation::{ARMED_CQ_EVENT, COMPLETION_EVENT, LAST_WQE_REACHED, SQ_DRAINED},
    Arming, End, Opcode, PairSetup, Rule, Step, Violation, WrSpec,
};
use crate::{
    drivers::Symptom,
    ib::types::{QpState, QpType, Status},
};
use kernel::prelude::*;

impl Violation {
    /// Tells whether this violation, at the end of `steps`, is what `symptom` describes.
    pub(crate) fn shows(
        &self,
        symptom: Symptom,
        setup: PairSetup,
        steps: impl Iterator<Item = Step> + Clone,
    ) -> bool {
        let rule = self.rule;
        let concerns = |test: fn(WrSpec) -> bool| self.request.is_some_and(test);
        let is_read = concerns(|request| request.op.is_read());
        let posts = |test: fn(WrSpec) -> bool| steps.clone().filter_map(Step::request).any(test);
        let moves_to = |state| {
            let mut steps = steps.clone();
            steps.any(|step| matches!(step, Step::Modify(_, to) if to == state))
        };
        let armings = steps.clone().filter_map(|step| match step {
            Step::Arm(_, arming) => Some(arming),
            _ => None,
        });
        let arms = |test: fn(Arming) -> bool| armings.clone().any(test);
        let arms_solicited = arms(|arming| arming.solicited);
        let is_invalid = rule == Rule::Refused(EINVAL);
        let is_event_missing = rule == Rule::MissingEvent(ARMED_CQ_EVENT);
        let is_spurious = rule == Rule::SpuriousEvent(COMPLETION_EVENT);
        // Only `strict` takes the steps that cause these stalls, so one elsewhere has another cause.
        let is_strict_stall = setup.strict && rule == Rule::Lost;

        match symptom {
            // No script finds these.
            Symptom::SrqDepthOffByOne
            | Symptom::RnrWaitTimesOut
            | Symptom::PollFindsDestroyedQp
            | Symptom::SgOffsetIgnored
            | Symptom::AttachRacesDetach => false,
            // The program recognises these, since they depend on how a process made its MRs.
            Symptom::OnDemandDataMisplaced
            | Symptom::WindowBoundsIgnored
            | Symptom::BindWrapsAround
            | Symptom::InvalidateFlagMissing
            | Symptom::HugeMrWarns
            | Symptom::EmptyReceiveRefused
            | Symptom::IovaIgnored => false,
            Symptom::ResetReturnsError => {
                matches!(rule, Rule::ModifyFailed(_, QpState::Reset, EINVAL))
            }
            Symptom::InitRefusedAfterReset => {
                rule == Rule::ModifyFailed(QpState::Reset, QpState::Init, EINVAL)
                    && moves_to(QpState::Reset)
            }
            Symptom::CompletionsWrongAfterReset => {
                let is_misplaced = matches!(
                    rule,
                    Rule::Lost | Rule::CompletedTwice(_) | Rule::Overtaken | Rule::UnknownWrId(..)
                );
                is_misplaced && moves_to(QpState::Reset)
            }
            Symptom::StallAfterReset => is_strict_stall && moves_to(QpState::Reset),
            Symptom::StallAfterSqd => is_strict_stall && moves_to(QpState::Sqd),
            Symptom::FenceStallsRetry => is_strict_stall && posts(|request| request.fence),
            Symptom::UcLengthFailsQp => {
                rule == Rule::WrongState(End::B, QpState::Error, QpState::Rts)
                    && setup.qp_type == QpType::Uc
                    && setup.strict
            }
            Symptom::WriteIgnoresFence => {
                matches!(rule, Rule::WrongMemory(..))
                    && posts(|request| request.op.is_read())
                    && posts(|request| request.op.is_write() && request.fence)
            }
            Symptom::FencedReadFails => {
                rule == Rule::NoBadWr && is_read && concerns(|request| request.fence)
            }
            Symptom::ReadOvertaken => matches!(rule, Rule::Overtaken | Rule::OutOfOrder) && is_read,
            Symptom::ReadFlushedTwice => matches!(rule, Rule::CompletedTwice(_)) && is_read,
            Symptom::EmptyReadRefused => is_invalid && concerns(WrSpec::is_read_of_no_sge),
            Symptom::LocalInvRefused => {
                is_invalid && concerns(|request| request.op == Opcode::Invalidate)
            }
            Symptom::SendWithImmRefused => {
                is_invalid && concerns(|request| request.op == Opcode::SendImm)
            }
            Symptom::WideSendRefused => {
                is_invalid && concerns(|request| request.op == Opcode::Send && request.sges > 2)
            }
            Symptom::RefusalBlocksQueue => {
                // Only a request that has one of these flags leaves a mark in its slot.
                let is_marked = self.request.is_some_and(|request| {
                    let has_flag = !request.unsignalled || request.fence || request.solicited;
                    request.op != Opcode::Receive && (has_flag || setup.signal_all)
                });
                let is_flushed = rule == Rule::CompletedAfterRefusal(Status::FLUSHED) && is_marked;
                setup.misuse && (rule == Rule::Refused(ENOMEM) || is_flushed)
            }
            Symptom::NoSqDrainedEvent => rule == Rule::MissingEvent(SQ_DRAINED) && setup.strict,
            Symptom::NoLastWqeEvent => rule == Rule::MissingEvent(LAST_WQE_REACHED),
            Symptom::FlushIsUnsolicited => is_event_missing && arms_solicited && setup.strict,
            Symptom::SolicitedCancelsAll => {
                let mut after_all = armings.clone().skip_while(|arming| arming.solicited);
                is_event_missing && after_all.any(|arming| arming.solicited)
            }
            Symptom::SolicitedAtSender => {
                (is_event_missing || is_spurious)
                    && arms_solicited
                    && posts(|request| request.solicited)
            }
            Symptom::SolicitedArmsForAll => is_spurious && arms_solicited,
            Symptom::ReportMissedArmsForAll => {
                is_spurious && arms(|arming| arming.solicited && arming.report_missed)
            }
        }
    }
}
