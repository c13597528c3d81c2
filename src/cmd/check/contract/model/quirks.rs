// SPDX-License-Identifier: GPL-2.0

//! Where the model allows for the quirks of a driver.

use super::pending::Queue;
use crate::{
    cmd::check::contract::{End, Model, Request, Step},
    drivers::Quirk,
    ib::types::{QpState, QpType},
};

impl Model {
    /// `strict` excuses nothing that a driver could mend.
    fn excuses(&self, quirk: Quirk) -> bool {
        self.profile.quirks.has(quirk) && !self.setup.strict
    }

    /// Tells whether `request` is valid, but this driver may refuse it.
    pub(super) fn may_refuse_read(&self, request: Request) -> bool {
        self.excuses(Quirk::ReadNeedsSge) && request.is_read_of_no_sge() && !self.profile.iwarp
    }

    /// Tells whether this driver could not use the QP of `end` again, if it were reset now.
    pub(super) fn is_broken_by_reset(&self, end: End) -> bool {
        self.excuses(Quirk::ResetBreaksSendQueue)
            && end == End::A
            && self.book.open(Queue::Sends) > 0
    }

    /// Returns the quirk that changes what is asked of the driver, if `step` comes next.
    pub(crate) fn quirk_for(&self, step: Step) -> Option<Quirk> {
        if let Step::Move(end, QpState::Reset) = step {
            let applies = self.is_broken_by_reset(end);
            return applies.then_some(Quirk::ResetBreaksSendQueue);
        }
        // Only RC has READs and atomics.
        let is_reliable = self.setup.qp_type == QpType::Rc;
        let request = step.request().filter(|_| is_reliable)?;
        if request.op.is_atomic() && self.profile.quirks.has(Quirk::NoKernelAtomics) {
            return Some(Quirk::NoKernelAtomics);
        }
        self.may_refuse_read(request).then_some(Quirk::ReadNeedsSge)
    }
}
