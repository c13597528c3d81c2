// SPDX-License-Identifier: GPL-2.0

//! The command line. The options are the program's, and all else is passed to the module.

use crate::{output::escaped, report::Report, track::Workload};
use clap::{error::ErrorKind, Arg, CommandFactory, Parser};
use std::{env, ffi::OsString, path::PathBuf};

const USAGE: &str = "\
rdmastress [OPTIONS] COMMAND [key=value | --key value]...
       rdmastress [OPTIONS] track [key=value]... -- PROGRAM [ARG]...
       rdmastress [OPTIONS] show FILE";

const AFTER_HELP: &str = "\
Examples:
  rdmastress help                    list the module's commands
  rdmastress cycle obj=qp            look for leaks in the life of a QP
  rdmastress track -- ./app          repeat a program, and find what it leaks
  rdmastress --json check >old.json  run every safe case, and save the report
  rdmastress --baseline old.json check

Exit status: 0 pass, 1 fail, 2 bad usage or refused, 3 inconclusive, 4 skip";

/// The word that makes the module report in JSON.
const JSON_FORMAT: &str = "format=json";

/// Stress an RDMA driver, and report what it leaks or loses
#[derive(Parser)]
#[command(version, override_usage = USAGE, after_help = AFTER_HELP, arg_required_else_help = true)]
pub struct Options {
    /// Print the report as JSON, and nothing else
    #[arg(long)]
    pub json: bool,

    /// Also write the report to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,

    /// Do not fail on findings that this saved report has
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,

    /// Take source lines from this module or vmlinux too
    #[arg(long, value_name = "FILE")]
    pub debug_file: Vec<PathBuf>,

    /// Let a track pass even if its PROGRAM mostly fails
    #[arg(long)]
    ignore_failure: bool,

    /// Print every run, fact and stack frame
    #[arg(short, long)]
    pub verbose: bool,

    #[arg(value_name = "COMMAND", required = true, hide = true)]
    words: Vec<OsString>,
}

/// What the program is to do.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Write this line to the module.
    Run(String),
    /// Write this `track` to the module, and repeat a program under it.
    Track(String, Workload),
    /// Print this saved report.
    Show(PathBuf),
}

/// Reads the arguments of this process, or exits with status 2.
pub fn parse() -> (Options, Action) {
    parse_from(env::args_os()).unwrap_or_else(|error| error.exit())
}

fn parse_from(args: impl Iterator<Item = OsString>) -> Result<(Options, Action), clap::Error> {
    let (args, argv) = spell_keys(args)?;
    let mut options = Options::try_parse_from(args)?;
    if options.ignore_failure && argv.is_none() {
        return Err(usage_error("--ignore-failure is for 'track -- PROGRAM'"));
    }
    if let Some((_, operands)) = (options.words.split_first()).filter(|(word, _)| *word == "show") {
        let [file] = operands else {
            return Err(usage_error("show takes one FILE, a saved JSON report"));
        };
        let action = Action::Show(file.into());
        return Ok((options, action));
    }

    let mut words = Vec::new();
    for (index, word) in options.words.iter().enumerate() {
        let word = (word.to_str()).ok_or_else(|| usage_error("an argument is not UTF-8 text"))?;
        check_word(word, index == 0)?;
        words.push(word);
    }
    // The report comes as JSON in any case, and the module refuses a key that is given twice.
    let line = words.join(" ");
    let (formats, words): (Vec<_>, Vec<_>) = (line.split_whitespace())
        .partition(|word| word.to_ascii_lowercase().starts_with("format="));
    if !(formats.iter()).all(|format| format.eq_ignore_ascii_case(JSON_FORMAT)) {
        return Err(usage_error(
            "format= is the device's own; for KTAP, write the command to /dev/rdmastress",
        ));
    }
    options.json |= !formats.is_empty();

    let line = words.join(" ");
    let line = line.trim_end_matches([';', ' ']);
    if line.is_empty() {
        return Err(usage_error("the command is empty"));
    }
    // The module would take the next word for the value.
    if line.ends_with('=') {
        return Err(usage_error(&format!("'{line}' ends without a value")));
    }
    let line = format!("{line} {JSON_FORMAT}");
    let action = match argv {
        Some(argv) => track_action(line, &argv, options.ignore_failure)?,
        None => Action::Run(line),
    };
    Ok((options, action))
}

/// Returns the action for the `track` in `line`, when `argv` has followed it.
fn track_action(
    mut line: String,
    argv: &[OsString],
    ignores_failure: bool,
) -> Result<Action, clap::Error> {
    let Some((program, args)) = argv.split_first() else {
        return Err(usage_error("'--' has to be followed by a PROGRAM"));
    };
    if line.contains(';') {
        return Err(usage_error(
            "a track with a PROGRAM has to be the only command",
        ));
    }
    // A choice may be given without its key.
    let until = line.split(' ').find_map(|word| {
        let word = word.to_ascii_lowercase();
        let is_choice = ["stop", "verdict"].contains(&&*word);
        let choice = word.strip_prefix("until=").or(is_choice.then_some(&word));
        choice.map(str::to_owned)
    });
    if until.is_none() {
        line.push_str(" until=verdict");
    }
    let workload = Workload {
        program: program.clone(),
        args: args.to_vec(),
        ends_at_verdict: until.is_none_or(|until| until == "verdict"),
        ignores_failure,
    };
    Ok(Action::Track(line, workload))
}

