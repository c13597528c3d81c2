// SPDX-License-Identifier: GPL-2.0

//! Has a child process answer the questions of `limits` again, and adds its figures to the runs.

use super::child::{Child, News};
use crate::{
    device::Interrupts,
    report::{Finding, Report, Run, Verdict},
};
use anyhow::{bail, Result};
use rdmastress_user::protocol::{warning_count, Answer, Event};
use serde_json::{json, Value};
use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

/// Makes this program that process, if it is its first argument. The second is the question.
pub const ARGUMENT: &str = "--ask-limits";
const QUESTION: &str = "process_question";
/// How the module's note begins that the answer replaces.
const MODULE_NOTE: &str = "these are a kernel consumer's figures";
const MAX_SILENCE: Duration = Duration::from_secs(60);

pub fn complete(report: &mut Report) -> Result<()> {
    let is_limits = |run: &Run| run.command_name() == "limits";
    if !report.runs.iter().any(is_limits) {
        return Ok(());
    }
    let interrupts = Interrupts::catch()?;
    let is_sound = report.errors.is_empty() && report.findings.iter().all(|f| f.kind == "limit");
    for run in report.runs.iter_mut().filter(|run| is_limits(run)) {
        run.notes.retain(|note| !note.starts_with(MODULE_NOTE));
        let outcome = match run.facts.shift_remove(QUESTION) {
            _ if run.verdict == Verdict::Skip => continue,
            None if run.facts.contains_key("count") => Ok(Err("only the kernel counts".into())),
            None => continue,
            Some(_) if !is_sound => Ok(Err(
                "the kernel's search met a fault or was cut short".into()
            )),
            Some(question) => {
                ask(&question, &interrupts).map(|answer| answer.map(|answer| (question, answer)))
            }
        };
        match outcome {
            Ok(Ok((question, answer))) => report.findings.extend(add(run, &question, answer)),
            Ok(Err(why)) => run.notes.push(format!("a process was not asked: {why}")),
            Err(error) => doubt(run, format!("a process got no answer: {error:#}")),
        }
    }
    report.recount();
    Ok(())
}

/// Returns the answer, or why a process cannot be asked.
fn ask(question: &Value, interrupts: &Interrupts) -> Result<Result<Answer, String>> {
    let warnings = warning_count();
    let mut command = Command::new(env::current_exe()?);
    let mut child = Child::spawn(command.arg(ARGUMENT).arg(question.to_string()))?;
    let mut heard = Instant::now();
    loop {
        match child.wait()? {
            _ if interrupts.has_come() => bail!("a signal ended its search"),
            _ if warning_count() != warnings => bail!("the kernel warned during its search"),
            News::Event(Event::Answered(answer)) => return Ok(Ok(answer)),
            News::Event(Event::Skipped(why)) => return Ok(Err(why)),
            News::Event(Event::Inconclusive { reason, .. }) => bail!(reason),
            News::Event(_) => heard = Instant::now(),
            News::Ended(how) => bail!("it ended with {how}"),
            News::Nothing if heard.elapsed() > MAX_SILENCE => bail!("a verb did not return"),
            News::Nothing => (),
        }
    }
}

fn doubt(run: &mut Run, reason: String) {
    if run.verdict == Verdict::Pass {
        run.verdict = Verdict::Inconclusive;
        run.reason = Some(reason);
    } else {
        run.notes.push(reason);
    }
}

fn cell<'a>(row: &'a Value, key: &str) -> &'a Value {
    row.get(key).unwrap_or(&Value::Null)
}

fn rows<'a>(run: &'a Run, table: &str) -> &'a [Value] {
    let rows = run.facts.get(table).and_then(Value::as_array);
    rows.map_or(&[], Vec::as_slice)
}

/// Adds the column `process` to a table of the kernel's.
fn add_column(run: &mut Run, table: &str, value: impl Fn(&Value) -> Option<Value>) {
    let rows = run.facts.get_mut(table).and_then(Value::as_array_mut);
    for row in rows.into_iter().flatten() {
        let value = value(row).unwrap_or_default();
        if let Some(row) = row.as_object_mut() {
            row.insert("process".into(), value);
        }
    }
}

/// Puts `answer` in `run`. Returns a finding for each request that only the kernel gets.
fn add(run: &mut Run, question: &Value, answer: Answer) -> Vec<Finding> {
    add_column(run, "limits", |row| {
        let keys = ["object", "field", "with"];
        let is_same = |own: &&Value| keys.iter().all(|&key| own.get(key) == row.get(key));
        answer.limits.iter().find(is_same)?.get("largest").cloned()
    });
    add_column(run, "sizes", |row| {
        Some((*answer.works.as_ref()?.get(cell(row, "field").as_str()?)?).into())
    });
    if !answer.limits.is_empty() {
        run.facts
            .insert("process_limits".into(), answer.limits.clone().into());
    }
    let (limit, pinned) = answer.locked_memory.unwrap_or_default();
    let locked = format!(
        "the limit is {} KiB, and it has pinned {} KiB",
        limit / 1024,
        pinned / 1024
    );
    let is_locked = |row: &Value| cell(row, "cause") == "locked-memory";
    if answer.limits.iter().any(is_locked) {
        run.notes.push(format!(
            "a process ends at its locked memory (ulimit -l): {locked}"
        ));
    }
    if answer
        .limits
        .iter()
        .any(|row| cell(row, "bound") == "unsteady")
    {
        doubt(run, "the refusals of a process come and go".into());
    }

    let mut findings = Vec::new();
    for refusal in &answer.refusals {
        let sizes = rows(run, "sizes");
        let kernel_gets_it = match cell(question, "is_survey") == true {
            true => rows(run, "limits")
                .iter()
                .any(|row| row.get("object") == refusal.get("object")),
            false => {
                !sizes.is_empty() && sizes.iter().all(|row| row.get("asked") == row.get("works"))
            }
        };
        let mut facts = refusal.as_object().cloned().unwrap_or_default();
        facts.shift_remove("summary");
        facts.insert("consumer".into(), json!("process"));
        let mut summary = cell(refusal, "summary")
            .as_str()
            .unwrap_or_default()
            .to_owned();
        if is_locked(refusal) {
            summary = format!("{summary}; {locked}");
            facts.insert("locked_limit".into(), limit.into());
            facts.insert("pinned_bytes".into(), pinned.into());
        }
        if !kernel_gets_it {
            run.notes.push(summary);
        } else if cell(refusal, "cause") == "unknown" {
            doubt(run, summary);
        } else {
            if let Some(reason) = run.reason.take_if(|_| run.verdict == Verdict::Inconclusive) {
                run.facts.insert("inconclusive".into(), reason.into());
            }
            run.verdict = Verdict::Fail;
            findings.push(Finding {
                kind: "limit".into(),
                summary: format!("the kernel gets it, but {summary}"),
                facts,
                run: run.name.clone(),
                command: run.command.clone(),
                ..Finding::default()
            });
        }
    }
    findings
}
