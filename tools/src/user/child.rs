// SPDX-License-Identifier: GPL-2.0

//! The process that runs the cases. Nothing here waits for it without a limit, since a driver can
//! hold it for ever.

use nix::sys::signal::Signal;
use rdmastress_user::protocol::{Assignment, Event};
use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

/// Makes this program that process, if it is its first argument.
pub const ARGUMENT: &str = "--run-user-cases";

/// What a wait for the process has brought.
pub enum News {
    Event(Event),
    /// It has ended, in this way.
    Ended(String),
    Nothing,
}

pub struct Child {
    process: process::Child,
    events: Receiver<Event>,
}

impl Child {
    /// The longest that [`Self::wait`] takes.
    pub const POLL: Duration = Duration::from_millis(20);

    pub fn of_program() -> io::Result<Self> {
        Self::spawn(Command::new(env::current_exe()?).arg(ARGUMENT))
    }

    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // If it hung with one of the caller's pipes, the caller's reader would hang too.
        let command = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut process = command.process_group(0).spawn()?;
        let output = process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, events) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // A provider may print lines of its own.
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            let mut events = lines.filter_map(|line| serde_json::from_slice(&line).ok());
            events.try_for_each(|event| sender.send(event))
        })?;
        Ok(Self { process, events })
    }

    /// Starts a case. If the process has ended, the next wait says so.
    pub fn assign(&mut self, assignment: &Assignment) -> io::Result<()> {
        let line = serde_json::to_string(assignment)? + "\n";
        if let Some(input) = &mut self.process.stdin {
            let _ = input.write_all(line.as_bytes());
        }
        Ok(())
    }

    /// Has the process end, once it has done what it was assigned.
    pub fn dismiss(&mut self) {
        self.process.stdin = None;
    }

    pub fn wait(&mut self) -> io::Result<News> {
        match self.events.recv_timeout(Self::POLL) {
            Ok(event) => return Ok(News::Event(event)),
            Err(RecvTimeoutError::Timeout) => return Ok(News::Nothing),
            // Its files are closed one by one, and the driver's may still be to come.
            Err(RecvTimeoutError::Disconnected) => thread::sleep(Self::POLL),
        }
        Ok(self.process.try_wait()?.map_or(News::Nothing, |status| {
            News::Ended(
                match (status.code(), status.signal().map(Signal::try_from)) {
                    (Some(code), _) => format!("exit status {code}"),
                    (_, Some(Ok(signal))) => signal.to_string(),
                    _ => status.to_string(),
                },
            )
        }))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.process.id())).unwrap_or_default()
    }

    /// Tells whether a signal or a debugger has stopped it, which is no driver's doing.
    pub fn is_stopped(&self) -> bool {
        let status = self.read("status");
        let state = status.lines().find_map(|line| line.strip_prefix("State:"));
        state.is_some_and(|state| state.trim_start().starts_with(['T', 't']))
    }

    /// Returns its stack in the kernel, innermost frame first.
    pub fn stack(&self) -> Vec<String> {
        let stack = self.read("stack");
        let frames = stack.lines().filter_map(|line| line.split_once("] "));
        frames.map(|(_, frame)| frame.to_owned()).collect()
    }

    /// Kills it, and returns its PID if it is still there two seconds later.
    pub fn kill(&mut self) -> Option<u32> {
        let _ = self.process.kill();
        let has_ended = (0..100).any(|_| {
            let has_ended = !matches!(self.process.try_wait(), Ok(None));
            thread::sleep(Self::POLL * u32::from(!has_ended));
            has_ended
        });
        (!has_ended).then(|| self.process.id())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
