// SPDX-License-Identifier: GPL-2.0

//! The help text, from the command table.

use super::key::Key;
use crate::{
    cmd::table::{Build, COMMANDS},
    run::keys::RUN_KEYS,
    util::text::{display, joined},
};
use core::fmt::{Display, Formatter, Result};

/// Displays every command and key, with ranges and defaults.
pub(crate) fn help() -> impl Display {
    display(|f| {
        writeln!(
            f,
            "Write lines of COMMAND [key=value]... to /dev/rdmastress,"
        )?;
        writeln!(f, "then read the report from it:")?;
        writeln!(f, "    echo 1 > /dev/rdmastress; cat /dev/rdmastress")?;
        writeln!(f, "Numbers may be written as 4096, 4k or 0x1000.")?;
        for spec in COMMANDS {
            write!(f, "\n{}: {}", joined(spec.names, ", "), spec.help)?;
            match spec.build {
                Build::Run(_, timeout) => writeln!(f, " (timeout={timeout})")?,
                Build::Plain(_) => writeln!(f)?,
            }
            keys(f, spec.keys)?;
        }
        writeln!(f, "\nKeys of every run:")?;
        keys(f, RUN_KEYS)
    })
}

fn keys(f: &mut Formatter<'_>, keys: &[&Key]) -> Result {
    for key in keys {
        writeln!(f, "    {:<12} {}", key.name, key.help)?;
        write!(f, "    {:<12}   {}", "", key.takes)?;
        match key.default {
            Some(default) => writeln!(f, "; default {}", key.takes.show(default))?,
            None => writeln!(f)?,
        }
    }
    Ok(())
}
