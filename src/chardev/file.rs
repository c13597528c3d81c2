// SPDX-License-Identifier: GPL-2.0

//! One open file.

use super::{
    control::Control,
    execute::ScriptRunner,
    shared_report::SharedReport,
    writer::{Execution, POLL_MS},
    CONTROL,
};
use crate::{
    parse::Input,
    sys::{
        self,
        compat::{self, ECANCELED},
    },
    util::text::Text,
};
use kernel::{
    fs::{File, Kiocb},
    iov::{IovIterDest, IovIterSource},
    miscdevice::{MiscDevice, MiscDeviceRegistration},
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

#[derive(Default)]
struct FileState {
    input: Input,
    /// The last write, if it failed in a way that [`FileState::repeated_error`] has to know of,
    /// and the report has not been read since.
    failed: Option<(KVVec<u8>, Error)>,
    /// The text that is being read, so that it does not change between two reads.
    read_text: Text,
    /// Whether the next read starts from the beginning. A write that fails cannot move the
    /// file's position.
    must_rewind: bool,
    /// Writes that have left the kernel for a signal, and will be restarted.
    restarting: KVec<PendingWrite>,
}

impl FileState {
    /// Returns the error for a write of `bytes` that only repeats or continues one that failed.
    fn repeated_error(&self, bytes: &[u8]) -> Option<Error> {
        let (failed, error) = self.failed.as_ref()?;
        // Buffered writers send the same bytes again after an error, when they are closed if not
        // before. Others go on with the second half of a line whose first half was discarded.
        let is_follow_up = **failed == *bytes || Input::is_cut(failed);
        // Most programs retry on EINTR for ever.
        is_follow_up.then_some(if *error == EINTR { ECANCELED } else { *error })
    }

    /// Takes the write that the caller is restarting, if it is.
    fn take_restarted(&mut self, bytes: &[u8]) -> Option<PendingWrite> {
        let is_same =
            |write: &PendingWrite| write.execution.is_of_caller() && *write.bytes == *bytes;
        let index = self.restarting.iter().position(is_same)?;
        self.restarting.remove(index).ok()
    }
}

/// A write whose result has not been returned.
struct PendingWrite {
    bytes: KVVec<u8>,
    /// How many runs the report had when the write began.
    runs_before: usize,
    execution: Execution,
}

/// The state of one open file.
#[pin_data]
pub(super) struct OpenFile {
    control: Arc<Control>,
    report: Arc<SharedReport>,
    #[pin]
    state: Mutex<FileState>,
}

impl OpenFile {
    fn write(&self, bytes: KVVec<u8>) -> Result {
        let mut state = self.state.lock();
        state.must_rewind = true;
        if let Some(write) = state.take_restarted(&bytes) {
            drop(state);
            return self.wait(write);
        }
        if let Some(error) = state.repeated_error(&bytes) {
            return Err(error);
        }
        state.failed = None;
        let script = state.input.feed(&bytes);
        drop(state);

        let runs_before = self.run_count();
        match ScriptRunner::start(&self.control, &self.report, script) {
            Ok(Some(execution)) => self.wait(PendingWrite {
                bytes,
                runs_before,
                execution,
            }),
            result => self.finish(bytes, runs_before, result.map(drop)),
        }
    }

    /// Waits for the result of `write`, or has the kernel restart the system call after a signal.
    fn wait(&self, write: PendingWrite) -> Result {
        loop {
            if let Some(result) = write.execution.wait() {
                return self.finish(write.bytes, write.runs_before, result);
            }
            let mut state = self.state.lock();
            if state.restarting.reserve(1, GFP_KERNEL).is_ok() {
                state.restarting.push(write, GFP_KERNEL)?;
                return Err(ERESTARTNOINTR);
            }
            // Without an entry the restart would run the commands again, so the signal must wait.
            drop(state);
            sys::sleep_freezable(POLL_MS);
        }
    }

    /// Ends the write of `bytes`, and returns its `result`.
    fn finish(&self, bytes: KVVec<u8>, runs_before: usize, result: Result) -> Result {
        let mut state = self.state.lock();
        state.must_rewind = true;
        if let Err(error) = result {
            // The writer will not finish the line, and half a command must not run at the close.
            state.input.finish();
            // A write that was rejected before anything ran may simply be tried again.
            let has_run = error == EINTR || self.run_count() > runs_before;
            state.failed = (has_run || Input::is_cut(&bytes)).then_some((bytes, error));
        }
        result
    }

    fn run_count(&self) -> usize {
        self.report.lock().runs.len()
    }

    /// Returns this file's report if it has a finished one, or else the text that all files share.
    fn render(&self) -> Result<Text> {
        let is_writing = self.report.is_being_written();
        let report = self.report.lock();
        if is_writing || report.runs.is_empty() && report.errors.is_empty() {
            drop(report);
            return self.control.render(is_writing);
        }
        let text = Text::of(&*report);
        drop(report);
        self.control.mark_read(&self.report);
        text
    }
}

#[vtable]
impl MiscDevice for OpenFile {
    type Ptr = Pin<KBox<Self>>;

    fn open(file: &File, _: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        compat::pin_module_for(file)?;
        if !sys::is_admin() {
            return Err(EPERM);
        }
        let control = CONTROL.lock().clone().ok_or(ENODEV)?;
        let report = SharedReport::new()?;
        let open_file = pin_init!(Self {
            control,
            report,
            state <- new_mutex!(FileState::default()),
        });
        KBox::pin_init(open_file, GFP_KERNEL)
    }

    fn release(open_file: Self::Ptr, _: &File) {
        let mut state = core::mem::take(&mut *open_file.state.lock());
        // A writer that never came back for its result did not finish its line either.
        if !state.restarting.is_empty() {
            return;
        }
        // The last line needs no newline, so it runs now.
        let last_line = Ok(state.input.finish());
        // A close cannot fail; the result is in the report and the kernel log.
        if let Ok(Some(execution)) =
            ScriptRunner::start(&open_file.control, &open_file.report, last_line)
        {
            execution.wait_in_close();
        }
    }

    fn write_iter(kiocb: Kiocb<'_, Self::Ptr>, iov: &mut IovIterSource<'_>) -> Result<usize> {
        // One byte more than the limit is enough to reject the write.
        let length = iov.len().min(Input::MAX + 1);
        let mut bytes = KVVec::from_elem(0, length, GFP_KERNEL)?;
        if iov.copy_from_iter(&mut bytes) != length {
            return Err(EFAULT);
        }
        kiocb.file().write(bytes).map(|()| length)
    }

    fn read_iter(mut kiocb: Kiocb<'_, Self::Ptr>, iov: &mut IovIterDest<'_>) -> Result<usize> {
        let open_file = kiocb.file();
        let mut state = open_file.state.lock();
        let position = kiocb.ki_pos_mut();
        if core::mem::take(&mut state.must_rewind) || *position == 0 {
            state.read_text = open_file.render()?;
            state.failed = None;
            *position = 0;
        }
        iov.simple_read_from_buffer(position, state.read_text.as_bytes())
    }
}
