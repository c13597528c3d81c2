// SPDX-License-Identifier: GPL-2.0

//! Who owns each entry of the MPT.
//!
//! To re-register an MR, mlx4 takes its entry back, edits it in ICM, and returns it by its status
//! byte and SYNC_TPT.

use std::collections::{BTreeMap, BTreeSet};

use crate::command::Status;
use crate::engine::Memory;
use crate::icm::PageMap;

pub const ENTRY_SIZE: u64 = 64;
/// In the first byte of an entry.
const SOFTWARE_OWNS: u8 = 0xf0;

#[derive(Default)]
pub struct MptTable {
    /// The table's ICM address.
    base: u64,
    /// The entries that the firmware owns.
    owned: BTreeMap<u64, Vec<u8>>,
    /// The numbers of those that it has written back to ICM.
    released: BTreeSet<u64>,
}

fn address(base: u64, number: u64) -> u64 {
    base.wrapping_add(number.wrapping_mul(ENTRY_SIZE))
}

impl MptTable {
    pub fn at(base: u64) -> Self {
        Self {
            base,
            ..Self::default()
        }
    }

    pub fn count(&self) -> u64 {
        self.owned.len() as u64
    }

    /// Takes the entry at the start of `mailbox`.
    pub fn take(&mut self, number: u64, mailbox: &[u8]) {
        let entry = mailbox.iter().take(ENTRY_SIZE as usize).copied();
        self.owned.insert(number, entry.collect());
        self.released.remove(&number);
    }

    /// Gives an entry back to the driver.
    pub fn release(&mut self, memory: &dyn Memory, number: u64) -> Result<(), Status> {
        let mut entry = self.owned.remove(&number).ok_or(Status::BadResource)?;
        if let Some(status) = entry.first_mut() {
            *status |= SOFTWARE_OWNS;
        }
        // A forbidden access is counted, and the key must stop working all the same.
        let place = memory.locate_icm(address(self.base, number));
        if place.and_then(|place| memory.write(place, &entry)).is_ok() {
            self.released.insert(number);
        }
        Ok(())
    }

    /// Takes the released entries that the driver has marked as the firmware's, and returns them.
    pub fn take_returned(&mut self, memory: &dyn Memory) -> Result<Vec<Vec<u8>>, Status> {
        let mut returned = Vec::new();
        for number in self.released.clone() {
            let place = memory.locate_icm(address(self.base, number))?;
            let entry = memory.read(place, ENTRY_SIZE as usize)?;
            if entry
                .first()
                .is_some_and(|status| status & SOFTWARE_OWNS == 0)
            {
                self.take(number, &entry);
                returned.push(entry);
            }
        }
        Ok(returned)
    }

    /// A page that is mapped there later starts as zeros, which would read as returned entries.
    pub fn forget_unmapped(&mut self, icm: &PageMap) {
        let is_mapped = |&number: &u64| icm.translate(address(self.base, number)).is_ok();
        self.released.retain(is_mapped);
    }
}
