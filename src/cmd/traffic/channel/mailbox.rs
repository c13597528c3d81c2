// SPDX-License-Identifier: GPL-2.0

//! Carries the control messages of a pass whose two sides are on this host.
//!
//! No device takes part, so the sides can still talk when the driver or the path does not work.

use super::resources::SLOTS;
use crate::{
    cmd::traffic::model::{wire::Frame, Role},
    sys::compat::ENOBUFS,
};
use core::sync::atomic::{
    AtomicBool,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::{new_mutex, prelude::*, sync::Mutex};

/// The frames that one side has sent, and the other has not taken.
#[pin_data]
pub(super) struct Mailbox {
    /// No other lock is taken under this one.
    #[pin]
    frames: Mutex<KVVec<Frame>>,
    /// Whether there are any, so that a poll of nothing takes no lock.
    has_frames: AtomicBool,
    is_closed: AtomicBool,
}

impl Mailbox {
    fn new() -> Result<Pin<KBox<Self>>> {
        let frames = KVVec::with_capacity(SLOTS as usize, GFP_KERNEL)?;
        let mailbox = pin_init!(Self {
            frames <- new_mutex!(frames),
            has_frames: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        KBox::pin_init(mailbox, GFP_KERNEL)
    }

    /// Adds `frame`. Fails if the other side has stopped taking them.
    pub(super) fn push(&self, frame: Frame) -> Result {
        let mut frames = self.frames.lock();
        frames.push_within_capacity(frame).map_err(|_| ENOBUFS)?;
        self.has_frames.store(true, Relaxed);
        Ok(())
    }

    /// Takes the oldest frame.
    pub(super) fn pop(&self) -> Option<Frame> {
        let mut frames = self.frames.lock();
        let frame = frames.remove(0).ok();
        self.has_frames.store(!frames.is_empty(), Relaxed);
        frame
    }

    pub(super) fn has_frames(&self) -> bool {
        self.has_frames.load(Relaxed)
    }

    /// Tells whether the sender has ended its pass. If so, all its frames can be seen.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }
}

/// A [`Mailbox`] for each direction.
pub(in crate::cmd::traffic) struct Mailboxes([Pin<KBox<Mailbox>>; 2]);

impl Mailboxes {
    #[inline(never)]
    pub(in crate::cmd::traffic) fn new() -> Result<Self> {
        Ok(Self([Mailbox::new()?, Mailbox::new()?]))
    }

    /// Returns the one that `sender` fills.
    pub(super) fn of(&self, sender: Role) -> &Mailbox {
        &self.0[sender as usize]
    }

    /// Tells the other side that `sender` has ended its pass.
    pub(in crate::cmd::traffic) fn close(&self, sender: Role) {
        self.of(sender).is_closed.store(true, Release);
    }
}
