// SPDX-License-Identifier: GPL-2.0

//! The faults that a test can ask for.

use std::num::NonZeroU64;
use std::time::Duration;

/// Why the other models refuse [`Fault::Doorbells`].
pub const DOORBELLS_NEED_MTHCA: &str = "only mthca's doorbells describe a work request";

#[derive(Debug, PartialEq)]
pub enum Fault {
    /// Lose this many bytes of ICM with each destroyed object.
    Lose(u64),
    /// Return pages only after being idle for this long.
    Late(Duration),
    /// Use at most this many pages of ICM.
    Limit(u64),
    /// Refuse one in `every` of a command, given by name or opcode.
    Refuse { command: String, every: NonZeroU64 },
    /// Report an overrun of this CQ, or of the oldest.
    Overrun(Option<u64>),
    /// Use only the record and the links of an RC QP's sends, after this many more doorbells.
    Doorbells(u64),
    /// Let no RC responder answer after this many more messages, until the adapter is reset.
    Vanish(u64),
    /// Report a fatal error, which lasts until the adapter is reset.
    Fatal,
    /// Clear `Lose`, `Late`, `Limit`, `Refuse`, `Doorbells` and `Vanish`.
    None,
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub fn number(text: &str) -> Result<u64, String> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    }
    .map_err(|_| format!("'{text}' is not a number from 0 to 2^64 - 1"))
}
