// SPDX-License-Identifier: GPL-2.0

//! Lines and words.

use super::{input::Script, key::Args};
use crate::{
    cmd::table::{Build, Command, Spec, COMMANDS},
    report::Format,
    run::keys::{Common, FORMAT},
    util::{
        error::{error, DetailedError},
        text::joined,
    },
};
use kernel::prelude::*;

/// Checks every line of `script`, and returns its commands with their line numbers.
pub(crate) fn parse(script: &Script) -> Result<KVVec<(usize, Command)>, DetailedError> {
    let mut commands = KVVec::new();
    for (number, line) in script.lines() {
        let command = words(line).and_then(command);
        if let Some(command) = command.map_err(|refusal| refusal.on_line(number))? {
            commands.push((number, command), GFP_KERNEL)?;
        }
    }
    Ok(commands)
}

/// Returns the last format that `script` asks for.
///
/// This does not depend on the rest being valid, so that a program gets its errors in JSON too.
pub(crate) fn requested_format(script: &Script) -> Option<Format> {
    let lines = script.lines().filter_map(|(_, line)| words(line).ok());
    let formats = lines.flatten().filter_map(|word| {
        let (name, value) = word.split_once('=')?;
        let mut args = Args::default();
        (name.eq_ignore_ascii_case(FORMAT.name) && args.add(&FORMAT, value).is_ok())
            .then(|| args.choice(&FORMAT))
    });
    formats.last()
}

fn words(line: &[u8]) -> Result<impl Iterator<Item = &str>, DetailedError> {
    let code = line.split(|&byte| byte == b'#').next().unwrap_or_default();
    let text = core::str::from_utf8(code).ok();
    let text = text.filter(|text| !text.contains('\0')).ok_or_else(|| {
        error!(
            EINVAL,
            "this is not UTF-8 text; if the file is UTF-16, save it as UTF-8"
        )
    })?;
    Ok(text.trim_start_matches('\u{feff}').split_whitespace())
}

fn command<'a>(mut words: impl Iterator<Item = &'a str>) -> Result<Option<Command>, DetailedError> {
    let Some(name) = words.next() else {
        return Ok(None);
    };
    let mut specs = COMMANDS.iter();
    let spec = specs.find(|spec| spec.names.iter().any(|it| it.eq_ignore_ascii_case(name)));
    let spec = spec.ok_or_else(|| {
        let names = joined(COMMANDS.iter().map(Spec::name), ", ");
        error!(EINVAL, "unknown command '{name:.80}'; choose from {names}")
    })?;

    let mut args = Args::default();
    for word in words {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let mut keys = spec.all_keys();
        let key = keys.find(|key| key.name.eq_ignore_ascii_case(name));
        let key = key.ok_or_else(|| {
            let keys = joined(spec.all_keys().map(|key| key.name), ", ");
            let command = spec.name();
            error!(
                EINVAL,
                "unknown key in '{word:.80}'; {command} takes {keys}"
            )
        })?;
        if value.is_empty() {
            let (name, takes) = (key.name, &key.takes);
            return Err(error!(
                EINVAL,
                "'{word}' has no value; write {name}=VALUE with no spaces, where VALUE is {takes}"
            ));
        }
        args.add(key, value)?;
    }

    Ok(Some(match spec.build {
        Build::Plain(command) => *command,
        Build::Run(work, timeout) => Command::Run(Common::new(&args, timeout), work(&args)?),
    }))
}
