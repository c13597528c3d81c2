// SPDX-License-Identifier: GPL-2.0

//! Shortens a script that fails. A subset of a script is a mask with a bit for each step.

use kernel::prelude::*;

/// The most steps in a script.
pub(crate) const MAX_STEPS: usize = u64::BITS as usize;

/// Returns a subset of `steps` that `fails`, and from which no single step can be left out.
///
/// `fails` is called at most `tries` times. If those run out, the result may not be minimal.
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
            // Try without the last `width` steps that have not been tried.
            let mut chunk = 0;
            for _ in 0..width {
                chunk |= (untried & !chunk).checked_ilog2().map_or(0, |bit| 1 << bit);
            }
            untried &= !chunk;
            tries -= 1;
            if fails(steps & !chunk)? {
                steps &= !chunk;
            }
        }
        // Single steps are tried again until none can be left out.
        if width > 1 || steps == before {
            width /= 2;
        }
    }
    Ok(steps)
}
