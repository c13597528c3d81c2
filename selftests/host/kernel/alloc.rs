// SPDX-License-Identifier: GPL-2.0

//! Vectors that allocate when the kernel's do, and whose allocations a test can make fail.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut, Range},
    slice, vec,
};

/// An allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocError;

/// How to allocate.
#[derive(Clone, Copy)]
pub struct Flags;

/// The only way to allocate here.
pub const GFP_KERNEL: Flags = Flags;

thread_local! {
    /// How many allocations this thread has made, and the numbers of those that fail.
    static PLAN: RefCell<(usize, Range<usize>)> = const { RefCell::new((0, 0..0)) };
}

/// Calls `work`, failing the allocations whose numbers, counted from 0, are in `numbers`.
///
/// Returns its result, and whether an allocation failed.
pub fn failing<T>(numbers: Range<usize>, work: impl FnOnce() -> T) -> (T, bool) {
    PLAN.set((0, numbers));
    let result = work();
    let (made, numbers) = PLAN.take();
    (result, numbers.start < made.min(numbers.end))
}

fn allocate() -> Result<(), AllocError> {
    PLAN.with_borrow_mut(|(made, failing)| {
        let fails = failing.contains(made);
        *made += 1;
        match fails {
            true => Err(AllocError),
            false => Ok(()),
        }
    })
}

/// A vector with no method that allocates and cannot fail.
#[derive(Debug, PartialEq, Eq)]
pub struct KVVec<T>(Vec<T>);

/// The same, since the host has one allocator.
pub type KVec<T> = KVVec<T>;

/// The host's own box, since no other converts to a trait object on stable Rust.
pub type KBox<T> = Box<T>;

/// Creates a box by an allocation that can fail.
pub trait InPlaceInit<T>: Sized {
    fn init(value: T, flags: Flags) -> crate::error::Result<Self>;
}

impl<T> InPlaceInit<T> for KBox<T> {
    fn init(value: T, _: Flags) -> crate::error::Result<Self> {
        allocate()?;
        Ok(Box::new(value))
    }
}

impl<T> KVVec<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn with_capacity(capacity: usize, flags: Flags) -> Result<Self, AllocError> {
        let mut vector = Self::new();
        vector.reserve(capacity, flags)?;
        Ok(vector)
    }

    pub fn reserve(&mut self, additional: usize, _: Flags) -> Result<(), AllocError> {
        let (length, capacity) = (self.0.len(), self.0.capacity());
        if capacity - length >= additional {
            return Ok(());
        }
        allocate()?;
        let additional = additional.max(2 * capacity - length);
        self.0.try_reserve_exact(additional).map_err(|_| AllocError)
    }

    pub fn push(&mut self, item: T, flags: Flags) -> Result<(), AllocError> {
        self.reserve(1, flags)?;
        self.0.push(item);
        Ok(())
    }

    pub fn push_within_capacity(&mut self, item: T) -> Result<(), T> {
        if self.0.len() == self.0.capacity() {
            return Err(item);
        }
        self.0.push(item);
        Ok(())
    }

    pub fn insert_within_capacity(&mut self, index: usize, item: T) -> Result<(), T> {
        self.push_within_capacity(item)?;
        self.0[index..].rotate_right(1);
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn retain(&mut self, keep: impl FnMut(&mut T) -> bool) {
        self.0.retain_mut(keep);
    }
}

impl<T: Clone> KVVec<T> {
    pub fn from_elem(item: T, length: usize, flags: Flags) -> Result<Self, AllocError> {
        let mut vector = Self::new();
        vector.resize(length, item, flags)?;
        Ok(vector)
    }

    pub fn resize(&mut self, length: usize, item: T, flags: Flags) -> Result<(), AllocError> {
        self.reserve(length.saturating_sub(self.len()), flags)?;
        self.0.resize(length, item);
        Ok(())
    }

    pub fn extend_from_slice(&mut self, items: &[T], flags: Flags) -> Result<(), AllocError> {
        self.reserve(items.len(), flags)?;
        self.0.extend_from_slice(items);
        Ok(())
    }
}

impl<T> Default for KVVec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Deref for KVVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for KVVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> IntoIterator for KVVec<T> {
    type Item = T;
    type IntoIter = vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a KVVec<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T> IntoIterator for &'a mut KVVec<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}
