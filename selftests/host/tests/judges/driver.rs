// SPDX-License-Identifier: GPL-2.0

//! A simulated driver, whose objects each hold one unit of something: an allocation, a reference.

use crate::{cmd::cycle::keys::Order, util::random::Random};
use std::collections::VecDeque;

/// Time is in microseconds.
pub(super) const SECOND: u64 = 1_000_000;

/// What a cache does with the unit of a destroyed object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cache {
    /// Keeps it if there is room. Creates take the newest.
    StackPool,
    /// Keeps it if there is room. Creates take the oldest.
    QueuePool,
    /// Keeps it, and when full frees the newest.
    Lifo,
    /// Keeps it, and when full frees the oldest.
    Fifo,
    /// Keeps it, and when full frees any.
    Random,
    /// Keeps it in any slot, and frees what was there, so it fills ever more slowly.
    Hashed,
}

/// When a unit that is freed really goes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Frees {
    #[default]
    AtOnce,
    /// Each after this long.
    After(u64),
    /// Together, with this period.
    Every(u64),
}

/// Units that are never freed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Leak {
    pub(super) one_in: u64,
    pub(super) at_random: bool,
    pub(super) from_round: u64,
}

/// Units that one round takes besides those of its objects.
#[derive(Clone, Copy, Debug)]
pub(super) struct WarmUp {
    pub(super) round: u64,
    pub(super) units: u64,
    /// The round that frees them.
    pub(super) until: Option<u64>,
}

/// How a driver behaves.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Behaviour {
    pub(super) warm_up: Option<WarmUp>,
    /// With its number of entries.
    pub(super) cache: Option<(Cache, u64)>,
    pub(super) frees: Frees,
    pub(super) leak: Option<Leak>,
    /// The most units that can exist.
    pub(super) limit: Option<u64>,
}

/// A unit is known by the interval in which it was taken.
type Unit = usize;

pub(super) struct Driver {
    behaviour: Behaviour,
    random: Random,
    /// For each interval, how many of its units are live.
    pub(super) survivors: Vec<u64>,
    pub(super) live: u64,
    pub(super) now: u64,
    rounds: u64,
    destroys: u64,
    warm_up: Vec<Unit>,
    cache: VecDeque<Unit>,
    /// Units that have been freed, each with the time at which it goes.
    pending: VecDeque<(u64, Unit)>,
}

impl Driver {
    pub(super) fn new(behaviour: Behaviour, mut random: Random) -> Self {
        Self {
            behaviour,
            survivors: Vec::new(),
            live: 0,
            now: random.between(0, 10 * SECOND),
            rounds: 0,
            destroys: random.between(0, 1 << 20),
            warm_up: Vec::new(),
            cache: VecDeque::new(),
            pending: VecDeque::new(),
            random,
        }
    }

    pub(super) fn take(&mut self) -> Unit {
        let interval = self.survivors.len() - 1;
        self.survivors[interval] += 1;
        self.live += 1;
        interval
    }

    fn free(&mut self, unit: Unit) {
        match self.behaviour.frees {
            Frees::AtOnce => self.forget(unit),
            Frees::After(delay) => self.pending.push_back((self.now + delay, unit)),
            Frees::Every(period) => {
                let due = (self.now + 1).next_multiple_of(period);
                self.pending.push_back((due, unit));
            }
        }
    }

    fn forget(&mut self, unit: Unit) {
        self.survivors[unit] -= 1;
        self.live -= 1;
    }

    pub(super) fn wait(&mut self, time: u64) {
        self.now += time;
        while let Some(&(_, unit)) = self.pending.front().filter(|(due, _)| *due <= self.now) {
            self.pending.pop_front();
            self.forget(unit);
        }
    }

    fn create(&mut self, foreign: u64) -> Option<Unit> {
        let reused = match self.behaviour.cache {
            Some((Cache::StackPool, _)) => self.cache.pop_back(),
            Some((Cache::QueuePool, _)) => self.cache.pop_front(),
            _ => None,
        };
        let room = self
            .behaviour
            .limit
            .is_none_or(|limit| self.live + foreign < limit);
        reused.or_else(|| room.then(|| self.take()))
    }

    fn leaks(&mut self) -> bool {
        self.destroys += 1;
        match self
            .behaviour
            .leak
            .filter(|leak| self.rounds >= leak.from_round)
        {
            Some(leak) if leak.at_random => self.random.one_in(leak.one_in),
            Some(leak) => self.destroys % leak.one_in == 0,
            None => false,
        }
    }

    /// Offers `unit` to the cache, and returns the one that is to be freed.
    fn keep(&mut self, unit: Unit) -> Option<Unit> {
        let Some((cache, size)) = self.behaviour.cache else {
            return Some(unit);
        };
        let held = self.cache.len();
        let slot = self.random.below(size as usize);
        let evicted = match cache {
            Cache::Hashed if slot < held => self.cache.swap_remove_back(slot),
            _ if held < size as usize => None,
            Cache::StackPool | Cache::QueuePool => return Some(unit),
            Cache::Lifo => self.cache.pop_back(),
            Cache::Fifo => self.cache.pop_front(),
            Cache::Random | Cache::Hashed => self.cache.swap_remove_back(slot),
        };
        self.cache.push_back(unit);
        evicted
    }

    /// Creates and destroys up to `count` objects, taking `mode` for each, while others hold
    /// `foreign` units. Returns how many it got.
    pub(super) fn round(&mut self, count: u64, order: Order, mode: u64, foreign: u64) -> u64 {
        if let Some(warm_up) = self.behaviour.warm_up {
            if warm_up.round == self.rounds {
                self.warm_up = (0..warm_up.units).map(|_| self.take()).collect();
            } else if warm_up.until == Some(self.rounds) {
                while let Some(unit) = self.warm_up.pop() {
                    self.free(unit);
                }
            }
        }
        let mut units: Vec<_> = (0..count).map_while(|_| self.create(foreign)).collect();
        match order {
            Order::Fifo => (),
            Order::Lifo => units.reverse(),
            Order::Random => self.random.shuffle(&mut units),
        }
        for &unit in &units {
            if !self.leaks() {
                if let Some(evicted) = self.keep(unit) {
                    self.free(evicted);
                }
            }
            self.wait(mode);
        }
        self.rounds += 1;
        units.len() as u64
    }
}
