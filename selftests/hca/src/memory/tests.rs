// SPDX-License-Identifier: GPL-2.0

use super::*;

const BOTH_WAYS: Access = Access {
    read: true,
    write: true,
};

impl Memory {
    /// `size` bytes of zeroed memory at address 0.
    pub fn anonymous(size: usize) -> Self {
        let mapping = Mapping {
            end: size as u64,
            ram: Arc::new(MmapRegion::new(size).unwrap()),
            offset: 0,
            access: BOTH_WAYS,
        };
        let mut memory = Self::default();
        memory.insert(0, mapping);
        memory
    }

    /// Maps the RAM at `offset` again, as an IOMMU does.
    fn alias(&mut self, addresses: Range<u64>, offset: u64, access: Access) {
        let mapping = Mapping {
            end: addresses.end,
            ram: self.mappings.get(&0).unwrap().ram.clone(),
            offset,
            access,
        };
        self.insert(addresses.start, mapping);
    }

    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).ok().map(|()| bytes)
    }

    fn forbidden(&self) -> (u64, u64) {
        (self.unmapped.get(), self.denied.get())
    }
}

#[test]
fn a_transfer_follows_each_page_to_its_own_ram() {
    let mut memory = Memory::anonymous(0x4000);
    memory.alias(0x10000..0x11000, 0x3000, BOTH_WAYS);
    memory.alias(0x11000..0x12000, 0x1000, BOTH_WAYS);
    memory.write(0x10ffe, &[1, 2, 3, 4]).unwrap();
    assert_eq!(memory.bytes(0x3ffe), Some([1, 2]));
    assert_eq!(memory.bytes(0x1000), Some([3, 4]));
    assert_eq!(memory.bytes(0x10ffe), Some([1, 2, 3, 4]));
    assert_eq!(memory.forbidden(), (0, 0));
}

#[test]
fn a_write_to_a_read_only_mapping_is_counted_and_changes_nothing() {
    let mut memory = Memory::anonymous(0x1000);
    let to_device = Access {
        read: true,
        write: false,
    };
    memory.alias(0x10000..0x11000, 0, to_device);
    assert!(memory.write(0x10000, &[1]).is_err());
    assert_eq!(memory.bytes(0x10000), Some([0]));
    assert_eq!(memory.forbidden(), (0, 1));
    memory.mark();
    assert_eq!(memory.forbidden(), (0, 0));
}

#[test]
fn unmapping_a_part_keeps_the_rest_in_place() {
    let mut memory = Memory::anonymous(0x3000);
    memory.write(0x2000, &[7]).unwrap();
    memory.unmap(0x1000, 0x1000);
    assert_eq!(memory.bytes(0xfff), Some([0]));
    assert_eq!(memory.bytes::<2>(0xfff), None);
    assert_eq!(memory.bytes::<1>(0x1fff), None);
    assert_eq!(memory.bytes(0x2000), Some([7]));
    assert_eq!(memory.forbidden(), (2, 0));
    memory.unmap(0, u64::MAX);
    assert!(memory.mappings.is_empty());
}

#[test]
fn nothing_lies_past_the_ram_or_the_last_address() {
    let mut memory = Memory::anonymous(0x1000);
    memory.alias(0x10000..0x11000, u64::MAX, BOTH_WAYS);
    memory.alias(u64::MAX - 4..u64::MAX, 0, BOTH_WAYS);
    assert_eq!(memory.bytes::<1>(0x10001), None);
    assert_eq!(memory.bytes::<8>(u64::MAX - 4), None);
}
