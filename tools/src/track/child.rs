// SPDX-License-Identifier: GPL-2.0

//! One repetition of the program.
//!
//! It has a process group of its own, so that ending it also ends what it has started.

use super::{relay::Relay, Workload};
use nix::{
    sys::{
        signal::{killpg, Signal},
        wait::{waitid, Id, WaitPidFlag, WaitStatus},
    },
    unistd::Pid,
};
use std::{
    io,
    os::unix::process::CommandExt,
    process::{self, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

/// How long the program has to end after a signal, before the user is told of the wait.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How much longer it has before it is killed.
const GRACE_TIME: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 10 });

pub struct Child(process::Child);

impl Child {
    /// The time between two checks for its end.
    pub const POLL: Duration = Duration::from_millis(10);

    pub fn spawn(workload: &Workload, relay: &Relay) -> io::Result<Self> {
        // With the caller's input, the first repetition would leave none for the others.
        Command::new(&workload.program)
            .args(&workload.args)
            .stdin(Stdio::null())
            .stdout(relay.input()?)
            .stderr(relay.input()?)
            .process_group(0)
            .spawn()
            .map(Self)
    }

    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }

    /// Tells whether it was stopped for using the terminal, as a prompt for a password does.
    pub fn waits_for_terminal(&self) -> bool {
        let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG;
        matches!(
            waitid(Id::Pid(self.pid()), flags),
            Ok(WaitStatus::Stopped(_, Signal::SIGTTIN | Signal::SIGTTOU))
        )
    }

    /// Sends `signal` to the process group and waits for its end, with `SIGKILL` if need be.
    pub fn end(mut self, signal: Signal, relay: &Relay) {
        self.send(signal);
        if self.has_ended_within(QUIET_TIME) {
            return;
        }
        // A shell's background jobs ignore `SIGINT`, and outlive it.
        if self.has_exited() {
            self.send(Signal::SIGTERM);
        } else {
            let seconds = GRACE_TIME.as_secs();
            relay.complain(&format!(
                "the program has {seconds} s to end after {signal}"
            ));
        }
        if self.has_ended_within(GRACE_TIME) {
            return;
        }
        self.send(Signal::SIGKILL);
        // A process that hangs in a driver must not hold the report back.
        if !self.has_ended_within(GRACE_TIME) {
            let group = self.pid();
            relay.complain(&format!("process group {group} has outlived SIGKILL"));
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    fn send(&self, signal: Signal) {
        // A stopped process acts on no signal. An error means that the group has ended.
        let _ = killpg(self.pid(), signal).and_then(|()| killpg(self.pid(), Signal::SIGCONT));
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.try_wait(), Ok(None))
    }

    /// Waits until the process group is empty, and tells whether it was within `limit`.
    fn has_ended_within(&mut self, limit: Duration) -> bool {
        let start = Instant::now();
        while !self.has_exited() || killpg(self.pid(), None).is_ok() {
            if start.elapsed() >= limit {
                return false;
            }
            thread::sleep(Self::POLL);
        }
        true
    }
}
