// SPDX-License-Identifier: GPL-2.0

//! Reads a driver's private structures, at the offsets that the loaded module itself declares.

use super::c;
use crate::{
    ib::{
        allocator::{Memory, XArrayLayout},
        Device,
    },
    util::{
        btf::{Blob, Member, Types},
        error::{error, DetailedError},
        text::{errno, text},
    },
};
use core::{fmt, mem::offset_of};
use kernel::{
    bindings::{xa_node, xarray},
    error::from_err_ptr,
    prelude::*,
    types::ScopeGuard,
};

/// The BTF of the running kernel, which that of each module builds on.
pub(crate) struct Layouts(Blob);

impl Layouts {
    /// Reads the kernel's BTF.
    pub(crate) fn load() -> Result<Self, DetailedError> {
        Ok(Self(load("vmlinux")?))
    }

    /// Reads the types of a loaded module.
    pub(crate) fn of(&self, module: &'static str) -> Result<Types<'_>, DetailedError> {
        Ok(Types::new(module, &self.0, load(module)?))
    }
}

fn load(name: &str) -> Result<Blob, DetailedError> {
    let bytes = read_sysfs(format_args!("kernel/btf/{name}"));
    bytes.and_then(Blob::new).map_err(|error| {
        let why = errno(error);
        match error {
            ENOENT => error!(
                error,
                "{name} has no BTF, so its layouts cannot be verified"
            ),
            _ => error!(error, "reading the BTF of {name} failed with {why}"),
        }
    })
}

fn read_sysfs(path: fmt::Arguments<'_>) -> Result<KVVec<u8>> {
    let path = text!("{path}\0")?;
    // SAFETY: The path ends with a NUL.
    let file = from_err_ptr(unsafe { c::rdmastress_sysfs_open(path.as_ptr()) })?;
    // SAFETY: The file is open, and is not used after this.
    let _close = ScopeGuard::new(|| unsafe { c::rdmastress_file_close(file) });
    // SAFETY: The file is open.
    let mut bytes = KVVec::from_elem(0u8, unsafe { c::rdmastress_file_size(file) }, GFP_KERNEL)?;
    let mut done = 0;
    while let Some(rest @ [_, ..]) = bytes.get_mut(done..) {
        let (to, room) = (rest.as_mut_ptr().cast(), rest.len());
        // SAFETY: The file is open, and `to` has room for `room` bytes.
        match unsafe { c::rdmastress_file_read(file, to, room, done as i64) } {
            0 => bytes.truncate(done),
            count @ 1.. => done += count.unsigned_abs(),
            error => return Err(Error::from_errno(error as c_int)),
        }
    }
    Ok(bytes)
}

/// Tells whether a loaded module was built outside the kernel's tree.
pub(crate) fn is_out_of_tree(module: &str) -> Result<bool> {
    match read_sysfs(format_args!("module/{module}/taint")) {
        Ok(taints) => Ok(taints.contains(&b'O')),
        // It is built in.
        Err(ENOENT) => Ok(false),
        Err(error) => Err(error),
    }
}

/// A place in a driver's memory. Reading it is safe in any context, and fails if it is not mapped.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Address(pub(crate) u64);

impl Address {
    /// Returns the driver's own structure for `device`, given the path to the `ib_device` in it.
    pub(crate) fn around(
        device: &Device,
        types: &Types<'_>,
        path: &str,
    ) -> Result<Self, DetailedError> {
        let member = types.structure(path, "ib_device")?;
        Ok(Self(device.as_ptr() as u64).container(member))
    }

    /// Returns the place that is `bytes` further on.
    pub(crate) fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Returns the structure of which this is `member`.
    pub(crate) fn container(self, member: Member) -> Self {
        Self(self.0.wrapping_sub(member.offset))
    }

    /// Returns element `index` of `member` of this structure, if there are that many.
    pub(crate) fn element(self, member: Member, index: u64) -> Option<Self> {
        let within = (index < member.length).then(|| index.wrapping_mul(member.size))?;
        Some(self.plus(member.offset).plus(within))
    }

    fn copy(self, to: &mut [u8]) -> Option<()> {
        // SAFETY: `to` has room, and the copy survives any source address.
        unsafe { c::rdmastress_peek(to.as_mut_ptr().cast(), self.0 as usize, to.len()) }
            .then_some(())
    }

    /// Reads the bytes that are here.
    pub(crate) fn bytes<const N: usize>(self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.copy(&mut bytes).map(|()| bytes)
    }

    /// Reads a number of this structure.
    pub(crate) fn number(self, member: Member) -> Option<u64> {
        let mut bytes = [0; 8];
        let to = bytes.get_mut(..member.size as usize)?;
        self.plus(member.offset).copy(to)?;
        Some(u64::from_le_bytes(bytes))
    }

    /// Follows a pointer of this structure.
    pub(crate) fn follow(self, member: Member) -> Option<Self> {
        self.number(member).map(Self)
    }
}

/// The memory of the running kernel.
pub(crate) struct KernelMemory;

impl Memory for KernelMemory {
    const XARRAY: XArrayLayout = XArrayLayout {
        head: offset_of!(xarray, xa_head) as u64,
        shift: offset_of!(xa_node, shift) as u64,
        count: offset_of!(xa_node, count) as u64,
        array: offset_of!(xa_node, array) as u64,
        slots: offset_of!(xa_node, slots) as u64,
        slot_count: array_length(|node: &xa_node| &node.slots),
    };

    fn read(&self, address: u64, to: &mut [u8]) -> Option<()> {
        Address(address).copy(to)
    }
}

const fn array_length<S, T, const N: usize>(_member: fn(&S) -> &[T; N]) -> u64 {
    N as u64
}
