// SPDX-License-Identifier: GPL-2.0

//! Memory that a device may be given.

use crate::{Errno, Result};
use nix::libc;
use std::{any::Any, ffi::c_int, ops::Range, ptr, rc::Rc};

/// Returns the size of a page, in bytes.
pub fn page_size() -> usize {
    // SAFETY: This has no precondition, and cannot fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// What the process may do with a page.
#[derive(Clone, Copy)]
pub enum Protection {
    None = libc::PROT_NONE as isize,
    Read = libc::PROT_READ as isize,
    Write = (libc::PROT_READ | libc::PROT_WRITE) as isize,
}

/// # Invariants
///
/// `bytes` and one more page are mapped at `start`, and no reference points into them.
struct Mapping {
    start: *mut u8,
    bytes: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: This is the whole mapping, which nothing points into, by the invariant.
        unsafe { libc::munmap(self.start.cast(), self.bytes + page_size()) };
    }
}

/// Whole pages of zeros, followed by a page that cannot be accessed.
///
/// It is only ever copied from and to, since a device may write to it at any time.
#[derive(Clone)]
pub struct Memory(Rc<Mapping>);

impl Memory {
    pub fn new(bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(page_size());
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let length = bytes + page_size();
        // SAFETY: The kernel chooses an address that is not in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Errno::last());
        }
        let start = start.cast();
        let memory = Self(Rc::new(Mapping { start, bytes }));
        memory.protect(0..bytes, Protection::Write)?;
        Ok(memory)
    }

    /// Returns the address of the byte at `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        (self.0.start as u64).wrapping_add(offset as u64)
    }

    /// Returns the size, without the last page.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub(crate) fn parent(&self) -> Rc<dyn Any> {
        self.0.clone()
    }

    /// Returns a pointer to `length` bytes at `offset`, if those are all within the memory.
    pub(crate) fn pointer(&self, offset: usize, length: usize) -> Result<*mut u8> {
        let end = offset.checked_add(length);
        let fits = end.is_some_and(|end| end <= self.0.bytes);
        let pointer = self.0.start.wrapping_add(offset);
        fits.then_some(pointer).ok_or(Errno::ERANGE)
    }

    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result {
        let source = self.pointer(offset, target.len())?;
        // SAFETY: The range is mapped, and `target` is not in it, by the invariant.
        unsafe { ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    pub fn write(&self, offset: usize, source: &[u8]) -> Result {
        let target = self.pointer(offset, source.len())?;
        // SAFETY: The range is mapped, and `source` is not in it, by the invariant.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), target, source.len()) };
        Ok(())
    }

    /// Changes the protection of whole pages. A copy that it forbids ends the process.
    pub fn protect(&self, range: Range<usize>, protection: Protection) -> Result {
        let start = self.pointer(range.start, range.len())?;
        // SAFETY: The range is within the mapping, which nothing points into.
        let returned = unsafe { libc::mprotect(start.cast(), range.len(), protection as c_int) };
        Errno::result(returned).map(drop)
    }

    /// Gives the pages back to the kernel. The next access gets new pages of zeros.
    pub fn discard(&self) -> Result {
        // SAFETY: The range is within the mapping, which nothing points into.
        let returned =
            unsafe { libc::madvise(self.0.start.cast(), self.0.bytes, libc::MADV_DONTNEED) };
        Errno::result(returned).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_stay_within_the_memory() {
        let memory = Memory::new(1).unwrap();
        let last = page_size() - 1;
        assert_eq!(memory.write(last, &[7]), Ok(()));
        assert_eq!(memory.write(last, &[7, 7]), Err(Errno::ERANGE));
        assert_eq!(memory.read(usize::MAX, &mut [0; 2]), Err(Errno::ERANGE));

        let mut byte = [0];
        memory.read(last, &mut byte).unwrap();
        assert_eq!(byte, [7]);
        memory.discard().unwrap();
        memory.read(last, &mut byte).unwrap();
        assert_eq!(byte, [0]);
    }
}
