// SPDX-License-Identifier: GPL-2.0

//! The rounds of a `cycle`, for any sort of object.

use super::keys::{Cycle, Order};
use crate::{
    cmd::admission::{self, Grant},
    ib::{
        factory::{CheckStop, Created, Visitor},
        Port,
    },
    ledger::{injection::keys::Inject, Interval},
    report::{latency::Latency, record},
    run::{Accounting, InjectedRounds, InjectedStep, Worker},
    sys::{
        self,
        compat::{ECANCELED, EOPNOTSUPP},
    },
    util::{
        error::error,
        random::Random,
        text::{errno, text, Text},
    },
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::prelude::*;

/// Creates one object.
type Create<'a, T> = dyn Fn(&Worker<'_>) -> Result<T> + Sync + 'a;

/// A run that needs an idle device looks for other consumers once in this many creates.
const CREATES_PER_CONSUMER_CHECK: u64 = 256;

/// One thread's share of the rounds.
///
/// All its memory is allocated before the first round, so that the ledgers see only the driver's.
/// It is aligned so that no two threads write to one cache line.
#[repr(align(64))]
struct CycleThread<T> {
    objects: KVVec<T>,
    /// How many objects it holds at the peak of a round.
    share: u64,
    order: Order,
    random: Random,
    creates: Latency,
    destroys: Latency,
    /// What it has done in the present interval.
    interval: Interval,
}

impl<T> CycleThread<T> {
    /// Creates objects until it has its share, one is refused, or the run is to end.
    fn create_all(&mut self, run: &Rounds<'_>, worker: &Worker<'_>, create: &Create<'_, T>) {
        let mut held = 0;
        let mut before = sys::now();
        while held < self.share && worker.check_stop().is_ok() {
            if held % CREATES_PER_CONSUMER_CHECK == 0 && run.has_lost_idle_device() {
                break;
            }
            match create(worker).and_then(|object| Ok(self.objects.push(object, GFP_KERNEL)?)) {
                Ok(()) => held += 1,
                Err(error) => {
                    self.interval.refusal = Some(error);
                    break;
                }
            }
            let after = sys::now();
            self.creates.add(after.saturating_sub(before));
            before = after;
        }
        self.interval.rounds += 1;
        self.interval.objects += held;
        self.interval.granted = self.interval.granted.min(held);
    }

    /// Destroys its objects, in the order that was asked for.
    fn destroy_all(&mut self, worker: &Worker<'_>) {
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
pub(super) struct Rounds<'a> {
    cycle: &'a Cycle,
    grant: &'a Grant,
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    /// Whether another consumer has come to a device that had to be idle.
    saw_consumer: AtomicBool,
}

impl Visitor for &Rounds<'_> {
    type Output = ();

    fn visit<T: Send>(self, create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync) -> Result {
        let create = &|worker: &Worker<'_>| Ok(create(&|| worker.check_stop())?.object);
        match self.cycle.inject {
            Some(settings) => self.inject(settings, create),
            None => self.repeat(create),
        }
    }
}

impl<'a> Rounds<'a> {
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
    #[inline(never)]
    fn has_lost_idle_device(&self) -> bool {
        let has_consumers =
            |port: Port<'_>| admission::has_consumers(port.device(), Some(self.cycle.object));
        if self.grant.needs_idle_device && self.worker.job().port().is_ok_and(has_consumers) {
            self.saw_consumer.store(true, Relaxed);
        }
        self.saw_consumer.load(Relaxed)
    }

