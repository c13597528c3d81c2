// SPDX-License-Identifier: GPL-2.0

//! Which row of the table of drivers a device gets.

use crate::{
    drivers::{Driver, Internals, DRIVERS},
    ib::{types::Quirk, Device},
};
use std::ptr;

/// Each module that has private structures to read, with its `enum rdma_driver_id`.
const MODULES: [(&str, u32); 12] = [
    ("bnxt_re", 6),
    ("erdma", 19),
    ("hfi1", 15),
    ("hns_roce_hw_v2", 12),
    ("ib_mthca", 5),
    ("ionic_rdma", 21),
    ("irdma", 9),
    ("iw_cxgb4", 4),
    ("mlx4_ib", 2),
    ("mlx5_ib", 1),
    ("rdma_rxe", 14),
    ("siw", 18),
];

fn device(module: &'static str, driver_id: u32) -> Device {
    Device {
        module,
        driver_id,
        ..Device::default()
    }
}

#[test]
fn each_driver_has_an_id_of_its_own() {
    for driver in DRIVERS {
        assert_ne!(driver.id, 0);
        assert!(ptr::eq(Driver::with_id(driver.id), driver), "{}", driver.id);
    }
}

#[test]
fn a_module_is_matched_by_its_name_whatever_its_id() {
    for (module, id) in MODULES {
        let internals = Internals::of(&device(module, 1000));
        assert!(internals.numbers.is_some(), "{module}");
        assert!(
            ptr::eq(internals, &Driver::with_id(id).internals),
            "{module}"
        );
    }
}

#[test]
fn a_built_in_driver_keeps_its_properties_and_is_not_hooked() {
    let built_in = device("kernel", 1);
    assert!(Driver::of(&built_in)
        .properties
        .quirks
        .has(Quirk::NoKernelAtomics));
    let internals = Internals::of(&built_in);
    assert!(internals.numbers.is_none() && internals.icm.is_none() && internals.queues.is_none());
}

#[test]
fn only_a_function_that_lends_its_own_icm_is_observed() {
    for (module, part, is_pci_function, reason) in [
        ("ib_mthca", 0x6282, true, None),
        ("ib_mthca", 0x5a44, true, Some("memory of its own")),
        ("mlx4_ib", 0x1003, true, None),
        ("mlx4_ib", 0x1004, true, Some("virtual function")),
        ("mlx5_ib", 0x101b, true, None),
        ("mlx5_ib", 0x101e, true, Some("virtual function")),
        ("mlx5_ib", 0x101b, false, Some("subfunction")),
    ] {
        let device = Device {
            part,
            is_pci_function,
            ..device(module, 0)
        };
        let hooks = Internals::of(&device).icm.as_ref().unwrap();
        match ((hooks.absent)(&device), reason) {
            (Some(given), Some(reason)) => assert!(given.contains(reason), "{given}"),
            (given, reason) => assert_eq!(given, reason, "{module} {part:#x}"),
        }
    }
}
