// SPDX-License-Identifier: GPL-2.0

//! Configuration space of a PCI Express endpoint with MSI-X and nothing else.
//!
//! QEMU emulates BAR sizing and the MSI-X table itself, and needs only to be told where they are.

use crate::field::{overlay, put};

pub const CONFIG_SIZE: usize = 4096;
pub const BAR0_SIZE: u64 = 1 << 20;
pub const VECTORS: u16 = 32;
pub const VENDOR_MELLANOX: u16 = 0x15b3;

const VENDOR_ID: usize = 0x00;
const DEVICE_ID: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS: usize = 0x09;
const BAR0: usize = 0x10;
const BAR2: usize = 0x18;
const CAPABILITIES: usize = 0x34;
const MSIX: usize = 0x40;
const MSIX_CONTROL: usize = MSIX + 0x02;
const MSIX_TABLE: usize = MSIX + 0x04;
const MSIX_PENDING: usize = MSIX + 0x08;
const EXPRESS: usize = 0x60;
const EXPRESS_FLAGS: usize = EXPRESS + 0x02;
const EXPRESS_LINK_CAPABILITIES: usize = EXPRESS + 0x0c;
const EXPRESS_LINK_STATUS: usize = EXPRESS + 0x12;

const STATUS_HAS_CAPABILITIES: u16 = 0x10;
const BAR_64_BIT: u8 = 0x04;
const BAR_PREFETCHABLE: u8 = 0x08;
const ID_MSIX: u8 = 0x11;
const ID_EXPRESS: u8 = 0x10;
const END_OF_LIST: u8 = 0;
const EXPRESS_V2_ENDPOINT: u16 = 0x02;
const LINK_2_5_GT_X8: u16 = 0x81;

/// The parts of configuration space that differ between the adapters.
pub struct Identity {
    /// The model's name, as given to `--model`.
    pub name: &'static str,
    pub device: u16,
    /// Base class, subclass and programming interface.
    pub class: [u8; 3],
    /// The size of the doorbell area in BAR 2, or 0 for none.
    pub bar2_size: u64,
    /// Where the MSI-X table lies in BAR 0.
    pub msix_table: u32,
    /// Where the MSI-X pending bits lie in BAR 0.
    pub msix_pending: u32,
}

pub struct Config {
    fixed: Vec<u8>,
    command: [u8; 2],
}

impl Config {
    pub fn new(identity: &Identity) -> Self {
        let mut fixed = vec![0; CONFIG_SIZE];
        let mut set = |offset, bytes: &[u8]| put(&mut fixed, offset, bytes);
        let [base, subclass, interface] = identity.class;

        set(VENDOR_ID, &VENDOR_MELLANOX.to_le_bytes());
        set(DEVICE_ID, &identity.device.to_le_bytes());
        set(STATUS, &STATUS_HAS_CAPABILITIES.to_le_bytes());
        set(CLASS, &[interface, subclass, base]);
        set(BAR0, &[BAR_64_BIT]);
        if identity.bar2_size != 0 {
            set(BAR2, &[BAR_64_BIT | BAR_PREFETCHABLE]);
        }
        set(CAPABILITIES, &[MSIX as u8]);
        set(MSIX, &[ID_MSIX, EXPRESS as u8]);
        set(MSIX_CONTROL, &(VECTORS - 1).to_le_bytes());
        set(MSIX_TABLE, &identity.msix_table.to_le_bytes());
        set(MSIX_PENDING, &identity.msix_pending.to_le_bytes());
        set(EXPRESS, &[ID_EXPRESS, END_OF_LIST]);
        set(EXPRESS_FLAGS, &EXPRESS_V2_ENDPOINT.to_le_bytes());
        set(EXPRESS_LINK_CAPABILITIES, &LINK_2_5_GT_X8.to_le_bytes());
        set(EXPRESS_LINK_STATUS, &LINK_2_5_GT_X8.to_le_bytes());

        Self {
            fixed,
            command: [0; 2],
        }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        overlay(data, offset, &self.fixed, 0);
        overlay(data, offset, &self.command, COMMAND);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        overlay(&mut self.command, COMMAND, data, offset);
    }
}
