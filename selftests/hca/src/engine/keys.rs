// SPDX-License-Identifier: GPL-2.0

//! Memory keys: what each allows, and the work requests that change them.

use std::collections::BTreeMap;

use super::format::Syndrome;
use super::memory::{gather, low_bits, page_entries, Buffer, Memory, Pages, Span, PAGE_ENTRY_SIZE};
use super::wqe::Segment;

/// The rights of a key, in the order in which all three adapters keep them.
pub mod access {
    pub const LOCAL_READ: u64 = 1 << 0;
    pub const LOCAL_WRITE: u64 = 1 << 1;
    pub const REMOTE_READ: u64 = 1 << 2;
    pub const REMOTE_WRITE: u64 = 1 << 3;
    pub const ATOMIC: u64 = 1 << 4;
}

/// The low byte of a key is a variant that the driver chooses, and its index lies above it.
const VARIANT_BITS: u64 = 8;
const INDEX_BITS: u64 = 24;

pub struct Region {
    /// The whole key, as work requests give it.
    pub key: u64,
    pub pd: u64,
    pub start: u64,
    pub length: u64,
    /// Bits of [`access`].
    pub access: u64,
    /// `None` if addresses are bus addresses. `start` gives the offset into the first page.
    pub buffer: Option<Buffer>,
    /// A free key allows no access until a work request registers it.
    pub is_free: bool,
    /// How many pages a work request may give it. `None` if none may change or invalidate it.
    pub max_pages: Option<u64>,
}

pub enum PageList {
    Inline(Vec<u64>),
    /// A data segment that points to the list.
    Keyed(Segment),
    /// The list's own bus address, and its number of entries.
    Bus {
        address: u64,
        count: u64,
    },
}

/// A registration or invalidation by work request. What is `None` stays as it was.
#[derive(Default)]
pub struct KeyChange {
    /// The key to change.
    pub key: u64,
    /// Whether the variant of `key` must match, and not its index alone.
    pub checks_variant: bool,
    /// Whether the key must be free, or must not be.
    pub expects_free: Option<bool>,
    pub variant: Option<u64>,
    pub pd: Option<u64>,
    pub start: Option<u64>,
    pub length: Option<u64>,
    pub log_page_size: Option<u64>,
    /// The bits of [`access`] to take from `access`.
    pub access_mask: u64,
    pub access: u64,
    pub is_free: Option<bool>,
    pub pages: Option<PageList>,
    /// The entry of the key's list at which `pages` go.
    pub first_page: u64,
}

pub struct Keys {
    regions: BTreeMap<u64, Region>,
    log_size: u64,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            regions: BTreeMap::new(),
            log_size: INDEX_BITS,
        }
    }
}

impl Keys {
    /// Sets the size of the table. The bits of a key above its index are then a variant too.
    pub fn set_log_size(&mut self, log_size: u64) {
        self.log_size = log_size;
    }

    fn index(&self, key: u64) -> u64 {
        (key >> VARIANT_BITS) & low_bits(self.log_size)
    }

    pub fn insert(&mut self, region: Region) {
        self.regions.insert(self.index(region.key), region);
    }

    pub fn remove(&mut self, index: u64) {
        self.regions.remove(&(index & low_bits(self.log_size)));
    }

    pub fn get(&self, key: u64) -> Option<&Region> {
        let region = self.regions.get(&self.index(key))?;
        (region.key == key).then_some(region)
    }

    /// Where a segment lies, if its key gives `pd` the rights `needed`. An empty one needs no key.
    pub(super) fn translate(
        &self,
        memory: &dyn Memory,
        pd: u64,
        segment: Segment,
        needed: u64,
    ) -> Option<Vec<Span>> {
        let Segment {
            address, length, ..
        } = segment;
        if length == 0 {
            return Some(Vec::new());
        }
        let region = self.get(segment.key)?;
        let offset = address.checked_sub(region.start)?;
        let allowed = !region.is_free
            && region.pd == pd
            && region.access & needed == needed
            && offset.checked_add(length)? <= region.length;
        if !allowed {
            return None;
        }
        let Some(buffer) = &region.buffer else {
            return Some(vec![Span { address, length }]);
        };
        let offset = offset.checked_add(region.start & low_bits(buffer.log_page_size))?;
        buffer.spans(memory, offset, length).ok()
    }

