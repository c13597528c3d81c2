// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of libibverbs and librdmacm. This is the program's only `unsafe` code.
//!
//! The libraries are loaded when first used, so the program builds and runs without them. Each
//! wrapper keeps the objects that it was made from alive, so they are destroyed in a valid order.
//! The wrappers pass on wrong sizes, keys and rights, since those are what a driver is tested with.
//! A device can reach no memory of the process but that of a [`Memory`].

/// The types and constants of rdma-core.
#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    unused
)]
pub mod c {
    mod ibverbs;
    mod rdmacm;
    mod types;

    use nix::libc::{pthread_cond_t, pthread_mutex_t};
    pub use types::*;
    pub(crate) use {ibverbs::Ibverbs, rdmacm::Rdmacm};
}

mod cm;
mod context;
mod cq;
mod handle;
mod ioctl;
mod memory;
mod mr;
mod qp;
mod srq;
mod xrc;

pub use cm::{CmEvent, CmId, ConnParam, EventChannel};
pub use context::{Ah, AsyncEvent, Context, Device, Pd};
pub use cq::{CompChannel, Cq, Wc};
pub use handle::take_failed_destroy;
pub use ioctl::{record_replies, with_unwritable, Interface, Reply};
pub use memory::{page_size, Memory, Protection};
pub use mr::{BindInfo, Mr, Mw, Span};
pub use nix::errno::Errno;
pub use qp::{Attachment, Qp, QpSpec, RecvWr, Refused, SendWr, UdAddress};
pub use srq::Srq;
pub use xrc::{XrcQp, Xrcd};

/// The result of a verb.
pub type Result<T = (), E = Errno> = std::result::Result<T, E>;
