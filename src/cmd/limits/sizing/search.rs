// SPDX-License-Identifier: GPL-2.0

//! The search for the largest value of one field.

use super::{CreateResult, Refusal, SearchDevice};
use crate::{
    cmd::admission::caps::{DeviceCaps, Hazard},
    ib::types::{CreateRequest, Field, ObjectAttrs},
    ledger::analysis::shortage::{is_shortage_errno, Shortage},
    util::bisect::bisect,
};
use kernel::prelude::*;

/// Why the next value above the largest was not granted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bound {
    /// The device refused it twice, or once for lack of host memory or of a DMA mapping.
    Refused(Refusal),
    /// The object would not fit the memory budget.
    Budget,
    /// It is more than the device advertises, and the search may not go further.
    Advertised,
    /// The driver might need more for it than the largest contiguous allocation.
    Contiguous,
    /// It is past the end of the search, or is not safe to try.
    Untried,
    /// The device refused it, and then granted it or refused a value that it had granted.
    Unsteady(Refusal),
}

impl Bound {
    /// Returns the name in reports.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Refused(_) => "refused",
            Self::Budget => "budget",
            Self::Advertised => "advertised",
            Self::Contiguous => "contiguous",
            Self::Untried => "untried",
            Self::Unsteady(_) => "unsteady",
        }
    }

    /// Returns the refusal, if there was one.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        match *self {
            Self::Refused(refusal) | Self::Unsteady(refusal) => Some(refusal),
            Self::Budget | Self::Advertised | Self::Contiguous | Self::Untried => None,
        }
    }

    /// Returns the cause of the refusal, if there was one.
    pub(crate) fn cause(&self) -> Option<Shortage> {
        match self {
            Self::Refused(refusal) => Some(refusal.cause()),
            Self::Unsteady(refusal) => Some(refusal.shortage()),
            Self::Budget | Self::Advertised | Self::Contiguous | Self::Untried => None,
        }
    }
}

/// The result of a search.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    /// The field that was varied.
    pub(crate) field: Field,
    /// The largest request that was granted.
    pub(crate) request: CreateRequest,
    /// Why there is none larger.
    pub(crate) bound: Bound,
}

impl Limit {
    /// Returns the largest value.
    pub(crate) fn largest(&self) -> u32 {
        self.request.get(self.field)
    }
}

/// A create that failed. It represents all those that probably took the same error path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FailedCreate {
    /// What was asked.
    pub(crate) request: CreateRequest,
    /// The field that was being varied, if any.
    pub(crate) field: Option<Field>,
    /// The errno.
    pub(crate) error: Error,
    /// What ran out, as far as that was seen.
    pub(crate) shortage: Shortage,
}

/// Tries requests on a device, and remembers how they failed.
pub(crate) struct Search<D> {
    /// The device.
    pub(crate) device: D,
    /// What it says about itself.
    pub(crate) caps: DeviceCaps,
    /// Creates so far.
    pub(crate) tries: u64,
    /// How many of those were refused.
    pub(crate) refused: u64,
    /// One failure from each error path that is harmless to repeat.
    pub(crate) failures: KVVec<FailedCreate>,
    /// The first request that did not fail.
    pub(crate) first_created: Option<CreateRequest>,
}

impl<D: SearchDevice> Search<D> {
    /// Starts with nothing tried.
    pub(crate) fn new(device: D, caps: DeviceCaps) -> Self {
        Self {
            device,
            caps,
            tries: 0,
            refused: 0,
            failures: KVVec::new(),
            first_created: None,
        }
    }

    /// Tries `request`, in which `field` is being varied.
    #[inline(never)]
    pub(crate) fn try_create(
        &mut self,
        request: &CreateRequest,
        field: Option<Field>,
    ) -> Result<CreateResult> {
        let mut result = self.device.create(request)?;
        if let Err(refusal @ Refusal::Failed { error, .. }) = &result {
            self.remember(FailedCreate {
                request: *request,
                field,
                error: *error,
                shortage: refusal.shortage(),
            })?;
        } else {
            self.first_created.get_or_insert(*request);
        }
        if let Ok(granted) = result {
            result = self.check_granted(request, granted);
        }
        self.tries += 1;
        self.refused += u64::from(result.is_err());
        Ok(result)
    }

    /// Like [`Self::try_create`], for a caller that needs no details.
    pub(crate) fn grants(&mut self, request: &CreateRequest, field: Option<Field>) -> Result<bool> {
        Ok(self.try_create(request, field)?.is_ok())
    }

    /// Counts a create that granted less than `request` needs as a refusal.
    fn check_granted(&self, request: &CreateRequest, granted: ObjectAttrs) -> CreateResult {
        let needed = self.caps.needed(request);
        let mut fields = request.fields();
        match fields.find(|&field| granted.get(field) < needed.get(field)) {
            Some(field) => Err(Refusal::Short {
                field,
                needed: needed.get(field),
                granted: granted.get(field),
            }),
            None => Ok(granted),
        }
    }

