// SPDX-License-Identifier: GPL-2.0

//! `help` and `version`.

use super::table::{Topic, COMMANDS};
use crate::{
    parse::help,
    report::{Run, Value},
    run::keys::RUN_KEYS,
    util::text::Text,
};
use kernel::prelude::*;

const USAGE: &str = "\
Write COMMAND [key=value]... to the device, and then read the report:
  echo cycle obj=qp >/dev/rdmastress; cat /dev/rdmastress
The write succeeds only if the verdict is pass. echo 1 runs a default cycle.

Commands:
";

/// Returns the help on `topic`.
pub(crate) fn text(topic: Topic) -> Result<Text> {
    let mut text = Text::new();
    if let Topic::Command(name) = topic {
        let spec = COMMANDS
            .iter()
            .find(|spec| spec.name == name)
            .ok_or(EINVAL)?;
        help::command(&mut text, spec)?;
        text.push("\nShared keys:\n")?;
        help::keys(&mut text, spec.shared_keys)?;
        return Ok(text);
    }
    text.push(USAGE)?;
    help::commands(&mut text, COMMANDS)?;
    text.push("\nKeys of every run:\n")?;
    if topic == Topic::Overview {
        for key in RUN_KEYS {
            help::entry(&mut text, key.name, key.help)?;
        }
        return Ok(text);
    }
    help::keys(&mut text, RUN_KEYS)?;
    for spec in COMMANDS {
        text.push('\n')?;
        help::command(&mut text, spec)?;
    }
    Ok(text)
}

/// Carries out `help`.
pub(crate) fn run(topic: Topic) -> Result<Run> {
    let mut run = Run::new("help", "help")?;
    run.facts.set("help", Value::list(text(topic)?.lines()))?;
    run.finish();
    Ok(run)
}

/// Carries out `version`.
pub(crate) fn version() -> Result<Run> {
    // DKMS needs the version in its own file, so that is where it is kept.
    let mut settings = include_str!("../../dkms.conf").lines();
    let version = settings.find_map(|line| line.strip_prefix("PACKAGE_VERSION="));
    let mut run = Run::new("version", "version")?;
    run.facts.set("version", version)?;
    run.finish();
    Ok(run)
}
