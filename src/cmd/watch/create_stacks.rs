// SPDX-License-Identifier: GPL-2.0

//! The call stacks that created the CQs that are alive.

use super::reader::CqReader;
use crate::{
    sys::layout::Address,
    trace::{
        stack::{self, Frames},
        Call, EntryHandler, EntryHooks, Function, StackDepot,
    },
    util::{btf::Argument, error::DetailedError, hash_table::Table},
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::{prelude::*, sync::Arc};

const MAX_CQS: usize = 16384;
const MAX_STACKS: usize = 256;

/// Every way to create a CQ calls this.
const ADD: Function = Function(c"ib_core:rdma_restrack_add");
const DELETE: Function = Function(c"ib_core:rdma_restrack_del");
const COMMIT_DELETE: Function = Function(c"ib_core:rdma_restrack_commit_del");
/// All three take only the `rdma_restrack_entry`.
const ENTRY: Argument = Argument { index: 0, size: 8 };

pub(super) struct CreateStacks {
    reader: Arc<CqReader>,
    /// From the address of a CQ to the index of its stack.
    alive: Table<1>,
    stacks: StackDepot,
}

impl CreateStacks {
    pub(super) fn new(reader: Arc<CqReader>) -> Result<Arc<Self>> {
        let create_stacks = Self {
            reader,
            alive: Table::new(MAX_CQS)?,
            stacks: StackDepot::new(MAX_STACKS)?,
        };
        Ok(Arc::new(create_stacks, GFP_KERNEL)?)
    }

    /// Starts to record.
    pub(super) fn hook(this: &Arc<Self>) -> Result<EntryHooks<Self>, DetailedError> {
        // A kernel that does not delete in two steps has no function for the second.
        EntryHooks::new(&[ADD, DELETE, COMMIT_DELETE], this.clone())
            .or_else(|_| EntryHooks::new(&[ADD, DELETE], this.clone()))
    }

    /// Returns the index of the stack that created `cq`. Safe in any context.
    pub(super) fn of(&self, cq: Address) -> Option<usize> {
        self.alive
            .get(cq.0)
            .map(|[index]| index.load(Relaxed) as usize)
    }

    pub(super) fn stack(&self, index: usize) -> Option<Frames> {
        self.stacks.get(index)
    }
}

impl EntryHandler for CreateStacks {
    fn entered(&self, call: &Call<'_>) {
        let Some(cq) = self.reader.restrack.cq_around(Address(call.get(ENTRY))) else {
            return;
        };
        // On an add too, in case the delete of an earlier CQ at this address was not seen.
        self.alive.remove(cq.address.0);
        // Unwinding would show in the latencies that a run beside the watch measures.
        if call.function == ADD && !cq.owner.is_us() {
            if let Some(index) = self.stacks.save(&stack::capture(call.site)) {
                self.alive.insert(cq.address.0, [index as u64]);
            }
        }
    }
}