    /// Adds `new` to the failures that are repeated later, unless its error path is there already.
    #[inline(never)]
    fn remember(&mut self, new: FailedCreate) -> Result {
        let is_same = |old: &FailedCreate| {
            let is_same_path = old.request.object == new.request.object
                && old.field == new.field
                && old.shortage == new.shortage;
            old.error == new.error && (is_same_path || old.request == new.request)
        };
        // An allocation that fails can log a warning, or set the kernel to reclaim memory.
        if !new.shortage.is_of_host() && !self.failures.iter().any(is_same) {
            self.failures.push(new, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Adds to `refusal` whether it came from a pool in which `largest` only just has room.
    ///
    /// Such a pool, like mlx4's MTT table, is seen by no ledger. But unlike a size limit it does
    /// not grant two of the largest.
    #[inline(never)]
    fn with_pool_test(&mut self, mut refusal: Refusal, largest: &CreateRequest) -> Result<Refusal> {
        if let Refusal::Failed { error, cause, .. } = &mut refusal {
            let two_fit = self.caps.footprint(largest) <= self.device.max_bytes() / 2;
            let may_be_pool = is_shortage_errno(*error) && *cause == Shortage::Size;
            if may_be_pool && two_fit && !self.device.grants_two(largest)? {
                *cause = Shortage::Pool;
            }
        }
        Ok(refusal)
    }

    /// Raises `field` of `base`, which must be granted, as far as the device allows up to `max`.
    ///
    /// The first try is at `guess`. Each refusal may log a line, so values are tried in the order
    /// that reaches the usual limits, the guess and the powers of two, with the fewest refusals.
    #[inline]
    pub(crate) fn largest(
        &mut self,
        base: &CreateRequest,
        field: Field,
        guess: u32,
        max: u32,
    ) -> Result<Limit> {
        let mut limit = self.find_limit(base, field, guess, max)?;
        self.confirm(&mut limit, guess)?;
        Ok(limit)
    }

    /// Like [`Self::largest`], but takes each refusal for a limit.
    #[inline(never)]
    fn find_limit(
        &mut self,
        base: &CreateRequest,
        field: Field,
        guess: u32,
        max: u32,
    ) -> Result<Limit> {
        let (top, bound_at_top) = self.top(base, field, max);
        let mut limit = Limit {
            field,
            request: *base,
            bound: bound_at_top,
        };
        // The limit lies in `granted..=ceiling`.
        let mut granted = base.get(field);
        let mut ceiling = top;
        let mut next = guess;
        while granted < ceiling {
            let value = next.clamp(granted + 1, top);
            match self.try_create(&base.with(field, value), Some(field))? {
                Ok(_) => granted = value,
                Err(refusal) => {
                    ceiling = value - 1;
                    limit.bound = Bound::Refused(refusal);
                }
            }
            let is_usual_limit = granted == guess || granted.is_power_of_two();
            next = if granted == value && is_usual_limit {
                // One refusal, of the value above, would end the search.
                granted
            } else if ceiling < top {
                granted + (ceiling - granted).div_ceil(2)
            } else {
                granted.checked_next_power_of_two().unwrap_or(top)
            };
        }
        limit.request = base.with(field, granted);
        Ok(limit)
    }

    /// Returns the largest value up to `max` that may be tried, and why no larger one may.
    #[inline(never)]
    fn top(&self, base: &CreateRequest, field: Field, max: u32) -> (u32, Bound) {
        let hazard = |value| self.caps.hazard(&base.with(field, value));
        let max_bytes = self.device.max_bytes();
        let fits = |value| self.caps.footprint(&base.with(field, value)) <= max_bytes;

        let max_safe = bisect(base.get(field), max, |value| hazard(value).is_none());
        let top = bisect(base.get(field), max_safe, fits);
        let bound = if top < max_safe {
            Bound::Budget
        } else if max_safe < max && hazard(max_safe + 1) == Some(Hazard::Contiguous) {
            Bound::Contiguous
        } else {
            Bound::Untried
        };
        (top, bound)
    }

    /// Repeats the refusal that ended a search. A resource that comes and goes, or has just run
    /// out, would otherwise be reported as a size limit.
    #[inline(never)]
    fn confirm(&mut self, limit: &mut Limit, guess: u32) -> Result {
        let Bound::Refused(first) = &limit.bound else {
            return Ok(());
        };
        // A failed allocation is its own explanation, and a second one could log a warning.
        if first.cause().is_of_host() {
            return Ok(());
        }
        let field = Some(limit.field);
        let one_more = limit.request.with(limit.field, limit.largest() + 1);
        limit.bound = match self.try_create(&one_more, field)? {
            // The device has granted all that was expected of it.
            Err(refusal) if limit.largest() >= guess => Bound::Refused(refusal),
            Err(refusal) if self.grants(&limit.request, field)? => {
                Bound::Refused(self.with_pool_test(refusal, &limit.request)?)
            }
            _ => Bound::Unsteady(*first),
        };
        Ok(())
    }
}
