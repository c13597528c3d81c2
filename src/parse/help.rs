// SPDX-License-Identifier: GPL-2.0

//! The help text, from a table of commands.

use super::{CommandSpec, Key};
use crate::util::text::{display, joined, text, Text};
use core::fmt::Display;
use kernel::prelude::*;

/// With the prefix that KTAP gives it, a line then fits in 80 columns.
const WIDTH: usize = 76;
/// The column at which descriptions start.
const INDENT: usize = 14;

/// Appends a line for each command of `table`.
pub(crate) fn commands<C>(help: &mut Text, table: &[CommandSpec<C>]) -> Result {
    let mut specs = table.iter();
    specs.try_for_each(|spec| entry(help, spec.name, spec.help))
}

/// Appends what one command does, and its own keys.
pub(crate) fn command<C>(help: &mut Text, spec: &CommandSpec<C>) -> Result {
    let aliases = display(|f| {
        spec.aliases
            .iter()
            .try_for_each(|alias| write!(f, ", {alias}"))
    });
    let heading = text!("{}{aliases}: {}", spec.name, spec.help)?;
    wrapped(help, 0, &heading)?;
    keys(help, spec.keys)?;
    match spec.shared_default {
        Some((key, default)) => entry(help, key.name, format_args!("default {default}")),
        None => Ok(()),
    }
}

/// Appends what each of `keys` means, with its range and default.
pub(crate) fn keys(help: &mut Text, keys: &[&Key]) -> Result {
    for key in keys {
        entry(help, key.name, key.help)?;
        let mut values = Text::of(key.value_type)?;
        if let Some(default) = key.default {
            values.push(format_args!("; default {}", key.value_type.show(default)))?;
        }
        if !key.aliases.is_empty() {
            values.push(format_args!("; also {}=", joined(key.aliases, "=, ")))?;
        }
        entry(help, "", values)?;
    }
    Ok(())
}

/// Appends a name, and beside it a description.
pub(crate) fn entry(help: &mut Text, name: &str, description: impl Display) -> Result {
    help.push(format_args!("  {name:width$}", width = INDENT - 2))?;
    wrapped(help, INDENT, &Text::of(description)?)
}

/// Appends `words` in lines that start at column `indent`, where the first has already begun.
fn wrapped(help: &mut Text, indent: usize, words: &str) -> Result {
    let mut column = indent;
    for word in words.split(' ') {
        if column > indent && column + 1 + word.len() > WIDTH {
            help.push(format_args!("\n{:indent$}", ""))?;
            column = indent;
        } else if column > indent {
            help.push(' ')?;
            column += 1;
        }
        help.push(word)?;
        column += word.len();
    }
    help.push('\n')
}
