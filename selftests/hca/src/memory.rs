// SPDX-License-Identifier: GPL-2.0

//! The address space in which the adapter does DMA, and the count of what it forbids.
//!
//! Without an IOMMU it is the guest's RAM in a few large mappings. Behind one, QEMU sends a map
//! and an unmap for each page that a driver maps, so the RAM is mapped into this process once and
//! each of those is only an entry in a table.

use std::cell::Cell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::firmware::Counters;

/// The guest named an address that the adapter may not use in this way.
#[derive(Debug)]
pub struct BadAddress;

/// What a mapping lets the adapter do.
#[derive(Clone, Copy)]
pub struct Access {
    pub read: bool,
    pub write: bool,
}

#[derive(Clone, Copy, Debug)]
enum Direction {
    Read,
    Write,
}

#[derive(Clone)]
struct Mapping {
    /// The address that follows its last byte.
    end: u64,
    ram: Arc<MmapRegion>,
    /// Where its first byte lies in `ram`.
    offset: u64,
    access: Access,
}

#[derive(Default)]
pub struct Memory {
    /// Each file of RAM, by device and inode.
    files: BTreeMap<(u64, u64), Arc<MmapRegion>>,
    /// By first address. They do not overlap.
    mappings: BTreeMap<u64, Mapping>,
    unmapped: Cell<u64>,
    denied: Cell<u64>,
}

impl Memory {
    /// Puts `size` bytes of `file`, from `offset`, at `address`, in place of what was there.
    pub fn map(
        &mut self,
        address: u64,
        size: u64,
        file: File,
        offset: u64,
        access: Access,
    ) -> io::Result<()> {
        let metadata = file.metadata()?;
        let ram = match self.files.entry((metadata.dev(), metadata.ino())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let length = usize::try_from(metadata.len()).map_err(io::Error::other)?;
                let ram = MmapRegion::from_file(FileOffset::new(file, 0), length);
                new.insert(Arc::new(ram.map_err(io::Error::other)?)).clone()
            }
        };
        let mapping = Mapping {
            end: address.saturating_add(size),
            ram,
            offset,
            access,
        };
        self.insert(address, mapping);
        Ok(())
    }

    fn insert(&mut self, address: u64, mapping: Mapping) {
        if mapping.end > address {
            self.unmap(address, mapping.end.saturating_sub(address));
            self.mappings.insert(address, mapping);
        }
    }

    /// Removes whatever is mapped in this range, which may hold holes and parts of mappings.
    pub fn unmap(&mut self, address: u64, size: u64) {
        let end = address.saturating_add(size);
        self.split_at(address);
        self.split_at(end);
        while let Some((&first, _)) = self.mappings.range(address..end).next() {
            self.mappings.remove(&first);
        }
    }

    fn split_at(&mut self, address: u64) {
        let Some((first, lower)) = self.mappings.range_mut(..address).next_back() else {
            return;
        };
        if lower.end > address {
            let upper = Mapping {
                offset: lower.offset.saturating_add(address.saturating_sub(*first)),
                ..lower.clone()
            };
            lower.end = address;
            self.mappings.insert(address, upper);
        }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), BadAddress> {
        self.access(address, bytes.len(), Direction::Read, |ram, part| {
            ram.copy_to(bytes.get_mut(part).unwrap_or_default());
        })
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.access(address, bytes.len(), Direction::Write, |ram, part| {
            ram.copy_from(bytes.get(part).unwrap_or_default());
        })
    }

    /// Calls `copy` with the RAM behind each part of a transfer, up to the first that is forbidden.
    fn access(
        &self,
        address: u64,
        length: usize,
        direction: Direction,
        mut copy: impl FnMut(VolatileSlice<'_>, Range<usize>),
    ) -> Result<(), BadAddress> {
        let mut done = 0;
        while done < length {
            let at = address.saturating_add(done as u64);
            let Some((ram, access)) = self.find(at, length.saturating_sub(done)) else {
                return Err(forbid(&self.unmapped, direction, at, "is not mapped"));
            };
            let allowed = match direction {
                Direction::Read => access.read,
                Direction::Write => access.write,
            };
            if !allowed {
                return Err(forbid(&self.denied, direction, at, "is mapped one way"));
            }
            let end = done.saturating_add(ram.len());
            copy(ram, done..end);
            done = end;
        }
        Ok(())
    }

    /// As many of `length` bytes from `address` as one mapping holds.
    fn find(&self, address: u64, length: usize) -> Option<(VolatileSlice<'_>, Access)> {
        let (first, mapping) = self.mappings.range(..=address).next_back()?;
        let room = mapping.end.checked_sub(address).filter(|room| *room > 0)?;
        let length = length.min(usize::try_from(room).unwrap_or(usize::MAX));
        let offset = mapping.offset.checked_add(address.checked_sub(*first)?)?;
        let ram = mapping.ram.get_slice(offset.try_into().ok()?, length);
        Some((ram.ok()?, mapping.access))
    }

    /// Counts a use of an ICM address that has no page behind it.
    pub fn forbid_icm(&self, address: u64) -> BadAddress {
        forbid(
            &self.unmapped,
            Direction::Read,
            address,
            "is ICM that is not mapped",
        )
    }

    pub fn counters(&self) -> Counters {
        vec![
            ("dma_unmapped", self.unmapped.get()),
            ("dma_denied", self.denied.get()),
        ]
    }

    pub fn mark(&self) {
        self.unmapped.set(0);
        self.denied.set(0);
    }
}

/// Counts a forbidden access, and logs the first of its kind since the mark.
fn forbid(counter: &Cell<u64>, direction: Direction, address: u64, reason: &str) -> BadAddress {
    if counter.replace(counter.get().saturating_add(1)) == 0 {
        eprintln!("rdmastress-hca: DMA refused: {direction:?} at {address:#x}, which {reason}");
    }
    BadAddress
}

#[cfg(test)]
mod tests;
