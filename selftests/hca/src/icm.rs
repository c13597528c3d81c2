// SPDX-License-Identifier: GPL-2.0

//! The record of ICM on Arbel and ConnectX-3: which host page backs which ICM page.
//!
//! It counts pages and not command arguments, because the drivers unmap whole chunks of which
//! they mapped only a part.

use std::collections::{BTreeMap, BTreeSet};

use crate::command::Status;
use crate::firmware::Counters;
use crate::host::{BadAddress, PAGE_SHIFT, PAGE_SIZE};

/// The most pages that any model holds (16 GiB), so that a guest cannot exhaust this process.
pub const MAX_PAGES: u64 = 1 << 22;

/// Pages that are contiguous both in ICM and in host memory, by page number.
#[derive(Clone, Copy)]
pub struct Segment {
    pub icm: u64,
    pub host: u64,
    pub pages: u64,
}

#[derive(Default)]
pub struct PageMap {
    held: BTreeMap<u64, u64>,
    /// The ICM pages mapped since the mark.
    seen: BTreeSet<u64>,
    mapped: u64,
    unmapped: u64,
    pub limit: Option<u64>,
}

impl PageMap {
    /// Maps all the segments, or none if they would exceed the limit.
    pub fn map(&mut self, segments: &[Segment]) -> Result<(), Status> {
        let total = segments
            .iter()
            .fold(self.held.len() as u64, |sum, segment| {
                sum.saturating_add(segment.pages)
            });
        if total > self.limit.unwrap_or(MAX_PAGES).min(MAX_PAGES) {
            return Err(Status::ExceedsLimit);
        }
        for segment in segments {
            for index in 0..segment.pages {
                let page = segment.icm.saturating_add(index);
                let backing = segment.host.saturating_add(index);
                if self.held.insert(page, backing).is_none() {
                    self.mapped = self.mapped.saturating_add(1);
                }
                self.seen.insert(page);
            }
        }
        Ok(())
    }

    /// Unmaps whatever is mapped among `pages` pages from page `first`.
    pub fn unmap(&mut self, first: u64, pages: u64) {
        let end = first.saturating_add(pages);
        while let Some((&page, _)) = self.held.range(first..end).next() {
            self.held.remove(&page);
            self.unmapped = self.unmapped.saturating_add(1);
        }
    }

    pub fn unmap_all(&mut self) {
        self.unmap(0, u64::MAX);
    }

    /// The host address of a byte of ICM.
    pub fn translate(&self, address: u64) -> Result<u64, BadAddress> {
        let page = self.held.get(&(address >> PAGE_SHIFT)).ok_or(BadAddress)?;
        Ok((page << PAGE_SHIFT) | (address % PAGE_SIZE))
    }

    /// The first page and the length of each held range, sorted and merged.
    pub fn ranges(&self) -> Vec<(u64, u64)> {
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for &page in self.held.keys() {
            match ranges.last_mut() {
                Some((first, pages)) if first.saturating_add(*pages) == page => {
                    *pages = pages.saturating_add(1);
                }
                _ => ranges.push((page, 1)),
            }
        }
        ranges
    }

    pub fn mark(&mut self) {
        self.seen.clear();
        self.mapped = 0;
        self.unmapped = 0;
    }

    pub fn counters(&self) -> Counters {
        vec![
            ("held", self.held.len() as u64),
            ("mapped", self.mapped),
            ("unmapped", self.unmapped),
            ("fresh", self.seen.len() as u64),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(icm: u64, pages: u64) -> Segment {
        let host = 0x500;
        Segment { icm, host, pages }
    }

    /// Held, mapped, unmapped and fresh.
    fn counts(map: &PageMap) -> Vec<u64> {
        map.counters().iter().map(|(_, value)| *value).collect()
    }

    #[test]
    fn holes_do_not_count_as_unmapped() {
        let mut map = PageMap::default();
        map.map(&[segment(64, 8), segment(100, 1)]).unwrap();
        map.unmap(64, 64);
        map.unmap(100, 1);
        assert_eq!(counts(&map), [0, 9, 9, 9]);
    }

    #[test]
    fn an_address_is_fresh_once_after_each_mark() {
        let mut map = PageMap::default();
        map.map(&[segment(0, 4)]).unwrap();
        map.unmap(0, 4);
        map.map(&[segment(2, 4)]).unwrap();
        assert_eq!(counts(&map), [4, 8, 4, 6]);
        map.mark();
        assert_eq!(counts(&map), [4, 0, 0, 0]);
        map.unmap(2, 1);
        map.map(&[segment(2, 1)]).unwrap();
        assert_eq!(counts(&map), [4, 1, 1, 1]);
    }

    #[test]
    fn ranges_are_sorted_and_merged() {
        let mut map = PageMap::default();
        map.map(&[segment(9, 1), segment(4, 2), segment(0, 4)])
            .unwrap();
        assert_eq!(map.ranges(), [(0, 6), (9, 1)]);
    }

    #[test]
    fn a_map_past_the_limit_changes_nothing() {
        let mut map = PageMap {
            limit: Some(4),
            ..PageMap::default()
        };
        let refused = map.map(&[segment(0, 4), segment(8, 1)]);
        assert_eq!(refused, Err(Status::ExceedsLimit));
        assert_eq!(counts(&map), [0, 0, 0, 0]);
        assert_eq!(map.map(&[segment(0, 4)]), Ok(()));
    }

    #[test]
    fn an_oversized_map_is_refused_without_a_limit() {
        let refused = PageMap::default().map(&[segment(0, u64::MAX); 2]);
        assert_eq!(refused, Err(Status::ExceedsLimit));
    }

    #[test]
    fn translation_follows_the_segment() {
        let mut map = PageMap::default();
        map.map(&[segment(0x40, 2)]).unwrap();
        assert_eq!(map.translate(0x41008).unwrap(), 0x501008);
        assert!(map.translate(0x42000).is_err());
    }
}
