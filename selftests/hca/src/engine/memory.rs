// SPDX-License-Identifier: GPL-2.0

//! Guest memory as the data path sees it: doorbell records, paged buffers and rings.

use crate::field::Field;
use crate::host::{BadAddress, Host};

const RECORD: Field = Field::bytes(0, 4);
/// The counters of work queues wrap at 16 bits.
pub const COUNTER_MASK: u64 = 0xffff;
/// The indexes of CQs and EQs wrap at 24 bits.
pub const INDEX_MASK: u64 = 0xff_ffff;
const PAGE_ENTRY: Field = Field::bytes(0, 8);
pub const PAGE_ENTRY_SIZE: u64 = 8;
/// The most that is read at once, so that a wild length fails before much is allocated.
const READ_STEP: u64 = 1 << 20;

/// DMA, by bus address.
pub trait Memory {
    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress>;

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress>;

    /// As [`Host::publish`].
    fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress>;

    /// The bus address of a byte of ICM, on the adapters that have ICM addresses.
    fn locate_icm(&self, _address: u64) -> Result<u64, BadAddress> {
        Err(BadAddress)
    }
}

impl Memory for Host {
    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        Host::read(self, address, length)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        Host::write(self, address, bytes)
    }

    fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        Host::publish(self, address, entry)
    }
}

/// The address of a doorbell record: a big-endian 32-bit counter that the driver advances.
#[derive(Clone, Copy)]
pub enum Record {
    Bus(u64),
    Icm(u64),
}

impl Record {
    pub fn read(self, memory: &dyn Memory) -> Result<u64, BadAddress> {
        let address = match self {
            Self::Bus(address) => address,
            Self::Icm(address) => memory.locate_icm(address)?,
        };
        Ok(RECORD.get(&memory.read(address, size_of::<u32>())?))
    }

    /// How far the counter of a work queue is ahead of `consumed`.
    pub fn ahead_of(self, memory: &dyn Memory, consumed: u64) -> Result<u64, BadAddress> {
        Ok(self.read(memory)?.wrapping_sub(consumed) & COUNTER_MASK)
    }
}

/// Bytes that are contiguous on the bus.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub length: u64,
}

pub fn gather(memory: &dyn Memory, spans: &[Span]) -> Result<Vec<u8>, BadAddress> {
    let mut bytes = Vec::new();
    for span in spans {
        let end = span.address.checked_add(span.length).ok_or(BadAddress)?;
        for address in (span.address..end).step_by(READ_STEP as usize) {
            let length = end.saturating_sub(address).min(READ_STEP);
            bytes.append(&mut memory.read(address, length as usize)?);
        }
    }
    Ok(bytes)
}

pub fn scatter(memory: &dyn Memory, spans: &[Span], mut bytes: &[u8]) -> Result<(), BadAddress> {
    for span in spans {
        let length = span.length as usize;
        let (part, rest) = bytes.split_at_checked(length).ok_or(BadAddress)?;
        memory.write(span.address, part)?;
        bytes = rest;
    }
    Ok(())
}

/// The entries of a page list as it lies in memory.
pub fn page_entries(list: &[u8]) -> Vec<u64> {
    let entries = list.chunks_exact(PAGE_ENTRY_SIZE as usize);
    entries.map(|entry| PAGE_ENTRY.get(entry)).collect()
}

/// The bits below bit `log`.
pub fn low_bits(log: u64) -> u64 {
    let high = u64::MAX.checked_shl(log.try_into().unwrap_or(u32::MAX));
    !high.unwrap_or(0)
}

/// Page addresses, with flags in their low bits. An entry of 0 is a page that is absent.
#[derive(Clone)]
pub enum Pages {
    List(Vec<u64>),
    /// The ICM address of the first entry. Each is read when it is used.
    Icm(u64),
}

#[derive(Clone)]
pub struct Buffer {
    pub pages: Pages,
    pub log_page_size: u64,
}

