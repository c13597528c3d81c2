// SPDX-License-Identifier: GPL-2.0

//! Changes the system calls that libibverbs makes, in ways that no verb offers.
//!
//! The program defines `ioctl`, and the dynamic linker gives that to the library in place of the C
//! library's. So the provider builds each request, with whatever its driver needs in it, and the
//! request can still be refused, or be given a reply buffer that the kernel cannot write.

use crate::{c, Errno, Memory, Protection, Result};
use nix::{libc, request_code_readwrite};
use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_ulong, c_void},
    fmt, ptr, slice,
};

const VERBS_IOCTL: c_ulong =
    request_code_readwrite!(c::RDMA_IOCTL_MAGIC, 1, size_of::<c::ib_uverbs_ioctl_hdr>());
/// No attribute is as long as this. It is also a multiple of any page size.
const MAX_BYTES: usize = 1 << 16;

/// The way in which commands reach the kernel. Each has handlers of its own there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    /// What the library prefers: the methods of `ioctl`, where there are any.
    Ioctl,
    /// The older commands, each within an `ioctl`.
    InvokeWrite,
    /// The older commands, by `write`.
    Write,
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ioctl => "by ioctl",
            Self::InvokeWrite => "by a write command within ioctl",
            Self::Write => "by write",
        })
    }
}

impl Interface {
    /// Calls `work`, whose contexts use this interface. None of them may outlive it.
    pub fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        let before = INTERFACE.replace(self);
        let result = work();
        INTERFACE.set(before);
        result
    }

    /// Tells whether the library has to be told that the kernel lacks `command`.
    fn lacks(self, command: Command) -> bool {
        // A driver's own methods have no older form.
        let is_of_core = (command.object | command.method) >> c::UVERBS_ID_NS_SHIFT == 0;
        match self {
            Self::Ioctl => false,
            Self::InvokeWrite => is_of_core && !command.invokes_write() && !command.opens_context(),
            Self::Write => is_of_core,
        }
    }
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Command {
    object: u16,
    method: u16,
    write_command: Option<u64>,
}

impl Command {
    fn of(header: &c::ib_uverbs_ioctl_hdr, attrs: &[c::ib_uverbs_attr]) -> Self {
        let mut command = Self {
            object: header.object_id,
            method: header.method_id,
            write_command: None,
        };
        let number = attrs
            .iter()
            .find(|attr| u32::from(attr.attr_id) == c::UVERBS_ATTR_WRITE_CMD);
        command.write_command = number.filter(|_| command.invokes_write()).map(data);
        command
    }

    /// No library does this by a write command within `ioctl`. The kernel would take that command's
    /// number for a list of descriptors.
    fn opens_context(self) -> bool {
        match u32::from(self.object) {
            c::UVERBS_OBJECT_DEVICE => u32::from(self.method) == c::UVERBS_METHOD_GET_CONTEXT,
            object => object == c::UVERBS_OBJECT_ASYNC_EVENT,
        }
    }

    fn invokes_write(self) -> bool {
        u32::from(self.object) == c::UVERBS_OBJECT_DEVICE
            && u32::from(self.method) == c::UVERBS_METHOD_INVOKE_WRITE
    }
}

/// One buffer that a system call has replied in.
#[derive(Clone, Copy, Debug)]
pub struct Reply {
    /// The number of the system call within its work, from 1.
    pub call: usize,
    command: Command,
    attr_id: u16,
    /// The size of the buffer.
    pub bytes: usize,
    /// The kernel has certainly written the byte before this offset, unless it is 0.
    pub written: usize,
}

impl Reply {
    /// Tells whether the driver writes it, and not the RDMA core.
    pub fn is_of_driver(&self) -> bool {
        u32::from(self.attr_id) == c::UVERBS_ATTR_UHW_OUT
    }

    /// Tells whether both are the same buffer of the same command.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.command, self.attr_id, self.bytes) == (other.command, other.attr_id, other.bytes)
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_of_driver() {
            f.write_str("the driver's reply")?;
        } else {
            write!(f, "reply attribute {}", self.attr_id)?;
        }
        match self.command {
            Command {
                write_command: Some(number),
                ..
            } => write!(f, " of write command {number}"),
            Command { object, method, .. } => write!(f, " of method {method} of object {object}"),
        }
    }
}

/// What is done with the system calls of some work.
enum Plan {
    Record(Vec<Reply>),
    Redirect {
        reply: Reply,
        /// How many of its first bytes can be written.
        writable: usize,
        /// The second half of this is read-only.
        memory: Memory,
        result: Option<Result>,
    },
}

