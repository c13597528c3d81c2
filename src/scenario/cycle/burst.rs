// SPDX-License-Identifier: GPL-2.0

//! The rounds of a `cycle`, for any sort of object.

use crate::{
    command::cycle::{Cycle, Order},
    job::Worker,
    latency::Latency,
    ledger::{Audit, Tally},
    random::Random,
    report::record,
    sys,
};
use kernel::prelude::*;

type Create<'a, T> = dyn Fn(&Worker<'_>) -> Result<T> + Sync + 'a;

/// One thread's share of the rounds. All its memory is allocated before the first.
#[repr(align(64))]
struct Hand<T> {
    objects: KVVec<T>,
    share: u64,
    order: Order,
    random: Random,
    creates: Latency,
    destroys: Latency,
    tally: Tally,
}

impl<T> Hand<T> {
    /// Creates objects until it has its share, one is refused, or the run is to end.
    fn fill(&mut self, worker: &Worker<'_>, create: &Create<'_, T>) {
        let mut held = 0;
        let mut before = sys::now();
        while held < self.share && worker.go_on().is_ok() {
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
    worker: &'a Worker<'a>,
    audit: &'a Audit<'a>,
}

impl<'a> Burst<'a> {
    pub(super) fn new(cycle: &'a Cycle, worker: &'a Worker<'a>, audit: &'a Audit<'a>) -> Self {
        Self {
            cycle,
            worker,
            audit,
        }
    }

    /// Cycles what `create` makes until the audit is satisfied, and reports the latencies.
    pub(super) fn repeat<T: Send>(&self, create: &Create<'_, T>) -> Result {
        let mut hands = self.deal()?;
        let result = self
            .audit
            .repeat(&mut |rounds| self.lap(&mut hands, rounds, create));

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
        let (count, threads) = (self.cycle.count.unwrap_or(1), self.cycle.threads.max(1));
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
                tally: Tally::default(),
            };
            hands.push(hand, GFP_KERNEL)?;
        }
        Ok(hands)
    }

    /// The threads meet at the peak of the first round, and are then left to race.
    fn lap<T: Send>(
        &self,
        hands: &mut [Hand<T>],
        rounds: u64,
        create: &Create<'_, T>,
    ) -> Result<Tally> {
        let (start, audit) = (sys::now(), self.audit);
        self.worker.each(hands, &|worker, hand| {
            hand.tally = Tally {
                granted: hand.share,
                ..Tally::default()
            };
            audit.charge(|| hand.fill(worker, create));
        });
        let alive = hands.iter().map(|hand| hand.tally.objects).sum();
        let measured = audit.peak(alive);
        // There is no point in asking again and again for what is never granted.
        let rounds = if alive == 0 { 1 } else { rounds };
        self.worker.each(hands, &|worker, hand| {
            audit.charge(|| {
                hand.empty(worker);
                for _ in (1..rounds).take_while(|_| worker.go_on().is_ok()) {
                    hand.fill(worker, create);
                    hand.empty(worker);
                }
            });
        });
        measured.and(self.worker.go_on())?;

        let tallies = || hands.iter().map(|hand| &hand.tally);
        Ok(Tally {
            rounds,
            objects: tallies().map(|it| it.objects).sum(),
            granted: tallies().map(|it| it.granted).sum(),
            refusal: tallies().find_map(|it| it.refusal),
            nanos: sys::now().saturating_sub(start),
        })
    }
}
