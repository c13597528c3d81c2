// SPDX-License-Identifier: GPL-2.0

//! Queue pairs, and posting to them.

use crate::{
    c,
    context::{extended_verb, verb},
    handle::{note_destroy, status, Handle},
    Ah, Context, Cq, Errno, Memory, Pd, Result, Srq,
};
use std::{any::Any, ffi::c_int, ptr, rc::Rc};

/// How a QP is made.
#[derive(Clone, Copy)]
pub struct QpSpec<'a> {
    pub pd: &'a Pd,
    /// For both of its queues.
    pub cq: &'a Cq,
    pub srq: Option<&'a Srq>,
    pub qp_type: c::ibv_qp_type,
    pub cap: c::ibv_qp_cap,
    pub signal_all: bool,
    /// The opcodes that it is to have in the `ibv_wr_*` functions.
    pub send_ops: c::ibv_qp_create_send_ops_flags,
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct UdAddress<'a> {
    pub ah: &'a Ah,
    pub qpn: u32,
    pub qkey: u32,
}

/// A request for a send queue. Its opcode says which fields are used.
#[derive(Clone, Default)]
pub struct SendWr<'a> {
    pub id: u64,
    pub opcode: c::ibv_wr_opcode,
    /// All but `IBV_SEND_INLINE`.
    pub flags: c::ibv_send_flags,
    pub sges: Vec<c::ibv_sge>,
    /// If the data is inline, the memory that the SGEs name.
    pub inline: Option<&'a Memory>,
    /// In host byte order.
    pub immediate: u32,
    pub invalidate_rkey: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub compare_add: u64,
    pub swap: u64,
    pub ud: Option<UdAddress<'a>>,
}

/// A request for a receive queue.
pub struct RecvWr {
    pub id: u64,
    pub sges: Vec<c::ibv_sge>,
}

/// A post that failed.
pub struct Refused {
    pub errno: Errno,
    /// The index of `bad_wr`, if that points into the list.
    pub index: Option<usize>,
}

impl From<Errno> for Refused {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            index: Some(0),
        }
    }
}

impl From<Refused> for Errno {
    fn from(refused: Refused) -> Self {
        refused.errno
    }
}

/// Links `requests` through the field that `next` returns, and gives the list to `post`.
fn post_list<T>(
    mut requests: Vec<T>,
    next: fn(&mut T) -> &mut *mut T,
    post: impl FnOnce(*mut T, &mut *mut T) -> c_int,
) -> Result<(), Refused> {
    let first = requests.as_mut_ptr();
    let count = requests.len();
    if count == 0 {
        return Ok(());
    }
    for index in 1..count {
        // SAFETY: The request before `index` is in the vector, and nothing else refers to it now.
        *next(unsafe { &mut *first.add(index - 1) }) = first.wrapping_add(index);
    }
    let mut bad = ptr::null_mut();
    status(post(first, &mut bad)).map_err(|errno| Refused {
        errno,
        index: (0..count).find(|&index| first.wrapping_add(index) == bad),
    })
}

/// Gives `post` the list of `requests`, which is valid until it returns.
pub(crate) fn post_receives(
    requests: &[RecvWr],
    post: impl FnOnce(*mut c::ibv_recv_wr, &mut *mut c::ibv_recv_wr) -> c_int,
) -> Result<(), Refused> {
    let convert = |request: &RecvWr| c::ibv_recv_wr {
        wr_id: request.id,
        next: ptr::null_mut(),
        sg_list: request.sges.as_ptr().cast_mut(),
        num_sge: request.sges.len() as c_int,
    };
    post_list(
        requests.iter().map(convert).collect(),
        |wr| &mut wr.next,
        post,
    )
}

