// SPDX-License-Identifier: GPL-2.0

//! Checks the tokens of a script against a table of commands.

use super::{
    lexer::{Lexer, Token},
    spelling::is_same_word,
    Args, Key, Script, Suggestion, ValueType,
};
use crate::util::{
    error::{error, DetailedError},
    text::{display, joined, Named},
};
use kernel::prelude::*;

/// A row of the table of commands, from which a `C` is built.
pub(crate) struct CommandSpec<C> {
    /// Its name.
    pub(crate) name: &'static str,
    /// Other spellings of that.
    pub(crate) aliases: &'static [&'static str],
    /// What it does, in one line.
    pub(crate) help: &'static str,
    /// Its own keys.
    pub(crate) keys: &'static [&'static Key],
    /// The keys that it shares with other commands.
    pub(crate) shared_keys: &'static [&'static Key],
    /// Its own default for one of those.
    pub(crate) shared_default: Option<(&'static Key, u64)>,
    /// Checks the settings against each other, and builds the command.
    pub(crate) build: fn(&Args) -> Result<C, DetailedError>,
}

impl<C> CommandSpec<C> {
    fn all_keys(&self) -> impl Iterator<Item = &'static Key> + Clone {
        Iterator::chain(self.keys.iter(), self.shared_keys).copied()
    }

    fn find_key(&self, word: &str) -> Option<&'static Key> {
        self.all_keys()
            .find(|key| key.is_named(without_dashes(word)))
    }

    fn unknown_key(&self, word: &str, value: Option<&str>) -> DetailedError {
        let names = self.all_keys().map(|key| key.name);
        let mut hint = Suggestion::new(without_dashes(word), names.clone());
        // A word by itself is as likely to be a misspelt choice.
        for key in self.all_keys().filter(|_| value.is_none()) {
            hint.consider(key.value_type.words());
        }
        let value = display(|f| value.map_or(Ok(()), |value| write!(f, "={value:.40}")));
        let names = joined(names, ", ");
        error!(
            EINVAL,
            "unknown key in '{word:.40}{value}'{hint}; {} takes {names}", self.name
        )
    }

    /// Adds a word that has no `=`: a flag, as in `force`, or a choice, as in `cycle qp`.
    fn add_word(&self, args: &mut Args, word: &str) -> Result<(), DetailedError> {
        let is_command = |key: &&Key| matches!(key.value_type, ValueType::Command);
        if let Some(key) = self.all_keys().find(is_command) {
            return args.add(key, word);
        }
        let named = self.find_key(word);
        let mut takers = self
            .all_keys()
            .filter(|key| key.value_type.takes_bare(without_dashes(word)));
        match (named, takers.next(), takers.next()) {
            (_, Some(key), None) => args.add(key, without_dashes(word)),
            (Some(key), ..) if matches!(key.value_type, ValueType::Flag) => args.add(key, "yes"),
            (_, Some(first), Some(second)) => Err(error!(
                EINVAL,
                "'{word:.80}' is ambiguous; write {}={word:.80} or {}={word:.80}",
                first.name,
                second.name
            )),
            (Some(key), None, _) => args.add(key, ""),
            (None, None, _) => Err(self.unknown_key(word, None)),
        }
    }

    /// Takes the tokens up to the end of the command.
    fn args(&self, tokens: &mut Lexer<'_>) -> Result<Args, DetailedError> {
        let mut args = Args::default();
        for token in tokens {
            match token {
                Token::Semicolon => break,
                Token::Word(word) => self.add_word(&mut args, word)?,
                Token::Setting { key, value } => match self.find_key(key) {
                    Some(key) => args.add(key, value)?,
                    None => return Err(self.unknown_key(key, Some(value))),
                },
            }
        }
        if let Some((key, default)) = self.shared_default {
            args.add_default(key, default)?;
        }
        Ok(args)
    }
}

/// Lets a word be typed as the option of a program: `--count=8`, `--help`.
fn without_dashes(word: &str) -> &str {
    word.strip_prefix("--").unwrap_or(word)
}

/// Returns the row of `table` that `word` names.
pub(crate) fn find_command<'a, C>(
    table: &'a [CommandSpec<C>],
    word: &str,
) -> Result<&'a CommandSpec<C>, DetailedError> {
    let is_typed = |name: &str| is_same_word(name, without_dashes(word));
    let found = table
        .iter()
        .find(|spec| is_typed(spec.name) || spec.aliases.iter().copied().any(is_typed));
    found.ok_or_else(|| {
        let names = table.iter().map(|spec| spec.name);
        let hint = Suggestion::new(word, names.clone());
        let names = joined(names, ", ");
        error!(
            EINVAL,
            "unknown command '{word:.80}'{hint}; choose from {names}"
        )
    })
}

/// Checks every line of `script`, and returns its commands with their line numbers.
pub(crate) fn parse<C>(
    table: &[CommandSpec<C>],
    script: &Script,
) -> Result<KVVec<(usize, C)>, DetailedError> {
    let mut commands = KVVec::new();
    for (number, line) in script.lines() {
        let add = |command| Ok(commands.push((number, command), GFP_KERNEL)?);
        parse_line(table, line, add).map_err(|error| error.on_line(number))?;
    }
    Ok(commands)
}

fn parse_line<C>(
    table: &[CommandSpec<C>],
    line: &[u8],
    mut add: impl FnMut(C) -> Result<(), DetailedError>,
) -> Result<(), DetailedError> {
    let mut tokens = Lexer::new(line)?;
    while let Some(token) = tokens.next() {
        let spec = match token {
            Token::Semicolon => continue,
            Token::Word(word) => find_command(table, word)?,
            Token::Setting { key, value } => {
                let names = joined(table.iter().map(|spec| spec.name), ", ");
                return Err(error!(
                    EINVAL,
                    "'{key:.40}={value:.40}' has no command before it; choose from {names}"
                ));
            }
        };
        let args = spec.args(&mut tokens)?;
        args.for_each_run(|args| add((spec.build)(args)?))?;
    }
    Ok(())
}

/// Returns the last choice that `script` makes for `key`, even if the rest of it is not valid.
pub(crate) fn last_choice<T: Named>(script: &Script, key: &Key) -> Option<T> {
    let lines = script.lines().filter_map(|(_, line)| Lexer::new(line).ok());
    let choices = lines.flatten().filter_map(|token| {
        let word = match token {
            Token::Word(word) => without_dashes(word),
            Token::Setting { key: name, value } if key.is_named(without_dashes(name)) => value,
            _ => return None,
        };
        T::ALL
            .iter()
            .find(|choice| is_same_word(choice.name(), word))
    });
    choices.last().copied()
}
