// SPDX-License-Identifier: GPL-2.0

//! Accounts of what a device holds, kept while a scenario works on it.
//!
//! A scenario opens an [`Audit`] and gives it an interval's worth of work to repeat. The audit reads each
//! [`Ledger`] between intervals, and goes on until all of them can tell.

pub(crate) mod account;
pub(crate) mod analysis;
mod audit;
mod books;
mod counters;
mod dma;
mod growth;
mod icm;
mod known_leaks;
mod memory;
mod numbers;
mod scope;
mod sites;
mod tracker;
mod untracked;
mod warnings;

pub(crate) use audit::{Aim, Audit, Plan, Tally};
pub(crate) use books::Books;
pub(crate) use known_leaks::KnownLeaks;
pub(crate) use memory::Meter;
pub(crate) use numbers::free_numbers;

use crate::{
    ib::{types::Object, Port},
    report::{Fraction, Record, Run},
    util::{error::DetailedError, text::display},
};
use account::{Account, Accounts};
use analysis::{drift::Streak, fill::Suspects, shortage::Evidence, Assessment, Stage};
use core::{fmt, ops::Range};
use kernel::{prelude::*, sync::Arc};
use scope::Scope;

/// One account. Methods are called by one thread at a time, in the order given here.
trait Ledger: Send {
    /// Notes that `interval` is about to start.
    fn begin(&mut self, _port: Port<'_>, _interval: usize) -> Result {
        Ok(())
    }

    /// Adds to `cost` what each of `objects` takes, all of which are alive now.
    fn peak(&mut self, _port: Port<'_>, _objects: u64, _cost: &mut Record) -> Result {
        Ok(())
    }

    /// Adds what was seen during this interval that could explain a refused create.
    fn evidence(&self, _evidence: &mut Evidence) {}

    /// Notes how many objects the interval has cycled.
    fn cycled(&mut self, _objects: u64) {}

    /// Takes the reading at the end of an interval.
    fn interval(&mut self, port: Port<'_>, stage: &Stage) -> Result;

    /// Takes a reading while the run is idle, and tells whether something came back.
    fn idle(&mut self, port: Port<'_>) -> Result<bool>;

    /// Notes that the run has been idle for long enough.
    fn settle(&mut self) {}

    /// Tells whether another interval would overflow the ledger or lose more than `budget` bytes.
    fn is_spent(&self, _budget: u64) -> bool {
        false
    }

    /// Returns the most objects that the next interval should cycle, if the device could run short.
    fn interval_limit(&self) -> Option<u64> {
        None
    }

    /// Judges the readings so far.
    fn assessment(&self, stage: &Stage) -> Assessment;

    /// Remembers what is [`Assessment::NeedFill`], as the suspects of the fill that is to start.
    fn mark_suspects(&mut self, _stage: &Stage) {}

    /// Adds what those hold now, with `budget` bytes to lose. This may be called during an interval.
    fn read_suspects(&self, _port: Port<'_>, _budget: u64, _suspects: &mut Suspects) -> Result {
        Ok(())
    }

    /// Makes one interval of all the intervals so far, which is then the warm-up.
    fn extend_warm_up(&mut self);

    /// Tells whether a pass rules out any leak that recurs within the stage's window.
    fn is_exact(&self, _stage: &Stage) -> bool {
        true
    }

    /// Adds the columns of `interval` to its row in the report.
    fn row(&self, _interval: usize, _row: &mut Record) -> Result {
        Ok(())
    }

    /// Records what was measured over the whole run, even one that was cut short.
    fn summarise(&self, _course: &RunSummary<'_>, _run: &mut Run) -> Result {
        Ok(())
    }

    /// Records a finding for each fault, and a doubt for all else that is not clear.
    fn conclude(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result;
}

/// What a ledger is opened with.
struct Setup<'a> {
    port: Port<'a>,
    plan: &'a Plan,
    accounts: Accounts,
    scope: &'a Arc<Scope>,
    known_leaks: &'a KnownLeaks,
}

/// The work that the readings are to be set against.
struct RunSummary<'a> {
    stage: Stage,
    plan: &'a Plan,
    intervals: &'a [Tally],
}

impl RunSummary<'_> {
    /// Returns what prose calls one of the objects.
    fn noun(&self) -> &'static str {
        match self.plan.aim {
            Aim::Sizes => "create",
            Aim::Trials => "trial",
            _ => self.plan.object.noun(),
        }
    }

    /// Returns the objects cycled and the rounds run in `intervals`.
    fn work(&self, intervals: Range<usize>) -> (u64, u64) {
        let intervals = self
            .intervals
            .iter()
            .take(intervals.end)
            .skip(intervals.start);
        intervals.fold((0, 0), |sum, interval| {
            (sum.0 + interval.objects, sum.1 + interval.rounds)
        })
    }

    /// Describes a drift of ICM addresses.
    fn drift(&self, streak: Streak) -> impl fmt::Display {
        let (before, rounds) = (
            self.work(0..streak.start).1,
            self.work(streak.start..streak.end).1,
        );
        let (rate, pages) = (Fraction(streak.addresses, rounds), streak.pages);
        display(move |f| {
            let (first, last) = (before + 1, before + rounds);
            write!(f, "{rate} new addresses a round in rounds {first} to {last}, at a net of {pages} pages")
        })
    }

    /// Says why steady growth is no finding, if `judge` has only that against it.
    fn why_unproved(&self, judge: impl Fn(&Stage) -> Assessment) -> Option<&'static str> {
        let proved = Stage {
            repetitions: u64::MAX,
            has_pending_work: false,
            ..self.stage
        };
        if judge(&proved) != Assessment::Fail {
            None
        } else if self.stage.has_pending_work {
            Some("work that the run queued has yet to run, and may give them back")
        } else if self.plan.rounds.is_some() {
            Some("more rounds are needed to tell a leak from a cache that is filling")
        } else {
            Some(
                "the run ended before it could fill a cache, which grows in the same way; \
                 a longer timeout= may tell",
            )
        }
    }

    /// Says why growth that was seen could not be judged.
    fn why_undecided(&self, shared: bool) -> &'static str {
        match shared {
            true => "other consumers were growing too, and could account for it",
            false if self.plan.rounds.is_some() => {
                "more rounds are needed to tell a leak from warm-up or a cache"
            }
            false => "the growth is too uneven to tell a leak from a cache",
        }
    }
}