thread_local! {
    static INTERFACE: Cell<Interface> = const { Cell::new(Interface::Ioctl) };
    /// The plan, and how many system calls it has seen.
    static PLAN: RefCell<Option<(Plan, usize)>> = const { RefCell::new(None) };
}

fn with_plan<T>(plan: Plan, work: impl FnOnce() -> T) -> (T, Option<Plan>) {
    PLAN.set(Some((plan, 0)));
    (work(), PLAN.take().map(|(plan, _)| plan))
}

/// Calls `work`, and also returns the buffers that its system calls have replied in.
pub fn record_replies<T>(work: impl FnOnce() -> T) -> (T, Vec<Reply>) {
    match with_plan(Plan::Record(Vec::new()), work) {
        (outcome, Some(Plan::Record(replies))) => (outcome, replies),
        (outcome, _) => (outcome, Vec::new()),
    }
}

/// Calls `work`, which gave `reply` before. Now only the first `writable` bytes of it can be written.
///
/// Also returns the result of that system call, unless the work did not come to it.
pub fn with_unwritable<T>(
    reply: Reply,
    writable: usize,
    work: impl FnOnce() -> T,
) -> Result<(T, Option<Result>)> {
    let memory = Memory::new(2 * MAX_BYTES)?;
    memory.protect(MAX_BYTES..2 * MAX_BYTES, Protection::Read)?;
    let writable = writable.min(reply.bytes);
    Ok(
        match with_plan(
            Plan::Redirect {
                reply,
                writable,
                memory,
                result: None,
            },
            work,
        ) {
            (outcome, Some(Plan::Redirect { result, .. })) => (outcome, result),
            (outcome, _) => (outcome, None),
        },
    )
}

fn data(attr: &c::ib_uverbs_attr) -> u64 {
    // SAFETY: Both fields of the union are 64-bit integers.
    unsafe { attr.__bindgen_anon_1.data }
}

/// # Safety
///
/// As for ioctl(2).
unsafe fn system_call(fd: c_int, request: c_ulong, argument: *mut c_void) -> Result<c_int> {
    // SAFETY: By the contract.
    Errno::result(unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) })
        .map(|value| value as c_int)
}

/// A request of the verbs.
///
/// # Invariants
///
/// The header is followed by its attributes, and the request is fit to be given to the kernel.
/// Nothing else uses it or its buffers.
struct Request {
    fd: c_int,
    header: *mut c::ib_uverbs_ioctl_hdr,
}

impl Request {
    fn attrs(&mut self) -> &mut [c::ib_uverbs_attr] {
        // SAFETY: By the invariant.
        unsafe {
            slice::from_raw_parts_mut(self.header.add(1).cast(), (*self.header).num_attrs.into())
        }
    }

    fn command(&mut self) -> Command {
        // SAFETY: The header is valid by the invariant, and the attributes are not part of it.
        let header = unsafe { &*self.header };
        Command::of(header, self.attrs())
    }

    fn send(&mut self) -> Result {
        // SAFETY: By the invariant.
        unsafe { system_call(self.fd, VERBS_IOCTL, self.header.cast()) }.map(drop)
    }

    /// Returns what the buffer for the driver's reply holds.
    fn driver_reply(&mut self) -> Vec<u8> {
        let mut attrs = self.attrs().iter();
        let attr =
            attrs.find(|attr| u32::from(attr.attr_id) == c::UVERBS_ATTR_UHW_OUT && attr.len > 0);
        // SAFETY: This attribute points to a buffer of its length. The library may have left that
        // uninitialized, so it is read as a device's memory would be.
        let byte = |attr, offset| unsafe { (data(attr) as *const u8).add(offset).read_volatile() };
        attr.map_or(Vec::new(), |attr| {
            (0..attr.len.into())
                .map(|offset| byte(attr, offset))
                .collect()
        })
    }

    fn record(&mut self, call: usize, replies: &mut Vec<Reply>) -> Result {
        let command = self.command();
        let before = self.driver_reply();
        self.send()?;
        let after = self.driver_reply();
        let last_changed = before
            .iter()
            .zip(&after)
            .rposition(|(before, after)| before != after);
        for attr in self.attrs() {
            let mut reply = Reply {
                call,
                command,
                attr_id: attr.attr_id,
                bytes: attr.len.into(),
                written: 1,
            };
            // The kernel marks this one as written whether or not the driver has touched it.
            if reply.is_of_driver() {
                reply.written = last_changed.map_or(0, |offset| offset + 1);
            }
            if u32::from(attr.flags) & c::UVERBS_ATTR_F_VALID_OUTPUT != 0 && attr.len > 0 {
                replies.push(reply);
            }
        }
        Ok(())
    }

