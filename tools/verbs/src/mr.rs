// SPDX-License-Identifier: GPL-2.0

//! Memory regions and memory windows.

use crate::{
    c,
    context::verb,
    handle::{status, Handle},
    page_size, Context, Errno, Memory, Pd, Qp, Result,
};
use std::{ffi::c_void, ptr, rc::Rc};

/// A range to register.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub memory: &'a Memory,
    pub offset: usize,
    /// It may reach into the inaccessible page, or past the end of the address space.
    pub bytes: usize,
}

impl<'a> Span<'a> {
    pub fn all(memory: &'a Memory) -> Self {
        Self {
            memory,
            offset: 0,
            bytes: memory.bytes(),
        }
    }

    pub fn address(&self) -> u64 {
        self.memory.address(self.offset)
    }

    /// Returns the start, unless a registration could cover other memory of the process.
    fn start(&self) -> Result<*mut c_void> {
        let start = self.memory.pointer(self.offset, 0)?;
        let fits = self.bytes <= self.memory.bytes() - self.offset + page_size();
        let wraps = (start as usize).checked_add(self.bytes).is_none();
        (fits || wraps).then_some(start.cast()).ok_or(Errno::ERANGE)
    }
}

/// A memory region.
#[derive(Clone)]
pub struct Mr {
    library: &'static c::Ibverbs,
    handle: Rc<Handle<c::ibv_mr>>,
}

impl Mr {
    /// Registers `span` at its own address.
    pub fn new(pd: &Pd, span: Span<'_>, access: c::ibv_access_flags) -> Result<Self> {
        Self::at(pd, span, span.address(), access)
    }

    /// Registers `span`, so that requests find its first byte at `iova`.
    pub fn at(pd: &Pd, span: Span<'_>, iova: u64, access: c::ibv_access_flags) -> Result<Self> {
        let library = pd.context.library;
        let start = span.start()?;
        let destroy = ("ibv_dereg_mr", library.ibv_dereg_mr);
        let parents = vec![pd.handle.clone() as _, span.memory.parent()];
        // SAFETY: The PD is live. The range is in memory that a device may write, or is no range.
        let handle = unsafe {
            let register =
                || library.ibv_reg_mr_iova2(pd.handle.raw(), start, span.bytes, iova, access);
            Handle::new(register, destroy, parents)
        }?;
        Ok(Self { library, handle })
    }

    /// Changes what is given. After an error, the MR is fit only to be dropped.
    pub fn reregister(
        &self,
        pd: Option<&Pd>,
        span: Option<Span<'_>>,
        access: Option<c::ibv_access_flags>,
    ) -> Result {
        let flags = (c::IBV_REREG_MR_CHANGE_PD * u32::from(pd.is_some()))
            | (c::IBV_REREG_MR_CHANGE_TRANSLATION * u32::from(span.is_some()))
            | (c::IBV_REREG_MR_CHANGE_ACCESS * u32::from(access.is_some()));
        let start = span.map_or(Ok(ptr::null_mut()), |span| span.start())?;
        let bytes = span.map_or(0, |span| span.bytes);
        pd.inspect(|pd| self.handle.keep(pd.handle.clone()));
        span.inspect(|span| self.handle.keep(span.memory.parent()));
        let pd = pd.map_or(ptr::null_mut(), |pd| pd.handle.raw());
        let access = access.unwrap_or(0) as i32;
        // SAFETY: The MR is live and keeps the PD, and the range is as for a registration.
        let returned = unsafe {
            self.library
                .ibv_rereg_mr(self.handle.raw(), flags as i32, pd, start, bytes, access)
        };
        // What it returns says which step has failed.
        (returned == 0).then_some(()).ok_or_else(Errno::last)
    }

    pub fn lkey(&self) -> u32 {
        self.handle.read(|mr| mr.lkey)
    }

    pub fn rkey(&self) -> u32 {
        self.handle.read(|mr| mr.rkey)
    }

    /// Returns the kernel's handle.
    pub fn kernel_handle(&self) -> u32 {
        self.handle.read(|mr| mr.handle)
    }
}

/// What a window is bound to.
#[derive(Clone, Copy)]
pub struct BindInfo<'a> {
    pub mr: &'a Mr,
    pub address: u64,
    /// With 0, a window of type 1 is unbound.
    pub bytes: u64,
    pub access: c::ibv_access_flags,
}

/// A memory window.
#[derive(Clone)]
pub struct Mw {
    context: Context,
    handle: Rc<Handle<c::ibv_mw>>,
}

impl Mw {
    pub fn new(pd: &Pd, mw_type: c::ibv_mw_type) -> Result<Self> {
        let context = pd.context.clone();
        let create = verb!(context, alloc_mw)?;
        let destroy = ("ibv_dealloc_mw", verb!(context, dealloc_mw)?);
        let parents = vec![pd.handle.clone() as _];
        // SAFETY: The PD is live, and is all that a new window points to.
        let handle = unsafe { Handle::new(|| create(pd.handle.raw(), mw_type), destroy, parents) }?;
        Ok(Self { context, handle })
    }

    pub fn rkey(&self) -> u32 {
        self.handle.read(|mw| mw.rkey)
    }

    /// Posts a signalled request that binds the window under its next key.
    ///
    /// Unlike `ibv_bind_mw`, this leaves the comparison of the PDs to the provider and the driver.
    pub fn bind(&self, qp: &Qp, id: u64, to: BindInfo<'_>) -> Result {
        if qp.context.raw() != self.context.raw() || qp.qp_type() != c::IBV_QPT_RC {
            return Err(Errno::EXDEV);
        }
        // Neither can be destroyed while the window is bound.
        self.handle.keep(to.mr.handle.clone());
        self.handle.keep(qp.handle.clone());
        let bind_info = c::ibv_mw_bind_info {
            mr: to.mr.handle.raw(),
            addr: to.address,
            length: to.bytes,
            mw_access_flags: to.access,
        };
        let mw = self.handle.raw();
        if self.handle.read(|mw| mw.type_) == c::IBV_MW_TYPE_1 {
            let bind = verb!(self.context, bind_mw)?;
            let mut request = c::ibv_mw_bind {
                wr_id: id,
                send_flags: c::IBV_SEND_SIGNALED,
                bind_info,
            };
            // SAFETY: The QP, the window and the MR are live, and the first two are of one provider.
            return status(unsafe { bind(qp.handle.raw(), mw, &mut request) });
        }

        let post = verb!(self.context, post_send)?;
        let rkey = (self.rkey() & !0xff) | (self.rkey().wrapping_add(1) & 0xff);
        let mut request = c::ibv_send_wr {
            wr_id: id,
            opcode: c::IBV_WR_BIND_MW,
            send_flags: c::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.__bindgen_anon_2.bind_mw = c::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw,
            rkey,
            bind_info,
        };
        // SAFETY: As above, and the request has the fields that its opcode uses.
        status(unsafe { post(qp.handle.raw(), &mut request, &mut ptr::null_mut()) })?;
        // SAFETY: The window is live, and for this type its key is the consumer's to update.
        unsafe { (*mw).rkey = rkey };
        Ok(())
    }
}
