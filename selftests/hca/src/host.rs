// SPDX-License-Identifier: GPL-2.0

//! The adapter's access to the guest: DMA and MSI-X interrupts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{fence, Ordering};

pub use crate::memory::BadAddress;
use crate::memory::Memory;

pub const PAGE_SHIFT: u32 = 12;
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;

#[derive(Default)]
pub struct Host {
    pub memory: Memory,
    /// An eventfd for each MSI-X vector in use.
    vectors: BTreeMap<u64, File>,
}

impl Host {
    /// A guest with `size` bytes of zeroed memory at address 0.
    #[cfg(test)]
    pub fn with_memory(size: usize) -> Self {
        Self {
            memory: Memory::anonymous(size),
            ..Self::default()
        }
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        let mut bytes = vec![0; length];
        self.memory.read(address, &mut bytes)?;
        // What an ownership bit or a doorbell record announces is read after it.
        fence(Ordering::Acquire);
        Ok(bytes)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.memory.write(address, bytes)
    }

    /// Writes a queue entry whose last byte holds the ownership bit. The driver may be polling on
    /// another CPU, so that byte is written last, with release ordering.
    pub fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        let (owner, body) = entry.split_last().ok_or(BadAddress)?;
        let last = address.checked_add(body.len() as u64).ok_or(BadAddress)?;
        self.write(address, body)?;
        fence(Ordering::Release);
        self.write(last, &[*owner])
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
