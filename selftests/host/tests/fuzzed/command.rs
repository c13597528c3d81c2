// SPDX-License-Identifier: GPL-2.0

//! Any text that is written to the device.

use crate::{
    cmd::table::requested_format,
    cmd::{
        table::{Command, Work},
        traffic::model::params::TestParams,
    },
    commands::{accepted, written},
    parse::Input,
};
use kernel::prelude::*;

const BLOCK: usize = 4096;

/// Requires that `text` is refused with a reason, or else gives commands that can be repeated.
pub fn check(text: &[u8]) {
    if text.len() > BLOCK {
        return;
    }
    requested_format(&Input::default().feed(text).ok().unwrap());
    match written([text]) {
        Ok(commands) => commands
            .into_iter()
            .for_each(|(_, command)| repeats(command)),
        Err(error) => {
            let message = error.to_string();
            let (line, _) = message["line ".len()..].split_once(": ").unwrap();
            let lines = text.split(|byte| b"\r\n".contains(byte)).count();
            assert_eq!(error.errno, EINVAL, "{message}");
            assert!((1..=lines).contains(&line.parse().unwrap()), "{message}");
            assert!(message.len() < 1000, "{message}");
        }
    }
    survives_a_cut(text);
}

/// A report shows the line that repeats a run, so that line has to mean the same.
fn repeats(command: Command) {
    let Command::Run(common, mut work) = command else {
        return;
    };
    // The line gives the sizes that were left open.
    if let Work::Exchange(keys) = &mut work {
        let is_bw = matches!(keys.params, TestParams::Bw(_));
        keys.open_qps = false;
        keys.open_depths = !is_bw;
        keys.open_cqs = is_bw;
    }
    let line = match work {
        Work::Cycle(keys) => format!("{keys}{common}"),
        Work::Limits(keys) => format!("{keys}{common}"),
        Work::Check(keys) => format!("{keys}{common}"),
        Work::Watch(keys) => format!("{keys}{common}"),
        Work::Overrun(keys) => format!("{keys}{common}"),
        Work::Track(keys) => format!("{keys}{common}"),
        Work::Exchange(keys) => format!("{keys}{common}"),
        Work::Serve(keys) => format!("{keys}{common}"),
        Work::Status => format!("status{common}"),
    };
    assert_eq!(accepted(&line), Command::Run(common, work), "{line}");
}

/// Puts a comment in front, of such a length that stdio would cut `text` in the middle.
fn survives_a_cut(text: &[u8]) {
    let mut file = vec![b'#'; BLOCK - text.len() / 2 - 1];
    file.push(b'\n');
    file.extend(text);
    let outcome = |size| written(file.chunks(size)).map_err(|error| error.to_string());
    assert_eq!(outcome(BLOCK), outcome(file.len()));
}
