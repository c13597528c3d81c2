// SPDX-License-Identifier: GPL-2.0

//! Turns the frames of a finding's stack into source lines.
//!
//! A wrong line is worse than none. So a file is used only if it has the build ID of the code that
//! is loaded, and a symbol only if it has the length that the kernel printed.

mod dwarf;
mod frame;
mod machine;
#[cfg(test)]
mod tests;

pub use frame::{owner, Frame};
pub use machine::Machine;

use crate::report::{Finding, Report};
use dwarf::{Call, Query};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// A function that the compiler has folded into a frame.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Inlined {
    /// The index of that frame in the stack.
    pub frame: usize,
    pub function: String,
    /// Where the function was called, as `file:line`.
    pub called_at: String,
}

/// Adds source lines to the findings of a report that `machine` has just made. Returns advice on
/// the lines that are missing.
pub fn annotate(report: &mut Report, machine: &Machine) -> Vec<String> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for query in report.findings.iter().flat_map(queries).flatten() {
        let module = query.frame.module.clone();
        wanted.entry(module).or_default().insert(query);
    }

    let mut resolved = BTreeMap::new();
    let mut lacking = Vec::new();
    let mut advice = Vec::new();
    for (module, queries) in wanted {
        match machine.resolve(module.as_deref(), &queries) {
            Ok(Some(calls)) => resolved.extend(calls),
            Ok(None) => lacking.push(module.unwrap_or_else(|| "vmlinux".into())),
            Err(error) => advice.push(format!("No source lines: {error:#}.")),
        }
    }
    if !lacking.is_empty() {
        advice.push(format!(
            "For source lines in {}, install {}, or build with CONFIG_DEBUG_INFO and use \
             --debug-file.",
            lacking.join(" and "),
            machine.debug_package()
        ));
    }

    for finding in &mut report.findings {
        add_lines(finding, &resolved);
    }
    advice
}

/// Does the same for a saved report, if it has no lines yet and is from the running kernel.
///
/// Such a report has no build IDs, so only the lengths of functions tie it to the loaded code.
pub fn annotate_saved(report: &mut Report, machine: &Machine) -> Vec<String> {
    let has_lines = |report: &Report| {
        let mut findings = report.findings.iter();
        findings.any(|finding| !finding.source.is_empty())
    };
    let kernel = report.facts.get("kernel").and_then(Value::as_str);
    if has_lines(report) || kernel != Some(machine.release()) {
        return Vec::new();
    }
    let mut advice = annotate(report, machine);
    if has_lines(report) {
        advice.push("The source lines are those of the modules that are loaded now.".into());
    }
    advice
}

/// Returns what to look up for each frame.
fn queries(finding: &Finding) -> Vec<Option<Query>> {
    // Most frames are return addresses. An oops, and the frame under an exception's or an
    // interrupt's entry, have the address of the instruction itself.
    let mut is_exact = finding.fact("oops") == Some(&Value::Bool(true));
    let mut queries = Vec::new();
    for text in &finding.stack {
        queries.push(Frame::parse(text).map(|frame| Query { frame, is_exact }));
        is_exact = ENTRY_PREFIXES.iter().any(|prefix| text.starts_with(prefix));
    }
    queries
}

/// How the names of x86's entry points for exceptions and interrupts begin.
const ENTRY_PREFIXES: [&str; 3] = ["asm_exc_", "asm_sysvec_", "asm_common_interrupt"];

fn add_lines(finding: &mut Finding, resolved: &BTreeMap<Query, Vec<Call>>) {
    for (index, query) in queries(finding).iter().enumerate() {
        let calls = query.as_ref().and_then(|query| resolved.get(query));
        let calls = without_helpers(calls.map_or(&[], Vec::as_slice));
        finding.source.push(calls.first().map(Call::place));
        for (callee, caller) in calls.iter().zip(calls.iter().skip(1)) {
            finding.inlined.push(Inlined {
                frame: index,
                function: callee.function.clone(),
                called_at: caller.place(),
            });
        }
    }
    if finding.source.iter().all(Option::is_none) {
        finding.source.clear();
    }
}

/// Drops the innermost calls that lie in the kernel's public headers: the line that matters is
/// the one that calls `kzalloc`, and not the one in `slab.h`.
fn without_helpers(calls: &[Call]) -> &[Call] {
    let is_helper = |call: &Call| {
        let is_arch_header = call.file.starts_with("arch/") && call.file.contains("/include/");
        call.file.starts_with("include/") || is_arch_header
    };
    match calls {
        [first, rest @ ..] if !rest.is_empty() && is_helper(first) => without_helpers(rest),
        _ => calls,
    }
}
