// SPDX-License-Identifier: GPL-2.0

//! What mthca and mlx4 share: the commands of the HCR, and ICM as a list of chunks of segments.

use super::activity::{Activity, Answer};
use crate::{
    btf::{Argument, Member, Types},
    pagemap::ICM_PAGE,
    probe::{Address, Call, Function},
    refusal::Refusal,
    text::text,
};
use kernel::prelude::*;

pub(super) const MAP_ICM: u16 = 0xffa;
const UNMAP_ICM: u16 = 0xff9;

pub(super) const RELEASES: &[(u16, &str)] = &[
    (0x0f, "HW2SW_MPT"),
    (0x17, "HW2SW_CQ"),
    (0x21, "2RST_QP"),
    (0x36, "HW2SW_SRQ"),
    (UNMAP_ICM, "UNMAP_ICM"),
];

/// A longer list is taken to be broken. A table grows by 64 pages, so by at most as many chunks.
const MOST_CHUNKS: usize = 4096;

/// The function through which a driver sends every command.
pub(super) struct Commands([Argument; 4]);

impl Commands {
    pub(super) fn new(function: Function, types: &Types<'_>) -> Result<Self, Refusal> {
        let names = ["dev", "op", "in_param", "in_modifier"];
        Ok(Self(function.arguments(types, names)?))
    }

    /// Records an unmap or a refusal on `device`.
    pub(super) fn returned(&self, device: Address, call: &Call<'_>, to: &Activity) -> Option<()> {
        let [dev, opcode, address, pages] = self.0.map(|it| call.get(it));
        match (opcode as u16, call.result) {
            _ if Address(dev) != device => (),
            (UNMAP_ICM, 0) => to.unmap(address, pages)?,
            // An adapter that has failed refuses nothing: it does not answer.
            (_, errno) if errno >= 0 || errno == EIO.to_errno() => (),
            (opcode, errno) => to.refuse(call, opcode, Answer::Errno(errno)),
        }
        Some(())
    }
}

/// An array of segments in a chunk.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    array: Member,
    bytes: Member,
}

impl Segments {
    /// Finds the array at `path`, whose elements are `structure`s with their size in `member`.
    pub(super) fn new(
        types: &Types<'_>,
        path: &str,
        structure: &str,
        member: &str,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            array: types.structure(path, structure)?,
            bytes: types.number(&text!("{structure}.{member}")?)?,
        })
    }
}

/// The layout of the memory that is handed to a map.
pub(super) struct Chunks {
    head: Member,
    link: Member,
    next: Member,
    count: Member,
}

impl Chunks {
    /// Finds the layout of `structure` and of its chunks.
    pub(super) fn new(types: &Types<'_>, structure: &str) -> Result<Self, Refusal> {
        Ok(Self {
            head: types.structure(&text!("{structure}.chunk_list")?, "list_head")?,
            link: types.structure(&text!("{structure}_chunk.list")?, "list_head")?,
            next: types.pointer("list_head.next", "list_head")?,
            count: types.number(&text!("{structure}_chunk.nsg")?)?,
        })
    }

    /// Adds up the pages of `icm`, given which segments each chunk uses.
    pub(super) fn pages(
        &self,
        icm: Address,
        segments: impl Fn(Address) -> Option<Segments>,
    ) -> Option<u64> {
        let head = icm.plus(self.head.offset);
        let (mut link, mut bytes) = (head, 0u64);
        for _ in 0..MOST_CHUNKS {
            link = link.follow(self.next)?;
            if link == head {
                return Some(bytes / ICM_PAGE);
            }
            let chunk = link.container(self.link);
            let segments = segments(chunk)?;
            for index in 0..chunk.number(self.count)? {
                let segment = chunk.element(segments.array, index)?;
                bytes = bytes.checked_add(segment.number(segments.bytes)?)?;
            }
        }
        None
    }
}