    /// Runs intervals until the ledgers have a verdict, or other consumers need the device.
    fn intervals<T: Send>(&self, threads: &mut [CycleThread<T>], create: &Create<'_, T>) -> Result {
        let device = self.worker.job().port()?.device();
        let objects_before = device.objects();
        let mut was_granted = false;
        let mut last_refusal = None;
        let result = self.accounting.repeat(&mut |rounds| {
            // The run backs off only now, so that the session has recorded the refusal.
            if last_refusal.is_some() {
                return Err(ECANCELED);
            }
            let interval = self.interval(threads, rounds, create)?;
            let backs_off = |_: &Error| {
                let others_grew = device.objects() > objects_before;
                self.grant.backs_off(was_granted, others_grew)
            };
            last_refusal = interval.refusal.filter(backs_off);
            was_granted |= interval.refusal.is_none();
            Ok(interval)
        });
        match (result, last_refusal) {
            (Err(ECANCELED), Some(error)) => self.report_back_off(error),
            (Err(ECANCELED), None) => self.report_new_consumer(),
            _ => result,
        }
    }

    /// Records that the run stopped because it needed an idle device.
    #[inline(never)]
    fn report_new_consumer(&self) -> Result {
        let name = self.worker.job().port()?.device().name();
        let error = error!(
            EPERM,
            "the run stopped, since it takes most of {name}, which now has other consumers; add \
             force=1 to allow it"
        );
        admission::refuse(self.worker, self.grant.policy, error)
    }

    /// Records that the run stopped because a create was refused with `error`.
    #[inline(never)]
    fn report_back_off(&self, error: Error) -> Result {
        let job = self.worker.job();
        let mut run = job.run.lock();
        let evidence = (*job.session.lock())
            .as_ref()
            .and_then(|session| session.refusal());
        let evidence = evidence.ok_or(EINTR)?;
        let name = errno(error);
        let why = evidence.explanation();
        let facts = evidence.shortage().describe(error, why);
        run.facts.set("refusal", facts)?;
        let held = evidence.held;
        let count = self.grant.count;
        let noun = self.cycle.object.noun();
        run.mark_inconclusive(format_args!(
            "a round got only {held} of {count} {noun}s, then {name}: {why}; the run stopped there \
             so as not to starve other consumers"
        ))
    }

    /// Cycles what `create` makes until the ledgers have a verdict, and reports the latencies.
    #[inline(never)]
    fn repeat<T: Send>(&self, create: &Create<'_, T>) -> Result {
        let mut threads = self.allocate_threads()?;
        let result = self.intervals(&mut threads, create);
        self.record_latency(&threads)?;
        // A reference that each object leaked on the PD or CQ shows when those are destroyed.
        self.worker.begin_teardown();
        result
    }

    /// Runs a round for each failure that can be injected into one, until there is a verdict.
    #[inline(never)]
    fn inject<T: Send>(&self, settings: Inject, create: &Create<'_, T>) -> Result {
        let worker = self.worker;
        let mut threads = self.allocate_threads()?;
        let command = &|_, inject| self.command(inject);
        let rounds = InjectedRounds::new(worker, self.accounting, settings, command)?;
        let Some(mut rounds) = rounds else {
            return Ok(());
        };
        let mut fault: Option<Text> = None;
        while let Some(step) = rounds.next(fault.as_deref())? {
            worker.for_each_parallel(&mut threads, &|worker, thread| {
                thread.interval = Interval::default();
                self.accounting.charge(|| {
                    thread.create_all(self, worker, create);
                    thread.destroy_all(worker);
                });
            });
            let refusal = threads.iter().find_map(|thread| thread.interval.refusal);
            fault = self.end_step(step, refusal)?;
        }
        worker.begin_teardown();
        Ok(())
    }

    /// Returns what went wrong in a `step` of the injection, given its `refusal`.
    #[inline(never)]
    fn end_step(&self, step: InjectedStep, refusal: Option<Error>) -> Result<Option<Text>> {
        let noun = self.cycle.object.noun();
        let refusal = refusal.filter(|&error| error != EOPNOTSUPP);
        let fault = refusal.map(|error| text!("creating a {noun} failed with {}", errno(error)));
        let fault = fault.transpose()?;
        if step != InjectedStep::Survey {
            return Ok(fault);
        }
        self.worker.job().end_surveyed_trial(1, fault)?;
        Ok(None)
    }