/// A row of the ledger table.
struct Kind {
    account: Account,
    /// Says why the ledger has nothing to observe on a port, if that is so.
    absent: fn(Port<'_>) -> Option<&'static str>,
    open: fn(&Setup<'_>) -> Result<KBox<dyn Ledger>, DetailedError>,
}

const LEDGERS: &[Kind] = &[
    Kind {
        account: Account::Memory,
        absent: |_| None,
        open: memory::open,
    },
    Kind {
        account: Account::Dma,
        absent: dma::absent,
        open: dma::open,
    },
    Kind {
        account: Account::Icm,
        absent: icm::absent,
        open: icm::open,
    },
    Kind {
        account: Account::Numbers,
        absent: numbers::absent,
        open: numbers::open,
    },
    Kind {
        account: Account::References,
        absent: |_| None,
        open: counters::open_references,
    },
    Kind {
        account: Account::Restrack,
        absent: |_| None,
        open: counters::open_restrack,
    },
    Kind {
        account: Account::Warnings,
        absent: |_| None,
        open: warnings::open,
    },
];

/// Returns the most memory that the ledgers' own tables take for each `object` of a round.
pub(crate) fn overhead(port: Port<'_>, object: Object) -> u64 {
    // An entry takes 32 bytes, and the room for the object's work items 256.
    let entries = memory::per_object(port) + dma::absent(port).map_or(dma::PER_OBJECT, |_| 0);
    (entries as u64 * 32 + 256 + numbers::overhead(port)) * Plan::parts(object)
}

/// Says for each ledger whether it can be used on `port`, without attaching anything.
pub(crate) fn usable(port: Port<'_>) -> Result<Record> {
    use crate::util::text::{text, Named};

    let mut record = Record::default();
    for kind in LEDGERS {
        let state = match (kind.absent)(port) {
            Some(reason) => text!("no: {reason}"),
            None => text!("yes"),
        };
        record.set(kind.account.name(), state)?;
    }
    Ok(record)
}
