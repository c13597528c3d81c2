// SPDX-License-Identifier: GPL-2.0

//! How writes are joined into lines.

use crate::{
    cmd::table::parse,
    commands::{accepted, written},
    parse::Input,
    seeded::for_seeds,
    util::random::Random,
};
use kernel::prelude::*;

const BLOCK: usize = 512;

fn any_file(random: &mut Random) -> Vec<u8> {
    let ending = random.pick(&["\n", "\r\n", "\r"]);
    let mut text = String::from(random.pick(&["", "\u{feff}"]));
    let length = random.below(32 * BLOCK);
    while text.len() < length {
        let padding = random.pick(&[3, 3, 40, 2 * BLOCK]);
        let padding = random.below(padding);
        text += &match random.below(8) {
            0 => format!("#{} stop", "é".repeat(padding)),
            1 => format!("cycle {:padding$}rounds=12", ""),
            2 => String::new(),
            _ => format!("cycle seed={}", random.magnitude()),
        };
        text += ending;
    }
    if random.one_in(2) {
        text += "cycle count=1234";
    }
    if random.one_in(2) {
        text += &" ".repeat(text.len().next_multiple_of(BLOCK) - text.len());
    }
    text.into_bytes()
}

#[test]
fn any_way_that_blocks_cut_a_file_gives_the_same_commands() {
    for_seeds(200, |random| {
        let file = any_file(random);
        let whole = written([&*file]).ok().unwrap();

        let (mut rest, mut writes) = (&*file, Vec::new());
        while !rest.is_empty() {
            let line = rest.iter().position(|&byte| byte == b'\n');
            let length = match line.filter(|_| random.one_in(3)) {
                Some(end) => end + 1,
                None => BLOCK * random.pick(&[0, 1, 1, 2, 3, 8, 16]),
            };
            let (write, after) = rest.split_at(length.min(rest.len()));
            writes.push(write);
            rest = after;
        }
        assert_eq!(written(writes).ok().unwrap(), whole);
    });
}

#[test]
fn a_line_ending_can_be_cut_in_two() {
    let first = format!("{:1$}\r", "help", BLOCK - 1);
    let commands = written([first.as_bytes(), b"\nstop"]).ok().unwrap();
    assert_eq!(commands, [(1, accepted("help")), (2, accepted("stop"))]);
}

#[test]
fn only_the_unterminated_tail_of_a_whole_block_waits() {
    let count = |input: &mut Input, write: &str| {
        let script = input.feed(write.as_bytes()).ok().unwrap();
        parse(&script).ok().unwrap().len()
    };
    let mut input = Input::default();
    assert_eq!(count(&mut input, "help"), 1);
    assert_eq!(count(&mut input, &format!("{:>BLOCK$}", "help\n")), 1);
    assert_eq!(count(&mut input, &format!("{:>BLOCK$}", "help\nstop")), 1);
    assert_eq!(parse(&input.finish()).ok().unwrap()[0].1, accepted("stop"));
    assert!(parse(&input.finish()).ok().unwrap().is_empty());
}

#[test]
fn an_error_counts_the_lines_of_earlier_writes() {
    let error = written([&b"help\n\n"[..], b"help", b"what\n"]).err();
    assert!(error.unwrap().to_string().starts_with("line 4: "));
}

#[test]
fn a_write_may_have_64_kib() {
    let errno = |length| {
        written([&*vec![b'\n'; length]])
            .err()
            .map(|error| error.errno)
    };
    assert_eq!([64 << 10, (64 << 10) + 1].map(errno), [None, Some(E2BIG)]);
}

#[test]
fn a_line_may_have_64_kib_however_it_is_cut() {
    for (length, errno) in [(64 << 10, None), ((64 << 10) + 1, Some(E2BIG))] {
        for ending in ["", "\n", "\nhelp\n"] {
            let text = format!("{:length$}{ending}", "help");
            for size in [BLOCK, 5 * BLOCK, 128 * BLOCK] {
                let error = written(text.as_bytes().chunks(size)).err();
                assert_eq!(error.map(|error| error.errno), errno, "{length} by {size}");
            }
        }
    }
}

#[test]
fn nothing_is_left_of_a_line_that_was_too_long() {
    let (mut input, block) = (Input::default(), format!("{:BLOCK$}", "stop"));
    assert!((0..256).any(|_| input.feed(block.as_bytes()).is_err()));
    assert!(parse(&input.finish()).ok().unwrap().is_empty());
}