fn is_track(line: &str) -> bool {
    let command = line.split_whitespace().next();
    command.is_some_and(|command| command.eq_ignore_ascii_case("track"))
}

/// Says how to give a program to a track, if the module may have refused it as a key.
pub fn advice(action: &Action, report: &Report) -> Option<String> {
    let Action::Run(line) = action else {
        return None;
    };
    let has_operand = line.split(' ').skip(1).any(|word| !word.contains('='));
    let mut errnos = report.errors.iter().map(|error| error.errno.as_deref());
    (is_track(line) && has_operand && errnos.any(|errno| errno == Some("EINVAL")))
        .then(|| "To repeat a program, put '--' before it.".into())
}

/// Refuses an argument that would hide other keys, or add keys or commands of its own, as
/// `dev="$name"` could. Only the first may hold a whole line.
fn check_word(word: &str, is_command: bool) -> Result<(), clap::Error> {
    let fault = if word.contains(char::is_control) {
        "a control character"
    } else if word.contains('#') {
        "a '#', after which the module would read no more"
    } else if is_command || word == ";" {
        return Ok(());
    } else if word.contains(';') {
        "a ';'; between commands, give that as an argument of its own"
    } else if word.contains(char::is_whitespace) {
        "a space; give each key as an argument of its own"
    } else {
        return Ok(());
    };
    Err(usage_error(&format!("'{word}' has {fault}")))
}

/// Rewrites each `--key value` that follows the command, and is no option, as `key=value`.
///
/// What follows the `--` of a track is returned apart, and as it is.
fn spell_keys(
    mut args: impl Iterator<Item = OsString>,
) -> Result<(Vec<OsString>, Option<Vec<OsString>>), clap::Error> {
    let mut command = Options::command();
    command.build();
    let mut spelled: Vec<_> = args.next().into_iter().collect();
    let mut first_word = None;

    while let Some(arg) = args.next() {
        let text = arg.to_string_lossy().into_owned();
        let Some(long) = text.strip_prefix("--") else {
            first_word = first_word.or((!text.starts_with('-')).then_some(text));
            spelled.push(arg);
            continue;
        };
        let (name, value) = match long.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (long, None),
        };
        let option = (command.get_arguments()).find(|option| option.get_long() == Some(name));
        if long.is_empty() && first_word.as_deref().is_some_and(is_track) {
            return Ok((spelled, Some(args.collect())));
        } else if name.is_empty() {
            spelled.push(arg);
            spelled.extend(args.by_ref());
        } else if option.is_some() || first_word.is_none() {
            spelled.push(arg);
            if value.is_none() && option.is_some_and(takes_value) {
                spelled.extend(args.next());
            }
        } else {
            let is_value = |next: &OsString| {
                let next = next.to_string_lossy();
                !next.starts_with("--") && !next.contains('=')
            };
            let value = (value.map(OsString::from)).or_else(|| args.next().filter(is_value));
            let value = value.filter(|value| !value.is_empty()).ok_or_else(|| {
                usage_error(&format!(
                    "--{name} is no option of this program, and as a key it needs a value"
                ))
            })?;
            let mut pair = OsString::from(format!("{}=", name.replace('-', "_")));
            pair.push(value);
            spelled.push(pair);
        }
    }
    Ok((spelled, None))
}

fn takes_value(option: &Arg) -> bool {
    option.get_action().takes_values()
}

