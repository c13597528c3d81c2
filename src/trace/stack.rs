// SPDX-License-Identifier: GPL-2.0

//! Call stacks and their symbols. The host tests build this file over an unwinder of their own.

pub(crate) use super::unwind::*;

use crate::util::text::Text;
use kernel::prelude::*;

/// The most frames in a stack.
pub(crate) const DEPTH: usize = 32;

/// Return addresses, innermost first, padded with zeros.
pub(crate) type Frames = [usize; DEPTH];

/// The most bytes in an instruction. A warning names the start of its instruction, and the stack
/// has the end.
const MAX_INSTRUCTION_BYTES: usize = 15;

/// Drops the frames inside `site`, if that is among `frames`. They are an allocator's and a probe's.
pub(crate) fn start_at(frames: &mut Frames, site: usize) {
    let is_site = |&frame: &usize| site != 0 && frame.wrapping_sub(site) <= MAX_INSTRUCTION_BYTES;
    let inner = frames.iter().position(is_site).unwrap_or(0);
    frames.iter_mut().take(inner).for_each(|frame| *frame = 0);
    frames.rotate_left(inner);
}

/// Tells whether a [`symbol`] is Rust code, or a C helper of it. No RDMA driver has any.
pub(crate) fn is_rust(symbol: &str) -> bool {
    symbol.contains("::") || symbol.starts_with("rust_helper_")
}

/// Tells whether the [`symbols`] of an allocation are those of one of this module's boxes or vectors.
pub(crate) fn is_own_allocation(symbols: &[Text]) -> bool {
    // Rust's allocators enter the kernel through `krealloc`, `vrealloc` and `kvrealloc`.
    let is_allocator = |symbol: &Text| is_rust(symbol) || function(symbol).contains("realloc");
    let has_driver = symbols.iter().any(|symbol| module(symbol).is_some());
    !has_driver && symbols.last().is_some_and(is_allocator)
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
    symbols_by(frames, &symbol)
}

/// Like [`symbols`], with another way to look up each frame.
pub(super) fn symbols_by(
    frames: &Frames,
    look_up: &dyn Fn(usize) -> Result<Text>,
) -> Result<KVVec<Text>> {
    let mut symbols = KVVec::new();
    for &frame in frames.iter().take_while(|&&frame| frame != 0) {
        let symbol = look_up(frame)?;
        // Our probe is innermost. Any later frame of ours is the code that called the verb.
        let is_ours = module(&symbol) == Some("rdmastress");
        if is_ours && !symbols.is_empty() {
            break;
        }
        if !is_ours && !symbol.starts_with("__traceiter_") {
            symbols.push(symbol, GFP_KERNEL)?;
        }
    }
    Ok(symbols)
}

/// Returns the frame that best names the owner of a stack: the innermost in any module.
pub(crate) fn owner(symbols: &[Text]) -> &str {
    let in_module = symbols.iter().find(|symbol| module(symbol).is_some());
    in_module
        .or(symbols.first())
        .map_or("(unknown)", |symbol| symbol)
}
