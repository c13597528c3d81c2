// SPDX-License-Identifier: GPL-2.0

//! The adapter's access to the guest: DMA and MSI-X interrupts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering;
use std::sync::Arc;

use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

pub const PAGE_SHIFT: u32 = 12;
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;

/// The guest named an address at which it has no memory.
#[derive(Debug)]
pub struct BadAddress;

#[derive(Default)]
pub struct Host {
    memory: GuestMemoryMmap,
    /// An eventfd for each MSI-X vector in use.
    vectors: BTreeMap<u64, File>,
}

impl Host {
    /// Makes `size` bytes of `file`, from `offset`, the guest's memory at `address`.
    pub fn map(&mut self, address: u64, size: u64, file: File, offset: u64) -> io::Result<()> {
        let size = usize::try_from(size).map_err(io::Error::other)?;
        let backing = Some(FileOffset::new(file, offset));
        let region = GuestRegionMmap::from_range(GuestAddress(address), size, backing)
            .map_err(io::Error::other)?;
        self.memory = self
            .memory
            .insert_region(Arc::new(region))
            .map_err(io::Error::other)?;
        Ok(())
    }

    /// Undoes [`Self::map`]. QEMU also unmaps ROM, which was never mapped here.
    pub fn unmap(&mut self, address: u64, size: u64) {
        if let Ok((rest, _)) = self.memory.remove_region(GuestAddress(address), size) {
            self.memory = rest;
        }
    }

    pub fn unmap_all(&mut self) {
        self.memory = GuestMemoryMmap::default();
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        let mut bytes = vec![0; length];
        self.memory
            .read_slice(&mut bytes, GuestAddress(address))
            .map_err(|_| BadAddress)?;
        Ok(bytes)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .map_err(|_| BadAddress)
    }

    /// Writes a queue entry whose last byte holds the ownership bit. The driver may be polling on
    /// another CPU, so that byte is written last, with release ordering.
    pub fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        let (owner, body) = entry.split_last().ok_or(BadAddress)?;
        let last = address.checked_add(body.len() as u64).ok_or(BadAddress)?;
        self.write(address, body)?;
        self.memory
            .store(*owner, GuestAddress(last), Ordering::Release)
            .map_err(|_| BadAddress)
    }

    pub fn connect_vector(&mut self, vector: u64, eventfd: Option<File>) {
        match eventfd {
            Some(eventfd) => self.vectors.insert(vector, eventfd),
            None => self.vectors.remove(&vector),
        };
    }

    pub fn disconnect_vectors(&mut self) {
        self.vectors.clear();
    }

    /// Raises an MSI-X vector, if the guest has enabled it.
    pub fn interrupt(&self, vector: u64) {
        if let Some(mut eventfd) = self.vectors.get(&vector) {
            if let Err(error) = eventfd.write_all(&1u64.to_ne_bytes()) {
                eprintln!("rdmastress-hca: cannot raise vector {vector}: {error}");
            }
        }
    }
}
