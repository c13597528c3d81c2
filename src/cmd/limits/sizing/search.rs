// SPDX-License-Identifier: GPL-2.0

//! The search for the largest value of one field.

use super::{Answer, Bench, Denial};
use crate::{
    cmd::admission::claims::{bisect, Claims, Hazard},
    ib::types::{CreateRequest, Field, ObjectAttrs},
    ledger::analysis::shortage::{is_lack, Shortage},
};
use kernel::prelude::*;

/// What stands one step past the largest value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bound {
    /// The device refused it twice, or once for lack of host memory or of a DMA mapping.
    Refused(Denial),
    /// It would not fit the memory budget.
    Budget,
    /// It is more than the device advertises, and the search may not go further.
    Advertised,
    /// The driver might need more for it than the largest contiguous allocation.
    Contiguous,
    /// It is past the end of the search, or is not safe to try.
    Untried,
    /// The device refused it, and then contradicted itself.
    Unsteady(Denial),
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
    pub(crate) fn denial(&self) -> Option<Denial> {
        match *self {
            Self::Refused(denial) | Self::Unsteady(denial) => Some(denial),
            Self::Budget | Self::Advertised | Self::Contiguous | Self::Untried => None,
        }
    }

    /// Returns the cause of the refusal, if there was one.
    pub(crate) fn cause(&self) -> Option<Shortage> {
        match self {
            Self::Refused(denial) => Some(denial.cause()),
            Self::Unsteady(denial) => Some(denial.shortage()),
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

/// A create that failed, standing for all that probably took the same error path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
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
pub(crate) struct Search<B> {
    /// The device.
    pub(crate) bench: B,
    /// What it says about itself.
    pub(crate) claims: Claims,
    /// Creates so far.
    pub(crate) tries: u64,
    /// How many of those were refused.
    pub(crate) refused: u64,
    /// One failure of each sort that is harmless to repeat.
    pub(crate) failures: KVVec<Failure>,
    /// The first request that did not fail.
    pub(crate) first_created: Option<CreateRequest>,
}

impl<B: Bench> Search<B> {
    /// Starts with nothing tried.
    pub(crate) fn new(bench: B, claims: Claims) -> Self {
        Self {
            bench,
            claims,
            tries: 0,
            refused: 0,
            failures: KVVec::new(),
            first_created: None,
        }
    }

    /// Tries `request`, in which `field` is being varied.
    pub(crate) fn ask(&mut self, request: &CreateRequest, field: Option<Field>) -> Result<Answer> {
        let answer = self.bench.create(request)?;
        if let Err(denial @ Denial::Failed(error, _)) = answer {
            self.remember(Failure {
                request: *request,
                field,
                error,
                shortage: denial.shortage(),
            })?;
        } else {
            self.first_created.get_or_insert(*request);
        }
        let answer = answer.and_then(|granted| self.check_granted(request, granted));
        self.tries += 1;
        self.refused += u64::from(answer.is_err());
        Ok(answer)
    }

    /// Counts a create that granted less than `request` needs as a refusal.
    fn check_granted(&self, request: &CreateRequest, granted: ObjectAttrs) -> Answer {
        let needed = self.claims.needed(request);
        let mut fields = Field::of(request.object).iter().copied();
        match fields.find(|&field| granted.get(field) < needed.get(field)) {
            Some(field) => Err(Denial::Short {
                field,
                needed: needed.get(field),
                granted: granted.get(field),
            }),
            None => Ok(granted),
        }
    }

    fn remember(&mut self, new: Failure) -> Result {
        let sort = |it: &Failure| (it.request.object, it.field, it.error, it.shortage);
        let is_same = |old: &Failure| {
            sort(old) == sort(&new) || (old.request, old.error) == (new.request, new.error)
        };
        // An allocation that fails can log a warning, or set the kernel to reclaim memory.
        if !new.shortage.is_of_host() && !self.failures.iter().any(is_same) {
            self.failures.push(new, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Adds to `denial` whether it came from a pool in which `largest` only just has room.
    ///
    /// Such a pool, like mlx4's MTT table, is seen by no ledger. But unlike a size limit it does
    /// not grant two of the largest.
    fn with_pool_test(&mut self, denial: Denial, largest: &CreateRequest) -> Result<Denial> {
        let Denial::Failed(error, mut evidence) = denial else {
            return Ok(denial);
        };
        let two_fit = self.claims.footprint(largest) <= self.bench.room() / 2;
        if is_lack(error) && denial.cause() == Shortage::Size && two_fit {
            evidence.shares_a_pool = !self.bench.grants_two(largest)?;
        }
        Ok(Denial::Failed(error, evidence))
    }

    /// Raises `field` of `base`, which is taken to work, as far as the device allows up to `most`.
    ///
    /// The first try is at `guess`. Each refusal may log a line, so values are tried in the order
    /// that reaches the usual limits, the guess and the powers of two, with the fewest.
    pub(crate) fn largest(
        &mut self,
        base: CreateRequest,
        field: Field,
        guess: u32,
        most: u32,
    ) -> Result<Limit> {
        let (claims, room) = (self.claims, self.bench.room());
        let at = |value| base.with(field, value);
        let mut good = base.get(field);
        let safe = bisect(good, most, |it| claims.hazard(&at(it)).is_none());
        let top = bisect(good, safe, |it| claims.footprint(&at(it)) <= room);

        let mut bad = None::<(u32, Denial)>;
        let mut next = guess;
        while good < bad.map_or(top, |(bad, _)| bad - 1) {
            let value = next.clamp(good + 1, top);
            match self.ask(&at(value), Some(field))? {
                Ok(_) => good = value,
                Err(denial) => bad = Some((value, denial)),
            }
            next = match bad {
                _ if good == value && (good == guess || good.is_power_of_two()) => good,
                Some((bad, _)) => good + (bad - good) / 2,
                None => good.checked_next_power_of_two().unwrap_or(top),
            };
        }

        let bound = match bad {
            None if top < safe => Bound::Budget,
            None if safe < most && claims.hazard(&at(safe + 1)) == Some(Hazard::Contiguous) => {
                Bound::Contiguous
            }
            None => Bound::Untried,
            Some((_, denial)) if denial.cause().is_of_host() => Bound::Refused(denial),
            // A resource that comes and goes, or has just run out, would pass for a limit.
            Some((bad, first)) => match self.ask(&at(bad), Some(field))? {
                Err(denial) if good >= guess => Bound::Refused(denial),
                Err(denial) if self.ask(&at(good), Some(field))?.is_ok() => {
                    Bound::Refused(self.with_pool_test(denial, &at(good))?)
                }
                _ => Bound::Unsteady(first),
            },
        };
        Ok(Limit {
            field,
            request: at(good),
            bound,
        })
    }
}