impl SendWr<'_> {
    /// Returns the request for a QP of `qp_type`, unless a provider would follow a bad pointer.
    fn to_raw(&self, qp_type: c::ibv_qp_type) -> Result<c::ibv_send_wr> {
        let mut raw = c::ibv_send_wr {
            wr_id: self.id,
            sg_list: self.sges.as_ptr().cast_mut(),
            num_sge: self.sges.len() as c_int,
            opcode: self.opcode,
            send_flags: self.flags & !c::IBV_SEND_INLINE,
            ..Default::default()
        };
        if let Some(memory) = self.inline {
            for sge in &self.sges {
                let offset = sge.addr.wrapping_sub(memory.address(0));
                memory.pointer(offset as usize, sge.length as usize)?;
            }
            raw.send_flags |= c::IBV_SEND_INLINE;
        }
        raw.__bindgen_anon_1.imm_data = match self.opcode {
            c::IBV_WR_SEND_WITH_INV | c::IBV_WR_LOCAL_INV => self.invalidate_rkey,
            c::IBV_WR_BIND_MW | c::IBV_WR_TSO.. => return Err(Errno::ENOSYS),
            _ => self.immediate.to_be(),
        };
        let Self {
            remote_addr,
            rkey,
            compare_add,
            swap,
            ..
        } = *self;
        if qp_type == c::IBV_QPT_UD {
            let to = self.ud.ok_or(Errno::EDESTADDRREQ)?;
            raw.wr.ud = c::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                ah: to.ah.0.raw(),
                remote_qpn: to.qpn,
                remote_qkey: to.qkey,
            };
        } else if let c::IBV_WR_ATOMIC_CMP_AND_SWP | c::IBV_WR_ATOMIC_FETCH_AND_ADD = self.opcode {
            raw.wr.atomic = c::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                remote_addr,
                compare_add,
                swap,
                rkey,
            };
        } else {
            raw.wr.rdma = c::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        }
        Ok(raw)
    }
}

/// A queue pair.
#[derive(Clone)]
pub struct Qp {
    pub(crate) context: Context,
    pub(crate) handle: Rc<Handle<c::ibv_qp>>,
    send_ops: c::ibv_qp_create_send_ops_flags,
    /// The sizes that it was created with.
    pub granted: c::ibv_qp_cap,
}

impl Qp {
    pub fn new(spec: QpSpec<'_>) -> Result<Self> {
        let context = spec.pd.context.clone();
        let library = context.library;
        let mut init = c::ibv_qp_init_attr_ex {
            send_cq: spec.cq.handle.raw(),
            recv_cq: spec.cq.handle.raw(),
            srq: spec.srq.map_or(ptr::null_mut(), |srq| srq.handle.raw()),
            cap: spec.cap,
            qp_type: spec.qp_type,
            sq_sig_all: spec.signal_all.into(),
            comp_mask: c::IBV_QP_INIT_ATTR_PD | c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: spec.pd.handle.raw(),
            send_ops_flags: spec.send_ops.into(),
            ..Default::default()
        };
        let create_extended = (spec.send_ops != 0).then(|| extended_verb!(context, create_qp_ex));
        let create_extended = create_extended.transpose()?;
        let destroy = ("ibv_destroy_qp", library.ibv_destroy_qp);
        let mut parents: Vec<Rc<dyn Any>> = vec![spec.pd.handle.clone(), spec.cq.handle.clone()];
        parents.extend(spec.srq.map(|srq| srq.handle.clone() as _));
        // SAFETY: The attributes point only to the parents. The extended structure begins with the
        // plain one.
        let handle = unsafe {
            let create = || match create_extended {
                Some(create) => create(context.raw(), &mut init),
                None => library.ibv_create_qp(init.pd, (&raw mut init).cast()),
            };
            Handle::new(create, destroy, parents)
        }?;
        Ok(Self {
            context,
            handle,
            send_ops: spec.send_ops,
            granted: init.cap,
        })
    }

    pub fn number(&self) -> u32 {
        self.handle.read(|qp| qp.qp_num)
    }

    pub fn qp_type(&self) -> c::ibv_qp_type {
        self.handle.read(|qp| qp.qp_type)
    }

