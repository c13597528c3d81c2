// SPDX-License-Identifier: GPL-2.0

//! The kernel's unwinder and symbol table, for [`super::stack`].

use super::stack::{start_at, Frames, DEPTH};
use crate::{
    sys::c,
    util::text::{demangle, lossy, Text},
};
use kernel::{bindings, prelude::*, task::Task};

/// Returns the caller's stack from `site` outwards, or all of it if `site` is not on it.
///
/// This is safe in any context.
pub(crate) fn capture(site: usize) -> Frames {
    let mut frames = [0; DEPTH];
    // SAFETY: `frames` has room for `DEPTH` entries.
    unsafe { bindings::stack_trace_save(frames.as_mut_ptr(), DEPTH as u32, 0) };
    start_at(&mut frames, site);
    frames
}

/// Like [`capture`], without what an interrupt has interrupted.
pub(crate) fn capture_context(site: usize) -> Frames {
    let mut frames = capture(site);
    // SAFETY: `frames` has `DEPTH` entries, which are only read.
    let depth = unsafe { bindings::filter_irq_stacks(frames.as_mut_ptr(), DEPTH as u32) };
    let interrupted = frames.iter_mut().skip(depth as usize);
    interrupted.for_each(|frame| *frame = 0);
    frames
}

/// Returns the stack of another task.
pub(crate) fn of(task: &Task) -> Frames {
    let mut frames = [0; DEPTH];
    // SAFETY: `task` is valid, and `frames` has room for `DEPTH` entries.
    unsafe { bindings::stack_trace_save_tsk(task.as_ptr(), frames.as_mut_ptr(), DEPTH as u32, 0) };
    frames
}

/// Returns `function+0x1c/0x80 [module]`, and never a raw address.
pub(crate) fn symbol(address: usize) -> Result<Text> {
    // `KSYM_SYMBOL_LEN` is a little over 600.
    let mut buffer = KVec::from_elem(0u8, 1024, GFP_KERNEL)?;
    // SAFETY: `buffer` is longer than `KSYM_SYMBOL_LEN`, and any address may be looked up.
    unsafe { bindings::sprint_symbol(buffer.as_mut_ptr(), address) };
    if buffer.starts_with(b"0x") {
        return Text::of("(unknown)");
    }
    Text::of(demangle(&Text::of(lossy(&buffer))?))
}

/// Tells whether `address` lies where modules are loaded. This is safe in any context.
#[inline(always)]
pub(crate) fn is_in_module(address: usize) -> bool {
    // SAFETY: No preconditions.
    unsafe { c::rdmastress_is_module_address(address) }
}
