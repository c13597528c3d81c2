// SPDX-License-Identifier: GPL-2.0

//! Guest memory together with the ICM map, through which the data path finds MTTs and records.

use crate::engine::Memory;
use crate::host::{BadAddress, Host};
use crate::icm::PageMap;

pub struct Dma<'a> {
    pub host: &'a Host,
    pub icm: &'a PageMap,
}

impl Memory for Dma<'_> {
    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        self.host.read(address, length)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.host.write(address, bytes)
    }

    fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        self.host.publish(address, entry)
    }

    fn locate_icm(&self, address: u64) -> Result<u64, BadAddress> {
        let located = self.icm.translate(address);
        located.map_err(|_| self.host.memory.forbid_icm(address))
    }
}
