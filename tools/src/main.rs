// SPDX-License-Identifier: GPL-2.0

//! A front end to `/dev/rdmastress`, for people and for CI jobs.
//!
//! The module parses the commands and judges the runs. This program passes a command on, reads the
//! JSON report, adds source lines and the comparison with a baseline, and prints the result. It
//! also runs the cases of `check` that need a process.

mod baseline;
mod cli;
mod device;
mod output;
mod progress;
mod report;
mod source;
mod track;
mod user;

use anyhow::{Context, Result};
use cli::{Action, Options};
use device::Device;
use output::{escaped, Layout};
use report::{Report, Verdict};
use source::Machine;
use std::{
    env,
    fs::File,
    io::{self, ErrorKind, Write},
    path::Path,
    process::ExitCode,
};

/// The exit statuses.
#[derive(Clone, Copy)]
enum Status {
    Pass = 0,
    Fail = 1,
    Refused = 2,
    Inconclusive = 3,
    /// As in kselftest.
    Skip = 4,
}

impl Status {
    fn of(report: &Report) -> Self {
        match report.final_verdict() {
            Verdict::Pass => Self::Pass,
            Verdict::Fail => Self::Fail,
            Verdict::Inconclusive => Self::Inconclusive,
            Verdict::Error if report.was_cut_short() => Self::Inconclusive,
            Verdict::Error => Self::Refused,
            Verdict::Skip => Self::Skip,
        }
    }
}

fn main() -> ExitCode {
    if env::args_os()
        .nth(1)
        .is_some_and(|first| first == user::ARGUMENT)
    {
        return rdmastress_user::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut words = env::args_os().skip(1);
    if words
        .next()
        .is_some_and(|first| first == user::limits::ARGUMENT)
    {
        rdmastress_user::limits::answer(&words.next().unwrap_or_default().to_string_lossy());
        return ExitCode::SUCCESS;
    }
    let (options, action) = cli::parse();
    let status = run(&options, &action).unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        Status::Refused
    });
    ExitCode::from(status as u8)
}

fn run(options: &Options, action: &Action) -> Result<Status> {
    // A run can take hours, so whatever can be wrong with the files is found out first.
    let baseline = options.baseline.as_deref().map(Report::load).transpose()?;
    let machine = Machine::running(&options.debug_file)?;
    let junit = options.junit.as_deref().map(create).transpose()?;

    let mut report = match action {
        Action::Show(path) => Report::load(path)?,
        Action::Run(line) => {
            let seeded = (baseline.as_ref()).map(|baseline| baseline::with_seed(line, baseline));
            let mut report = Device::open()?.run(seeded.as_ref().unwrap_or(line))?;
            user::complete(&mut report)?;
            user::limits::complete(&mut report)?;
            report
        }
        Action::Track(line, workload) => track::run(Device::open()?, line, workload)?,
    };
    let advice = match action {
        Action::Show(_) => source::annotate_saved(&mut report, &machine),
        Action::Run(_) | Action::Track(..) => {
            let mut advice = source::annotate(&mut report, &machine);
            advice.extend(device::advice(&report));
            advice.extend(cli::advice(action, &report));
            advice
        }
    };
    if let Some(baseline) = &baseline {
        baseline::compare(&mut report, baseline);
    }

    // A command that was refused has only a reason, and that belongs on standard error.
    let was_refused = !matches!(action, Action::Show(_)) && report.runs.is_empty();
    if was_refused {
        (report.errors.iter()).for_each(|error| complain(&escaped(error.text())));
    }
    if was_refused || options.json {
        advice.iter().for_each(|line| complain(line));
    }
    let printed = if options.json {
        print(&output::json(&report)?)
    } else if was_refused {
        Ok(())
    } else {
        let layout = Layout::of_stdout(options.verbose);
        print(&output::text(&report, &advice, layout))
    };
    if let Some(mut file) = junit {
        let xml = output::junit(&report)?;
        file.write_all(xml.as_bytes())
            .context("cannot write the JUnit file")?;
    }
    printed?;
    Ok(Status::of(&report))
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    let written = stdout.write_all(text.as_bytes());
    match written.and_then(|()| stdout.flush()) {
        // A reader such as `head` has seen enough, and the exit status is still the verdict.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}

/// Writes `message` to standard error. There is nowhere to report that this has failed.
fn complain(message: &str) {
    let lines: Vec<_> = message.lines().map(escaped).collect();
    let _ = writeln!(io::stderr(), "rdmastress: {}", lines.join("\n  "));
}
