// SPDX-License-Identifier: GPL-2.0

//! The ownership of a library's objects, and its ways of returning errors.

use crate::{Errno, Result};
use nix::{
    fcntl::{fcntl, FcntlArg, OFlag},
    libc,
};
use std::{
    any::Any,
    cell::{Cell, RefCell},
    ffi::c_int,
    mem,
    os::fd::BorrowedFd,
    ptr::NonNull,
    rc::Rc,
};

/// A verb that destroys a `T`, and its name.
pub(crate) type Destroy<T> = (&'static str, unsafe extern "C" fn(*mut T) -> c_int);

thread_local! {
    static FAILED_DESTROY: Cell<Option<(&'static str, Errno)>> = const { Cell::new(None) };
}

/// Returns the first destroy that has failed since the last call, with its error.
pub fn take_failed_destroy() -> Option<(&'static str, Errno)> {
    FAILED_DESTROY.take()
}

pub(crate) fn note_destroy(verb: &'static str, result: Result) {
    let failure = result.err().map(|errno| (verb, errno));
    FAILED_DESTROY.set(FAILED_DESTROY.get().or(failure));
}

/// Converts what a verb has just returned: 0, an errno of either sign, or -1 with `errno` set.
pub(crate) fn status(returned: c_int) -> Result {
    match returned {
        0 => Ok(()),
        -1 => Err(Errno::last()),
        errno => Err(Errno::from_raw(errno.wrapping_abs())),
    }
}

/// Makes reads of `fd` fail with `EAGAIN` when there is no event.
///
/// # Safety
///
/// `fd` is open.
pub(crate) unsafe fn set_nonblocking(fd: c_int) -> Result {
    // SAFETY: It is open by the contract.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)
}

/// Waits up to `millis` for `fd` to have something to read, and tells whether it has.
pub(crate) fn is_readable(fd: c_int, millis: c_int) -> Result<bool> {
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: There is one entry, which may be written.
    Errno::result(unsafe { libc::poll(&mut entry, 1, millis) })?;
    Ok(entry.revents & libc::POLLIN != 0)
}

/// One object of a library.
///
/// # Invariants
///
/// `raw` is live until this is dropped, and so is each object that it points to.
pub(crate) struct Handle<T> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    parents: RefCell<Vec<Rc<dyn Any>>>,
}

impl<T: 'static> Handle<T> {
    /// Takes over what `create` returns, or else returns the errno that it has set.
    ///
    /// # Safety
    ///
    /// `create` returns null, or a new object that `destroy` is right for and that points to no
    /// objects but `parents` and theirs.
    pub(crate) unsafe fn new(
        create: impl FnOnce() -> *mut T,
        destroy: Destroy<T>,
        parents: Vec<Rc<dyn Any>>,
    ) -> Result<Rc<Self>> {
        Errno::clear();
        let raw = NonNull::new(create()).ok_or_else(Errno::last)?;
        Ok(Rc::new(Self {
            raw,
            destroy,
            parents: RefCell::new(parents),
        }))
    }

    pub(crate) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Returns what `field` copies from the object.
    pub(crate) fn read<F>(&self, field: impl FnOnce(&T) -> F) -> F {
        // SAFETY: It is live by the invariant. The libraries change it only within a verb, and a
        // handle cannot leave its thread.
        field(unsafe { self.raw.as_ref() })
    }

    /// Keeps `parent` alive for as long as this.
    pub(crate) fn keep(&self, parent: Rc<dyn Any>) {
        self.parents.borrow_mut().push(parent);
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let (verb, destroy) = self.destroy;
        // SAFETY: The object is live by the invariant, and each one that points to it has gone.
        let result = status(unsafe { destroy(self.raw.as_ptr()) });
        note_destroy(verb, result);
        // Unless the kernel has no such object, it is still there and may still use them.
        if result.is_err_and(|errno| errno != Errno::ENOENT) {
            mem::forget(self.parents.take());
        }
    }
}
