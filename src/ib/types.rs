// SPDX-License-Identifier: GPL-2.0

//! The values that the verbs take and return. Nothing here touches a device.

mod attrs;
mod completion;
mod conn;
mod opcode;
pub(crate) mod path;
mod properties;
mod quirk;
mod retry;
mod state;
mod status;

pub(crate) use attrs::{
    CreateRequest, Field, MrType, Object, ObjectAttrs, QpCap, QpType, Receives,
    CONNECTION_END_BYTES,
};
pub(crate) use completion::{Arming, Completion, CqKind, PollContext};
pub(crate) use conn::ConnParams;
pub(crate) use opcode::{Opcode, Posted};
pub(crate) use properties::Properties;
pub(crate) use quirk::{AtomicQuirks, Quirk, Quirks};
pub(crate) use retry::{ack_timeout_nanos, rnr_timer_nanos, RetryPolicy};
pub(crate) use state::{Expect, QpState};
pub(crate) use status::Status;
