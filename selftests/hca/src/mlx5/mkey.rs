// SPDX-License-Identifier: GPL-2.0

//! Memory keys: their context, `mkc`, and the UMR work request that rewrites it.
//!
//! UMR serves fast registration and local invalidation, and every registration from user space.

use super::caps;
use crate::command::Status;
use crate::engine::{page_entries, Buffer, KeyChange, PageList, Pages, Region, Segment, Wqe};
use crate::field::{tail, Field};

// `create_mkey_in`.
const CONTEXT: usize = 0x10;
const PAGES: usize = 0x110;

const IS_FREE: Field = Field::bits(0x01, 1);
const MODE_HIGH: Field = Field::bits(0x03, 3);
const ALLOWS_UMR: Field = Field::bits(0x10, 1);
const ACCESS: Field = Field::bits(0x11, 5);
const MODE_LOW: Field = Field::bits(0x16, 2);
const VARIANT: Field = Field::bits(0x38, 8);
const IS_WHOLE_SPACE: Field = Field::bits(0x60, 1);
const PD: Field = Field::bits(0x68, 24);
const START: Field = Field::bits(0x80, 64);
const LENGTH: Field = Field::bits(0xc0, 64);
/// The room for its page list, in octwords.
const LIST_ROOM: Field = Field::bits(0x1a0, 32);
const LOG_PAGE_SIZE: Field = Field::bits(0x1da, 6);

const MODE_PHYSICAL: (u64, u64) = (0, 0);
const MODE_PAGES: (u64, u64) = (0, 1);
const OCTWORD: u64 = 16;
const PAGES_PER_OCTWORD: u64 = 2;
/// UMR writes its list in blocks of this many pages.
const PAGES_PER_BLOCK: u64 = 8;

// `struct mlx5_wqe_umr_ctrl_seg`, from the start of the WQE.
const UMR_LIST_IS_INLINE: Field = Field::word(0x10, 31, 31);
const UMR_FAILS_IF_FREE: Field = Field::word(0x10, 30, 30);
const UMR_FAILS_UNLESS_FREE: Field = Field::word(0x10, 29, 29);
const UMR_HAS_OFFSET: Field = Field::word(0x10, 28, 28);
const UMR_LIST_SIZE: Field = Field::bytes(0x14, 2);
const UMR_OFFSET_LOW: Field = Field::bytes(0x16, 2);
const UMR_SETS_FREE: Field = Field::word(0x1c, 29, 29);
const UMR_SETS_ACCESS: Field = Field::word(0x1c, 21, 17);
const UMR_SETS_VARIANT: Field = Field::word(0x1c, 13, 13);
const UMR_SETS_PD: Field = Field::word(0x1c, 7, 7);
const UMR_SETS_START: Field = Field::word(0x1c, 6, 6);
const UMR_SETS_PAGE_SIZE: Field = Field::word(0x1c, 1, 1);
const UMR_SETS_LENGTH: Field = Field::word(0x1c, 0, 0);
const UMR_OFFSET_HIGH: Field = Field::bytes(0x20, 4);
const UMR_CONTEXT: usize = 0x40;
const UMR_LIST: usize = 0x80;

/// The bytes of ICM that the page list of CREATE_MKEY's key takes.
pub fn list_size(input: &[u8]) -> Result<u64, Status> {
    let context = tail(input, CONTEXT);
    let room = LIST_ROOM.get(context);
    if IS_FREE.is_set(context) && room > 1 << caps::LOG_TRANSLATIONS {
        return Err(Status::BadParameter);
    }
    Ok(room.saturating_mul(OCTWORD))
}

fn length(context: &[u8]) -> u64 {
    match IS_WHOLE_SPACE.is_set(context) {
        true => u64::MAX,
        false => LENGTH.get(context),
    }
}

