// SPDX-License-Identifier: GPL-2.0

//! Reads a driver's private structures, at the offsets that the loaded module itself declares.

use super::driver::{self, copy_nofault, read_sysfs};
use crate::util::{
    btf::{Blob, Member, Types},
    error::{error, DetailedError},
    text::errno,
};
use kernel::prelude::*;

/// The BTF of the running kernel, which that of each module builds on.
pub(crate) struct Layouts(Blob);

impl Layouts {
    /// Reads the kernel's BTF.
    pub(crate) fn load() -> Result<Self, DetailedError> {
        Ok(Self(load_btf("vmlinux")?))
    }

    /// Reads the types of a loaded module.
    pub(crate) fn of(&self, module: &'static str) -> Result<Types<'_>, DetailedError> {
        Ok(Types::new(module, &self.0, load_btf(module)?))
    }
}

fn load_btf(name: &str) -> Result<Blob, DetailedError> {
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

/// Tells whether a loaded module was built outside the kernel's tree.
pub(crate) fn is_out_of_tree(module: &str) -> Result<bool> {
    match read_sysfs(format_args!("module/{module}/taint")) {
        Ok(taints) => Ok(taints.contains(&b'O')),
        // A built-in module has no such file.
        Err(ENOENT) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Describes a member of a structure that the kernel's headers declare.
macro_rules! member {
    ($type:ty, $($name:ident).+) => {
        $crate::util::btf::Member {
            offset: core::mem::offset_of!($type, $($name).+) as u64,
            size: $crate::sys::layout::size_of_member(|structure: &$type| &structure.$($name).+),
            length: 1,
        }
    };
}
pub(crate) use member;

/// Returns the size of the member that its argument borrows.
pub(crate) fn size_of_member<T, M>(_: fn(&T) -> &M) -> u64 {
    size_of::<M>() as u64
}

/// A kernel address. Reading from it is safe in any context, and fails if it is not mapped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address(pub(crate) u64);

impl Address {
    /// The null pointer.
    pub(crate) const NULL: Self = Self(0);

    /// Returns the address that is `bytes` further on.
    pub(crate) fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Returns the structure of which this is `member`, as `container_of()` does.
    pub(crate) fn container(self, member: Member) -> Self {
        Self(self.0.wrapping_sub(member.offset))
    }

    /// Returns element `index` of `member` of this structure, if there are that many.
    pub(crate) fn element(self, member: Member, index: u64) -> Option<Self> {
        let offset = (index < member.length).then(|| index.wrapping_mul(member.size))?;
        Some(self.plus(member.offset).plus(offset))
    }

    /// Finds the byte at `offset` from the memory of the `struct page` that is here, if one is.
    pub(crate) fn in_pages(self, offset: u64) -> Option<Self> {
        let page = driver::page_address(self.0, offset / PAGE_SIZE)?;
        Some(Self(page).plus(offset % PAGE_SIZE))
    }

    /// Fills `to` from here.
    pub(crate) fn copy(self, to: &mut [u8]) -> Option<()> {
        copy_nofault(self.0, to).then_some(())
    }

    /// Reads the bytes that are here.
    pub(crate) fn bytes<const N: usize>(self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.copy(&mut bytes).map(|()| bytes)
    }

    /// Reads up to `N` bytes of the C string that is here, and pads them with zeros.
    pub(crate) fn c_string<const N: usize>(self) -> [u8; N] {
        let mut string = [0; N];
        let bytes = (0..).map_while(|index| self.plus(index).bytes().filter(|byte| *byte != [0]));
        for (to, [byte]) in string.iter_mut().zip(bytes) {
            *to = byte;
        }
        string
    }

    /// Reads the unsigned integer of `size` bytes that is here.
    pub(crate) fn unsigned(self, size: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.copy(bytes.get_mut(..size as usize)?)?;
        Some(u64::from_le_bytes(bytes))
    }

    /// Reads an integer member of this structure.
    pub(crate) fn number(self, member: Member) -> Option<u64> {
        self.plus(member.offset).unsigned(member.size)
    }

    /// Follows a pointer member of this structure.
    pub(crate) fn follow(self, member: Member) -> Option<Self> {
        self.number(member).map(Self)
    }
}

/// The bytes of a page.
pub(crate) const PAGE_SIZE: u64 = driver::PAGE_SIZE;

/// The layout of an XArray.
pub(crate) const XARRAY: XArrayLayout = driver::XARRAY;

/// Offsets in `struct xarray` and `struct xa_node`.
pub(crate) struct XArrayLayout {
    /// `xarray.xa_head`.
    pub(crate) head: u64,
    /// `xa_node.shift`.
    pub(crate) shift: u64,
    /// `xa_node.count`.
    pub(crate) count: u64,
    /// `xa_node.array`.
    pub(crate) array: u64,
    /// `xa_node.slots`.
    pub(crate) slots: u64,
    /// How many slots a node has.
    pub(crate) slot_count: u64,
}
