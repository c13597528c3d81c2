// SPDX-License-Identifier: GPL-2.0

//! General-purpose types that need nothing of the kernel but its allocator.

pub(crate) mod bisect;
pub(crate) mod btf;
pub(crate) mod error;
pub(crate) mod hash_table;
pub(crate) mod name;
pub(crate) mod page_map;
pub(crate) mod random;
pub(crate) mod text;
