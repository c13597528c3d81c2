// SPDX-License-Identifier: GPL-2.0

//! Look-ups in BTF that is split between a kernel and a module.

use crate::{
    seeded::for_seeds,
    util::btf::{Argument, Blob, Member, Types},
};
use kernel::prelude::*;

const INT: u32 = 1;
const PTR: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
/// As part of a kind, says that the offsets of members include the widths of bit fields.
const BIT_FIELDS: u32 = 0x80;

/// Ids and names go on counting from one blob to the next.
#[derive(Default)]
struct Writer {
    words: Vec<u32>,
    strings: Vec<u8>,
    ids: u32,
    names: u32,
}

impl Writer {
    fn name(&mut self, name: &str) -> u32 {
        if name.is_empty() && self.names > 0 {
            return 0;
        }
        let offset = self.names;
        self.strings.extend(name.bytes().chain([0]));
        self.names += name.len() as u32 + 1;
        offset
    }

    fn add(&mut self, name: &str, kind: u32, count: usize, rest: &[u32]) -> u32 {
        let name = self.name(name);
        self.words.extend([name, (kind << 24) | count as u32]);
        self.words.extend(rest);
        self.ids += 1;
        self.ids
    }

    fn list(&mut self, name: &str, kind: u32, operand: u32, items: &[(&str, &[u32])]) -> u32 {
        let mut rest = vec![operand];
        for (name, words) in items {
            rest.push(self.name(name));
            rest.extend(*words);
        }
        self.add(name, kind, items.len(), &rest)
    }

    fn finish(&mut self) -> Vec<u8> {
        let types = 4 * self.words.len() as u32;
        let strings = self.strings.len() as u32;
        let header = [0x01_eb9f, 24, 0, types, types, strings];
        let words = header.into_iter().chain(self.words.drain(..));
        let bytes = words.flat_map(u32::to_le_bytes);
        bytes.chain(self.strings.drain(..)).collect()
    }
}

fn sample() -> (Vec<u8>, Vec<u8>) {
    let mut btf = Writer::default();
    btf.name("");
    let int = btf.add("int", INT, 0, &[4, 32]);
    let short = btf.add("short", INT, 0, &[2, 16]);
    let pair = [("address", &[int, 0][..]), ("length", &[int, 32])];
    let segment = btf.list("segment", STRUCT, 8, &pair);
    btf.list("chunk", STRUCT, 4, &[("count", &[int, 0])]);
    let kernel = btf.finish();

    let u16 = btf.add("u16", TYPEDEF, 0, &[short]);
    let pointer = btf.add("", PTR, 0, &[segment]);
    let array = btf.add("", ARRAY, 0, &[0, segment, int, 7]);
    let union = btf.list("", UNION, 56, &[("segments", &[array, 0])]);
    let members = [
        ("first", &[pointer, 0][..]),
        ("flag", &[int, (1 << 24) | 64]),
        ("count", &[u16, 96]),
        ("", &[union, 128]),
    ];
    btf.list("chunk", STRUCT | BIT_FIELDS, 72, &members);
    let parameters = [
        ("dev", &[pointer][..]),
        ("op", &[u16]),
        ("whole", &[segment]),
        ("late", &[int]),
    ];
    for (name, result) in [("map", int), ("find", pointer)] {
        let prototype = btf.list("", FUNC_PROTO, result, &parameters);
        btf.add(name, FUNC, 1, &[prototype]);
    }
    (kernel, btf.finish())
}

fn blob(bytes: &[u8]) -> Result<Blob> {
    let mut copy = KVVec::new();
    copy.extend_from_slice(bytes, GFP_KERNEL)?;
    Blob::new(copy)
}

fn with_sample(test: impl FnOnce(Types<'_>)) {
    let (kernel, module) = sample();
    let kernel = blob(&kernel).unwrap();
    test(Types::new("driver", &kernel, blob(&module).unwrap()));
}

#[test]
fn the_modules_own_layout_is_found() {
    with_sample(|types| {
        for (found, offset, size, length) in [
            (types.number("chunk.count"), 12, 2, 1),
            (types.number("segment.length"), 4, 4, 1),
            (types.number("chunk.segments.length"), 20, 4, 1),
            (types.structure("chunk.segments", "segment"), 16, 8, 7),
            (types.pointer("chunk.first", "segment"), 0, 8, 1),
        ] {
            let expected = Member {
                offset,
                size,
                length,
            };
            assert_eq!(found.ok(), Some(expected));
        }
        let expected = [(1, 2), (0, 8)].map(|(index, size)| Argument { index, size });
        let found = types.arguments("map", ["op", "dev"], 8);
        assert_eq!(found.ok(), Some(expected));
    });
}

#[test]
fn anything_unexpected_is_refused() {
    with_sample(|types| {
        let missing = types.number("chunk.coun").err().unwrap();
        assert_eq!(missing.to_string(), "the BTF of driver has no chunk.coun");
        for path in ["chunk.flag", "chunk.first", "chunk.segments", "none.count"] {
            assert!(types.number(path).is_err(), "{path}");
        }
        assert!(types.pointer("chunk.first", "chunk").is_err());
        assert!(types.structure("chunk.first", "segment").is_err());
        for (function, name, most) in [
            ("map", "late", 8),
            ("map", "op", 1),
            ("find", "op", 8),
            ("none", "op", 8),
        ] {
            assert!(types.arguments(function, [name], most).is_err(), "{name}");
        }
    });
}

#[test]
fn damaged_btf_does_not_panic() {
    let (kernel, module) = sample();
    let kernel = blob(&kernel).unwrap();
    assert!((0..module.len()).all(|length| blob(&module[..length]).is_err()));
    for_seeds(5000, |random| {
        let mut bytes = module.clone();
        for _ in 0..3 {
            bytes[random.below(module.len())] = random.magnitude() as u8;
        }
        if let Ok(own) = blob(&bytes) {
            let types = Types::new("driver", &kernel, own);
            drop(types.number("chunk.segments.length"));
            drop(types.pointer("chunk.first", "segment"));
            drop(types.arguments("map", ["op"], 8));
        }
    });
}
