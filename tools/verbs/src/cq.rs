// SPDX-License-Identifier: GPL-2.0

//! Completion queues, and the channels for their events.

use crate::{
    c,
    context::{extended_verb, verb},
    handle::{is_readable, set_nonblocking, status, Handle},
    Context, Errno, Result,
};
use std::{any::Any, ptr, rc::Rc};

/// A completion channel.
#[derive(Clone)]
pub struct CompChannel {
    library: &'static c::Ibverbs,
    handle: Rc<Handle<c::ibv_comp_channel>>,
}

impl CompChannel {
    pub fn new(context: &Context) -> Result<Self> {
        let library = context.library;
        let destroy = ("ibv_destroy_comp_channel", library.ibv_destroy_comp_channel);
        let parents = vec![context.handle.clone() as _];
        // SAFETY: The context is live, and is all that a channel points to.
        let handle = unsafe {
            Handle::new(
                || library.ibv_create_comp_channel(context.raw()),
                destroy,
                parents,
            )
        }?;
        // SAFETY: A channel's descriptor is open.
        unsafe { set_nonblocking(handle.read(|channel| channel.fd)) }?;
        Ok(Self { library, handle })
    }

    /// Waits up to `millis` for an event, and tells whether `poll` reports one.
    pub fn is_readable(&self, millis: i32) -> Result<bool> {
        is_readable(self.handle.read(|channel| channel.fd), millis)
    }

    /// Returns the `address` of the CQ of the next event, if one has come, and acknowledges it.
    pub fn next_event(&self) -> Option<usize> {
        let mut cq = ptr::null_mut();
        let mut cq_context = ptr::null_mut();
        // SAFETY: The channel is live, and both pointers may be written.
        status(unsafe {
            self.library
                .ibv_get_cq_event(self.handle.raw(), &mut cq, &mut cq_context)
        })
        .ok()?;
        // SAFETY: The CQ is live, since the kernel drops the events of a CQ with the CQ.
        unsafe { self.library.ibv_ack_cq_events(cq, 1) };
        Some(cq as usize)
    }
}

/// A work completion.
#[derive(Clone, Copy)]
pub struct Wc {
    pub id: u64,
    pub status: c::ibv_wc_status,
    pub opcode: c::ibv_wc_opcode,
    pub bytes: u32,
    /// The immediate data, in host byte order, if its flags say that it has any.
    pub immediate: Option<u32>,
    /// The key that the message invalidated, if its flags say that there is one.
    pub invalidated_rkey: Option<u32>,
    pub qp: u32,
    pub src_qp: u32,
}

/// A completion queue.
#[derive(Clone)]
pub struct Cq {
    context: Context,
    pub(crate) handle: Rc<Handle<c::ibv_cq>>,
}

impl Cq {
    pub fn new(
        context: &Context,
        entries: i32,
        channel: Option<&CompChannel>,
        vector: i32,
    ) -> Result<Self> {
        let library = context.library;
        let destroy = ("ibv_destroy_cq", library.ibv_destroy_cq);
        let mut parents: Vec<Rc<dyn Any>> = vec![context.handle.clone()];
        parents.extend(channel.map(|channel| channel.handle.clone() as _));
        let channel = channel.map_or(ptr::null_mut(), |channel| channel.handle.raw());
        // SAFETY: The context and the channel are live, and are all that a CQ points to.
        let handle = unsafe {
            let create =
                || library.ibv_create_cq(context.raw(), entries, ptr::null_mut(), channel, vector);
            Handle::new(create, destroy, parents)
        }?;
        let context = context.clone();
        Ok(Self { context, handle })
    }

    /// Returns the number by which events name it.
    pub fn address(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Returns the kernel's handle.
    pub fn kernel_handle(&self) -> u32 {
        self.handle.read(|cq| cq.handle)
    }

    /// Returns the number of entries that it was granted.
    pub fn entries(&self) -> i32 {
        self.handle.read(|cq| cq.cqe)
    }

    pub fn resize(&self, entries: i32) -> Result {
        // SAFETY: The CQ is live.
        status(unsafe {
            self.context
                .library
                .ibv_resize_cq(self.handle.raw(), entries)
        })
    }

    /// Has an event wait for `count` completions, or `micros`.
    pub fn moderate(&self, count: u16, micros: u16) -> Result {
        let modify = extended_verb!(self.context, modify_cq)?;
        let mut attr = c::ibv_modify_cq_attr {
            attr_mask: c::IBV_CQ_ATTR_MODERATE,
            moderate: c::ibv_moderate_cq {
                cq_count: count,
                cq_period: micros,
            },
        };
        // SAFETY: The CQ is live, and the attributes point to nothing.
        status(unsafe { modify(self.handle.raw(), &mut attr) })
    }

    pub fn arm(&self, solicited: bool) -> Result {
        let arm = verb!(self.context, req_notify_cq)?;
        // SAFETY: The CQ is live.
        status(unsafe { arm(self.handle.raw(), solicited.into()) })
    }

    /// Returns the next completion, if there is one.
    pub fn poll(&self) -> Result<Option<Wc>> {
        let poll = verb!(self.context, poll_cq)?;
        let mut wc = c::ibv_wc::default();
        // SAFETY: The CQ is live, and there is room for one completion.
        match unsafe { poll(self.handle.raw(), 1, &mut wc) } {
            0 => return Ok(None),
            1 => (),
            _ => return Err(Errno::EIO),
        }
        // SAFETY: Both fields of the union are a `u32`.
        let word = unsafe { wc.__bindgen_anon_1.invalidated_rkey };
        Ok(Some(Wc {
            id: wc.wr_id,
            status: wc.status,
            opcode: wc.opcode,
            bytes: wc.byte_len,
            immediate: (wc.wc_flags & c::IBV_WC_WITH_IMM != 0).then_some(u32::from_be(word)),
            invalidated_rkey: (wc.wc_flags & c::IBV_WC_WITH_INV != 0).then_some(word),
            qp: wc.qp_num,
            src_qp: wc.src_qp,
        }))
    }
}
