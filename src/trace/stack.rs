// SPDX-License-Identifier: GPL-2.0

//! Call stacks and their symbols.

use crate::{
    sys::c,
    util::text::{demangle, lossy, Text},
};
use kernel::{bindings, prelude::*, task::Task};

/// The most frames in a stack.
pub(crate) const DEPTH: usize = 32;

/// A warning names the start of its instruction, and the stack has the end.
const LONGEST_INSTRUCTION: usize = 15;

/// Return addresses, innermost first, padded with zeros.
pub(crate) type Frames = [usize; DEPTH];

/// Returns the caller's stack from `site` outwards, or all of it if `site` is not on it.
///
/// This is safe in any context.
pub(crate) fn capture(site: usize) -> Frames {
    let mut frames = [0; DEPTH];
    // SAFETY: `frames` has room for `DEPTH` entries.
    unsafe { bindings::stack_trace_save(frames.as_mut_ptr(), DEPTH as u32, 0) };
    let above = frames
        .iter()
        .position(|&frame| site != 0 && frame.wrapping_sub(site) <= LONGEST_INSTRUCTION);
    frames
        .iter_mut()
        .take(above.unwrap_or(0))
        .for_each(|it| *it = 0);
    frames.rotate_left(above.unwrap_or(0));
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

/// Tells whether a [`symbol`] is Rust code, or a C helper of it. No RDMA driver has any.
pub(crate) fn is_rust(symbol: &str) -> bool {
    symbol.contains("::") || symbol.starts_with("rust_helper_")
}

/// Tells whether the stack of an allocation is that of one of this module's boxes or vectors.
pub(crate) fn is_own_allocation(frames: &Frames) -> Result<bool> {
    let symbols = symbols(frames)?;
    // Rust's allocators enter the kernel through `krealloc`, `vrealloc` and `kvrealloc`.
    let is_allocator = |symbol: &Text| is_rust(symbol) || function(symbol).contains("realloc");
    let has_driver = symbols.iter().any(|symbol| module(symbol).is_some());
    Ok(!has_driver && symbols.last().is_some_and(is_allocator))
}

/// Returns the function of a [`symbol`], without any suffix that the compiler gave it.
pub(crate) fn function(symbol: &str) -> &str {
    symbol.split(['+', '.']).next().unwrap_or_default()
}

/// Returns the module of a [`symbol`].
pub(crate) fn module(symbol: &str) -> Option<&str> {
    symbol.strip_suffix(']')?.rsplit('[').next()
}

/// Returns the symbols of the part of a stack that is neither our probe nor our caller.
pub(crate) fn symbols(frames: &Frames) -> Result<KVVec<Text>> {
    let mut symbols = KVVec::new();
    for &frame in frames.iter().take_while(|&&frame| frame != 0) {
        let symbol = self::symbol(frame)?;
        let ours = module(&symbol) == Some("rdmastress");
        if ours && !symbols.is_empty() {
            break;
        }
        if !ours && !symbol.starts_with("__traceiter_") {
            symbols.push(symbol, GFP_KERNEL)?;
        }
    }
    Ok(symbols)
}

/// Returns the frame that best names the owner of a stack: the innermost in any module.
pub(crate) fn owner(symbols: &[Text]) -> &str {
    let in_module = symbols.iter().find(|symbol| module(symbol).is_some());
    in_module.or(symbols.first()).map_or("(unknown)", |it| it)
}
