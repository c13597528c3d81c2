// SPDX-License-Identifier: GPL-2.0

//! Chooses the call site that has taken the references which a counter has lost.
//!
//! References are all alike, so the evidence is how often each site was passed while the counter
//! rose. An innocent site can be passed once for each lost reference too, while inline code that
//! cannot be hooked does the leaking. So a site is chosen only if nothing is seen to put what it
//! takes.

use super::gauge::Gauge;

/// A smaller loss could match a number of calls by chance.
const MIN_LOSS: u64 = 4;
/// Two counts match if they differ by at most one part in this many of the loss.
const TOLERANCE: u64 = 16;

/// Tells whether two intervals have raised `gauge` to a new high, and the latest is one of them.
pub(crate) fn has_begun_to_grow(gauge: &Gauge) -> bool {
    let mut changes = (0..).map_while(|interval| gauge.change_after(interval));
    let mut highest = changes.next().unwrap_or(0);
    let mut highs = 0;
    let mut is_high = false;
    for change in changes {
        is_high = change > highest;
        highs += u32::from(is_high);
        highest = highest.max(change);
    }
    is_high && highs >= 2
}

fn total(calls: &[u64]) -> u64 {
    calls.iter().copied().fold(0, u64::saturating_add)
}

fn is_near(one: u64, other: u64, lost: u64) -> bool {
    one.abs_diff(other) <= lost / TOLERANCE
}

/// Returns the index of the only one of `takes` that `is_suspect`, if there is just one.
fn only(takes: &[u64], is_suspect: &dyn Fn(u64) -> bool) -> Option<usize> {
    let mut suspects = takes.iter().enumerate();
    let first = suspects.find(|&(_, &calls)| is_suspect(calls));
    let has_second = suspects.any(|(_, &calls)| is_suspect(calls));
    first.filter(|_| !has_second).map(|(index, _)| index)
}

/// Zeroes each of `takes` that has as many `puts` in its own function, and those with it.
///
/// `in_one_function` is given an index into each.
pub(crate) fn cancel_local_pairs(
    takes: &mut [u64],
    puts: &mut [u64],
    in_one_function: &dyn Fn(usize, usize) -> bool,
    lost: u64,
) {
    for (take_index, take) in takes.iter_mut().enumerate() {
        for (put_index, put) in puts.iter_mut().enumerate() {
            if is_near(*take, *put, lost) && in_one_function(take_index, put_index) {
                (*take, *put) = (0, 0);
            }
        }
    }
}

/// Chooses among the sites with so many `takes`, given the `puts` of each site that puts.
pub(crate) fn choose_by_puts(takes: &[u64], puts: &[u64], lost: u64) -> Option<usize> {
    // Otherwise, references are taken or put where no hook sees it.
    let is_explained = is_near(total(takes), total(puts).saturating_add(lost), lost);
    if lost < MIN_LOSS || !is_explained {
        return None;
    }
    let like = |sites: &[u64], calls: u64| {
        let alike = sites.iter().filter(|&&other| is_near(other, calls, lost));
        alike.count()
    };
    // Of sites with the same count, there is no telling which a put belongs to.
    let is_unpaired = |calls| !is_near(calls, 0, lost) && like(takes, calls) > like(puts, calls);
    only(takes, &is_unpaired).filter(|&index| {
        let calls = takes.get(index).copied().unwrap_or(0);
        calls >= lost || is_near(calls, lost, lost)
    })
}

/// Chooses among the sites with so many `takes`, where puts are inline.
///
/// `may_put` tells whether the function around the site with a given index may have a put.
pub(crate) fn choose_by_code(
    takes: &[u64],
    may_put: &dyn Fn(usize) -> bool,
    lost: u64,
) -> Option<usize> {
    // A function that has a put can still miss it, so it is a rival even though it is never chosen.
    let fits = |calls| lost >= MIN_LOSS && is_near(calls, lost, lost);
    only(takes, &fits).filter(|&index| !may_put(index))
}

/// Tells whether the x86-64 `code` may decrement a per-CPU counter through a pointer, which is what
/// an inline `dev_put()` does. Bytes that only look like that instruction count too.
pub(crate) fn has_per_cpu_decrement(code: &[u8]) -> bool {
    const GS: u8 = 0x65;
    const REX_B: u8 = 0x41;
    const DEC: u8 = 0xff;
    /// The operand of a variable at a fixed address, such as the preemption count.
    const RIP_RELATIVE: u8 = 0x0d;

    code.windows(4).any(|bytes| match *bytes {
        [GS, DEC, operand, _] | [GS, REX_B, DEC, operand] => {
            operand >> 3 & 7 == 1 && operand != RIP_RELATIVE
        }
        _ => false,
    })
}
