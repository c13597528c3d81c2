// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdmastress`: loading the module, and one write with its report.

use crate::{
    progress,
    report::{Report, Run, Verdict},
};
use anyhow::{anyhow, bail, Context, Result};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    flag,
};
use std::{
    ffi::c_int,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    mem,
    os::unix::fs::{FileExt, FileTypeExt},
    path::Path,
    process::{Command, Stdio},
    sync::{
        atomic::{AtomicBool, AtomicUsize, Ordering},
        Arc, Mutex, OnceLock,
    },
    thread,
    time::Duration,
};

const NODE: &str = "/dev/rdmastress";
const NEEDS_ROOT: &str = "This needs root, with CAP_SYS_ADMIN: run it with sudo.";
/// Precedes the progress of an active run.
const RUNNING: &str = "still running: ";

/// The open device. What is written through it is reported through it, whoever else has it open.
pub struct Device {
    file: File,
    /// Held while a snapshot is read, since the file has only one.
    reading: Mutex<()>,
}

impl Device {
    /// Opens the device, after loading the module if need be.
    pub fn open() -> Result<Self> {
        match fs::metadata(NODE) {
            Ok(node) if !node.file_type().is_char_device() => bail!(
                "{NODE} is no device\n\
                 A shell makes a plain file there when it writes without the module.\n\
                 Remove it, and the module if that is loaded: rm {NODE}; rmmod rdmastress"
            ),
            _ if !Path::new("/sys/class/misc/rdmastress").exists() => load_module()?,
            _ => (),
        }
        let file = File::options().read(true).write(true).open(NODE);
        let reading = Mutex::default();
        file.map(|file| Self { file, reading }).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => NEEDS_ROOT,
                ErrorKind::NotFound => {
                    "The module is loaded; a container has to be given the node."
                }
                _ => "dmesg may have the reason.",
            };
            anyhow!("cannot open {NODE}: {error}\n{advice}")
        })
    }

    /// Has the module run `line`, and returns its report.
    pub fn run(&self, line: &str) -> Result<Report> {
        let interrupts = Interrupts::catch()?;
        let written = progress::show_during(line, || self.read().ok(), |_| self.write(line));
        drop(interrupts);
        self.result_of(written)
    }

    /// Writes `line`, which blocks until the verdict or a signal.
    pub fn write(&self, line: &str) -> io::Result<()> {
        // There must be just one write: `write_all` would send the line again after `EINTR`.
        (&self.file).write(format!("{line}\n").as_bytes()).map(drop)
    }

    /// Returns the report of a write that has returned `written`.
    pub fn result_of(&self, written: io::Result<()>) -> Result<Report> {
        let report = self.await_report();
        let Err(error) = written else {
            return report;
        };
        // The report has the reason for an error, unless the module had no means to record one.
        // A signal is a normal end for a track, which can pass long after its write has returned.
        let is_explained = |report: &Report| {
            report.final_verdict() != Verdict::Pass
                || error.kind() == ErrorKind::Interrupted && report.runs.iter().any(Run::is_track)
        };
        if report.as_ref().is_ok_and(is_explained) {
            return report;
        }
        Err(error).context("the module did not run the command")
    }

    /// Reads the result. An interrupted write can return while its run is still ending.
    fn await_report(&self) -> Result<Report> {
        let mut has_complained = false;
        loop {
            let text = self.snapshot()?;
            // Progress is in the format of the first active run, which may be another's.
            if !(text.starts_with("KTAP") && text.contains(RUNNING)) {
                let report = parse(&text)?;
                if !report.is_progress() {
                    return Ok(report);
                }
            }
            if !mem::replace(&mut has_complained, true) {
                crate::complain("the run has not ended yet; Ctrl-C ends the wait");
            }
            thread::sleep(Duration::from_millis(250));
        }
    }

    /// Tells whether the progress of an active run begins with `words`, in either format.
    pub fn shows_progress(&self, words: &str) -> Result<bool> {
        Ok(self.snapshot()?.contains(&format!("{RUNNING}{words}")))
    }

    pub fn read(&self) -> Result<Report> {
        parse(&self.snapshot()?)
    }

    fn snapshot(&self) -> Result<String> {
        let _reading = self.reading.lock();
        let mut bytes = Vec::new();
        let mut buffer = vec![0; 1 << 16];
        // A read at offset 0 takes a new snapshot, and the others continue it.
        loop {
            let length = (self.file.read_at(&mut buffer, bytes.len() as u64))
                .with_context(|| format!("cannot read {NODE}"))?;
            if length == 0 {
                break;
            }
            bytes.extend(buffer.iter().take(length));
        }
        String::from_utf8(bytes).context("the module's report is not text")
    }
}

fn parse(text: &str) -> Result<Report> {
    let value = serde_json::from_str(text).context("the module's report is not JSON")?;
    Report::from_value(value).context("cannot use the module's report")
}

/// While this exists, the signals that end a run let the program live to print the partial report.
pub struct Interrupts(&'static Handlers);

#[derive(Default)]
struct Handlers {
    are_fatal: Arc<AtomicBool>,
    /// The last signal that has been caught, or 0.
    signal: Arc<AtomicUsize>,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        static HANDLERS: OnceLock<Handlers> = OnceLock::new();
        let is_first = HANDLERS.get().is_none();
        let caught = Self(HANDLERS.get_or_init(Handlers::default));
        caught.0.are_fatal.store(false, Ordering::Relaxed);
        if is_first {
            interrupts().try_for_each(|number| caught.add(number))?;
        }
        Ok(caught)
    }

    /// Catches one more signal.
    pub fn add(&self, number: c_int) -> Result<()> {
        flag::register_conditional_default(number, Arc::clone(&self.0.are_fatal))?;
        flag::register_usize(number, self.signal(), number as usize)?;
        Ok(())
    }

    /// Returns where the number of the last signal is put.
    pub fn signal(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.0.signal)
    }

    pub fn has_come(&self) -> bool {
        self.0.signal.load(Ordering::Relaxed) != 0
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.0.are_fatal.store(true, Ordering::Relaxed);
    }
}

/// Returns the signals that end a run and leave its report to be printed.
fn interrupts() -> impl Iterator<Item = c_int> {
    let hangup = (!is_under_nohup()).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hangup)
}

/// Tells whether `SIGHUP` is ignored. With a handler it would end the run after all.
fn is_under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}

fn load_module() -> Result<()> {
    // An ordinary user's PATH may lack it, and the answer would then be the wrong one.
    let modprobe = Some("/sbin/modprobe").filter(|path| Path::new(path).exists());
    let output = Command::new(modprobe.unwrap_or("modprobe"))
        .arg("rdmastress")
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context("the module is not loaded, and modprobe cannot be run")?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let advice = if complaint.contains("not found") {
        "Install it for this kernel, with 'make && sudo make install' or rdmastress-dkms."
    } else if complaint.contains("Operation not permitted") {
        NEEDS_ROOT
    } else if complaint.contains("Key was rejected") {
        "Under Secure Boot it has to be signed; see Documentation/installing.rst."
    } else {
        "dmesg may have the reason."
    };
    bail!("cannot load the module\n{}\n{advice}", complaint.trim_end())
}

/// Says what to do about the errors in a report that the module has just made.
pub fn advice(report: &Report) -> Option<String> {
    let mut errnos = report.errors.iter().map(|error| error.errno.as_deref());
    let is_busy = errnos.any(|errno| errno == Some("EBUSY"));
    is_busy.then(|| format!("'cat {NODE}' shows the active run, and 'rdmastress stop' ends it."))
}
