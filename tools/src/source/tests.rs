// SPDX-License-Identifier: GPL-2.0

//! Resolves frames in a small module and a small vmlinux, which GCC builds from `tests/driver`.

use super::*;
use serde_json::json;
use std::{fs, path::PathBuf, process::Command};
use tempfile::TempDir;

const RELEASE: &str = "7.3.0-test";
const ID: [u8; 4] = [0xab, 0xcd, 0xef, 0x01];
const BY_ID: &str = "usr/lib/debug/.build-id/ab/cdef01.debug";
const INSTALLED: &str = "lib/modules/7.3.0-test/kernel/drivers/my-hca.ko";

/// The root of a machine on which `my_hca` is loaded. The module is in it as `built.ko`.
struct Root(TempDir);

impl Root {
    fn new() -> Self {
        let root = Self(TempDir::new().unwrap());
        let header = [4u32, 4, 3].map(u32::to_ne_bytes).concat();
        let note = [&header[..], b"GNU\0", &ID].concat();
        root.write("sys/module/my_hca/notes/.note.gnu.build-id", &note);
        root.write("proc/sys/kernel/osrelease", format!("{RELEASE}\n"));
        root.write("etc/os-release", "NAME=\"Not Ubuntu\"\nID=debian\n");
        // The kernel has other notes before its build ID.
        let other = [&header[..], b"Xen\0", &[0; 4]].concat();
        root.write("sys/kernel/notes", [other, note].concat());
        root.install("kernel/drivers/my-hca.ko");
        root.shell(
            "gcc -g -O2 -fno-toplevel-reorder -fno-optimize-sibling-calls -fno-pie \
                 -I$TREE/include -c $TREE/drivers/qp.c $TREE/drivers/../drivers/cq.c
             ld -r --build-id=0xabcdef01 -o built.ko qp.o cq.o",
        );
        root
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn install(&self, file: &str) {
        let list = format!("kernel/not-my-hca.ko: {file}\n{file}: kernel/core.ko\n");
        self.write(&format!("lib/modules/{RELEASE}/modules.dep"), list);
    }

    fn shell(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .env("TREE", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver"))
            .current_dir(self.0.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Returns the frame in which the call of `callee` returns, as the kernel would print it.
    fn frame(&self, callee: &str) -> String {
        let listing = self.shell("objdump -dr --no-show-raw-insn built.ko");
        let hex = |text: &str| u64::from_str_radix(text.trim(), 16).unwrap();
        let (before, after) = listing.split_once(&format!("\t{callee}-0x4")).unwrap();
        let start = before.lines().rfind(|line| line.ends_with(">:")).unwrap();
        let (start, name) = start.trim_end_matches(">:").split_once(" <").unwrap();
        let operand = before.lines().last().unwrap().split(':').next().unwrap();
        let next = after.lines().find(|line| line.ends_with(">:")).unwrap();
        let next = next.split(' ').next().unwrap();
        let (offset, length) = (hex(operand) + 4 - hex(start), hex(next) - hex(start));
        format!("{name}+{offset:#x}/{length:#x} [my_hca]")
    }

    fn machine(&self) -> Machine {
        Machine::at(self.0.path(), &[])
    }

    /// Returns the source line of one frame, and the advice.
    fn resolve(&self, frame: &str) -> (Option<String>, String) {
        let mut report = report(json!({"stack": [frame]}));
        let advice = annotate(&mut report, &self.machine());
        let source = report.findings[0].source.first().cloned().flatten();
        (source, advice.concat())
    }

    fn assert_resolves(&self, callee: &str, file: &str) {
        let expected = (Some(place(file, callee)), String::new());
        assert_eq!(self.resolve(&self.frame(callee)), expected);
    }
}

fn with_debug_file() -> Root {
    let root = Root::new();
    root.write(BY_ID, "");
    root.shell(&format!("objcopy --only-keep-debug built.ko {BY_ID}"));
    root
}

fn report(mut finding: Value) -> Report {
    finding["kind"] = json!("memory");
    finding["summary"] = json!("");
    let report = json!({"version": 1, "verdict": "fail", "kernel": RELEASE,
        "findings": [finding], "runs": []});
    Report::from_value(report).unwrap()
}

/// Returns `file:line` for the statement in `file` that calls `callee`.
fn place(file: &str, callee: &str) -> String {
    let path = format!("{}/tests/driver/{file}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(path).unwrap();
    let call = format!("\t{callee}();");
    let index = text.lines().position(|line| line == call).unwrap();
    format!("{file}:{}", index + 1)
}

#[test]
fn a_return_address_gives_the_line_of_its_call() {
    let root = with_debug_file();
    root.assert_resolves("first_call", "drivers/qp.c");
    root.assert_resolves("second_call", "drivers/qp.c");
}

#[test]
fn the_address_of_an_oops_or_an_interrupt_is_taken_as_it_is() {
    let root = with_debug_file();
    let frame = root.frame("first_call");
    let next_line = Some(place("drivers/qp.c", "second_call"));

    let mut oops = report(json!({"stack": [frame], "oops": true}));
    annotate(&mut oops, &root.machine());
    assert_eq!(oops.findings[0].source, [next_line.clone()]);

    let entry = "asm_sysvec_apic_timer_interrupt+0x1a/0x20";
    let mut interrupt = report(json!({"stack": [entry, frame, frame]}));
    annotate(&mut interrupt, &root.machine());
    let own_line = Some(place("drivers/qp.c", "first_call"));
    assert_eq!(interrupt.findings[0].source, [None, next_line, own_line]);
}

#[test]
fn sections_that_all_start_at_zero_are_told_apart() {
    with_debug_file().assert_resolves("early_call", "drivers/qp.c");
}

#[test]
fn inlined_calls_are_listed_without_the_kernels_helpers() {
    let root = with_debug_file();
    let mut report = report(json!({"stack": ["(unknown)", root.frame("slab_alloc")]}));
    annotate(&mut report, &root.machine());
    let finding = &report.findings[0];
    assert_eq!(
        finding.source,
        [None, Some(place("drivers/qp.c", "kzalloc"))]
    );
    let call = Inlined {
        frame: 1,
        function: "init_counters".into(),
        called_at: place("drivers/qp.c", "init_counters"),
    };
    assert_eq!(finding.inlined, [call]);
}

#[test]
fn static_functions_of_one_name_are_told_apart_by_length_or_not_at_all() {
    let root = with_debug_file();
    root.assert_resolves("qp_cleanup_call", "drivers/qp.c");
    root.assert_resolves("cq_cleanup_call", "drivers/cq.c");
    assert_eq!(root.frame("qp_twin_call"), root.frame("cq_twin_call"));
    assert_eq!(root.resolve(&root.frame("qp_twin_call")).0, None);
}

#[test]
fn a_function_of_another_length_has_no_line() {
    let root = with_debug_file();
    let frame = root.frame("first_call").replace(" [", "0 [");
    assert_eq!(root.resolve(&frame).0, None);
}

#[test]
fn each_usual_place_is_searched() {
    let root = Root::new();
    for path in [
        INSTALLED.to_owned(),
        format!("usr/lib/debug/{INSTALLED}"),
        format!("usr/lib/debug/{INSTALLED}.debug"),
        format!("lib/modules/{RELEASE}/build/drivers/my-hca.ko"),
    ] {
        root.shell(&format!("install -D built.ko {path}"));
        root.assert_resolves("first_call", "drivers/qp.c");
        fs::remove_file(root.path(&path)).unwrap();
    }

    let mut report = report(json!({"stack": [root.frame("first_call")]}));
    let named = Machine::at(root.0.path(), &[root.path("built.ko")]);
    annotate(&mut report, &named);
    assert_eq!(report.findings[0].source.len(), 1);
}

#[test]
fn compressed_modules_and_sections_are_read() {
    let root = Root::new();
    root.write(INSTALLED, "");
    for (program, suffix) in [("xz", "xz"), ("zstd", "zst"), ("gzip", "gz")] {
        root.install(&format!("kernel/drivers/my-hca.ko.{suffix}"));
        root.shell(&format!("{program} <built.ko >{INSTALLED}.{suffix}"));
        root.assert_resolves("first_call", "drivers/qp.c");
    }
    root.install("kernel/drivers/my-hca.ko");
    for method in ["zlib", "zstd"] {
        let option = format!("--compress-debug-sections={method}");
        root.shell(&format!("objcopy {option} built.ko {INSTALLED}"));
        root.assert_resolves("first_call", "drivers/qp.c");
    }
}

#[test]
fn vmlinux_is_read() {
    let root = Root::new();
    root.shell(&format!(
        "mkdir -p usr/lib/debug/boot
         ld --build-id=0xabcdef01 --emit-relocs --unresolved-symbols=ignore-all -e create_qp \
             -o usr/lib/debug/boot/vmlinux-{RELEASE} qp.o cq.o"
    ));
    let frame = root.frame("first_call").replace(" [my_hca]", "");
    let line = place("drivers/qp.c", "first_call");
    assert_eq!(root.resolve(&frame), (Some(line), String::new()));
}

#[test]
fn a_stripped_module_or_another_build_gets_advice_and_no_line() {
    let root = Root::new();
    root.write(INSTALLED, "");
    for command in [
        format!("strip --strip-debug -o {INSTALLED} built.ko"),
        format!("ld -r --build-id=0xabcdef02 -o {INSTALLED} qp.o cq.o"),
    ] {
        root.shell(&command);
        let (source, advice) = root.resolve(&root.frame("first_call"));
        assert_eq!(source, None);
        assert!(advice.contains("in my_hca, install linux-image-7.3.0-test-dbg,"));
        assert!(advice.contains("CONFIG_DEBUG_INFO"));
    }
}

#[test]
fn a_damaged_file_is_named_unless_another_will_do() {
    let root = Root::new();
    root.write(BY_ID, "no ELF file");
    let (source, advice) = root.resolve(&root.frame("first_call"));
    assert_eq!(source, None);
    assert!(advice.contains(BY_ID), "{advice}");

    root.shell(&format!("install -D built.ko {INSTALLED}"));
    root.assert_resolves("first_call", "drivers/qp.c");
}

#[test]
fn a_saved_report_gets_lines_only_from_its_own_kernel() {
    let root = with_debug_file();
    let mut saved = report(json!({"stack": [root.frame("first_call")]}));
    saved.facts["kernel"] = json!("7.3.1");
    annotate_saved(&mut saved, &root.machine());
    assert!(saved.findings[0].source.is_empty());

    saved.facts["kernel"] = json!(RELEASE);
    let advice = annotate_saved(&mut saved, &root.machine());
    assert_eq!(saved.findings[0].source.len(), 1);
    assert!(advice.concat().contains("loaded now"));

    saved.findings[0].source = vec![Some("then.c:1".into())];
    annotate_saved(&mut saved, &root.machine());
    assert_eq!(saved.findings[0].source, [Some("then.c:1".into())]);
}

#[test]
fn a_frame_cannot_name_a_path() {
    assert_eq!(Frame::parse("f+0x1/0x2 [../../etc]"), None);
    assert_eq!(Frame::parse("f.isra.0+0x1/0x2").unwrap().function(), "f");
}
