// SPDX-License-Identifier: GPL-2.0

//! Tells whether a total rises or is level, when it is read while the workload runs.
//!
//! A busy workload moves the total up and down. So a stretch of readings is cut into quarters, and
//! these are compared by their lowest values, which include the least work in progress.

use core::ops::Range;

/// The fewest readings that can show a rise.
const MIN_RISING_READINGS: usize = 7;
/// The same for a total that sometimes falls.
const MIN_NOISY_READINGS: usize = 24;
/// Such a total must gain this many standard deviations of a random walk with the same steps.
const MIN_DEVIATIONS: i64 = 4;
/// The fewest readings by which a total is taken to be level, if there are that many.
const MIN_LEVEL_READINGS: usize = 6;

/// Returns the stretches of `all` in which growth is looked for, since it can begin at any time.
pub(super) fn stretches(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let length = all.len();
    let lengths = [length, length * 3 / 4, length / 2, length / 4];
    lengths
        .into_iter()
        .map(move |length| all.end - length..all.end)
}

/// Returns the latest of `count` intervals, by which something passes. The warm-up is not among them.
pub(super) fn recent(count: usize) -> Range<usize> {
    count
        .saturating_sub(MIN_LEVEL_READINGS.max(count / 2))
        .max(1)..count
}

fn steps(values: &[i64]) -> impl Iterator<Item = i64> + '_ {
    let pairs = values.iter().zip(values.iter().skip(1));
    pairs.map(|(old, new)| new.saturating_sub(*old))
}

fn lowest(values: &[i64]) -> i64 {
    values.iter().copied().min().unwrap_or(0)
}

fn highest(values: &[i64]) -> i64 {
    values.iter().copied().max().unwrap_or(0)
}

/// Tells whether `values` ever fall.
pub(super) fn is_noisy(values: &[i64]) -> bool {
    steps(values).any(|step| step < 0)
}

/// Returns how many of `values` are above the one before.
pub(super) fn rises(values: &[i64]) -> usize {
    steps(values).filter(|&step| step > 0).count()
}

/// Tells whether `values` rise from their start to their end, without slowing down much.
pub(super) fn keeps_rising(values: &[i64]) -> bool {
    if values.len() < MIN_RISING_READINGS {
        return false;
    }
    let quarters = [0, 1, 2, 3].map(|index| {
        let range = values.len() * index / 4..values.len() * (index + 1) / 4;
        values.get(range).unwrap_or_default()
    });
    let [first, second, third, fourth] = quarters;
    let [_, _, low_third, _] = quarters.map(lowest);
    let latest = values.last().copied().unwrap_or(0);
    let early_gain = low_third.saturating_sub(lowest(first));
    let late_gain = latest.saturating_sub(low_third);
    let rises_throughout = quarters.map(lowest).is_sorted_by(|old, new| new > old);
    if !rises_throughout || late_gain.saturating_mul(2) < early_gain {
        return false;
    }
    if !is_noisy(values) {
        return latest > highest(third);
    }
    let gain = early_gain.saturating_add(late_gain);
    let variance = steps(values).fold(0i64, |sum, step| {
        sum.saturating_add(step.saturating_mul(step))
    });
    values.len() >= MIN_NOISY_READINGS
        && lowest(third) > highest(first)
        && lowest(fourth) > highest(second)
        && gain.saturating_mul(gain) >= variance.saturating_mul(MIN_DEVIATIONS * MIN_DEVIATIONS)
}

/// Tells whether `totals`, one for each interval, have stopped rising.
pub(super) fn is_level(totals: &[i64]) -> bool {
    // The reading before the first of those intervals is the one to compare with.
    let values = totals
        .get(recent(totals.len()).start - 1..)
        .unwrap_or_default();
    if !is_noisy(values) {
        return values.first() == values.last();
    }
    let (older, newer) = values.split_at(values.len() / 2);
    let (_, newest) = newer.split_at(newer.len() / 2);
    lowest(newest) <= highest(older)
}

/// Tells whether `totals`, one for each interval, have risen lately, if only unevenly.
pub(crate) fn may_be_rising(totals: &[i64]) -> bool {
    stretches(0..totals.len()).take(3).any(|stretch| {
        let values = totals.get(stretch).unwrap_or_default();
        let mut thirds = values.chunks(values.len().div_ceil(3).max(1));
        let [Some(first), Some(second), Some(third)] = [(); 3].map(|()| thirds.next()) else {
            return false;
        };
        // The lowest values of a busy total often rise by chance, but not past its average.
        let first_sum = first
            .iter()
            .fold(0i64, |sum, &value| sum.saturating_add(value));
        let is_above_average = lowest(third).saturating_mul(first.len() as i64) > first_sum;
        lowest(first) < lowest(second) && lowest(second) < lowest(third) && is_above_average
    })
}
