// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdmastress`: takes commands by `write`, and returns reports by `read`.
//!
//! The order of the locks is given in [`crate::run`].

mod control;
mod execute;
mod file;
mod shared_report;
mod writer;

use crate::ib::Client;
use control::Control;
use file::OpenFile;
use kernel::{
    miscdevice::{MiscDeviceOptions, MiscDeviceRegistration},
    prelude::*,
    sync::Arc,
};

kernel::sync::global_lock! {
    /// Where `open` finds the shared state, since a misc device has no private data.
    // SAFETY: The module's `init` initialises it before it does anything else.
    pub(crate) unsafe(uninit) static CONTROL: Mutex<Option<Arc<Control>>> = None;
}

/// Empties [`CONTROL`] when it is dropped.
struct ControlGuard;

impl Drop for ControlGuard {
    fn drop(&mut self) {
        *CONTROL.lock() = None;
    }
}

/// The device node, which exists until this is dropped.
pub(crate) struct Registration {
    // Dropped first, so that no `open` comes after `CONTROL` has been emptied.
    _device: Pin<KBox<MiscDeviceRegistration<OpenFile>>>,
    _control: ControlGuard,
}

impl Registration {
    /// Creates the device node, for the RDMA devices that `client` sees.
    pub(crate) fn new(client: Client) -> Result<Self> {
        *CONTROL.lock() = Some(Control::new(client)?);
        let control = ControlGuard;

        let options = MiscDeviceOptions {
            name: c"rdmastress",
        };
        Ok(Self {
            _device: KBox::pin_init(MiscDeviceRegistration::register(options), GFP_KERNEL)?,
            _control: control,
        })
    }
}
