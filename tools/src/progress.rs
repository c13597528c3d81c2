// SPDX-License-Identifier: GPL-2.0

//! The progress bar, which is drawn on standard error if that is a terminal.

use crate::{
    output::escaped,
    report::{Report, Run},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

const INTERVAL: Duration = Duration::from_millis(250);
/// The bar's length, in steps.
const STEPS: u64 = 1000;

/// Calls `work`, which runs `line`, and meanwhile shows the progress that `read` returns.
///
/// `work` stays on the calling thread. If that is the main thread, it is the one that gets signals.
pub fn show_during<T>(
    line: &str,
    read: impl Fn() -> Option<Report> + Send,
    work: impl FnOnce(&ProgressBar) -> T,
) -> T {
    let bar = ProgressBar::new(STEPS).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        return work(&bar);
    }
    // Until the first report has been read, there is nothing to show.
    bar.set_style(ProgressStyle::default_spinner().tick_chars("  "));
    let bar = &bar;
    thread::scope(|scope| {
        // The channel closes when `work` has returned.
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Some(run) = read().and_then(|report| own_run(report, line)) {
                    draw(bar, &run);
                }
            }
        });
        work(bar)
    })
}

/// Picks the run of `line`, since all active runs are reported together.
fn own_run(report: Report, line: &str) -> Option<Run> {
    let running = report.runs.into_iter().filter(Run::is_running);
    let mut run = running.min_by_key(|run| !line.starts_with(run.command_name()))?;
    // A track may go on for days, and its user needs to know when to look.
    let findings = report.findings.iter();
    let count = findings.filter(|finding| finding.run == run.name).count();
    if count > 0 {
        run.name += &format!(" (findings so far: {count})");
    }
    Some(run)
}

fn draw(bar: &ProgressBar, run: &Run) {
    // A bar does not turn back into a spinner between two runs.
    let position = position(run).or((bar.position() > 0).then_some(0));
    let template = match position {
        Some(_) => "[{bar:30}] {percent:>3}% {elapsed:>3} {wide_msg}\n{prefix}",
        None => "{spinner} {elapsed:>3} {wide_msg}\n{prefix}",
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style.progress_chars("=> ").tick_chars("|/-\\ "));
    }
    let detail = run.facts.get("progress").and_then(Value::as_str);
    let (_, columns) = console::Term::stderr().size();
    let detail = escaped(detail.unwrap_or_default());
    bar.set_prefix(console::truncate_str(&detail, columns.into(), "...").into_owned());
    bar.set_message(escaped(&run.name));
    // The module can find that a run needs more rounds, but a bar that goes back looks broken.
    bar.set_position(position.unwrap_or(0).max(bar.position()));
    bar.tick();
}

/// Returns how many of the [`STEPS`] the write has done, if the module says enough to tell.
fn position(run: &Run) -> Option<u64> {
    let number = |key| run.facts.get(key).and_then(Value::as_f64);
    // The bar of a single round would stay empty to the end.
    let total = number("total").filter(|&total| total > 1.0);
    let of_run = (number("done").zip(total)).map(|(done, total)| (done / total).min(1.0));
    let of_write = match number("run_number").zip(number("runs")) {
        Some((run_number, runs)) if runs > 1.0 => (run_number - 1.0 + of_run.unwrap_or(0.0)) / runs,
        _ => of_run?,
    };
    Some((of_write.clamp(0.0, 1.0) * STEPS as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use indicatif::{ProgressDrawTarget, TermLike};
    use serde_json::json;
    use std::{
        io,
        sync::{Arc, Mutex},
    };

    fn position_of(mut run: Value) -> Option<u64> {
        run["name"] = json!("check flags on rxe0");
        run["verdict"] = json!("inconclusive");
        position(&serde_json::from_value(run).unwrap())
    }

    #[test]
    fn the_bar_covers_the_whole_write() {
        assert_eq!(position_of(json!({"done": 1, "total": 4})), Some(250));
        assert_eq!(position_of(json!({"done": 9, "total": 4})), Some(1000));
        assert_eq!(position_of(json!({"run_number": 2, "runs": 4})), Some(250));
        let both = json!({"done": 1, "total": 2, "run_number": 2, "runs": 4});
        assert_eq!(position_of(both), Some(375));
    }

    /// A terminal of 80 columns that keeps what is written to it.
    #[derive(Debug)]
    struct Screen(Arc<Mutex<String>>);

    impl TermLike for Screen {
        fn width(&self) -> u16 {
            80
        }
        fn write_str(&self, text: &str) -> io::Result<()> {
            self.0.lock().unwrap().push_str(text);
            Ok(())
        }
        fn write_line(&self, text: &str) -> io::Result<()> {
            self.write_str(text)
        }
        fn move_cursor_up(&self, _: usize) -> io::Result<()> {
            Ok(())
        }
        fn move_cursor_down(&self, _: usize) -> io::Result<()> {
            Ok(())
        }
        fn move_cursor_right(&self, _: usize) -> io::Result<()> {
            Ok(())
        }
        fn move_cursor_left(&self, _: usize) -> io::Result<()> {
            Ok(())
        }
        fn clear_line(&self) -> io::Result<()> {
            Ok(())
        }
        fn flush(&self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn the_bar_names_the_run_as_text() {
        let written = Arc::default();
        let target = ProgressDrawTarget::term_like(Box::new(Screen(Arc::clone(&written))));
        let bar = ProgressBar::with_draw_target(Some(STEPS), target);
        let run = json!({"name": "cycle on \x1b{bar}", "verdict": "inconclusive",
            "progress": "round\n2", "done": 1, "total": 2});
        draw(&bar, &serde_json::from_value(run).unwrap());

        let written = written.lock().unwrap();
        for part in [
            "[===============>  ",
            " 50% ",
            "cycle on \\x1b{bar}",
            "round\\x0a2",
        ] {
            assert!(written.contains(part), "{written}");
        }
    }

    #[test]
    fn a_track_is_shown_with_its_findings() {
        let run = |name| json!({"name": name, "verdict": "inconclusive", "running": true});
        let report = json!({"version": 1, "verdict": "fail", "runs": [run("cycle"), run("track")],
            "findings": [{"kind": "memory", "summary": "", "run": "track"}]});
        let name = |line| {
            own_run(Report::from_value(report.clone()).unwrap(), line)
                .unwrap()
                .name
        };
        assert_eq!(name("track dev=a"), "track (findings so far: 1)");
        assert_eq!(name("cycle"), "cycle");
    }

    #[test]
    fn there_is_no_bar_without_a_total() {
        assert_eq!(position_of(json!({"progress": "round 3"})), None);
        assert_eq!(position_of(json!({"done": 3, "total": 0})), None);
        assert_eq!(position_of(json!({"done": 0, "total": 1})), None);
        let alone = json!({"done": 3, "run_number": 1, "runs": 1});
        assert_eq!(position_of(alone), None);
    }
}
