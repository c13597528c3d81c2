// SPDX-License-Identifier: GPL-2.0

//! The probes' hash table, against a model and under threads.

use crate::{seeded::for_seeds, util::hash_table::Table};
use kernel::{alloc::failing, prelude::*};
use std::{
    iter,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

const THREADS: u64 = 4;

fn entries<const N: usize>(table: &Table<N>) -> Vec<(u64, [u64; N])> {
    let mut entries = Vec::new();
    let scanned = table.scan(|key, value| {
        entries.push((key, value));
        Ok(())
    });
    scanned.unwrap();
    entries.sort_unstable();
    entries
}

/// Fills a table as far as a ledger lets it be filled, and returns how many keys found no room.
fn lost_of_three_quarters(room: usize, keys: impl Iterator<Item = u64>) -> u64 {
    let table = Table::<0>::new(room).unwrap();
    let keys = keys.take(table.capacity() / 4 * 3);
    keys.for_each(|key| table.insert(key, []));
    table.lost()
}

#[test]
fn a_table_is_a_multimap_that_counts_what_it_loses() {
    for_seeds(100, |random| {
        let room = random.below(100);
        let (table, mut model) = (Table::<1>::new(room).unwrap(), Vec::new());
        assert!(table.capacity() >= room);
        let (keys, inserts) = (random.between(1, 200), random.between(4, 8));
        for _ in 0..500 {
            let key = random.between(1, keys) << 12;
            let held = model.iter().position(|&(it, _)| it == key);
            let found = table.get(key).map(|value| value[0].load(Relaxed));
            assert_eq!(found, held.map(|_| !key));
            if random.between(1, 10) <= inserts {
                let (lost, full) = (table.lost(), model.len() == table.capacity());
                table.insert(key, [!key]);
                assert_eq!(table.lost() - lost, u64::from(full));
                model.extend((!full).then_some((key, [!key])));
            } else {
                assert_eq!(table.remove(key), held.is_some());
                held.map(|index| model.swap_remove(index));
            }
        }
        model.sort_unstable();
        assert_eq!(entries(&table), model);
    });
}

#[test]
fn the_reserved_keys_are_never_held() {
    let table = Table::new(8).unwrap();
    for key in [0, u64::MAX] {
        table.insert(key, [1]);
        assert!(table.get(key).is_none() && !table.remove(key));
    }
    assert_eq!((table.lost(), entries(&table).len()), (2, 0));
}

#[test]
fn evenly_spaced_addresses_fill_three_quarters_without_loss() {
    for room in [7000, 100_000] {
        for spacing in [1, 8, 96, 192, 1024, 4096, 5 << 12, 1 << 21] {
            let addresses = (0..).map(|index| 0xffff_8880_0000_0000 + index * spacing);
            assert_eq!(lost_of_three_quarters(room, addresses), 0, "{spacing}");
        }
    }
}

#[test]
fn scattered_addresses_fill_three_quarters_without_loss() {
    for_seeds(5, |random| {
        let addresses = iter::repeat_with(|| random.bits() << 3);
        assert_eq!(lost_of_three_quarters(20_000, addresses), 0);
    });
}

#[test]
fn a_table_that_cannot_be_had_is_an_error() {
    assert_eq!(Table::<1>::new(usize::MAX).err(), Some(ENOMEM));
    let (table, _) = failing(0..1, || Table::<1>::new(100));
    assert_eq!(table.err(), Some(ENOMEM));
}

#[test]
fn threads_in_a_crowded_table_find_their_own_entries_whole() {
    const HELD: u64 = 40;
    const EACH: u64 = 50_000;
    let table = &Table::new(200).unwrap();
    let key = |thread: u64, index: u64| (1 + thread + index * THREADS) << 6;
    thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || {
                for index in 0..EACH {
                    let new = key(thread, index);
                    table.insert(new, [new, !new]);
                    if let Some(old) = index.checked_sub(HELD).map(|it| key(thread, it)) {
                        let value = table.get(old).unwrap().each_ref();
                        assert_eq!(value.map(|word| word.load(Relaxed)), [old, !old]);
                        assert!(table.remove(old) && !table.remove(old));
                    }
                }
            });
        }
        for (key, value) in (0..500).flat_map(|_| entries(table)) {
            assert_eq!(value, [key, !key]);
        }
    });
    let left = (EACH - HELD..EACH).flat_map(|index| (0..THREADS).map(move |it| key(it, index)));
    assert!(entries(table).iter().map(|it| it.0).eq(left));
    assert_eq!(table.lost(), 0);
}

#[test]
fn only_one_of_the_threads_that_remove_an_entry_gets_it() {
    const KEYS: u64 = 50_000;
    let (table, removed) = (Table::new(2 * KEYS as usize).unwrap(), AtomicU64::new(0));
    (1..=KEYS).for_each(|key| table.insert(key, []));
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                let count = (1..=KEYS).filter(|&key| table.remove(key)).count();
                removed.fetch_add(count as u64, Relaxed);
            });
        }
    });
    assert_eq!(removed.into_inner(), KEYS - table.lost());
    assert_eq!(entries(&table), []);
}
