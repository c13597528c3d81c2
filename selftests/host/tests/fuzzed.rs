// SPDX-License-Identifier: GPL-2.0

//! What has to hold for any bytes. `make fuzz` searches for bytes that break it, and the tests
//! here replay the inputs that are kept in `selftests/fuzz/inputs`.

pub mod command;
pub mod report;
pub mod wire;

use std::fs;

fn replay(target: &str, check: fn(&[u8])) {
    let directory = format!("{}/../fuzz/inputs/{target}", env!("CARGO_MANIFEST_DIR"));
    let inputs: Vec<_> = fs::read_dir(directory).unwrap().collect();
    assert!(!inputs.is_empty());
    for input in inputs {
        let path = input.unwrap().path();
        println!("{}", path.display());
        check(&fs::read(path).unwrap());
    }
}

#[test]
fn kept_commands_are_harmless() {
    replay("command", command::check);
}

#[test]
fn kept_texts_stay_inert_in_reports() {
    replay("report", report::check);
}

#[test]
fn kept_frames_are_harmless() {
    replay("wire", wire::check);
}