    /// Sends the request with `substitute` for the buffer of `reply`, if it has that buffer.
    ///
    /// # Safety
    ///
    /// `substitute` is mapped for the size of the reply, and its first `writable` bytes, which are
    /// no more than that, may be written.
    unsafe fn redirect(
        &mut self,
        reply: &Reply,
        substitute: *mut u8,
        writable: usize,
    ) -> Option<Result> {
        let is_reply = |attr: &c::ib_uverbs_attr| {
            attr.attr_id == reply.attr_id && usize::from(attr.len) == reply.bytes
        };
        let index = self.attrs().iter().position(is_reply);
        let index = index.filter(|_| self.command() == reply.command)?;
        let attr = self.attrs().get_mut(index)?;
        let buffer = data(attr) as *mut u8;
        attr.__bindgen_anon_1.data = substitute as u64;
        // SAFETY: The kernel has taken this attribute of this command for an output, so it points to
        // a buffer of its length. `substitute` is another, by the contract.
        unsafe { ptr::copy_nonoverlapping(buffer, substitute, writable) };
        let result = self.send();
        // SAFETY: As above.
        unsafe { ptr::copy_nonoverlapping(substitute, buffer, writable) };
        self.attrs().get_mut(index)?.__bindgen_anon_1.data = buffer as u64;
        Some(result)
    }

    fn send_by_plan(&mut self, plan: &mut Option<(Plan, usize)>) -> Result {
        if INTERFACE.get().lacks(self.command()) {
            return Err(Errno::EPROTONOSUPPORT);
        }
        let Some((plan, calls)) = plan else {
            return self.send();
        };
        *calls += 1;
        match plan {
            Plan::Record(replies) => self.record(*calls, replies),
            Plan::Redirect {
                reply,
                writable,
                memory,
                result,
            } if reply.call == *calls => {
                let substitute = memory.pointer(MAX_BYTES - *writable, reply.bytes)?;
                // SAFETY: The range has just been checked, and the first half may be written.
                *result = unsafe { self.redirect(reply, substitute, *writable) };
                result.unwrap_or_else(|| self.send())
            }
            Plan::Redirect { .. } => self.send(),
        }
    }
}

/// Stands for the C library's `ioctl`, in the whole process.
///
/// That is variadic. On x86-64 and arm64 Linux, its third argument is passed like a fixed one.
///
/// # Safety
///
/// As for ioctl(2).
#[no_mangle]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let result = if request == VERBS_IOCTL {
        // INVARIANT: This is what the argument of such a request is, by the contract.
        let mut request = Request {
            fd,
            header: argument.cast(),
        };
        PLAN.with_borrow_mut(|plan| request.send_by_plan(plan))
            .map(|()| 0)
    } else {
        // SAFETY: By the contract.
        unsafe { system_call(fd, request, argument) }
    };
    result.unwrap_or_else(|errno| {
        errno.set();
        -1
    })
}

/// Returns how many handles of the type `object` the context of `fd` has, up to 64.
pub(crate) fn count_handles(fd: c_int, driver_id: u32, object: u32) -> Result<u32> {
    #[repr(C)]
    struct InfoHandles(c::ib_uverbs_ioctl_hdr, [c::ib_uverbs_attr; 3]);

    let attr = |id: u32, bytes: usize, data: u64| {
        let mut attr = c::ib_uverbs_attr {
            attr_id: id as u16,
            len: bytes as u16,
            ..Default::default()
        };
        attr.__bindgen_anon_1.data = data;
        attr
    };
    let mut total = 0u32;
    let mut handles = [0u32; 64];
    let header = c::ib_uverbs_ioctl_hdr {
        length: size_of::<InfoHandles>() as u16,
        object_id: c::UVERBS_OBJECT_DEVICE as u16,
        method_id: c::UVERBS_METHOD_INFO_HANDLES as u16,
        num_attrs: 3,
        driver_id,
        ..Default::default()
    };
    let attrs = [
        attr(
            c::UVERBS_ATTR_INFO_OBJECT_ID,
            size_of::<u64>(),
            object.into(),
        ),
        attr(
            c::UVERBS_ATTR_INFO_TOTAL_HANDLES,
            size_of_val(&total),
            &raw mut total as u64,
        ),
        attr(
            c::UVERBS_ATTR_INFO_HANDLES_LIST,
            size_of_val(&handles),
            &raw mut handles as u64,
        ),
    ];
    let mut request = InfoHandles(header, attrs);
    // SAFETY: The request is complete, and each of its outputs points to a buffer of its length.
    unsafe { system_call(fd, VERBS_IOCTL, (&raw mut request).cast()) }?;
    Ok(total)
}
