// SPDX-License-Identifier: GPL-2.0

//! Finds out which types of QP a device has for the kernel, since none advertises that.
//!
//! Most drivers refuse a type that they lack with `EOPNOTSUPP`. mana gives `EINVAL`, which others
//! give for a size that is too large, and rxe when it has run out of QPs.

use super::{Qp, QpSpec};
use crate::{
    ib::{
        types::{Object, QpType},
        Resource,
    },
    sys::compat::EOPNOTSUPP,
    util::text::Named,
};
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};
use kernel::prelude::*;

/// What has been seen of a device, with a bit for each [`QpType`].
#[derive(Default)]
pub(in crate::ib) struct SupportedQpTypes {
    /// The types that it has ever granted. A later refusal of one is not for lack of support.
    granted: AtomicU8,
    /// The types that it has been shown to lack.
    lacking: AtomicU8,
}

fn contains(set: &AtomicU8, qp_type: QpType) -> bool {
    set.load(Relaxed) & (1 << qp_type as u8) != 0
}

fn insert(set: &AtomicU8, qp_type: QpType) {
    // Every create comes here, so the cache line is written only once.
    if !contains(set, qp_type) {
        set.fetch_or(1 << qp_type as u8, Relaxed);
    }
}

impl QpSpec<'_> {
    fn qp_types(&self) -> &SupportedQpTypes {
        &self.port.device().adapter().qp_types
    }

    /// Returns the `result` of creating this QP, with `EOPNOTSUPP` for a type that the device lacks.
    pub(in crate::ib) fn classify<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Ok(_) => insert(&self.qp_types().granted, self.qp_type),
            Err(EINVAL) if self.is_of_lacking_type() => return Err(EOPNOTSUPP),
            Err(_) => (),
        }
        result
    }

    #[inline(never)]
    fn is_of_lacking_type(&self) -> bool {
        let device = self.port.device();
        let types = self.qp_types();
        if contains(&types.granted, self.qp_type) {
            return false;
        }
        if contains(&types.lacking, self.qp_type) {
            return true;
        }
        let is_refused = || self.try_smallest(self.qp_type) == Err(EINVAL);
        let grants_another = || {
            let mut others = QpType::ALL.iter().filter(|&&other| other != self.qp_type);
            others.any(|&other| self.try_smallest(other).is_ok())
        };
        // On a device that is nearly full, other consumers could decide each of these tries.
        let max_qps = device.max_count(Object::Qp).unwrap_or(u64::MAX);
        let has_room = || u64::from(device.count(Resource::Qp)) < max_qps - max_qps / 8;

        // The type is tried both before and after another is granted, so that a passing shortage
        // cannot be taken for a lack of support.
        let is_lacking = is_refused() && has_room() && grants_another() && is_refused();
        if is_lacking {
            insert(&types.lacking, self.qp_type);
        }
        is_lacking
    }

    /// Creates the smallest QP of `qp_type` on the same PD and CQ, and destroys it.
    fn try_smallest(&self, qp_type: QpType) -> Result {
        let spec = QpSpec {
            qp_type,
            ..QpSpec::smallest(self.port, self.pd, self.cq)
        };
        // SAFETY: The attributes are left as they are.
        drop(unsafe { Qp::create_altered(&spec, |_| ()) }?);
        insert(&self.qp_types().granted, qp_type);
        Ok(())
    }
}
