// SPDX-License-Identifier: GPL-2.0

//! The map of the RDMA stack's code: the roles of modules, and addresses that survive a reload.

use crate::{
    trace::code_map::{CodeMap, Module, Role, Selection, Symbol, MAX_MODULES},
    util::text::Text,
};
use kernel::prelude::*;

const BASE: usize = 0xffff_ffff_c000_0000;
const TEXT_SIZE: usize = 0x3000;

fn texts(names: &[&str]) -> KVec<Text> {
    let mut texts = KVec::new();
    for name in names {
        texts.push(Text::of(name).unwrap(), GFP_KERNEL).unwrap();
    }
    texts
}

fn start(position: usize) -> usize {
    BASE + position * 2 * TEXT_SIZE
}

fn load(map: &CodeMap, name: &str, position: usize, uses: &[&str]) {
    let module = Module {
        name: Text::of(name).unwrap(),
        code: [start(position)..start(position) + TEXT_SIZE, 0..0],
        uses: texts(uses),
    };
    map.update(|loaded, _| Ok(loaded.push(module, GFP_KERNEL)?))
        .unwrap();
}

fn unload(map: &CodeMap, name: &str) {
    map.update(|loaded, _| {
        loaded.retain(|module| &*module.name != name);
        Ok(())
    })
    .unwrap();
}

fn role_at(map: &CodeMap, address: usize) -> Option<Role> {
    map.place(address).map(|place| place.role)
}

#[test]
fn roles_follow_from_the_dependencies_in_any_order_of_loading() {
    let modules: [(&str, &[&str], Option<Role>); 11] = [
        ("ib_core", &[], Some(Role::Provider)),
        ("rdma_cm", &["ib_core", "configfs"], Some(Role::Provider)),
        ("mlx5_ib", &["ib_core", "mlx5_core"], Some(Role::Provider)),
        ("mlx5_core", &["tls"], Some(Role::Helper)),
        ("tls", &[], Some(Role::Helper)),
        ("configfs", &[], None),
        ("rtrs_core", &["rdma_cm"], Some(Role::Consumer)),
        ("rnbd_client", &["rtrs_core"], Some(Role::Consumer)),
        ("nvme_core", &[], Some(Role::Consumer)),
        ("nvme", &["nvme_core"], None),
        ("rdmastress", &["ib_core"], None),
    ];
    crate::seeded::for_seeds(20, |random| {
        let selection = Selection {
            drivers: texts(&["mlx5_ib"]),
            others: texts(&["nvme_core"]),
        };
        let map = CodeMap::new(selection).unwrap();
        let mut order: Vec<_> = modules.iter().enumerate().collect();
        random.shuffle(&mut order);
        for (position, (name, uses, _)) in order {
            load(&map, name, position, uses);
        }
        for (position, (name, _, role)) in modules.iter().enumerate() {
            assert_eq!(role_at(&map, start(position)), *role, "{name}");
            assert_eq!(role_at(&map, start(position) + TEXT_SIZE - 1), *role);
            assert_eq!(role_at(&map, start(position) + TEXT_SIZE), None);
        }
    });
}

#[test]
fn a_place_keeps_its_address_and_its_symbol_when_its_module_is_reloaded_elsewhere() {
    let map = CodeMap::new(Selection::default()).unwrap();
    load(&map, "ib_core", 0, &[]);
    load(&map, "drv", 1, &["ib_core"]);
    let stable = map.stable(start(1) + 0x1234);
    let symbols = || {
        let symbol = Symbol {
            name: Text::of("drv_probe")?,
            code: start(1) + 0x1200..start(1) + 0x1280,
        };
        let mut symbols = KVVec::new();
        symbols.push(symbol, GFP_KERNEL)?;
        Ok(symbols)
    };
    map.keep_symbols("drv", false, symbols).unwrap();
    unload(&map, "drv");
    assert_eq!(&*map.symbol(stable).unwrap(), "drv_probe+0x34/0x80 [drv]");

    load(&map, "xfs", 1, &[]);
    load(&map, "drv", 2, &["ib_core"]);
    assert_eq!(role_at(&map, start(1) + 0x1234), None);
    assert_eq!(map.stable(start(2) + 0x1234), stable);
}

#[test]
fn too_many_modules_are_admitted() {
    let map = CodeMap::new(Selection::default()).unwrap();
    load(&map, "ib_core", 0, &[]);
    for position in 1..=MAX_MODULES {
        assert!(!map.has_overflowed());
        load(&map, &format!("consumer{position}"), position, &["ib_core"]);
    }
    assert!(map.has_overflowed());
}
