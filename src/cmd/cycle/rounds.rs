// SPDX-License-Identifier: GPL-2.0

//! The rounds of a `cycle`, for any sort of object.

use super::keys::{Cycle, Order};
use crate::{
    cmd::admission::{self, Grant},
    ib::{
        factory::{CheckStop, Created, Visitor},
        Port,
    },
    ledger::Interval,
    report::{latency::Latency, record},
    run::{Accounting, Worker},
    sys::{self, compat::ECANCELED},
    util::{
        error::error,
        random::Random,
        text::{errno, text, Named},
    },
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::prelude::*;

type Create<'a, T> = dyn Fn(&Worker<'_>) -> Result<T> + Sync + 'a;

/// A run that needs an idle device looks for other consumers once in this many creates.
const CREATES_PER_LOOK: u64 = 256;

/// One thread's share of the rounds. All its memory is allocated before the first.
#[repr(align(64))]
struct Hand<T> {
    objects: KVVec<T>,
    share: u64,
    order: Order,
    random: Random,
    creates: Latency,
    destroys: Latency,
    tally: Interval,
}

impl<T> Hand<T> {
    /// Creates objects until it has its share, one is refused, or the run is to end.
    fn fill(&mut self, burst: &Burst<'_>, worker: &Worker<'_>, create: &Create<'_, T>) {
        let mut held = 0;
        let mut before = sys::now();
        while held < self.share && worker.check_stop().is_ok() {
            if held % CREATES_PER_LOOK == 0 && burst.has_lost_idle_device() {
                break;
            }
            match create(worker).and_then(|it| Ok(self.objects.push(it, GFP_KERNEL)?)) {
                Ok(()) => held += 1,
                Err(error) => {
                    self.tally.refusal = Some(error);
                    break;
                }
            }
            let after = sys::now();
            self.creates.add(after.saturating_sub(before));
            before = after;
        }
        self.tally.rounds += 1;
        self.tally.objects += held;
        self.tally.granted = self.tally.granted.min(held);
    }

    fn empty(&mut self, worker: &Worker<'_>) {
        match self.order {
            Order::Fifo => (),
            Order::Lifo => self.objects.reverse(),
            Order::Random => self.random.shuffle(&mut self.objects),
        }
        let mut before = sys::now();
        for object in self.objects.drain_all() {
            worker.destroy(object);
            let after = sys::now();
            self.destroys.add(after.saturating_sub(before));
            before = after;
        }
    }
}

/// Runs the rounds of one `cycle`.
pub(super) struct Burst<'a> {
    cycle: &'a Cycle,
    grant: &'a Grant,
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    /// Whether another consumer has come to a device that had to be idle.
    saw_consumer: AtomicBool,
}

impl Visitor for &Burst<'_> {
    type Output = ();

    fn visit<T: Send>(self, create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync) -> Result {
        self.repeat(&|worker| Ok(create(&|| worker.check_stop())?.object))
    }
}

impl<'a> Burst<'a> {
    pub(super) fn new(
        cycle: &'a Cycle,
        grant: &'a Grant,
        worker: &'a Worker<'a>,
        accounting: &'a Accounting<'a>,
    ) -> Self {
        Self {
            cycle,
            grant,
            worker,
            accounting,
            saw_consumer: AtomicBool::new(false),
        }
    }

    /// Looks for other consumers if the run needs an idle device, and tells whether one has come.
    fn has_lost_idle_device(&self) -> bool {
        let has_consumers =
            |port: Port<'_>| admission::has_consumers(port.device(), Some(self.cycle.object));
        if self.grant.needs_idle_device && self.worker.job().port().is_ok_and(has_consumers) {
            self.saw_consumer.store(true, Relaxed);
        }
        self.saw_consumer.load(Relaxed)
    }

    /// Runs intervals until the ledgers have a verdict, or the device has to be left to its other consumers.
    fn intervals<T: Send>(&self, hands: &mut [Hand<T>], create: &Create<'_, T>) -> Result {
        let device = self.worker.job().port()?.device();
        let objects_before = device.objects();
        let (mut was_granted, mut last_refusal) = (false, None);
        let result = self.accounting.repeat(&mut |rounds| {
            if last_refusal.is_some() {
                return Err(ECANCELED);
            }
            let tally = self.interval(hands, rounds, create)?;
            let backs_off = |_: &Error| {
                let others_grew = device.objects() > objects_before;
                self.grant.backs_off(was_granted, others_grew)
            };
            last_refusal = tally.refusal.filter(backs_off);
            was_granted |= tally.refusal.is_none();
            Ok(tally)
        });
        match (result, last_refusal) {
            (Err(ECANCELED), Some(error)) => self.report_back_off(error),
            (Err(ECANCELED), None) => {
                let name = device.name();
                let refusal = error!(
                    EPERM,
                    "the run stopped, since it takes most of {name}, which now has other \
                     consumers; add force=1 to allow it"
                );
                admission::refuse(self.worker, self.grant.policy, refusal)
            }
            _ => result,
        }
    }

