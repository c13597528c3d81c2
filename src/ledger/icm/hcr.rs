// SPDX-License-Identifier: GPL-2.0

//! What mthca and mlx4 share: the commands of the HCR, and ICM as a list of chunks of segments.

use super::{
    activity::{Activity, Answer},
    Driver,
};
use crate::{
    sys::layout::Address,
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::DetailedError,
        page_map::ICM_PAGE,
        text::text,
    },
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
    // With SR-IOV, this is how a function of mlx4 gives back a number or its ICM.
    (0xf01, "FREE_RES"),
];

/// A longer list is taken to be broken. A table grows by 64 pages, so by at most as many chunks.
const MAX_CHUNKS: usize = 4096;

/// The function through which a driver sends every command, and the device to watch.
pub(super) struct Commands {
    device: Address,
    arguments: [Argument; 4],
}

impl Commands {
    pub(super) fn new(
        device: Address,
        function: Function,
        types: &Types<'_>,
    ) -> Result<Self, DetailedError> {
        let arguments = function.arguments(types, ["dev", "op", "in_param", "in_modifier"])?;
        Ok(Self { device, arguments })
    }

    /// Records an unmap or a refusal.
    pub(super) fn record(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        let [dev, opcode, address, pages] = self.arguments.map(|argument| call.get(argument));
        if Address(dev) == self.device && opcode as u16 == UNMAP_ICM && call.result == 0 {
            activity.unmap(address, pages)?;
        }
        self.returned(call, activity)
    }
}

impl Driver for Commands {
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()> {
        let [dev, opcode, ..] = self.arguments.map(|argument| call.get(argument));
        // An adapter that has failed refuses nothing: it does not answer.
        let is_refused = call.result < 0 && call.result != EIO.to_errno();
        if is_refused && Address(dev) == self.device {
            activity.refuse(call, opcode as u16, Answer::Errno(call.result));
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
    ) -> Result<Self, DetailedError> {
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
    pub(super) fn new(types: &Types<'_>, structure: &str) -> Result<Self, DetailedError> {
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
        for _ in 0..MAX_CHUNKS {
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
