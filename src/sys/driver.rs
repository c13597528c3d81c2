// SPDX-License-Identifier: GPL-2.0

//! The unsafe operations behind [`super::layout`].

use super::{c, layout::XArrayLayout};
use crate::util::text::text;
use core::{fmt, mem::offset_of};
use kernel::{
    bindings::{xa_node, xarray},
    error::from_err_ptr,
    prelude::*,
    types::ScopeGuard,
};

/// The layout of an XArray in the kernel that the module was built for.
pub(super) const XARRAY: XArrayLayout = XArrayLayout {
    head: offset_of!(xarray, xa_head) as u64,
    shift: offset_of!(xa_node, shift) as u64,
    count: offset_of!(xa_node, count) as u64,
    array: offset_of!(xa_node, array) as u64,
    slots: offset_of!(xa_node, slots) as u64,
    slot_count: array_length(|node: &xa_node| &node.slots),
};

pub(super) const PAGE_SIZE: u64 = kernel::page::PAGE_SIZE as u64;

const fn array_length<S, T, const N: usize>(_member: fn(&S) -> &[T; N]) -> u64 {
    N as u64
}

/// Fills `to` from `address` in any context. Returns `false` if that is not mapped.
pub(super) fn copy_nofault(address: u64, to: &mut [u8]) -> bool {
    // SAFETY: `to` has room, and the copy survives any source address.
    unsafe { c::rdmastress_peek(to.as_mut_ptr().cast(), address as usize, to.len()) }
}

/// Returns the kernel's address for the page that is `index` after the `struct page` at `first`.
pub(super) fn page_address(first: u64, index: u64) -> Option<u64> {
    // SAFETY: The shim follows neither argument.
    let address = unsafe { c::rdmastress_page_address(first as usize, index as usize) };
    (address != 0).then_some(address as u64)
}

/// Reads the file at `path` below `/sys`.
pub(crate) fn read_sysfs(path: fmt::Arguments<'_>) -> Result<KVVec<u8>> {
    let path = text!("{path}\0")?;
    // SAFETY: The path ends with a NUL.
    let file = from_err_ptr(unsafe { c::rdmastress_sysfs_open(path.as_ptr()) })?;
    // SAFETY: The file is open, and is not used after this.
    let _close = ScopeGuard::new(|| unsafe { c::rdmastress_file_close(file) });
    // SAFETY: The file is open.
    let size = unsafe { c::rdmastress_file_size(file) };
    let mut bytes = KVVec::from_elem(0u8, size, GFP_KERNEL)?;
    let mut done = 0;
    while let Some(rest @ [_, ..]) = bytes.get_mut(done..) {
        let room = rest.len();
        // SAFETY: The file is open, and `rest` has `room` bytes.
        match unsafe { c::rdmastress_file_read(file, rest.as_mut_ptr().cast(), room, done as i64) }
        {
            // A text attribute is shorter than the size that sysfs gives for it.
            0 => bytes.truncate(done),
            count @ 1.. => done += count.unsigned_abs(),
            error => return Err(Error::from_errno(error as c_int)),
        }
    }
    Ok(bytes)
}
