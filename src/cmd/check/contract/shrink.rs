// SPDX-License-Identifier: GPL-2.0

//! Shortens a script that fails. A part of a script is a bit for each of its steps.

use kernel::prelude::*;

/// The most steps in a script.
pub(crate) const MAX_STEPS: usize = u64::BITS as usize;

/// Returns a part of `steps` that `fails`, and from which no single step can be left out.
///
/// `fails` is asked at most `tries` times, and the result may then be longer than that.
pub(crate) fn shrink(
    mut steps: u64,
    mut tries: u32,
    mut fails: impl FnMut(u64) -> Result<bool>,
) -> Result<u64> {
    let mut width = steps.count_ones().div_ceil(2);
    while width > 0 {
        let before = steps;
        // From the end, since later steps depend on earlier ones.
        let mut untried = steps;
        while untried != 0 && tries > 0 {
            let mut run = 0;
            for _ in 0..width {
                run |= (untried & !run).checked_ilog2().map_or(0, |bit| 1 << bit);
            }
            untried &= !run;
            tries -= 1;
            if fails(steps & !run)? {
                steps &= !run;
            }
        }
        if width > 1 || steps == before {
            width /= 2;
        }
    }
    Ok(steps)
}
