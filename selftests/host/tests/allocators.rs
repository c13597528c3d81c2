// SPDX-License-Identifier: GPL-2.0

//! Counting the numbers in allocators that are laid out in a made-up memory.

use crate::{
    ib::allocator::Allocator,
    seeded::for_seeds,
    stand_ins::{MEMORY, MEMORY_START as START, XARRAY},
    sys::layout::Address,
};
use std::collections::{BTreeMap, BTreeSet};

const ZERO_ENTRY: u64 = (257 << 2) | 2;
const RETRY_ENTRY: u64 = (256 << 2) | 2;

/// Builds allocators in this thread's [`MEMORY`].
struct Heap;

impl Heap {
    fn new() -> Self {
        MEMORY.take();
        Self
    }

    fn allocate(&mut self, bytes: u64) -> u64 {
        MEMORY.with_borrow_mut(|memory| {
            let offset = memory.len().next_multiple_of(8);
            memory.resize(offset + bytes as usize, 0);
            START + offset as u64
        })
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        MEMORY.with_borrow_mut(|memory| {
            memory[(address - START) as usize..][..bytes.len()].copy_from_slice(bytes)
        });
    }

    fn bitmap(&mut self, bits: u64, set: impl IntoIterator<Item = u64>) -> u64 {
        let address = self.allocate(bits.div_ceil(8));
        for bit in set {
            MEMORY.with_borrow_mut(|memory| {
                memory[(address - START + bit / 8) as usize] |= 1 << (bit % 8)
            });
        }
        address
    }

    /// Builds the node at `shift` that holds `entries`, and returns the entry that points to it.
    fn node(&mut self, array: u64, shift: u8, entries: &[(u64, u64)]) -> u64 {
        let layout = XARRAY;
        let node = self.allocate(layout.slots + 8 * layout.slot_count);
        let slot = |entry: &(u64, u64)| (entry.0 >> shift) % layout.slot_count;
        let groups: Vec<_> = entries.chunk_by(|a, b| slot(a) == slot(b)).collect();
        self.write(node + layout.shift, &[shift]);
        self.write(node + layout.count, &[groups.len() as u8]);
        self.write(node + layout.array, &array.to_le_bytes());
        for group in groups {
            let child = match shift {
                0 => group[0].1,
                _ => self.node(array, shift - 6, group),
            };
            self.write(
                node + layout.slots + 8 * slot(&group[0]),
                &child.to_le_bytes(),
            );
        }
        node + 2
    }

    fn xarray(&mut self, entries: &[(u64, u64)]) -> u64 {
        let array = self.allocate(16);
        let head = match *entries {
            [] => 0,
            [(0, only)] => only,
            [.., (last, _)] => self.node(array, last.ilog2() as u8 / 6 * 6, entries),
        };
        self.write(array + XARRAY.head, &head.to_le_bytes());
        array
    }

    fn ida(&mut self, numbers: &BTreeSet<u64>) -> u64 {
        let mut chunks = BTreeMap::<u64, Vec<u64>>::new();
        for number in numbers {
            chunks.entry(number / 1024).or_default().push(number % 1024);
        }
        let entries = chunks.into_iter().map(|(index, bits)| {
            if bits.iter().all(|&bit| bit < 63) {
                (index, bits.iter().fold(1, |value, bit| value | (2 << bit)))
            } else {
                (index, self.bitmap(1024, bits))
            }
        });
        let entries: Vec<_> = entries.collect();
        self.xarray(&entries)
    }

    /// Returns the node that the entry at `address` points to.
    fn child(&self, address: u64) -> u64 {
        Address(address).unsigned(8).unwrap() - 2
    }
}

#[test]
fn every_form_counts_what_is_taken() {
    for_seeds(200, |random| {
        let bits = random.pick(&[1, 50, 64, 1001, 4096, 70_001]);
        let draws = random.between(0, 300);
        let numbers: BTreeSet<_> = (0..draws).map(|_| random.between(0, bits - 1)).collect();
        let taken = Some(numbers.len() as i64);

        let mut heap = Heap::new();
        // What lies past the last bit is not part of the bitmap.
        let address = heap.bitmap(bits + 8, numbers.iter().copied().chain(bits..bits + 8));
        let bitmap = |marks_free| Allocator::Bitmap {
            address: Address(address),
            bits,
            marks_free,
        };
        assert_eq!(bitmap(false).taken(), taken);
        assert_eq!(bitmap(true).taken(), taken.map(|set| bits as i64 - set));

        let objects = numbers
            .iter()
            .map(|&number| (number, random.pick(&[START, ZERO_ENTRY])));
        let array = heap.xarray(&objects.collect::<Vec<_>>());
        assert_eq!(Allocator::XArray(Address(array)).taken(), taken);

        let ida = heap.ida(&numbers);
        assert_eq!(Allocator::Ida(Address(ida)).taken(), taken);
    });
}

#[test]
fn a_counter_can_go_below_zero() {
    let mut heap = Heap::new();
    let address = heap.allocate(8);
    for value in [-3, 0, i32::MAX] {
        heap.write(address, &value.to_le_bytes());
        let counter = Allocator::Counter {
            address: Address(address),
            size: 4,
        };
        assert_eq!(counter.taken(), Some(value.into()));
    }
}

#[test]
fn nodes_that_leave_an_xarray_are_not_miscounted() {
    let layout = XARRAY;
    let count_after = |change: &dyn Fn(&mut Heap, u64)| {
        let mut heap = Heap::new();
        let array = heap.xarray(&[(1, START), (2, START), (64, START)]);
        let root = heap.child(array + layout.head);
        change(&mut heap, root);
        Allocator::XArray(Address(array)).taken()
    };
    let free_child = |slot: u64| {
        move |heap: &mut Heap, root: u64| {
            let child = heap.child(root + layout.slots + 8 * slot);
            heap.write(child + layout.array, &1u64.to_le_bytes());
        }
    };
    assert_eq!(count_after(&|_, _| ()), Some(3));
    assert_eq!(count_after(&free_child(1)), Some(2));
    assert_eq!(count_after(&free_child(0)), None);
    let in_first_slot = |entry: u64| {
        move |heap: &mut Heap, root: u64| heap.write(root + layout.slots, &entry.to_le_bytes())
    };
    assert_eq!(count_after(&in_first_slot(RETRY_ENTRY)), None);
    assert_eq!(count_after(&in_first_slot((1 << 40) + 2)), None);
    let cycle = |heap: &mut Heap, root: u64| in_first_slot(root + 2)(heap, root);
    assert_eq!(count_after(&cycle), None);
}
