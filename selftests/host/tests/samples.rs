// SPDX-License-Identifier: GPL-2.0

//! The command files in `samples/`, as other editors and systems would save them.

use crate::{
    cmd::table::Command,
    commands::{refused, written},
};
use std::fs;

fn samples() -> Vec<String> {
    let directory = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../samples"));
    let paths = directory.unwrap().map(|entry| entry.unwrap().path());
    let files = paths.filter(|path| path.extension().is_some_and(|it| it == "conf"));
    let texts: Vec<_> = files.map(|it| fs::read_to_string(it).unwrap()).collect();
    assert!(!texts.is_empty());
    texts
}

/// Returns the commands in a file that is written as stdio would write it.
fn commands(file: &[u8]) -> Vec<Command> {
    match written(file.chunks(4096)) {
        Ok(commands) => commands.into_iter().map(|it| it.1).collect(),
        Err(refusal) => panic!("{refusal}: {}", file.escape_ascii()),
    }
}

#[test]
fn other_forms_of_a_sample_are_the_same_commands() {
    for text in samples() {
        let clean = commands(text.as_bytes());
        let lines = text.lines().filter(|it| it.starts_with(char::is_lowercase));
        assert_eq!(clean.len(), lines.count());
        let forms = [
            text.replace('\n', "\r\n"),
            text.replace('\n', "\r"),
            text.replace('\n', "\r\r\n"),
            text.replace('\n', " \t\n\n  "),
            text.replace('\n', &format!("{:1000}\n", "")),
            text.replace(' ', "\t"),
            text.replace(' ', "\u{a0}"),
            text.replace("# ", "# \u{201c}\u{65e5}\u{672c}\u{201d} "),
            text.to_uppercase(),
            text.trim_end().to_owned(),
            format!("\u{feff}{text}"),
        ];
        for form in forms {
            assert_eq!(commands(form.as_bytes()), clean, "{form}");
        }
        let latin1 = text.replace("# ", "# \u{e9} ");
        let latin1: Vec<_> = latin1.chars().map(|it| it as u8).collect();
        assert_eq!(commands(&latin1), clean);

        let joined = format!("\u{feff}{text}").repeat(2);
        assert_eq!(commands(joined.as_bytes()), clean.repeat(2));
    }
}

#[test]
fn a_sample_in_utf16_is_refused_with_the_cause() {
    for text in samples() {
        for mark in ["", "\u{feff}"] {
            for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
                let units = mark.encode_utf16().chain(text.encode_utf16());
                let file: Vec<_> = units.flat_map(bytes).collect();
                assert!(refused(file).contains("save it as UTF-8"));
            }
        }
    }
}