fn usage_error(message: &str) -> clap::Error {
    Options::command().error(ErrorKind::InvalidValue, escaped(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(args: &[&str]) -> Result<(Options, Action), clap::Error> {
        parse_from(["rdmastress"].iter().chain(args).map(OsString::from))
    }

    fn line(args: &[&str]) -> String {
        match parse(args).unwrap().1 {
            Action::Run(line) => line,
            action => panic!("{action:?}"),
        }
    }

    fn refusal(args: &[&str]) -> String {
        let error = parse(args).err().unwrap();
        assert_eq!(error.exit_code(), 2);
        error.to_string()
    }

    #[test]
    fn each_spelling_of_a_key_is_passed_on() {
        assert_eq!(
            line(&["cycle", "obj=qp", "--send-wr", "8", "--count=4"]),
            "cycle obj=qp send_wr=8 count=4 format=json"
        );
        assert_eq!(line(&["cycle  obj=qp"]), "cycle obj=qp format=json");
        assert_eq!(line(&["help", "cycle"]), "help cycle format=json");
    }

    #[test]
    fn options_may_follow_the_command() {
        let args = ["--junit", "a", "check", "--json", "--baseline", "b=c", "-v"];
        let (options, action) = parse(&args).unwrap();
        assert!(options.json && options.verbose);
        assert_eq!(options.junit, Some("a".into()));
        assert_eq!(options.baseline, Some("b=c".into()));
        assert_eq!(action, Action::Run("check format=json".into()));
    }

    #[test]
    fn a_mistyped_option_is_no_key() {
        assert!(refusal(&["--jsno", "cycle"]).contains("--json"));
        assert!(refusal(&["cycle", "--force"]).contains("needs a value"));
        assert!(refusal(&["cycle", "--force", "dev=a"]).contains("needs a value"));
        assert!(refusal(&["cycle", "--dev", "--json"]).contains("needs a value"));
    }

    #[test]
    fn a_value_adds_no_key_and_hides_none() {
        for value in ["a force=1", "a;check", "a\ncheck", "a\rcheck", "a#", ""] {
            refusal(&["cycle", &format!("dev={value}")]);
            refusal(&["cycle", "--dev", value, "obj=qp"]);
        }
        refusal(&["cycle #", "dev=a"]);
        assert!(!refusal(&["cycle", "\x1b[2J"]).contains('\x1b'));
    }

    #[test]
    fn commands_can_be_joined_on_purpose() {
        assert_eq!(line(&["cycle", ";", "check"]), "cycle ; check format=json");
        assert_eq!(line(&["cycle; check;"]), "cycle; check format=json");
        refusal(&[" ; "]);
    }

    #[test]
    fn the_format_is_asked_for_once() {
        let (options, action) = parse(&["cycle", "FORMAT=json"]).unwrap();
        assert!(options.json);
        assert_eq!(action, Action::Run("cycle format=json".into()));
        assert!(refusal(&["cycle", "format=ktap"]).contains("/dev/rdmastress"));
    }

    fn track(args: &[&str]) -> (String, Workload) {
        match parse(args).unwrap().1 {
            Action::Track(line, workload) => (line, workload),
            action => panic!("{action:?}"),
        }
    }

    #[test]
    fn a_tracked_program_keeps_its_arguments() {
        let args = [
            "--json",
            "--",
            "a b; #",
            "format=ktap",
            "--help",
            "",
            "until=stop",
        ];
        let words = [
            &["--junit", "a", "track", "--dev", "b", "--", "-app"],
            &args[..],
        ]
        .concat();
        let (line, workload) = track(&words);
        assert_eq!(line, "track dev=b format=json until=verdict");
        assert_eq!(workload.program, "-app");
        assert_eq!(workload.args, args);
        assert!(workload.ends_at_verdict && !workload.ignores_failure);
        assert!(!parse(&words).unwrap().0.json);
        assert!(
            track(&["TRACK", "--ignore-failure", "--", "a"])
                .1
                .ignores_failure
        );
    }

    #[test]
    fn a_track_ends_at_its_verdict_only_by_default() {
        assert_eq!(line(&["track"]), "track format=json");
        for (word, ends) in [("UNTIL=stop", false), ("stop", false), ("verdict", true)] {
            let (line, workload) = track(&["track", word, "--", "app"]);
            assert_eq!(line, format!("track {word} format=json"));
            assert_eq!(workload.ends_at_verdict, ends);
        }
    }

    #[test]
    fn a_program_goes_with_one_track() {
        assert!(refusal(&["track", "--"]).contains("PROGRAM"));
        assert!(refusal(&["track", ";", "cycle", "--", "app"]).contains("only command"));
        assert!(refusal(&["--ignore-failure", "track"]).contains("PROGRAM"));
        assert_eq!(line(&["cycle", "--", "obj=qp"]), "cycle obj=qp format=json");
    }

    #[test]
    fn show_takes_one_file() {
        let (_, action) = parse(&["show", "a b#.json"]).unwrap();
        assert_eq!(action, Action::Show("a b#.json".into()));
        refusal(&["show"]);
        refusal(&["show", "a", "b"]);
    }

    #[test]
    fn every_option_is_in_the_manual_page_and_is_completed() {
        let page = include_str!("../rdmastress.8").replace("\\-", "-");
        let completion = include_str!("../rdmastress.bash");
        let mut command = Options::command();
        command.build();
        let options: Vec<_> = command.get_arguments().filter_map(Arg::get_long).collect();
        assert!(options.contains(&"baseline"));
        for option in options.iter().map(|name| format!("--{name}")) {
            assert!(page.contains(&option), "{option}");
            assert!(completion.contains(&option), "{option}");
        }
    }

    #[test]
    fn the_version_is_that_of_the_module() {
        let version = format!("\nPACKAGE_VERSION={}\n", env!("CARGO_PKG_VERSION"));
        assert!(include_str!("../../dkms.conf").contains(&version));
    }
}
