// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use crate::{
    c,
    context::verb,
    handle::{status, Handle},
    qp::post_receives,
    Context, Pd, RecvWr, Refused, Result,
};
use std::rc::Rc;

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq {
    context: Context,
    pub(crate) handle: Rc<Handle<c::ibv_srq>>,
    /// The sizes that it was created with.
    pub granted: c::ibv_srq_attr,
}

impl Srq {
    pub fn new(pd: &Pd, requests: u32, sges: u32) -> Result<Self> {
        let context = pd.context.clone();
        let library = context.library;
        let mut init = c::ibv_srq_init_attr::default();
        init.attr.max_wr = requests;
        init.attr.max_sge = sges;
        let destroy = ("ibv_destroy_srq", library.ibv_destroy_srq);
        let parents = vec![pd.handle.clone() as _];
        // SAFETY: The PD is live, and is all that the SRQ points to.
        let handle = unsafe {
            Handle::new(
                || library.ibv_create_srq(pd.handle.raw(), &mut init),
                destroy,
                parents,
            )
        }?;
        Ok(Self {
            context,
            handle,
            granted: init.attr,
        })
    }

    /// Returns the number by which events name it.
    pub fn address(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Returns the kernel's handle.
    pub fn kernel_handle(&self) -> u32 {
        self.handle.read(|srq| srq.handle)
    }

    /// Changes what is given.
    pub fn modify(&self, requests: Option<u32>, limit: Option<u32>) -> Result {
        let mask =
            requests.map_or(0, |_| c::IBV_SRQ_MAX_WR) | limit.map_or(0, |_| c::IBV_SRQ_LIMIT);
        let mut attr = c::ibv_srq_attr {
            max_wr: requests.unwrap_or(0),
            max_sge: 0,
            srq_limit: limit.unwrap_or(0),
        };
        // SAFETY: The SRQ is live, and the attributes point to nothing.
        status(unsafe {
            self.context
                .library
                .ibv_modify_srq(self.handle.raw(), &mut attr, mask as i32)
        })
    }

    pub fn query(&self) -> Result<c::ibv_srq_attr> {
        let mut attr = c::ibv_srq_attr::default();
        // SAFETY: The SRQ is live, and `attr` may be written.
        status(unsafe {
            self.context
                .library
                .ibv_query_srq(self.handle.raw(), &mut attr)
        })?;
        Ok(attr)
    }

    pub fn post(&self, requests: &[RecvWr]) -> Result<(), Refused> {
        let post = verb!(self.context, post_srq_recv)?;
        // SAFETY: The SRQ is live, and the list is valid during the call.
        post_receives(requests, |list, bad| unsafe {
            post(self.handle.raw(), list, bad)
        })
    }
}
