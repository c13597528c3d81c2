// SPDX-License-Identifier: GPL-2.0

//! Devices, their contexts, and the objects that have no verbs of their own: PDs and AHs.

use crate::{
    c,
    handle::{set_nonblocking, status, Handle},
    ioctl, Errno, Result,
};
use nix::libc;
use std::{
    error::Error,
    ffi::{c_int, CStr},
    mem::{offset_of, size_of},
    ptr,
    rc::Rc,
    slice,
    sync::OnceLock,
};

/// Returns the reason that the dynamic linker gave.
pub(crate) fn load_error(error: libloading::Error) -> String {
    (error.source().map(ToString::to_string)).unwrap_or_else(|| error.to_string())
}

fn library() -> Result<&'static c::Ibverbs, String> {
    static LIBRARY: OnceLock<Result<c::Ibverbs, String>> = OnceLock::new();
    // SAFETY: A library of this name has the ABI that the bindings describe, and is never unloaded.
    let load = || unsafe { c::Ibverbs::new("libibverbs.so.1") }.map_err(load_error);
    LIBRARY.get_or_init(load).as_ref().map_err(String::clone)
}

/// A device that libibverbs has a provider for.
///
/// # Invariants
///
/// `raw` is from a list that is never freed.
#[derive(Clone, Copy)]
pub struct Device {
    library: &'static c::Ibverbs,
    raw: *mut c::ibv_device,
}

impl Device {
    /// Returns the device called `name`, if there is one. Fails if libibverbs cannot be loaded.
    pub fn find(name: &str) -> Result<Option<Self>, String> {
        let library = library()?;
        let mut count = 0;
        // SAFETY: `count` may be written.
        let list = unsafe { library.ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Ok(None);
        }
        // SAFETY: The list has that many devices, and is never freed.
        let devices = unsafe { slice::from_raw_parts(list, count.try_into().unwrap_or(0)) };
        let has_name = |&raw: &*mut c::ibv_device| {
            // SAFETY: The device is live, and its name is a C string within it.
            let found = unsafe { CStr::from_ptr(library.ibv_get_device_name(raw)) };
            found.to_bytes() == name.as_bytes()
        };
        let raw = devices.iter().copied().find(has_name);
        Ok(raw.map(|raw| Self { library, raw }))
    }

    pub fn open(self) -> Result<Context> {
        let Self { library, raw } = self;
        let close = ("ibv_close_device", library.ibv_close_device);
        // SAFETY: The device lives for ever by the invariant, and a context points to nothing else.
        let handle = unsafe { Handle::new(|| library.ibv_open_device(raw), close, vec![]) }?;
        // SAFETY: A context's descriptors are open.
        unsafe { set_nonblocking(handle.read(|context| context.async_fd)) }?;
        Ok(Context { library, handle })
    }
}

/// An asynchronous event.
pub struct AsyncEvent {
    pub event_type: c::ibv_event_type,
    /// The `address` of its CQ, QP or SRQ, if it is about one.
    pub element: usize,
}

/// An open device.
#[derive(Clone)]
pub struct Context {
    pub(crate) library: &'static c::Ibverbs,
    pub(crate) handle: Rc<Handle<c::ibv_context>>,
}

/// Returns a verb of `struct verbs_context`, as `verbs_get_ctx_op` does, or else `EOPNOTSUPP`.
macro_rules! extended_verb {
    ($context:expr, $verb:ident) => {
        $context
            .extension(std::mem::offset_of!($crate::c::verbs_context, $verb))
            // SAFETY: The provider's structure has the fields from this one on.
            .and_then(|extension| unsafe { (*extension).$verb })
            .ok_or($crate::Errno::EOPNOTSUPP)
    };
}
pub(crate) use extended_verb;

/// Returns a verb of `struct ibv_context_ops`, or else `EOPNOTSUPP`.
macro_rules! verb {
    ($context:expr, $verb:ident) => {
        ($context.handle.read(|context| context.ops.$verb)).ok_or($crate::Errno::EOPNOTSUPP)
    };
}
pub(crate) use verb;

