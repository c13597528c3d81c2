// SPDX-License-Identifier: GPL-2.0

//! Big-endian bit fields of mailboxes, contexts and registers.
//!
//! The guest chooses how long its buffers are, so no access here can fail: bytes past the end
//! read as zero, and writes to them are dropped.

// Positions and widths are constants of this program. Only the values come from the guest.
#![allow(clippy::arithmetic_side_effects)]

/// A run of at most 64 bits, counted from the top bit of byte 0 as in `mlx5_ifc.h`.
#[derive(Clone, Copy)]
pub struct Field {
    start: usize,
    width: usize,
}

impl Field {
    /// `width` bits from bit `start`.
    pub const fn bits(start: usize, width: usize) -> Self {
        assert!(width >= 1 && width <= 64);
        Self { start, width }
    }

    /// `length` whole bytes from byte `offset`.
    pub const fn bytes(offset: usize, length: usize) -> Self {
        Self::bits(offset * 8, length * 8)
    }

    /// Bits `high` down to `low` of the 32-bit word at byte `offset`.
    pub const fn word(offset: usize, high: usize, low: usize) -> Self {
        Self::bits(offset * 8 + 31 - high, high - low + 1)
    }

    /// This field of a structure that itself begins at byte `offset`.
    pub const fn within(self, offset: usize) -> Self {
        Self::bits(offset * 8 + self.start, self.width)
    }

    /// The indexes of the bytes that the field touches.
    fn span(self) -> std::ops::Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    /// How many bits of its last byte follow the field.
    fn shift(self) -> usize {
        self.span().end * 8 - self.start - self.width
    }

    fn mask(self) -> u128 {
        ((1 << self.width) - 1) << self.shift()
    }

    fn load(self, buffer: &[u8]) -> u128 {
        self.span().fold(0, |bits, index| {
            (bits << 8) | u128::from(buffer.get(index).copied().unwrap_or(0))
        })
    }

    pub fn get(self, buffer: &[u8]) -> u64 {
        ((self.load(buffer) & self.mask()) >> self.shift()) as u64
    }

    pub fn is_set(self, buffer: &[u8]) -> bool {
        self.get(buffer) != 0
    }

    /// Stores as many low bits of `value` as fit.
    pub fn set(self, buffer: &mut [u8], value: u64) {
        let kept = self.load(buffer) & !self.mask();
        let mut bits = kept | ((u128::from(value) << self.shift()) & self.mask());
        for index in self.span().rev() {
            if let Some(byte) = buffer.get_mut(index) {
                *byte = bits as u8;
            }
            bits >>= 8;
        }
    }
}

/// Sets each field to its value.
pub fn fill(buffer: &mut [u8], values: &[(Field, u64)]) {
    for &(field, value) in values {
        field.set(buffer, value);
    }
}

/// A buffer of `length` bytes that is zero but for `values`.
pub fn build(length: usize, values: &[(Field, u64)]) -> Vec<u8> {
    let mut buffer = vec![0; length];
    fill(&mut buffer, values);
    buffer
}

/// What follows the first `offset` bytes.
pub fn tail(buffer: &[u8], offset: usize) -> &[u8] {
    buffer.get(offset..).unwrap_or_default()
}

/// Copies the bytes that two windows on one address space have in common.
pub fn overlay(to: &mut [u8], to_address: usize, from: &[u8], from_address: usize) {
    let to = to.iter_mut().skip(from_address.saturating_sub(to_address));
    let from = tail(from, to_address.saturating_sub(from_address));
    for (to, from) in to.zip(from) {
        *to = *from;
    }
}

/// Copies as much of `bytes` as fits to byte `offset` of `buffer`.
pub fn put(buffer: &mut [u8], offset: usize, bytes: &[u8]) {
    overlay(buffer, 0, bytes, offset);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_a_field_keeps_its_neighbours() {
        let mut buffer = [0xff; 4];
        Field::word(0, 19, 12).set(&mut buffer, 0xf5a);
        assert_eq!(buffer, [0xff, 0xf5, 0xaf, 0xff]);
        assert_eq!(Field::bits(12, 8).get(&buffer), 0x5a);
    }

    #[test]
    fn a_short_buffer_reads_as_zero_and_drops_writes() {
        let mut buffer = [0; 2];
        Field::bytes(1, 8).set(&mut buffer, u64::MAX);
        assert_eq!(buffer, [0, 0xff]);
        assert_eq!(Field::bytes(1, 2).get(&buffer), 0xff00);
    }

    #[test]
    fn overlay_copies_only_the_overlap() {
        let mut buffer = [0; 4];
        overlay(&mut buffer, 10, &[1, 2, 3], 8);
        overlay(&mut buffer, 10, &[4, 5], 13);
        overlay(&mut buffer, 10, &[6], usize::MAX);
        assert_eq!(buffer, [3, 0, 0, 4]);
    }
}
