// SPDX-License-Identifier: GPL-2.0

//! Finds the sizes that a device grants, and explains its refusals, by creating objects.
//!
//! Nothing here knows a driver's arithmetic. It assumes only that a device which grants a request
//! also grants every smaller one.

pub(crate) mod diagnosis;
pub(crate) mod search;
pub(crate) mod survey;

use crate::{
    ib::types::{CreateRequest, Field, Object, ObjectAttrs},
    ledger::analysis::shortage::{is_shortage_errno, Evidence, Shortage},
    util::text::errno,
};
use core::fmt;
use kernel::prelude::*;

/// How a device refused a create.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    /// The create failed.
    ///
    /// This holds what follows from the [`Evidence`] and not the evidence itself, which is large.
    /// A refusal is passed up through every frame of a search.
    Failed {
        /// The errno.
        error: Error,
        /// See [`Self::cause`].
        cause: Shortage,
        /// See [`Self::shortage`].
        shortage: Shortage,
        /// See [`Self::is_unexplained`].
        is_unexplained: bool,
        /// See [`Self::part`].
        part: Option<Object>,
    },
    /// The create worked, and granted less than was asked.
    Short {
        /// The first field that is too small.
        field: Field,
        /// What was needed.
        needed: u32,
        /// What was granted.
        granted: u32,
    },
}

/// The sizes that a create granted, or its refusal.
pub(crate) type CreateResult = Result<ObjectAttrs, Refusal>;

impl Refusal {
    /// Returns the refusal of a create that failed with `error` while the ledgers saw `evidence`.
    pub(crate) fn failed(error: Error, mut evidence: Evidence) -> Self {
        let may_be_shortage = is_shortage_errno(error) || evidence.may_be_adapter_shortage;
        let is_unexplained = may_be_shortage && evidence.unwatched().is_some();
        let cause = match evidence.shortage() {
            cause @ (Shortage::HostMemory | Shortage::DmaMapping) => cause,
            cause if evidence.no_doorbell => cause,
            // Firmware also checks sizes, and then says that a parameter is bad.
            _ if evidence.firmware_refusals > Some(0) && error != EINVAL => Shortage::Firmware,
            _ if is_unexplained => Shortage::Unknown,
            _ => Shortage::Size,
        };
        evidence.size_works = true;
        Self::Failed {
            error,
            cause,
            shortage: evidence.shortage(),
            is_unexplained,
            part: None,
        }
    }

    /// Puts it down to `object`, which the one that was asked for needs, as a QP may an SRQ.
    pub(crate) fn of_part(mut self, object: Object) -> Self {
        if let Self::Failed {
            error,
            cause,
            shortage,
            part,
            ..
        } = &mut self
        {
            *part = Some(object);
            // A smaller request can be granted because it needs fewer of these.
            if *shortage == Shortage::Count && is_shortage_errno(*error) {
                *cause = Shortage::Count;
            }
        }
        self
    }

    /// Returns the object that was refused, unless it is the one that was asked for.
    pub(crate) fn part(&self) -> Option<Object> {
        match *self {
            Self::Failed { part, .. } => part,
            Self::Short { .. } => None,
        }
    }

    /// Returns the errno, if there was one.
    pub(crate) fn error(&self) -> Option<Error> {
        match *self {
            Self::Failed { error, .. } => Some(error),
            Self::Short { .. } => None,
        }
    }

    /// Returns the cause, for a request that is always refused while a smaller one is granted.
    pub(crate) fn cause(&self) -> Shortage {
        match *self {
            Self::Failed { cause, .. } => cause,
            Self::Short { .. } => Shortage::Size,
        }
    }

    /// Returns the cause, for a request whose sizes are known not to be at fault.
    pub(crate) fn shortage(&self) -> Shortage {
        match *self {
            Self::Failed { shortage, .. } => shortage,
            Self::Short { .. } => Shortage::Size,
        }
    }

    /// Tells whether something may have run out where no ledger was watching.
    pub(crate) fn is_unexplained(&self) -> bool {
        match *self {
            Self::Failed { is_unexplained, .. } => is_unexplained,
            Self::Short { .. } => false,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Failed { error, .. } => errno(error).fmt(f),
            Self::Short {
                needed, granted, ..
            } => write!(f, "a grant of {granted} for {needed}"),
        }
    }
}

/// The device on which a search tries its requests. The host tests supply a model.
pub(crate) trait SearchDevice {
    /// Creates and destroys one object. An error, unlike a refusal, ends the search.
    fn create(&mut self, request: &CreateRequest) -> Result<CreateResult>;

    /// Tells whether a second object of `request` is granted while the first exists.
    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool>;

    /// Returns how many bytes one create may take.
    fn max_bytes(&self) -> u64;
}
