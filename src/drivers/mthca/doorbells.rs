// SPDX-License-Identifier: GPL-2.0

//! The doorbell records of kernel consumers, on an adapter without memory of its own.
//!
//! They lie in a window of ICM pages, in two groups that grow toward each other from its ends. A
//! healthy driver refuses a record only when the groups have met and all pages of one are mapped.

use crate::{
    drivers::internals::{icm::IcmEvent, DriverDevice},
    sys::layout::Address,
    trace::{Call, Function},
    util::{
        btf::{Argument, Member},
        error::DetailedError,
    },
};
use kernel::prelude::*;

pub(super) const ALLOC_DOORBELL: Function = Function(c"ib_mthca:mthca_alloc_db");

/// `MTHCA_DB_TYPE_CQ_ARM` and `MTHCA_DB_TYPE_SQ`, whose records are in the low group.
const LOW_TYPES: [u64; 2] = [2, 3];
/// A larger window is taken to be misread.
const MAX_PAGES: u64 = 4096;

/// Decodes the calls to [`ALLOC_DOORBELL`] for one device.
pub(super) struct Doorbells {
    device: Address,
    arguments: [Argument; 2],
    table: Member,
    /// The number of pages, the end of the low group, and the page below the high group.
    bounds: [Member; 3],
    pages: Member,
    page_size: u64,
    records: Member,
}

impl Doorbells {
    pub(super) fn new(device: &DriverDevice<'_>) -> Result<Self, DetailedError> {
        let types = &device.types;
        Ok(Self {
            device: device.address,
            arguments: ALLOC_DOORBELL.arguments(types, ["dev", "type"])?,
            table: types.pointer("mthca_dev.db_tab", "mthca_db_table")?,
            bounds: [
                types.number("mthca_db_table.npages")?,
                types.number("mthca_db_table.max_group1")?,
                types.number("mthca_db_table.min_group2")?,
            ],
            pages: types.pointer("mthca_db_table.page", "mthca_db_page")?,
            page_size: types.structure("mthca_db_page", "mthca_db_page")?.size,
            records: types.member("mthca_db_page.db_rec").ok_or(ENOENT)?,
        })
    }

    /// Says whether `call` found the window full. Returns `None` if that cannot be read.
    pub(super) fn decode(&self, call: &Call<'_>) -> Option<IcmEvent> {
        let [dev, record_type] = self.arguments.map(|argument| call.get(argument));
        if call.result != ENOMEM.to_errno() || Address(dev) != self.device {
            return Some(IcmEvent::Unrelated);
        }
        let unmapped = self.unmapped(LOW_TYPES.contains(&record_type))?;
        // With room between the groups, it was the host or the firmware that refused a page.
        Some(unmapped.map_or(IcmEvent::Unrelated, IcmEvent::NoDoorbell))
    }

    /// Counts the unmapped pages of one group, if the groups have met. The outer `None` says that
    /// this cannot be read.
    pub(super) fn unmapped(&self, is_low: bool) -> Option<Option<u16>> {
        let table = self.device.follow(self.table)?;
        let [count, low_end, below_high] = self.bounds.map(|member| table.number(member));
        let count = count.filter(|&count| count <= MAX_PAGES)?;
        let (low_end, below_high) = (low_end?.min(count), below_high?.min(count));
        if low_end + 1 < below_high {
            return Some(None);
        }
        let group = if is_low {
            0..low_end
        } else {
            below_high + 1..count
        };
        let pages = table.follow(self.pages)?;
        let mut unmapped = 0;
        for index in group {
            let records = pages.plus(index * self.page_size).follow(self.records)?;
            unmapped += u16::from(records == Address::NULL);
        }
        Some(Some(unmapped))
    }
}
