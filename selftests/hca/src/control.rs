// SPDX-License-Identifier: GPL-2.0

//! The control window: lines of text through extended configuration space, which no driver uses.
//!
//! The guest writes a request, ending in a newline, at [`REQUEST`] and reads the answer at
//! [`REPLY`]. An answer is a status word, a space, text and a full stop, padded with newlines
//! because a shell variable cannot hold NUL bytes. The status is `ok`, `error`, or `more` if the
//! request `more` will fetch a further part. `hcactl` is the other end.

mod request;

use std::fmt::Write;

use crate::field::{overlay, put};
use crate::firmware::{Counters, Firmware};
use crate::host::{Host, PAGE_SHIFT};
use request::Request;

const SIGNATURE: usize = 0x200;
const SIGNATURE_TEXT: &[u8; 16] = b"rdmastress-hca/1";
const REQUEST: usize = 0x300;
const REQUEST_SIZE: usize = 0x100;
const REPLY: usize = 0x400;
const REPLY_SIZE: usize = 0x200;
const PART_SIZE: usize = REPLY_SIZE - "error .".len();

#[derive(Default)]
pub struct Window {
    request: Vec<u8>,
    reply: Vec<u8>,
    /// The parts of the last answer that have not been fetched.
    unsent: Vec<u8>,
}

impl Window {
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        overlay(data, offset, SIGNATURE_TEXT, SIGNATURE);
        overlay(data, offset, &self.reply, REPLY);
    }

    pub fn write(&mut self, firmware: &mut dyn Firmware, host: &Host, offset: usize, data: &[u8]) {
        if !(REQUEST..REQUEST + REQUEST_SIZE).contains(&offset) {
            return;
        }
        self.request.resize(REQUEST_SIZE, 0);
        overlay(&mut self.request, REQUEST, data, offset);
        // The kernel splits a write into words, so the request is complete only at its newline.
        if !data.contains(&b'\n') {
            return;
        }
        let text = String::from_utf8_lossy(&std::mem::take(&mut self.request)).into_owned();
        let line = text.lines().next().unwrap_or_default();
        let mut failed = false;
        if line != "more" {
            let answer = line
                .parse()
                .and_then(|request| answer(firmware, host, request));
            failed = answer.is_err();
            self.unsent = answer.unwrap_or_else(|error| error).into_bytes();
        }
        self.send_part(failed);
    }

    fn send_part(&mut self, failed: bool) {
        let length = self.unsent.len().min(PART_SIZE);
        let part: Vec<u8> = self.unsent.drain(..length).collect();
        let status: &[u8] = if failed {
            b"error"
        } else if self.unsent.is_empty() {
            b"ok"
        } else {
            b"more"
        };
        self.reply = vec![b'\n'; REPLY_SIZE];
        put(&mut self.reply, 0, &[status, b" ", &part, b"."].concat());
    }
}

fn answer(firmware: &mut dyn Firmware, host: &Host, request: Request) -> Result<String, String> {
    match request {
        Request::Stat => Ok(format!(
            "{{\"model\":\"{}\",{},\"objects\":{{{}}}}}\n",
            firmware.identity().name,
            members([firmware.counters(), host.memory.counters()].concat()),
            members(firmware.objects()),
        )),
        Request::Mark => {
            firmware.mark();
            host.memory.mark();
            Ok(String::new())
        }
        Request::Pages => {
            let map = firmware
                .page_map()
                .ok_or("mlx5 firmware pages have no ICM addresses")?;
            let mut text = String::new();
            for (first, pages) in map.ranges() {
                writeln!(text, "{:#x} {pages}", first << PAGE_SHIFT)
                    .map_err(|error| error.to_string())?;
            }
            Ok(text)
        }
        Request::ReportIcmUsage(enabled) => firmware
            .set_reports_icm_usage(enabled)
            .map(|()| String::new()),
        Request::Fault(fault) => firmware.inject(host, fault),
    }
}

/// Formats counters as the members of a JSON object, without the braces.
fn members(counters: Counters) -> String {
    let member = |(name, value)| format!("\"{name}\":{value}");
    let members: Vec<String> = counters.into_iter().map(member).collect();
    members.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `line` a word at a time, as the kernel does, and returns the reply.
    fn ask(window: &mut Window, model: &str, line: &str) -> String {
        let mut firmware = crate::model(model, Default::default()).unwrap();
        let line = format!("{line}\n");
        for (offset, word) in (REQUEST..).step_by(4).zip(line.as_bytes().chunks(4)) {
            window.write(firmware.as_mut(), &Host::default(), offset, word);
        }
        let mut reply = vec![0; REPLY_SIZE];
        window.read(REPLY, &mut reply);
        String::from_utf8(reply).unwrap().trim_end().to_owned()
    }

    #[test]
    fn stat_is_one_json_line() {
        let reply = ask(&mut Window::default(), "mthca", "stat");
        assert!(reply.starts_with(r#"ok {"model":"mthca","held":0,"mapped":0,"#));
        assert!(reply.ends_with("}}\n."));
    }

    #[test]
    fn forbidden_accesses_are_counted_until_the_mark() {
        let mut firmware = crate::model("mlx4", Default::default()).unwrap();
        let host = Host::with_memory(0x1000);
        assert!(host.read(0x1000, 1).is_err());
        let mut ask = |request| answer(firmware.as_mut(), &host, request).unwrap();
        assert!(ask(Request::Stat).contains(r#""dma_unmapped":1,"#));
        ask(Request::Mark);
        assert!(ask(Request::Stat).contains(r#""dma_unmapped":0,"#));
    }

    #[test]
    fn a_long_answer_comes_in_parts() {
        let mut window = Window {
            unsent: [vec![b'a'; PART_SIZE], vec![b'b']].concat(),
            ..Window::default()
        };
        let first = format!("more {}.", "a".repeat(PART_SIZE));
        assert_eq!(ask(&mut window, "mlx4", "more"), first);
        assert_eq!(ask(&mut window, "mlx4", "more"), "ok b.");
    }

    #[test]
    fn a_model_refuses_what_it_cannot_have() {
        for (model, line, reason) in [
            ("mthca", "fault lose 64", "only mlx5"),
            ("mlx4", "fault late 100", "only mlx5"),
            ("mlx4", "fault doorbells 1", "only mthca"),
            ("mlx5", "fault doorbells 1", "only mthca"),
            ("mlx4", "figure off", "only mlx5"),
            ("mlx4", "fault refuse CREATE_CQ 1", "no command"),
            ("mlx5", "fault refuse MAP_ICM 1", "no command"),
            ("mlx5", "fault overrun", "no CQ"),
            ("mlx5", "pages", "no ICM addresses"),
        ] {
            let reply = ask(&mut Window::default(), model, line);
            assert!(reply.starts_with("error "), "{line}: {reply}");
            assert!(reply.contains(reason), "{line}: {reply}");
        }
    }
}
