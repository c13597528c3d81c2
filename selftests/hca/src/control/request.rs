// SPDX-License-Identifier: GPL-2.0

//! The requests of the control window, from text.

use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use crate::fault::{number, Fault};

#[derive(Debug, PartialEq)]
pub enum Request {
    Stat,
    Mark,
    Pages,
    ReportIcmUsage(bool),
    Fault(Fault),
}

impl FromStr for Request {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let fault = match words.as_slice() {
            ["stat"] => return Ok(Self::Stat),
            ["mark"] => return Ok(Self::Mark),
            ["pages"] => return Ok(Self::Pages),
            ["figure", "on"] => return Ok(Self::ReportIcmUsage(true)),
            ["figure", "off"] => return Ok(Self::ReportIcmUsage(false)),
            ["fault", "lose", bytes] => Fault::Lose(number(bytes)?),
            ["fault", "late", delay] => Fault::Late(Duration::from_millis(number(delay)?)),
            ["fault", "limit", pages] => Fault::Limit(number(pages)?),
            ["fault", "refuse", command, every] => Fault::Refuse {
                command: command.to_string(),
                every: NonZeroU64::new(number(every)?).ok_or("EVERY must be at least 1")?,
            },
            ["fault", "overrun"] => Fault::Overrun(None),
            ["fault", "overrun", cqn] => Fault::Overrun(Some(number(cqn)?)),
            ["fault", "doorbells", count] => Fault::Doorbells(number(count)?),
            ["fault", "vanish", messages] => Fault::Vanish(number(messages)?),
            ["fault", "fatal"] => Fault::Fatal,
            ["fault", "none"] => Fault::None,
            _ => return Err(format!("'{line}' is not a request; see hcactl --help")),
        };
        Ok(Self::Fault(fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_decimal_or_hexadecimal() {
        let overrun = Ok(Request::Fault(Fault::Overrun(Some(128))));
        assert_eq!("fault overrun 0x80".parse(), overrun);
        assert_eq!("fault  overrun 128".parse(), overrun);
    }

    #[test]
    fn malformed_requests_are_errors() {
        for line in [
            "",
            "stat now",
            "fault lose",
            "fault lose -1",
            "fault limit 99999999999999999999",
            "fault refuse NOP 0",
        ] {
            assert!(line.parse::<Request>().is_err(), "{line}");
        }
    }
}
