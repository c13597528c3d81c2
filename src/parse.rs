// SPDX-License-Identifier: GPL-2.0

//! The command language: from the bytes of a write to checked keys and values, and the help.
//!
//! [`Input`] joins writes into lines, the lexer cuts a line into tokens, and [`parse`] checks
//! those against a table of [`CommandSpec`]s, which the caller supplies.

mod args;
mod command;
pub(crate) mod help;
mod input;
mod key;
mod lexer;
mod members;
mod number;
mod prefixes;
mod spelling;
mod value;

pub(crate) use args::Args;
pub(crate) use command::{find_command, last_choice, parse, CommandSpec};
pub(crate) use input::{Input, Script};
pub(crate) use key::{optional, Key};
pub(crate) use lexer::quoted;
pub(crate) use members::Members;
pub(crate) use prefixes::PrefixList;
pub(crate) use spelling::Suggestion;
pub(crate) use value::ValueType;
