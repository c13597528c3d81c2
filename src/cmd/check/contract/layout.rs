// SPDX-License-Identifier: GPL-2.0

//! Where the bytes of each request lie in the memory of a trial.
//!
//! The memory has four zones. Each request uses another part of its zone, and its SGEs lie in
//! reverse order with gaps between them, so a byte that is written to the wrong place is noticed.

use super::{BadKey, Opcode, WrSpec};
use crate::{ib::types::QpType, util::random::Random};
use core::ops::Range;

const ZONE: usize = 16 << 10;
/// The size of the memory.
pub(crate) const BYTES: usize = 4 * ZONE;
/// What each zone is for.
const ZONES: [&str; 4] = [
    "the requester's source",
    "the sink of READs",
    "the receive buffers",
    "the target of RDMA",
];

/// What the local MR covers.
pub(crate) const LOCAL: Range<usize> = 0..3 * ZONE - 512;
/// What the remote MR covers. It starts and ends within a page.
pub(crate) const REMOTE: Range<usize> = 3 * ZONE + 264..4 * ZONE - 248;
/// The longest request. It takes three packets at any MTU.
pub(crate) const MAX_BYTES: u32 = 9001;
/// The longest request that can be [`BadKey::Tail`].
pub(crate) const MAX_BYTES_TAIL: u32 = 2048;
/// The most SGEs in a request.
pub(crate) const MAX_SGES: usize = 64;
/// The bytes that precede the payload of a datagram.
pub(crate) const GRH: u32 = 40;

/// The word that atomics work on. All its bytes are always equal, so byte order does not matter.
pub(crate) const WORD: Range<usize> = REMOTE.start + 13_000..REMOTE.start + 13_008;
/// What each of its bytes is at first, which is what a swap compares it with.
pub(crate) const FIRST: u8 = 0x11;
/// What a swap puts there.
pub(crate) const SWAPPED: u8 = 0x33;
/// What an addition adds.
pub(crate) const ADDED: u8 = 1;

/// The bytes between two SGEs.
const GAP: usize = 5;

/// Fills `memory` as it is when a trial begins.
pub(crate) fn fill(memory: &mut [u8]) {
    Random::new(0).fill(memory);
    memory.get_mut(WORD).unwrap_or_default().fill(FIRST);
}

/// Returns how many bytes precede the payload in a receive.
pub(crate) fn header(qp_type: QpType) -> u32 {
    GRH * u32::from(qp_type == QpType::Ud)
}

/// Names the zone of `offset`.
pub(crate) fn zone(offset: usize) -> &'static str {
    ZONES.get(offset / ZONE).copied().unwrap_or_default()
}

/// Returns the immediate data of request `id`.
pub(crate) fn immediate(id: usize) -> u32 {
    0xa1b2_c300 | id as u32
}

fn offset_in_zone(id: usize) -> usize {
    id * 200 % 1800
}

/// Returns the scatter-gather entries of request `id`.
pub(crate) fn entries(id: usize, request: &WrSpec) -> impl Iterator<Item = Range<usize>> + Clone {
    let bytes = request.bytes as usize;
    let count = request.sges as usize;
    let zone = match request.op {
        Opcode::Receive => 2,
        op => usize::from(op.scatters()),
    };
    let end = match request.bad_key {
        BadKey::LocalPast => LOCAL.end + 1,
        _ => zone * ZONE + offset_in_zone(id) + bytes + count.saturating_sub(1) * GAP,
    };
    (0..count).map(move |index| {
        // How many bytes of the request precede this SGE, and the next.
        let before = bytes * index / count;
        let after = bytes * (index + 1) / count;
        end - index * GAP - after..end - index * GAP - before
    })
}

/// Returns the offset of request `id` in the remote MR. It may lie outside the MR.
pub(crate) fn remote_offset(id: usize, request: &WrSpec) -> isize {
    let size = REMOTE.len() as isize;
    let bytes = request.bytes as isize;
    // An atomic that is out of range is still aligned, or the range would not be checked.
    let alignment = if request.op.is_atomic() { 8 } else { 1 };
    match request.bad_key {
        BadKey::Before => -alignment,
        BadKey::Past => size - bytes + alignment,
        bad_key if alignment > 1 => {
            (WORD.start - REMOTE.start) as isize + isize::from(bad_key == BadKey::Misaligned)
        }
        BadKey::Head => 0,
        BadKey::Tail => size - bytes,
        _ => (offset_in_zone(id) + id % 7) as isize,
    }
}

/// Returns the remote memory that request `id` names.
pub(crate) fn target(id: usize, request: &WrSpec) -> Range<usize> {
    let start = REMOTE
        .start
        .saturating_add_signed(remote_offset(id, request));
    start..start + request.bytes as usize
}