impl Buffer {
    fn page(&self, memory: &dyn Memory, index: u64) -> Option<u64> {
        let entry = match &self.pages {
            Pages::List(list) => *list.get(usize::try_from(index).ok()?)?,
            Pages::Icm(first) => {
                let address = first.checked_add(index.checked_mul(PAGE_ENTRY_SIZE)?)?;
                let address = memory.locate_icm(address).ok()?;
                PAGE_ENTRY.get(&memory.read(address, PAGE_ENTRY_SIZE as usize).ok()?)
            }
        };
        (entry != 0).then_some(entry & !low_bits(self.log_page_size))
    }

    /// Where `length` bytes lie, from `offset` bytes into the first page.
    pub fn spans(
        &self,
        memory: &dyn Memory,
        mut offset: u64,
        length: u64,
    ) -> Result<Vec<Span>, BadAddress> {
        // No adapter has smaller pages, and they would make the list as long as the message.
        if !(9..64).contains(&self.log_page_size) {
            return Err(BadAddress);
        }
        let within_page = low_bits(self.log_page_size);
        let end = offset.checked_add(length).ok_or(BadAddress)?;
        let mut spans = Vec::new();
        while offset < end {
            let page = self.page(memory, offset >> self.log_page_size);
            let next = (offset | within_page).saturating_add(1).min(end);
            spans.push(Span {
                address: page.ok_or(BadAddress)? | (offset & within_page),
                length: next.saturating_sub(offset),
            });
            offset = next;
        }
        Ok(spans)
    }
}

/// How many entries of a CQ or an EQ the driver has yet to read.
pub fn unread(produced: u64, consumed: u64) -> u64 {
    produced.wrapping_sub(consumed) & INDEX_MASK
}

/// A queue of equal slots within a buffer.
#[derive(Clone)]
pub struct Ring {
    pub buffer: Buffer,
    /// The byte of the buffer at which slot 0 begins.
    pub offset: u64,
    pub log_slots: u64,
    pub log_stride: u64,
}

impl Ring {
    pub fn slots(&self) -> u64 {
        low_bits(self.log_slots).saturating_add(1)
    }

    pub fn stride(&self) -> u64 {
        low_bits(self.log_stride).saturating_add(1)
    }

    pub fn size(&self) -> u64 {
        self.slots().saturating_mul(self.stride())
    }

    /// Whether the ring of a CQ or an EQ can take another entry.
    pub fn has_room(&self, produced: u64, consumed: u64) -> bool {
        unread(produced, consumed) < self.slots()
    }

    /// 0 while `index` is on its first pass through the ring, and inverted at each wrap.
    pub fn lap(&self, index: u64) -> u64 {
        (index & self.slots() != 0).into()
    }

    /// The byte of the buffer at which the slot for `index` begins.
    pub fn offset_of(&self, index: u64) -> u64 {
        let within = (index & low_bits(self.log_slots)).saturating_mul(self.stride());
        self.offset.saturating_add(within)
    }

    /// Reads `length` bytes from the slot for `index` on, and continues at slot 0 after the last.
    pub fn read(
        &self,
        memory: &dyn Memory,
        index: u64,
        length: u64,
    ) -> Result<Vec<u8>, BadAddress> {
        if length > self.size() {
            return Err(BadAddress);
        }
        let start = self.offset_of(index);
        let end = self.offset.saturating_add(self.size());
        let before_wrap = length.min(end.saturating_sub(start));
        let after_wrap = length.saturating_sub(before_wrap);
        let mut spans = self.buffer.spans(memory, start, before_wrap)?;
        spans.append(&mut self.buffer.spans(memory, self.offset, after_wrap)?);
        gather(memory, &spans)
    }

    /// Writes `entry` at the end of the slot for `index`, its last byte last.
    pub fn publish(&self, memory: &dyn Memory, index: u64, entry: &[u8]) -> Result<(), BadAddress> {
        let length = entry.len() as u64;
        let padding = self.stride().checked_sub(length).ok_or(BadAddress)?;
        let start = self.offset_of(index).saturating_add(padding);
        match self.buffer.spans(memory, start, length)?.as_slice() {
            [span] => memory.publish(span.address, entry),
            _ => Err(BadAddress),
        }
    }
}
