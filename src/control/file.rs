// SPDX-License-Identifier: GPL-2.0

//! One open file.

use super::{blank_report, execute::Write, Control, Sheet};
use crate::{
    command::Input,
    sys::{
        self,
        compat::{self, ECANCELED},
    },
    text::Text,
    CONTROL,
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
struct State {
    input: Input,
    /// The last write, if it failed after work had begun and the report has not been read since.
    failed: Option<(KVVec<u8>, Error)>,
    /// The text that is being read, so that it does not change between two reads.
    reading: Text,
    /// Whether the next read starts again. A write that fails cannot move the file's position.
    rewound: bool,
    /// Writes that have not returned. Their report is not the result yet.
    writing: usize,
}

/// The state of one open file.
#[pin_data]
pub(crate) struct Session {
    control: Arc<Control>,
    sheet: Arc<Sheet>,
    #[pin]
    state: Mutex<State>,
}

impl Session {
    fn write(&self, bytes: KVVec<u8>) -> Result {
        let script = {
            let mut state = self.state.lock();
            state.rewound = true;
            // Buffered writers send the same bytes again after an error, when they are closed if not
            // before, and most programs retry on EINTR for ever.
            match state.failed.as_ref().filter(|(failed, _)| *failed == bytes) {
                Some((_, EINTR)) => return Err(ECANCELED),
                Some((_, error)) => return Err(*error),
                None => state.failed = None,
            }
            state.writing += 1;
            state.input.feed(&bytes)
        };
        let runs = self.sheet.lock().runs.len();
        let result = Write::execute(&self.control, &self.sheet, script);
        let mut state = self.state.lock();
        state.writing -= 1;
        state.rewound = true;
        if let Err(error) = result {
            // The writer will not finish the line, and half a command must not run at the close.
            state.input.finish();
            let ran = error == EINTR || self.sheet.lock().runs.len() > runs;
            state.failed = ran.then_some((bytes, error));
        }
        result
    }

    fn view(&self, state: &State) -> Result<Text> {
        let report = self.sheet.lock();
        if state.writing == 0 && !(report.runs.is_empty() && report.errors.is_empty()) {
            return Text::of(&*report);
        }
        drop(report);
        self.control.view(state.writing > 0)
    }
}

#[vtable]
impl MiscDevice for Session {
    type Ptr = Pin<KBox<Self>>;

    fn open(file: &File, _: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        compat::pin_module_for(file)?;
        if !sys::is_admin() {
            return Err(EPERM);
        }
        let control = CONTROL.lock().clone().ok_or(ENODEV)?;
        let sheet = Arc::pin_init(new_mutex!(blank_report()?), GFP_KERNEL)?;
        let session = pin_init!(Self {
            control,
            sheet,
            state <- new_mutex!(State::default()),
        });
        KBox::pin_init(session, GFP_KERNEL)
    }

    fn release(session: Self::Ptr, _: &File) {
        let tail = session.state.lock().input.finish();
        // A close cannot fail; the result is in the report and the kernel log.
        let _ = Write::execute(&session.control, &session.sheet, Ok(tail));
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
            (state.reading, state.failed, *position) = (session.view(&state)?, None, 0);
        }
        iov.simple_read_from_buffer(position, state.reading.as_bytes())
    }
}