    /// Frees the key that a send with invalidate names. Returns whether that was allowed.
    pub(super) fn invalidate(&mut self, pd: u64, key: u64) -> bool {
        let index = self.index(key);
        let Some(region) = self.regions.get_mut(&index) else {
            return false;
        };
        let allowed = region.key == key && region.pd == pd && region.max_pages.is_some();
        region.is_free |= allowed;
        allowed
    }

    /// Applies a change that a QP of `pd` asks for, or none of it.
    pub(super) fn change(
        &mut self,
        memory: &dyn Memory,
        pd: u64,
        any_pd: bool,
        change: KeyChange,
    ) -> Result<(), Syndrome> {
        const REFUSED: Syndrome = Syndrome::KeyChangeRefused;

        let index = self.index(change.key);
        let region = self.regions.get(&index).ok_or(REFUSED)?;
        let max_pages = region.max_pages.ok_or(REFUSED)?;
        if !(any_pd || region.pd == pd && change.pd.is_none_or(|new| new == pd))
            || change.checks_variant && region.key != change.key
            || change.expects_free == Some(!region.is_free)
        {
            return Err(REFUSED);
        }
        let room = max_pages.checked_sub(change.first_page).ok_or(REFUSED)?;
        let pages = change.pages.map(|list| self.fetch(memory, pd, list, room));
        let pages = pages.transpose()?;

        let region = self.regions.get_mut(&index).ok_or(REFUSED)?;
        if let Some(variant) = change.variant {
            let mask = low_bits(VARIANT_BITS);
            region.key = (region.key & !mask) | (variant & mask);
        }
        region.pd = change.pd.unwrap_or(region.pd);
        region.start = change.start.unwrap_or(region.start);
        region.length = change.length.unwrap_or(region.length);
        region.is_free = change.is_free.unwrap_or(region.is_free);
        region.access &= !change.access_mask;
        region.access |= change.access & change.access_mask;
        if let Some(buffer) = &mut region.buffer {
            buffer.log_page_size = change.log_page_size.unwrap_or(buffer.log_page_size);
            if let Some(pages) = pages {
                store(&mut buffer.pages, change.first_page as usize, pages);
            }
        }
        Ok(())
    }

    /// Reads a list of at most `room` pages.
    fn fetch(
        &self,
        memory: &dyn Memory,
        pd: u64,
        list: PageList,
        room: u64,
    ) -> Result<Vec<u64>, Syndrome> {
        let spans = match list {
            PageList::Inline(pages) if pages.len() as u64 <= room => return Ok(pages),
            PageList::Keyed(segment) if segment.length / PAGE_ENTRY_SIZE <= room => {
                self.translate(memory, pd, segment, access::LOCAL_READ)
            }
            PageList::Bus { address, count } if count <= room => {
                let length = count.saturating_mul(PAGE_ENTRY_SIZE);
                Some(vec![Span { address, length }])
            }
            _ => return Err(Syndrome::KeyChangeRefused),
        };
        let bytes = spans.and_then(|spans| gather(memory, &spans).ok());
        Ok(page_entries(&bytes.ok_or(Syndrome::LocalProtection)?))
    }
}

/// Replaces the entries from `first` on with `new`, and keeps any that follow them.
fn store(pages: &mut Pages, first: usize, new: Vec<u64>) {
    let mut list = match pages {
        Pages::List(list) => std::mem::take(list),
        Pages::Icm(_) => Vec::new(),
    };
    let end = first.saturating_add(new.len());
    list.resize(list.len().max(end), 0);
    list.splice(first..end, new);
    *pages = Pages::List(list);
}
