// SPDX-License-Identifier: GPL-2.0

//! Stresses RDMA drivers through the kernel verbs, and says what they leak or lose.
//!
//! The modules are layers. Each imports only those that are declared before it, which
//! `scripts/check-layers` verifies. `Documentation/architecture.rst` describes how they work
//! together.

mod util;

mod sys;

mod report;

mod parse;

mod ib;

mod trace;

mod drivers;

mod ledger;

mod run;

mod cmd;

mod chardev;

use chardev::{file::OpenFile, Control};
use kernel::{
    miscdevice::{MiscDeviceOptions, MiscDeviceRegistration},
    prelude::*,
    sync::Arc,
};

module! {
    type: RdmaStress,
    name: "rdmastress",
    description: "Stress test and leak detector for RDMA drivers",
    license: "GPL",
    params: {
        trust_core: u8 {
            default: 0,
            description: "1: do not verify that the RDMA core matches the headers",
        },
    },
}

kernel::sync::global_lock! {
    // SAFETY: Initialised first thing in `init`.
    unsafe(uninit) static CONTROL: Mutex<Option<Arc<Control>>> = None;
}

/// Keeps [`CONTROL`] filled, where `open` can find it.
struct Published;

impl Drop for Published {
    fn drop(&mut self) {
        *CONTROL.lock() = None;
    }
}

/// Open files and running threads pin the module, so nothing is active when this is dropped.
struct RdmaStress {
    _device: Pin<KBox<MiscDeviceRegistration<OpenFile>>>,
    _control: Published,
}

impl kernel::Module for RdmaStress {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: A module is initialised once.
        unsafe { CONTROL.init() };
        if !sys::compat::is_set(module_parameters::trust_core.value()) {
            ib::abi::check().map_err(|refusal| {
                sys::log!(pr_err, "{refusal}");
                refusal.errno
            })?;
        }
        let client = ib::Client::register(|id| &drivers::Driver::with_id(id).properties)?;
        *CONTROL.lock() = Some(Control::new(client)?);
        let control = Published;

        let options = MiscDeviceOptions {
            name: c"rdmastress",
        };
        Ok(Self {
            _device: KBox::pin_init(MiscDeviceRegistration::register(options), GFP_KERNEL)?,
            _control: control,
        })
    }
}
