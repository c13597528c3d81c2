// SPDX-License-Identifier: GPL-2.0

//! The segments of a WQE, which are the same on all three adapters, and the data that they name.

use super::format::{Syndrome, Wqe};
use super::keys::{access, Keys};
use super::memory::{gather, scatter, Memory};
use crate::field::{tail, Field};

/// The size of a control or data segment, and the unit in which the size of a WQE is given.
pub const WQE_UNIT: u64 = 16;
pub const SEGMENT_SIZE: usize = WQE_UNIT as usize;

// The control segment.
const SIGNALLED: Field = Field::word(0x08, 3, 3);
const SOLICITED: Field = Field::word(0x08, 1, 1);
const IMMEDIATE: Field = Field::bytes(0x0c, 4);

// A data segment.
const IS_INLINE: Field = Field::word(0, 31, 31);
const LENGTH: Field = Field::word(0, 30, 0);
const KEY: Field = Field::bytes(0x04, 4);
const ADDRESS: Field = Field::bytes(0x08, 8);
const INLINE_DATA: usize = 4;
/// Ends a receive's list before the end of its slot.
const END_OF_LIST: u64 = 0x100;

impl Wqe {
    pub(super) fn is_signalled(&self) -> bool {
        SIGNALLED.is_set(&self.bytes)
    }

    pub(super) fn is_solicited(&self) -> bool {
        SOLICITED.is_set(&self.bytes)
    }

    /// The immediate data, or a key to invalidate or change.
    pub fn immediate(&self) -> u64 {
        IMMEDIATE.get(&self.bytes)
    }

    /// The `length` bytes of segments that follow the control segment, and the data segments.
    pub(super) fn split(&self, length: usize) -> Result<(&[u8], &[u8]), Syndrome> {
        let body = self.bytes.get(SEGMENT_SIZE..);
        let parts = body.and_then(|body| body.split_at_checked(length));
        parts.ok_or(Syndrome::LocalQpOperation)
    }
}

/// A range of the memory behind a key.
#[derive(Clone, Copy)]
pub struct Segment {
    pub key: u64,
    pub address: u64,
    pub length: u64,
}

impl Segment {
    /// Reads a data segment that is not inline.
    pub fn decode(bytes: &[u8]) -> Self {
        Self {
            key: KEY.get(bytes),
            address: ADDRESS.get(bytes),
            length: LENGTH.get(bytes),
        }
    }
}

/// The entries of a list that is to be written to.
pub fn scatter_list(list: &[u8]) -> Vec<Segment> {
    let segments = list.chunks_exact(SEGMENT_SIZE).map(Segment::decode);
    segments
        .take_while(|entry| entry.key != END_OF_LIST)
        .collect()
}

pub fn total_length(list: &[Segment]) -> u64 {
    let lengths = list.iter().map(|segment| segment.length);
    lengths.fold(0, u64::saturating_add)
}

impl Keys {
    /// The message that a send's data segments make, if it is no longer than `limit`.
    pub(super) fn load(
        &self,
        memory: &dyn Memory,
        pd: u64,
        mut list: &[u8],
        limit: u64,
    ) -> Result<Vec<u8>, Syndrome> {
        let mut message = Vec::new();
        while !list.is_empty() {
            let segment = Segment::decode(list);
            let fits = segment.length.saturating_add(message.len() as u64) <= limit;
            let mut size = SEGMENT_SIZE;
            if IS_INLINE.is_set(list) {
                let end = INLINE_DATA.saturating_add(segment.length as usize);
                let data = list.get(INLINE_DATA..end);
                message.extend(data.ok_or(Syndrome::LocalQpOperation)?);
                size = end.next_multiple_of(SEGMENT_SIZE);
            } else if fits {
                let spans = self.translate(memory, pd, segment, access::LOCAL_READ);
                let data = spans.and_then(|spans| gather(memory, &spans).ok());
                message.append(&mut data.ok_or(Syndrome::LocalProtection)?);
            }
            if !fits {
                return Err(Syndrome::LocalLength);
            }
            list = tail(list, size);
        }
        Ok(message)
    }

    /// Writes a message to `list`, from `skip` bytes into it. Unused entries are not checked.
    pub(super) fn store(
        &self,
        memory: &dyn Memory,
        pd: u64,
        list: &[Segment],
        mut skip: u64,
        mut message: &[u8],
    ) -> Result<(), Syndrome> {
        if total_length(list) < skip.saturating_add(message.len() as u64) {
            return Err(Syndrome::LocalLength);
        }
        for entry in list {
            let skipped = skip.min(entry.length);
            skip = skip.saturating_sub(skipped);
            let part = Segment {
                key: entry.key,
                address: entry.address.wrapping_add(skipped),
                length: entry
                    .length
                    .saturating_sub(skipped)
                    .min(message.len() as u64),
            };
            let spans = self.translate(memory, pd, part, access::LOCAL_WRITE);
            let stored = spans.and_then(|spans| scatter(memory, &spans, message).ok());
            stored.ok_or(Syndrome::LocalProtection)?;
            message = tail(message, part.length as usize);
        }
        Ok(())
    }
}