impl Context {
    pub(crate) fn raw(&self) -> *mut c::ibv_context {
        self.handle.raw()
    }

    /// Returns the structure that ends with the context, if it reaches back to `offset`.
    pub(crate) fn extension(&self, offset: usize) -> Option<*const c::verbs_context> {
        if self.handle.read(|context| context.abi_compat) as usize != usize::MAX {
            return None;
        }
        let start = self
            .raw()
            .wrapping_byte_sub(offset_of!(c::verbs_context, context));
        let extension = start.cast::<c::verbs_context>().cast_const();
        // SAFETY: That value of `abi_compat` says that `sz` precedes the context.
        let size = unsafe { (*extension).sz };
        (size >= size_of::<c::verbs_context>() - offset).then_some(extension)
    }

    /// Returns the number of completion vectors.
    pub fn vectors(&self) -> i32 {
        self.handle.read(|context| context.num_comp_vectors)
    }

    pub fn query_device(&self) -> Result<c::ibv_device_attr_ex> {
        let query = extended_verb!(self, query_device_ex)?;
        let mut attr = c::ibv_device_attr_ex::default();
        // SAFETY: The context is live, the input is optional, and the size is that of `attr`.
        status(unsafe { query(self.raw(), ptr::null(), &mut attr, size_of_val(&attr)) })?;
        Ok(attr)
    }

    pub fn query_port(&self, port: u8) -> Result<c::ibv_port_attr> {
        let query = extended_verb!(self, query_port)?;
        let mut attr = c::ibv_port_attr::default();
        // SAFETY: The context is live, and the size is that of `attr`.
        status(unsafe { query(self.raw(), port, &mut attr, size_of_val(&attr)) })?;
        Ok(attr)
    }

    pub fn query_gid(&self, port: u8, index: i32) -> Result<[u8; 16]> {
        let mut gid = c::ibv_gid::default();
        // SAFETY: The context is live, and `gid` may be written.
        status(unsafe {
            self.library
                .ibv_query_gid(self.raw(), port, index, &mut gid)
        })?;
        // SAFETY: Any bytes are valid, and all are initialized.
        Ok(unsafe { gid.raw })
    }

    /// Returns the port, the index and the value of each GID, if there are at most `room`.
    pub fn query_gid_table(&self, room: usize) -> Result<Vec<(u32, u32, [u8; 16])>> {
        let mut table = vec![c::ibv_gid_entry::default(); room];
        let (start, size) = (table.as_mut_ptr(), size_of::<c::ibv_gid_entry>());
        // SAFETY: The context is live, and the table has `room` entries of that size.
        let count = unsafe {
            self.library
                ._ibv_query_gid_table(self.raw(), start, room, 0, size)
        };
        let count = usize::try_from(count).map_err(|_| Errno::from_raw(-count as c_int))?;
        // SAFETY: Any bytes are valid, and all are initialized.
        let value = |entry: &c::ibv_gid_entry| unsafe { entry.gid.raw };
        let entries = table.iter().take(count);
        Ok(entries
            .map(|entry| (entry.port_num, entry.gid_index, value(entry)))
            .collect())
    }