/// The key that CREATE_MKEY describes. An indirect one has no pages, and UMR cannot give it any.
pub fn region(index: u64, input: &[u8]) -> Region {
    let context = tail(input, CONTEXT);
    let mode = (MODE_HIGH.get(context), MODE_LOW.get(context));
    let list = if mode == MODE_PAGES {
        tail(input, PAGES)
    } else {
        &[]
    };
    let room = LIST_ROOM.get(context).min(1 << caps::LOG_TRANSLATIONS);
    let max_pages = room
        .saturating_mul(PAGES_PER_OCTWORD)
        .next_multiple_of(PAGES_PER_BLOCK);
    Region {
        key: (index << 8) | VARIANT.get(context),
        pd: PD.get(context),
        start: START.get(context),
        length: length(context),
        access: ACCESS.get(context),
        buffer: (mode != MODE_PHYSICAL).then(|| Buffer {
            pages: Pages::List(page_entries(list)),
            log_page_size: LOG_PAGE_SIZE.get(context),
        }),
        is_free: IS_FREE.is_set(context),
        max_pages: ALLOWS_UMR.is_set(context).then_some(if mode == MODE_PAGES {
            max_pages
        } else {
            0
        }),
    }
}

pub fn change(wqe: &Wqe) -> KeyChange {
    let bytes = wqe.bytes.as_slice();
    let context = tail(bytes, UMR_CONTEXT);
    let value = |sets: Field, field: Field| sets.is_set(bytes).then(|| field.get(context));
    let offset = match UMR_HAS_OFFSET.is_set(bytes) {
        true => (UMR_OFFSET_HIGH.get(bytes) << 16) | UMR_OFFSET_LOW.get(bytes),
        false => 0,
    };
    let must_be_free = UMR_FAILS_UNLESS_FREE.is_set(bytes);
    KeyChange {
        key: wqe.immediate(),
        checks_variant: false,
        expects_free: (must_be_free || UMR_FAILS_IF_FREE.is_set(bytes)).then_some(must_be_free),
        variant: value(UMR_SETS_VARIANT, VARIANT),
        pd: value(UMR_SETS_PD, PD),
        start: value(UMR_SETS_START, START),
        length: UMR_SETS_LENGTH.is_set(bytes).then(|| length(context)),
        log_page_size: value(UMR_SETS_PAGE_SIZE, LOG_PAGE_SIZE),
        access_mask: UMR_SETS_ACCESS.get(bytes),
        access: ACCESS.get(context),
        is_free: value(UMR_SETS_FREE, IS_FREE).map(|free| free != 0),
        pages: page_list(bytes),
        first_page: offset.saturating_mul(PAGES_PER_OCTWORD),
    }
}

fn page_list(wqe: &[u8]) -> Option<PageList> {
    let size = UMR_LIST_SIZE.get(wqe).saturating_mul(OCTWORD);
    let list = tail(wqe, UMR_LIST);
    if size == 0 {
        None
    } else if UMR_LIST_IS_INLINE.is_set(wqe) {
        let list = list.get(..size as usize).unwrap_or(list);
        Some(PageList::Inline(page_entries(list)))
    } else {
        let mut segment = Segment::decode(list);
        segment.length = segment.length.min(size);
        Some(PageList::Keyed(segment))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::access;
    use crate::field::build;

    fn umr(flags: u64, mask: u64, rest: &[(Field, u64)]) -> KeyChange {
        let head = [(Field::bytes(16, 1), flags), (Field::bytes(24, 8), mask)];
        let bytes = build(UMR_LIST + 32, &[&head, rest].concat());
        change(&Wqe {
            opcode: 0x25,
            bytes,
            slots: 3,
        })
    }

    #[test]
    fn an_invalidation_only_frees() {
        let change = umr(0x80, 1 << 29, &[(Field::bytes(UMR_CONTEXT, 1), 0x40)]);
        assert_eq!((change.is_free, change.expects_free), (Some(true), None));
        assert_eq!(
            (change.pd, change.length, change.access_mask),
            (None, None, 0)
        );
        assert!(change.pages.is_none());
    }

    #[test]
    fn a_later_part_of_a_long_list_goes_at_its_offset() {
        let rest = [
            (Field::bytes(20, 4), 0x0004_0008),
            (Field::bytes(UMR_LIST, 4), 4096),
        ];
        let change = umr(0x30, 1 << 20, &rest);
        assert_eq!((change.first_page, change.expects_free), (16, Some(true)));
        assert_eq!(change.access_mask, access::REMOTE_WRITE);
        assert!(matches!(change.pages, Some(PageList::Keyed(list)) if list.length == 64));
    }
}
