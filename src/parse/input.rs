// SPDX-License-Identifier: GPL-2.0

//! Joins the writes to one open file into whole lines.

use crate::util::error::{error, DetailedError};
use kernel::prelude::*;

/// Whole lines of input.
#[derive(Default)]
pub(crate) struct Script {
    bytes: KVVec<u8>,
    lines_before: usize,
}

impl Script {
    /// Returns each line with its number in the file. Lines end with LF, CRLF or CR.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let lines = self.bytes.split_inclusive(|&byte| byte == b'\n');
        let lines = lines.flat_map(|line| {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            line.split(|&byte| byte == b'\r')
        });
        (self.lines_before + 1..).zip(lines)
    }
}

/// What has been written to one open file and has not yet been run.
#[derive(Default)]
pub(crate) struct Input {
    tail: KVVec<u8>,
    lines_before: usize,
}

impl Input {
    /// The most bytes in one write, and in one line.
    pub(crate) const MAX: usize = 64 << 10;
    /// stdio, `dd` and pipes cut text at multiples of this.
    const BLOCK: usize = 512;

    /// Tells whether the last line of `write` may go on in the next write.
    pub(crate) fn is_cut(write: &[u8]) -> bool {
        write.len() % Self::BLOCK == 0 && write.last().is_some_and(|&byte| byte != b'\n')
    }

    /// Adds one write, and returns the lines that it completes.
    pub(crate) fn feed(&mut self, write: &[u8]) -> Result<Script, DetailedError> {
        let rest_of_line = write.iter().take_while(|&&byte| byte != b'\n').count();
        if write.len() > Self::MAX || self.tail.len() + rest_of_line > Self::MAX {
            self.tail.clear();
            return Err(error!(E2BIG, "a write or a line is over 64 KiB"));
        }
        // Writers that end no line, such as `printf` and `echo -n`, must still be obeyed. So
        // an unfinished line waits only where the size of the write suggests that it was cut.
        let whole = if write.is_empty() || Self::is_cut(write) {
            write
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map(|end| end + 1)
        } else {
            Some(write.len())
        };
        let Some((lines, tail)) = whole.and_then(|end| write.split_at_checked(end)) else {
            self.tail.extend_from_slice(write, GFP_KERNEL)?;
            return Ok(Script::default());
        };
        self.tail.extend_from_slice(lines, GFP_KERNEL)?;
        let script = self.finish();
        self.tail.extend_from_slice(tail, GFP_KERNEL)?;
        Ok(script)
    }

    /// Returns what is still waiting for the end of its line.
    pub(crate) fn finish(&mut self) -> Script {
        let script = Script {
            bytes: core::mem::take(&mut self.tail),
            lines_before: self.lines_before,
        };
        self.lines_before += script.lines().count();
        script
    }
}