    pub fn query_pkey(&self, port: u8, index: i32) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: The context is live, and `pkey` may be written.
        status(unsafe {
            self.library
                .ibv_query_pkey(self.raw(), port, index, &mut pkey)
        })?;
        Ok(u16::from_be(pkey))
    }

    /// Returns the next asynchronous event, if one has come, and acknowledges it.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = c::ibv_async_event::default();
        // SAFETY: The context is live, and `event` may be written.
        status(unsafe { self.library.ibv_get_async_event(self.raw(), &mut event) }).ok()?;
        // SAFETY: It has just been read. The kernel drops the events of an object with the object.
        unsafe { self.library.ibv_ack_async_event(&mut event) };
        Some(AsyncEvent {
            event_type: event.event_type,
            // SAFETY: The union was zeroed, and the pointer is only compared.
            element: unsafe { event.element.cq } as usize,
        })
    }

    fn fd(&self) -> c_int {
        self.handle.read(|context| context.cmd_fd)
    }

    /// Asks the kernel to destroy the object that has `handle`, by the command of that number.
    ///
    /// The library is not told, so nothing that it has allocated is freed.
    pub fn destroy_by_handle(&self, command: c::ib_uverbs_write_cmds, handle: u32) -> Result {
        let mut reply = [0u32; 2];
        let address = reply.as_mut_ptr() as u64;
        let mut request = Vec::new();
        match command {
            c::IB_USER_VERBS_CMD_DEALLOC_PD
            | c::IB_USER_VERBS_CMD_DEREG_MR
            | c::IB_USER_VERBS_CMD_DEALLOC_MW
            | c::IB_USER_VERBS_CMD_DESTROY_AH => (),
            c::IB_USER_VERBS_CMD_DESTROY_CQ
            | c::IB_USER_VERBS_CMD_DESTROY_QP
            | c::IB_USER_VERBS_CMD_DESTROY_SRQ => request.extend(address.to_ne_bytes()),
            _ => return Err(Errno::ENOSYS),
        }
        let reply_words = request.len() as u16 / 4;
        request.extend([handle, 0].map(u32::to_ne_bytes).as_flattened());
        let words = (size_of::<c::ib_uverbs_cmd_hdr>() + request.len()) as u16 / 4;
        let lengths = [words, reply_words].map(u16::to_ne_bytes);
        let bytes = [&command.to_ne_bytes(), lengths.as_flattened(), &request].concat();
        // SAFETY: `bytes` is that long. These commands write at most two words, to `reply`.
        Errno::result(unsafe { libc::write(self.fd(), bytes.as_ptr().cast(), bytes.len()) })
            .map(drop)
    }

    /// Returns how many objects of one type the kernel holds for this context.
    pub fn count_objects(&self, driver_id: u32, object: c::uverbs_default_objects) -> Result<u32> {
        ioctl::count_handles(self.fd(), driver_id, object)
    }
}

/// A protection domain.
#[derive(Clone)]
pub struct Pd {
    pub(crate) context: Context,
    pub(crate) handle: Rc<Handle<c::ibv_pd>>,
}

impl Pd {
    pub fn new(context: &Context) -> Result<Self> {
        let library = context.library;
        let destroy = ("ibv_dealloc_pd", library.ibv_dealloc_pd);
        let parents = vec![context.handle.clone() as _];
        let handle =
            // SAFETY: The context is live, and is all that a PD points to.
            unsafe { Handle::new(|| library.ibv_alloc_pd(context.raw()), destroy, parents) }?;
        let context = context.clone();
        Ok(Self { context, handle })
    }

    /// Returns the kernel's handle.
    pub fn kernel_handle(&self) -> u32 {
        self.handle.read(|pd| pd.handle)
    }

    /// Gives advice about on-demand pages. With `waits`, it has been followed on return.
    pub fn advise(
        &self,
        advice: c::ib_uverbs_advise_mr_advice,
        waits: bool,
        sges: &[c::ibv_sge],
    ) -> Result {
        let advise = extended_verb!(self.context, advise_mr)?;
        let flags = c::IB_UVERBS_ADVISE_MR_FLAG_FLUSH * u32::from(waits);
        let mut sges = sges.to_vec();
        // SAFETY: The PD is live, and the list has that length.
        status(unsafe {
            advise(
                self.handle.raw(),
                advice,
                flags,
                sges.as_mut_ptr(),
                sges.len() as u32,
            )
        })
    }
}

/// An address handle.
#[derive(Clone)]
pub struct Ah(pub(crate) Rc<Handle<c::ibv_ah>>);

impl Ah {
    pub fn new(pd: &Pd, mut attr: c::ibv_ah_attr) -> Result<Self> {
        let library = pd.context.library;
        let destroy = ("ibv_destroy_ah", library.ibv_destroy_ah);
        let parents = vec![pd.handle.clone() as _];
        // SAFETY: The PD is live, and the attributes point to nothing.
        unsafe {
            Handle::new(
                || library.ibv_create_ah(pd.handle.raw(), &mut attr),
                destroy,
                parents,
            )
        }
        .map(Self)
    }
}