    /// Returns the command line for the same rounds with other failures.
    #[inline(never)]
    fn command(&self, inject: Inject) -> Result<Text> {
        let cycle = Cycle {
            count: Some(self.grant.count),
            inject: Some(inject),
            ..*self.cycle
        };
        text!("{cycle}{}", self.worker.job().common)
    }

    #[inline(never)]
    fn record_latency<T>(&self, threads: &[CycleThread<T>]) -> Result {
        let mut creates = Latency::new()?;
        let mut destroys = Latency::new()?;
        for thread in threads {
            creates.merge(&thread.creates);
            destroys.merge(&thread.destroys);
        }
        let latency = record! { "create": creates.summary(), "destroy": destroys.summary() };
        self.worker
            .job()
            .run
            .lock()
            .facts
            .set("latency_ns", latency)
    }

    /// Divides the count among the threads.
    #[inline(never)]
    fn allocate_threads<T>(&self) -> Result<KVVec<CycleThread<T>>> {
        let count = self.grant.count;
        let thread_count = self.cycle.threads.max(1);
        let mut seeds = Random::new(self.worker.job().common.seed.unwrap_or(0));
        let mut threads = KVVec::new();
        for index in 0..thread_count {
            let share = count / thread_count + u64::from(index < count % thread_count);
            let thread = CycleThread {
                objects: KVVec::with_capacity(share as usize, GFP_KERNEL)?,
                share,
                order: self.cycle.order,
                random: Random::new(seeds.bits()),
                creates: Latency::new()?,
                destroys: Latency::new()?,
                interval: Interval::default(),
            };
            threads.push(thread, GFP_KERNEL)?;
        }
        Ok(threads)
    }

    /// Runs `rounds` rounds.
    ///
    /// The threads wait for each other at the peak of the first, where the ledgers are read. They
    /// then run independently, so that creates race with destroys.
    fn interval<T: Send>(
        &self,
        threads: &mut [CycleThread<T>],
        rounds: u64,
        create: &Create<'_, T>,
    ) -> Result<Interval> {
        let accounting = self.accounting;
        self.worker.for_each_parallel(threads, &|worker, thread| {
            thread.interval = Interval {
                granted: thread.share,
                ..Interval::default()
            };
            accounting.charge(|| thread.create_all(self, worker, create));
        });
        let alive = threads.iter().map(|thread| thread.interval.objects).sum();
        // Others may be waiting for a device that is full, so it is emptied and not filled again.
        let must_release = |thread: &CycleThread<T>| {
            let is_full = thread.interval.refusal.is_some() && !self.grant.may_exhaust;
            is_full || self.saw_consumer.load(Relaxed)
        };
        let measured = if threads.iter().any(must_release) {
            Ok(())
        } else {
            accounting.measure_cost(alive)
        };
        // There is no point in asking again and again for what is never granted.
        let rounds = if alive == 0 { 1 } else { rounds };
        let extent = &self.worker.job().extent;
        let earlier_rounds = extent.done();
        self.worker.for_each_parallel(threads, &|worker, thread| {
            accounting.charge(|| {
                thread.destroy_all(worker);
                while thread.interval.rounds < rounds
                    && !must_release(thread)
                    && worker.check_stop().is_ok()
                {
                    extent.reach(earlier_rounds.saturating_add(thread.interval.rounds));
                    thread.create_all(self, worker, create);
                    thread.destroy_all(worker);
                }
            });
        });
        measured.and(self.worker.check_stop())?;
        if self.saw_consumer.load(Relaxed) {
            return Err(ECANCELED);
        }

        let intervals = || threads.iter().map(|thread| &thread.interval);
        Ok(Interval {
            rounds: intervals()
                .map(|interval| interval.rounds)
                .max()
                .unwrap_or(rounds),
            objects: intervals().map(|interval| interval.objects).sum(),
            granted: intervals().map(|interval| interval.granted).sum(),
            refusal: intervals().find_map(|interval| interval.refusal),
            ..Interval::default()
        })
    }
}
