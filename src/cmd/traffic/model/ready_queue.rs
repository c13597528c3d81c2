// SPDX-License-Identifier: GPL-2.0

//! The QPs that have something to post, so that a side need not look at all of them.

use kernel::prelude::*;

/// Indices of QPs in the order of their arrival, each at most once.
pub(super) struct ReadyQueue {
    ring: KVVec<u32>,
    is_queued: KVVec<bool>,
    head: usize,
    length: usize,
}

impl ReadyQueue {
    /// Creates an empty queue for indices below `qps`.
    pub(super) fn new(qps: u32) -> Result<Self> {
        Ok(Self {
            ring: KVVec::from_elem(0, qps as usize, GFP_KERNEL)?,
            is_queued: KVVec::from_elem(false, qps as usize, GFP_KERNEL)?,
            head: 0,
            length: 0,
        })
    }

    fn wrap(&self, position: usize) -> usize {
        position.checked_sub(self.ring.len()).unwrap_or(position)
    }

    /// Adds `qp`, unless it is in the queue.
    pub(super) fn push(&mut self, qp: u32) {
        let tail = self.wrap(self.head + self.length);
        if let (Some(is_queued @ false), Some(entry)) =
            (self.is_queued.get_mut(qp as usize), self.ring.get_mut(tail))
        {
            *is_queued = true;
            *entry = qp;
            self.length += 1;
        }
    }

    /// Takes the QP that has waited longest.
    pub(super) fn pop(&mut self) -> Option<u32> {
        self.length = self.length.checked_sub(1)?;
        let qp = *self.ring.get(self.head)?;
        self.head = self.wrap(self.head + 1);
        *self.is_queued.get_mut(qp as usize)? = false;
        Some(qp)
    }
}
