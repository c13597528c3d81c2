// SPDX-License-Identifier: GPL-2.0

//! Binary search over a range of numbers.

/// Returns the largest value in `min..=max` for which `holds` is true, or else `min`.
///
/// If `holds` is true for a value, it must be true for every smaller one.
pub(crate) fn bisect(mut min: u32, mut max: u32, holds: impl Fn(u32) -> bool) -> u32 {
    while min < max {
        // Rounding up keeps `min = middle` from looping for ever.
        let middle = max - (max - min) / 2;
        if holds(middle) {
            min = middle;
        } else {
            max = middle - 1;
        }
    }
    min
}
