// SPDX-License-Identifier: GPL-2.0

//! Finds the modules on the caller's stack, quickly enough to be asked at every allocation.

use crate::sys::c;
use core::{
    mem::MaybeUninit,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use kernel::prelude::*;

/// A stack walker, with the sizes of the frames that it has met.
///
/// # Invariants
///
/// `frame_sizes` has `RDMASTRESS_FRAME_CACHE_WORDS` elements.
pub(crate) struct StackWalker {
    frame_sizes: KVVec<AtomicU64>,
}

impl StackWalker {
    /// The most frames that a walk gives.
    pub(crate) const MAX_FRAMES: u32 = c::RDMASTRESS_MODULE_FRAMES;

    /// Creates a walker that knows no frame yet.
    pub(crate) fn new() -> Result<Self> {
        let words = c::RDMASTRESS_FRAME_CACHE_WORDS as usize;
        let mut frame_sizes = KVVec::with_capacity(words, GFP_KERNEL)?;
        for _ in 0..words {
            frame_sizes.push(AtomicU64::new(0), GFP_KERNEL)?;
        }
        // INVARIANT: Just filled.
        Ok(Self { frame_sizes })
    }

    /// Calls `visit` with the caller's return addresses that lie in other modules, innermost first.
    /// The walk may end once it has `needed` of them.
    ///
    /// What an interrupt or an exception has interrupted is left out. This is safe in any context.
    #[inline(always)]
    pub(crate) fn with_module_frames<T>(
        &self,
        needed: u32,
        visit: impl FnOnce(&[usize]) -> T,
    ) -> T {
        let mut frames = MaybeUninit::<[usize; Self::MAX_FRAMES as usize]>::uninit();
        let first = frames.as_mut_ptr().cast::<usize>();
        let cache = self.frame_sizes.as_ptr().cast::<u64>().cast_mut();
        // SAFETY: The cache has the right size by the invariant, and is accessed only with
        // `READ_ONCE` and `WRITE_ONCE`. `frames` has room for the most that are written.
        let count = unsafe { c::rdmastress_module_frames(cache, first, needed) };
        // SAFETY: That many frames have been written.
        visit(unsafe { core::slice::from_raw_parts(first, count as usize) })
    }

    /// Forgets the frames, since new code may be loaded at their addresses.
    pub(crate) fn clear(&self) {
        for word in &self.frame_sizes {
            word.store(0, Relaxed);
        }
    }
}