    #[inline(never)]
    fn report_back_off(&self, error: Error) -> Result {
        let job = self.worker.job();
        let mut run = job.run.lock();
        let evidence = (*job.session.lock())
            .as_ref()
            .and_then(|session| session.refusal());
        let evidence = evidence.ok_or(EINTR)?;
        let (name, why) = (errno(error), evidence.explanation());
        let ran_out = evidence.shortage().name();
        let facts = record! { "errno": text!("{name}"), "ran_out": ran_out, "why": why };
        run.facts.set("refusal", facts)?;
        let (held, count, noun) = (evidence.held, self.grant.count, self.cycle.object.noun());
        run.mark_inconclusive(format_args!(
            "a round got only {held} of {count} {noun}s, then {name}: {why}; the run stopped there \
             so as not to starve other consumers"
        ))
    }

    /// Cycles what `create` makes until the ledgers have a verdict, and reports the latencies.
    #[inline(never)]
    fn repeat<T: Send>(&self, create: &Create<'_, T>) -> Result {
        let mut hands = self.deal()?;
        let result = self.intervals(&mut hands, create);

        let (mut creates, mut destroys) = (Latency::new()?, Latency::new()?);
        for hand in &hands {
            creates.merge(&hand.creates);
            destroys.merge(&hand.destroys);
        }
        let latency = record! { "create": creates.summary(), "destroy": destroys.summary() };
        self.worker
            .job()
            .run
            .lock()
            .facts
            .set("latency_ns", latency)?;
        // A reference that each object leaked on the PD or CQ shows when those are destroyed.
        self.worker.wind_down();
        result
    }

    fn deal<T>(&self) -> Result<KVVec<Hand<T>>> {
        let (count, threads) = (self.grant.count, self.cycle.threads.max(1));
        let mut seeds = Random::new(self.worker.job().common.seed.unwrap_or(0));
        let mut hands = KVVec::new();
        for index in 0..threads {
            let share = count / threads + u64::from(index < count % threads);
            let hand = Hand {
                objects: KVVec::with_capacity(share as usize, GFP_KERNEL)?,
                share,
                order: self.cycle.order,
                random: Random::new(seeds.bits()),
                creates: Latency::new()?,
                destroys: Latency::new()?,
                tally: Interval::default(),
            };
            hands.push(hand, GFP_KERNEL)?;
        }
        Ok(hands)
    }

    /// The threads meet at the peak of the first round, and are then left to race.
    fn interval<T: Send>(
        &self,
        hands: &mut [Hand<T>],
        rounds: u64,
        create: &Create<'_, T>,
    ) -> Result<Interval> {
        let accounting = self.accounting;
        self.worker.each(hands, &|worker, hand| {
            hand.tally = Interval {
                granted: hand.share,
                ..Interval::default()
            };
            accounting.charge(|| hand.fill(self, worker, create));
        });
        let alive = hands.iter().map(|hand| hand.tally.objects).sum();
        // Others may be waiting for a device that is full, so it is emptied at once and left so.
        let must_release = |hand: &Hand<T>| {
            let is_full = hand.tally.refusal.is_some() && !self.grant.may_exhaust;
            is_full || self.saw_consumer.load(Relaxed)
        };
        let measured = if hands.iter().any(must_release) {
            Ok(())
        } else {
            accounting.measure_cost(alive)
        };
        // There is no point in asking again and again for what is never granted.
        let rounds = if alive == 0 { 1 } else { rounds };
        self.worker.each(hands, &|worker, hand| {
            accounting.charge(|| {
                hand.empty(worker);
                while hand.tally.rounds < rounds
                    && !must_release(hand)
                    && worker.check_stop().is_ok()
                {
                    hand.fill(self, worker, create);
                    hand.empty(worker);
                }
            });
        });
        measured.and(self.worker.check_stop())?;
        if self.saw_consumer.load(Relaxed) {
            return Err(ECANCELED);
        }

        let tallies = || hands.iter().map(|hand| &hand.tally);
        Ok(Interval {
            rounds: tallies().map(|tally| tally.rounds).max().unwrap_or(rounds),
            objects: tallies().map(|it| it.objects).sum(),
            granted: tallies().map(|it| it.granted).sum(),
            refusal: tallies().find_map(|it| it.refusal),
            ..Interval::default()
        })
    }
}