    /// Returns the number by which events name it.
    pub fn address(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Returns the kernel's handle.
    pub fn kernel_handle(&self) -> u32 {
        self.handle.read(|qp| qp.handle)
    }

    pub fn modify(&self, mut attr: c::ibv_qp_attr, mask: c::ibv_qp_attr_mask) -> Result {
        // SAFETY: The QP is live, and the attributes point to nothing.
        status(unsafe {
            self.context
                .library
                .ibv_modify_qp(self.handle.raw(), &mut attr, mask as c_int)
        })
    }

    pub fn query(&self, mask: c::ibv_qp_attr_mask) -> Result<c::ibv_qp_attr> {
        let mut attr = c::ibv_qp_attr::default();
        let mut init = c::ibv_qp_init_attr::default();
        // SAFETY: The QP is live, and both structures may be written.
        status(unsafe {
            self.context.library.ibv_query_qp(
                self.handle.raw(),
                &mut attr,
                mask as c_int,
                &mut init,
            )
        })?;
        Ok(attr)
    }

    pub fn post_send(&self, requests: &[SendWr<'_>]) -> Result<(), Refused> {
        let post = verb!(self.context, post_send)?;
        let list = requests
            .iter()
            .map(|request| request.to_raw(self.qp_type()));
        // SAFETY: The QP is live, and `to_raw` has checked each pointer that a provider follows.
        let post = |list, bad: &mut _| unsafe { post(self.handle.raw(), list, bad) };
        post_list(list.collect::<Result<_>>()?, |wr| &mut wr.next, post)
    }

    pub fn post_recv(&self, requests: &[RecvWr]) -> Result<(), Refused> {
        let post = verb!(self.context, post_recv)?;
        // A provider has no ring to put them in.
        if !self.handle.read(|qp| qp.srq).is_null() {
            return Err(Errno::EINVAL.into());
        }
        // SAFETY: The QP is live, and the list is valid during the call.
        post_receives(requests, |list, bad| unsafe {
            post(self.handle.raw(), list, bad)
        })
    }

    /// Posts the one signalled request that `build` makes, if the QP was created with `op`.
    fn post_extended(
        &self,
        op: c::ibv_qp_create_send_ops_flags,
        id: u64,
        build: impl FnOnce(*mut c::ibv_qp_ex) -> Option<()>,
    ) -> Result {
        // SAFETY: The QP is live.
        let qp = unsafe { self.context.library.ibv_qp_to_qp_ex(self.handle.raw()) };
        if qp.is_null() || self.send_ops & op == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        // SAFETY: `qp` is the live QP. These calls are in the order that ibv_wr_post(3) requires.
        unsafe {
            let calls = (*qp).wr_start.zip((*qp).wr_abort).zip((*qp).wr_complete);
            let ((start, abort), complete) = calls.ok_or(Errno::EOPNOTSUPP)?;
            start(qp);
            (*qp).wr_id = id;
            (*qp).wr_flags = c::IBV_SEND_SIGNALED;
            if build(qp).is_none() {
                abort(qp);
                return Err(Errno::EOPNOTSUPP);
            }
            status(complete(qp))
        }
    }

    pub fn post_atomic_write(&self, id: u64, rkey: u32, address: u64, value: [u8; 8]) -> Result {
        self.post_extended(c::IBV_QP_EX_WITH_ATOMIC_WRITE, id, |qp| {
            // SAFETY: The QP has this opcode and a request is being built. The value is copied.
            unsafe {
                (*qp)
                    .wr_atomic_write
                    .map(|write| write(qp, rkey, address, value.as_ptr().cast()))
            }
        })
    }

    pub fn post_flush(
        &self,
        id: u64,
        range: c::ibv_sge,
        placement: c::ibv_placement_type,
        level: c::ibv_selectivity_level,
    ) -> Result {
        let c::ibv_sge {
            addr,
            length,
            lkey: rkey,
        } = range;
        self.post_extended(c::IBV_QP_EX_WITH_FLUSH, id, |qp| {
            // SAFETY: The QP has this opcode, and a request is being built.
            unsafe {
                (*qp).wr_flush.map(|flush| {
                    flush(
                        qp,
                        rkey,
                        addr,
                        length as usize,
                        placement as u8,
                        level as u8,
                    )
                })
            }
        })
    }

    /// Attaches the QP to a multicast group.
    pub fn attach(&self, gid: [u8; 16], lid: u16) -> Result<Attachment> {
        let gid = c::ibv_gid { raw: gid };
        // SAFETY: The QP is live, and the GID is only read.
        status(unsafe {
            self.context
                .library
                .ibv_attach_mcast(self.handle.raw(), &gid, lid)
        })?;
        Ok(Attachment {
            qp: self.clone(),
            gid,
            lid,
        })
    }
}

/// The membership of a QP in a multicast group.
pub struct Attachment {
    qp: Qp,
    gid: c::ibv_gid,
    lid: u16,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Qp {
            context, handle, ..
        } = &self.qp;
        // SAFETY: The QP is live, and the GID is only read.
        let returned = unsafe {
            context
                .library
                .ibv_detach_mcast(handle.raw(), &self.gid, self.lid)
        };
        note_destroy("ibv_detach_mcast", status(returned));
    }
}
