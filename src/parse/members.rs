// SPDX-License-Identifier: GPL-2.0

//! The names of a list that a value selects.

/// A bit for each of up to [`Self::MAX`] names. A `u128` would need a more strictly aligned stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Members([u64; 2]);

impl Members {
    /// The most names. One bit is left over, so that naming them all is not [`Self::ALL`].
    pub(crate) const MAX: usize = 2 * u64::BITS as usize - 1;
    /// What the word `all` selects.
    pub(crate) const ALL: Self = Self([u64::MAX; 2]);
    /// What the word `none` selects.
    pub(crate) const NONE: Self = Self([0; 2]);

    /// Takes the bits of the first 64 names, where `u64::MAX` stands for all.
    pub(super) fn from_bits(bits: u64) -> Self {
        match bits {
            u64::MAX => Self::ALL,
            _ => Self([bits, 0]),
        }
    }

    /// Returns the bits of the first 64 names.
    pub(crate) fn bits(self) -> u64 {
        self.0[0]
    }

    /// Returns just the name at `index`.
    pub(crate) const fn only(index: usize) -> Self {
        let bit = 1 << (index % 64);
        Self(if index < 64 { [bit, 0] } else { [0, bit] })
    }

    /// Returns the names that either has.
    pub(crate) const fn union(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }

    /// Tells whether it has the name at `index`.
    pub(crate) fn has(self, index: usize) -> bool {
        self.union(Self::only(index)) == self
    }
}
