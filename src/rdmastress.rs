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

use kernel::prelude::*;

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

/// Open files and running threads pin the module, so nothing is active when this is dropped.
struct RdmaStress {
    _chardev: chardev::Registration,
}

impl kernel::Module for RdmaStress {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: `init` is called once, and nothing has used the lock yet.
        unsafe { chardev::CONTROL.init() };
        if !sys::compat::is_set(module_parameters::trust_core.value()) {
            ib::abi::check().map_err(|error| {
                sys::log!(pr_err, "{error}");
                error.errno
            })?;
        }
        let client = ib::Client::register(|id| &drivers::Driver::with_id(id).properties)?;
        Ok(Self {
            _chardev: chardev::Registration::new(client)?,
        })
    }
}
