// SPDX-License-Identifier: GPL-2.0

//! The objects of XRC. Nothing can be posted to these.

use crate::{c, context::extended_verb, handle::Handle, Context, Cq, Pd, Result};
use nix::libc;
use std::{any::Any, fs::File, os::fd::AsRawFd, rc::Rc};

/// An XRC domain.
pub struct Xrcd {
    context: Context,
    handle: Rc<Handle<c::ibv_xrcd>>,
}

/// A reference to a QP that receives for an XRC domain.
pub struct XrcQp(Rc<Handle<c::ibv_qp>>);

impl Xrcd {
    /// Opens the domain of `file`, which is created if need be, or else one that has no file.
    pub fn open(context: &Context, file: Option<&File>) -> Result<Self> {
        let open = extended_verb!(context, open_xrcd)?;
        let destroy = ("ibv_close_xrcd", extended_verb!(context, close_xrcd)?);
        let mut attr = c::ibv_xrcd_init_attr {
            comp_mask: c::IBV_XRCD_INIT_ATTR_FD | c::IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: file.map_or(-1, File::as_raw_fd),
            oflags: libc::O_CREAT,
        };
        let parents = vec![context.handle.clone() as _];
        // SAFETY: The context is live, and is all that a domain points to.
        let handle = unsafe { Handle::new(|| open(context.raw(), &mut attr), destroy, parents) }?;
        let context = context.clone();
        Ok(Self { context, handle })
    }

    /// Creates a small SRQ, which lasts as long as the result.
    pub fn create_srq(&self, pd: &Pd, cq: &Cq) -> Result<Rc<dyn Any>> {
        let Self { context, handle } = self;
        let create = extended_verb!(context, create_srq_ex)?;
        let mut init = c::ibv_srq_init_attr_ex {
            attr: c::ibv_srq_attr {
                max_wr: 4,
                max_sge: 1,
                srq_limit: 0,
            },
            comp_mask: c::IBV_SRQ_INIT_ATTR_TYPE
                | c::IBV_SRQ_INIT_ATTR_PD
                | c::IBV_SRQ_INIT_ATTR_XRCD
                | c::IBV_SRQ_INIT_ATTR_CQ,
            srq_type: c::IBV_SRQT_XRC,
            pd: pd.handle.raw(),
            xrcd: handle.raw(),
            cq: cq.handle.raw(),
            ..Default::default()
        };
        let destroy = ("ibv_destroy_srq", context.library.ibv_destroy_srq);
        let parents = vec![
            handle.clone() as _,
            pd.handle.clone() as _,
            cq.handle.clone() as _,
        ];
        // SAFETY: The attributes point only to the parents.
        Ok(unsafe { Handle::new(|| create(context.raw(), &mut init), destroy, parents) }?)
    }

    pub fn create_qp(&self) -> Result<XrcQp> {
        let Self { context, handle } = self;
        let create = extended_verb!(context, create_qp_ex)?;
        let mut init = c::ibv_qp_init_attr_ex {
            qp_type: c::IBV_QPT_XRC_RECV,
            comp_mask: c::IBV_QP_INIT_ATTR_XRCD,
            xrcd: handle.raw(),
            ..Default::default()
        };
        let destroy = ("ibv_destroy_qp", context.library.ibv_destroy_qp);
        // SAFETY: The domain is live, and is all that the QP points to.
        unsafe {
            Handle::new(
                || create(context.raw(), &mut init),
                destroy,
                vec![handle.clone()],
            )
        }
        .map(XrcQp)
    }

    /// Returns another reference to `qp`.
    pub fn open_qp(&self, qp: &XrcQp) -> Result<XrcQp> {
        let Self { context, handle } = self;
        let open = extended_verb!(context, open_qp)?;
        let mut attr = c::ibv_qp_open_attr {
            comp_mask: c::IBV_QP_OPEN_ATTR_NUM
                | c::IBV_QP_OPEN_ATTR_XRCD
                | c::IBV_QP_OPEN_ATTR_TYPE,
            qp_num: qp.0.read(|qp| qp.qp_num),
            xrcd: handle.raw(),
            qp_type: c::IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        let destroy = ("ibv_destroy_qp", context.library.ibv_destroy_qp);
        // SAFETY: The domain is live, and is all that the QP points to.
        unsafe {
            Handle::new(
                || open(context.raw(), &mut attr),
                destroy,
                vec![handle.clone()],
            )
        }
        .map(XrcQp)
    }
}
