// SPDX-License-Identifier: GPL-2.0

//! The ways in which a history is shortened, by joining its intervals.

use kernel::prelude::*;

/// Which intervals are joined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Merge {
    /// This many of the oldest become part of the warm-up.
    IntoWarmUp(usize),
    /// Each two after the warm-up become one.
    Pairs,
}

impl Merge {
    /// All intervals become the warm-up.
    pub(crate) const ALL: Self = Self::IntoWarmUp(usize::MAX);

    /// Returns the interval that `old` becomes part of.
    pub(crate) fn index(self, old: usize) -> usize {
        match self {
            Self::IntoWarmUp(count) => old.saturating_sub(count),
            Self::Pairs => old.div_ceil(2),
        }
    }

    /// Returns how many intervals the first `old` become.
    pub(crate) fn count(self, old: usize) -> usize {
        old.checked_sub(1).map_or(0, |last| self.index(last) + 1)
    }

    /// Shortens `list`, which has an item for each interval. `join` adds a later item to another.
    pub(crate) fn fold<T: Copy>(self, list: &mut KVVec<T>, join: impl Fn(&mut T, T)) {
        for old in 1..list.len() {
            let new = self.index(old);
            if let Some((later, into)) = list.get(old).copied().zip(list.get_mut(new)) {
                if new == self.index(old - 1) {
                    join(into, later);
                } else {
                    *into = later;
                }
            }
        }
        list.truncate(self.count(list.len()));
    }

    /// Shortens `list`, which has a reading after each interval.
    pub(crate) fn keep_last<T: Copy>(self, list: &mut KVVec<T>) {
        self.fold(list, |earlier, later| *earlier = later);
    }
}
