// SPDX-License-Identifier: GPL-2.0

//! The command language: from the bytes of a write to keys and values, and the help.

mod help;
mod input;
mod key;
mod line;
mod prefixes;

pub(crate) use help::help;
pub(crate) use input::{Input, Script};
pub(crate) use key::{choice, number, Args, Key, Takes};
pub(crate) use line::{parse, requested_format};
pub(crate) use prefixes::Networks;
