// SPDX-License-Identifier: GPL-2.0

//! Where the model allows for the quirks of a driver.

use super::pending::Queue;
use crate::{
    cmd::check::contract::{End, Model, Step, WrSpec},
    ib::types::{QpState, QpType, Quirk},
};

impl Model {
    /// The case `strict` allows for no quirk that a driver could fix.
    fn allows_for(&self, quirk: Quirk) -> bool {
        self.profile.driver.quirks.has(quirk) && !self.setup.strict
    }

    /// Tells whether `request` is valid, but this driver may refuse it.
    pub(super) fn may_refuse_read(&self, request: WrSpec) -> bool {
        self.allows_for(Quirk::ReadNeedsSge) && request.is_read_of_no_sge() && !self.profile.iwarp
    }

    /// Tells whether a request may have an SGE of length 0.
    pub(super) fn may_post_empty_sges(&self) -> bool {
        self.profile.driver.accepts_empty_sges && !self.allows_for(Quirk::EmptySgeOopses)
    }

    /// Tells whether this driver could not use the QP of `end` again, if it were reset now.
    pub(super) fn is_broken_by_reset(&self, end: End) -> bool {
        self.allows_for(Quirk::ResetBreaksSendQueue)
            && end == End::A
            && self.wrs.outstanding(Queue::Sends) > 0
    }

    /// Tells whether this driver may fail the responder at a message that is too long.
    pub(super) fn may_fail_at_long_message(&self) -> bool {
        self.allows_for(Quirk::LongMessageFailsUc) && self.setup.qp_type == QpType::Uc
    }

    /// Returns the quirk that changes what is asked of the driver, if `step` comes next.
    pub(crate) fn quirk_for(&self, step: Step) -> Option<Quirk> {
        if let Step::Modify(end, QpState::Reset) = step {
            let applies = self.is_broken_by_reset(end);
            return applies.then_some(Quirk::ResetBreaksSendQueue);
        }
        let has_empty_sge = |request: WrSpec| request.sges > request.bytes;
        if step.request().is_some_and(has_empty_sge) && self.allows_for(Quirk::EmptySgeOopses) {
            return Some(Quirk::EmptySgeOopses);
        }
        let receive = self.wrs.first_waiting(Queue::Receives(End::B));
        let is_too_long = step
            .request()
            .zip(receive)
            .is_some_and(|(request, (_, receive))| {
                self.receive_bytes_needed(&request) > receive.request.bytes
            });
        if is_too_long && self.may_fail_at_long_message() {
            return Some(Quirk::LongMessageFailsUc);
        }
        // Only RC has READs and atomics.
        let is_reliable = self.setup.qp_type == QpType::Rc;
        let request = step.request().filter(|_| is_reliable)?;
        if request.op.is_atomic() && self.profile.driver.quirks.has(Quirk::NoKernelAtomics) {
            return Some(Quirk::NoKernelAtomics);
        }
        self.may_refuse_read(request).then_some(Quirk::ReadNeedsSge)
    }
}
