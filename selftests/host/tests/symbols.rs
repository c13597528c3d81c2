// SPDX-License-Identifier: GPL-2.0

//! Rust symbols, as the kernel prints them, are made readable.

use crate::{seeded::for_seeds, util::text::demangle};

#[test]
fn rust_symbols_are_their_names_in_order() {
    for (symbol, expected) in [
        (
            "_RNvNtNtCsit6kj4P99i6_10rdmastress8scenario7overrun6counts+0x1c/0x80 [rdmastress]",
            "rdmastress::scenario::overrun::counts+0x1c/0x80 [rdmastress]",
        ),
        (
            "_RNvXs_NtNtCs2lKf6AS60Zg_6kernel5alloc9allocatorNtB4_7KmallocNtB6_9Allocator7realloc.llvm.12+0x5/0x9",
            "kernel::alloc::allocator::Kmalloc::Allocator::realloc.llvm.12+0x5/0x9",
        ),
        (
            "_RNCINvMs_NtCsit6kj4P99i6_10rdmastress5burstNtB7_5Burst3lapNtBd_10ConnectionEs0_0Bd_",
            "rdmastress::burst::Burst::lap::Connection",
        ),
        (
            "_RINvNtCs2lKf6AS60Zg_4core3ptr13drop_in_placeAhKj10_ECsit6kj4P99i6_10rdmastress",
            "core::ptr::drop_in_place",
        ),
        ("_RNvCs1_6kernel7___inner", "kernel::__inner"),
    ] {
        assert_eq!(demangle(symbol).to_string(), expected);
    }
}

#[test]
fn other_symbols_stay_as_they_are() {
    for symbol in [
        "rxe_create_cq+0x1f/0x30 [rdma_rxe]",
        "_REFCOUNT_INIT",
        "_R",
        "_RNvC99short",
        "",
    ] {
        assert_eq!(demangle(symbol).to_string(), symbol);
    }
}

#[test]
fn any_symbol_keeps_its_offset_and_module() {
    let parts = [
        "N",
        "v",
        "C",
        "s",
        "_",
        "B",
        "0",
        "3",
        "18446744073709551616",
        "é",
        "abc",
    ];
    for_seeds(2000, |random| {
        let name: String = (0..random.below(20)).map(|_| random.pick(&parts)).collect();
        let shown = demangle(&format!("_R{name}+0x1/0x2 [module]")).to_string();
        assert!(shown.ends_with("+0x1/0x2 [module]"), "{shown}");
    });
}
