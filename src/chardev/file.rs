// SPDX-License-Identifier: GPL-2.0

//! One open file.

use super::{
    execute::Write,
    writer::{Execution, POLL_MS},
    Control, SharedReport,
};
use crate::{
    parse::Input,
    sys::{
        self,
        compat::{self, ECANCELED},
    },
    util::text::Text,
    CONTROL,
};
use core::sync::atomic::Ordering::Acquire;
use kernel::{
    fs::{File, Kiocb},
    iov::{IovIterDest, IovIterSource},
    miscdevice::{MiscDevice, MiscDeviceRegistration},
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

#[derive(Default)]
struct State {
    input: Input,
    /// The last write, if it failed in a way that [`State::repeated_error`] has to know of, and the
    /// report has not been read since.
    failed: Option<(KVVec<u8>, Error)>,
    /// The text that is being read, so that it does not change between two reads.
    reading: Text,
    /// Whether the next read starts again. A write that fails cannot move the file's position.
    rewound: bool,
    /// Writes that have left the kernel for a signal, and will be restarted.
    restarting: KVec<Started>,
}

impl State {
    /// Returns the error for a write of `bytes` that only follows up one that failed.
    fn repeated_error(&self, bytes: &[u8]) -> Option<Error> {
        let (failed, error) = self.failed.as_ref()?;
        // Buffered writers send the same bytes again after an error, when they are closed if not
        // before. Others go on with the second half of a line whose first half was discarded.
        let follows = **failed == *bytes || Input::is_cut(failed);
        // Most programs retry on EINTR for ever.
        follows.then_some(if *error == EINTR { ECANCELED } else { *error })
    }

    /// Takes the write that the caller is restarting, if it is.
    fn take_restarted(&mut self, bytes: &[u8]) -> Option<Started> {
        let is_same = |write: &Started| write.execution.is_of_caller() && *write.bytes == *bytes;
        let index = self.restarting.iter().position(is_same)?;
        self.restarting.remove(index).ok()
    }
}

/// A write whose result has not been returned.
struct Started {
    bytes: KVVec<u8>,
    runs_before: usize,
    execution: Execution,
}

/// The state of one open file.
#[pin_data]
pub(crate) struct OpenFile {
    control: Arc<Control>,
    sheet: Arc<SharedReport>,
    #[pin]
    state: Mutex<State>,
}

impl OpenFile {
    fn write(&self, bytes: KVVec<u8>) -> Result {
        let mut state = self.state.lock();
        state.rewound = true;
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

        let runs_before = self.runs();
        match Write::start(&self.control, &self.sheet, script) {
            Ok(Some(execution)) => self.wait(Started {
                bytes,
                runs_before,
                execution,
            }),
            result => self.finish(bytes, runs_before, result.map(drop)),
        }
    }

    fn wait(&self, write: Started) -> Result {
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
        state.rewound = true;
        if let Err(error) = result {
            // The writer will not finish the line, and half a command must not run at the close.
            state.input.finish();
            let ran = error == EINTR || self.runs() > runs_before;
            state.failed = (ran || Input::is_cut(&bytes)).then_some((bytes, error));
        }
        result
    }

    fn runs(&self) -> usize {
        self.sheet.report.lock().runs.len()
    }

    fn view(&self) -> Result<Text> {
        let writing = self.sheet.writes.load(Acquire) > 0;
        let report = self.sheet.report.lock();
        if writing || report.runs.is_empty() && report.errors.is_empty() {
            drop(report);
            return self.control.view(writing);
        }
        let text = Text::of(&*report);
        drop(report);
        self.control.mark_read(&self.sheet);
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
        let sheet = SharedReport::new()?;
        let session = pin_init!(Self {
            control,
            sheet,
            state <- new_mutex!(State::default()),
        });
        KBox::pin_init(session, GFP_KERNEL)
    }

    fn release(session: Self::Ptr, _: &File) {
        let mut state = core::mem::take(&mut *session.state.lock());
        // A writer that never came back for its result did not finish its line either.
        if !state.restarting.is_empty() {
            return;
        }
        let tail = Ok(state.input.finish());
        // A close cannot fail; the result is in the report and the kernel log.
        if let Ok(Some(execution)) = Write::start(&session.control, &session.sheet, tail) {
            execution.wait_in_close();
        }
    }

    fn write_iter(kiocb: Kiocb<'_, Self::Ptr>, iov: &mut IovIterSource<'_>) -> Result<usize> {
        // One byte more than the limit is enough to refuse the write.
        let length = iov.len().min(Input::MAX + 1);
        let mut bytes = KVVec::from_elem(0, length, GFP_KERNEL)?;
        if iov.copy_from_iter(&mut bytes) != length {
            return Err(EFAULT);
        }
        kiocb.file().write(bytes).map(|()| length)
    }

    fn read_iter(mut kiocb: Kiocb<'_, Self::Ptr>, iov: &mut IovIterDest<'_>) -> Result<usize> {
        let session = kiocb.file();
        let mut state = session.state.lock();
        let position = kiocb.ki_pos_mut();
        if core::mem::take(&mut state.rewound) || *position == 0 {
            (state.reading, state.failed, *position) = (session.view()?, None, 0);
        }
        iov.simple_read_from_buffer(position, state.reading.as_bytes())
    }
}
