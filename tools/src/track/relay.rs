// SPDX-License-Identifier: GPL-2.0

//! Takes the program's output to standard error, above the progress bar if there is one.

use indicatif::ProgressBar;
use nix::{fcntl::OFlag, unistd::pipe2};
use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, OwnedFd},
    process::Stdio,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

/// A longer line is broken.
const MAX_LINE: usize = 1 << 16;
/// How long to wait for the end of the output. A daemon that the program left keeps it open.
const DRAIN_TIME: Duration = Duration::from_secs(1);

pub struct Relay {
    bar: ProgressBar,
    input: OwnedFd,
    /// Closes once all output has been written.
    done: Receiver<()>,
}

impl Relay {
    pub fn new(bar: &ProgressBar) -> io::Result<Self> {
        let (copying, done) = mpsc::channel();
        let input = if bar.is_hidden() {
            io::stderr().as_fd().try_clone_to_owned()?
        } else {
            let (output, input) = pipe2(OFlag::O_CLOEXEC)?;
            // What comes after the bar has gone is dropped, since it would break up the report.
            let bar = bar.downgrade();
            thread::Builder::new().spawn(move || {
                let _copying = copying;
                let write = |lines: &[u8]| {
                    if let Some(bar) = bar.upgrade() {
                        let _ = bar.suspend(|| io::stderr().write_all(lines));
                    }
                };
                let mut has_written = false;
                copy_lines(File::from(output), |lines| {
                    has_written = true;
                    write(lines);
                });
                // An empty line sets the report apart.
                if has_written {
                    write(b"\n");
                }
            })?;
            input
        };
        let bar = bar.clone();
        Ok(Self { bar, input, done })
    }

    /// Returns where the program is to write.
    pub fn input(&self) -> io::Result<Stdio> {
        self.input.try_clone().map(Stdio::from)
    }

    /// Writes a message of this process.
    pub fn complain(&self, message: &str) {
        self.bar.suspend(|| crate::complain(message));
    }

    /// Waits until the program's output has been written.
    pub fn drain(self) {
        drop(self.input);
        let _ = self.done.recv_timeout(DRAIN_TIME);
    }
}

/// Passes all of `source` to `write` in whole lines, since the bar would overwrite part of one.
fn copy_lines(mut source: impl Read, mut write: impl FnMut(&[u8])) {
    let mut pending = Vec::new();
    let mut buffer = vec![0; MAX_LINE];
    loop {
        let length = match source.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            result => result.unwrap_or(0),
        };
        pending.extend(buffer.iter().take(length));
        if let Some(last) = pending.iter().rposition(|&byte| byte == b'\n') {
            write(pending.drain(..=last).as_slice());
        }
        if pending.len() >= MAX_LINE || length == 0 && !pending.is_empty() {
            pending.push(b'\n');
            write(pending.drain(..).as_slice());
        }
        if length == 0 {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writes(source: impl Read) -> Vec<Vec<u8>> {
        let mut writes = Vec::new();
        copy_lines(source, |lines| writes.push(lines.to_vec()));
        writes
    }

    #[test]
    fn only_whole_lines_are_written() {
        let source = b"a".chain(&b"\xff\nb\nc"[..]).chain(&b"d"[..]);
        assert_eq!(writes(source), [&b"a\xff\nb\n"[..], b"cd\n"]);
        assert!(writes(io::empty()).is_empty());
    }

    #[test]
    fn an_endless_line_is_not_kept() {
        let writes = writes(io::repeat(b'.').take(3 * MAX_LINE as u64));
        let lengths: Vec<_> = writes.iter().map(Vec::len).collect();
        assert_eq!(lengths, [MAX_LINE + 1; 3]);
    }
}
