// SPDX-License-Identifier: GPL-2.0

//! The opcodes of work requests, and the result of posting them.

use crate::util::text::named;
use kernel::prelude::*;

named! {
    /// The opcode of a work request, named without `IB_WR_`.
    Opcode {
        /// A message.
        Send = "SEND",
        /// A message with immediate data.
        SendImm = "SEND_WITH_IMM",
        /// A message that invalidates a remote MR.
        SendInv = "SEND_WITH_INV",
        /// A write to a remote MR.
        Write = "RDMA_WRITE",
        /// A write that also consumes a receive.
        WriteImm = "RDMA_WRITE_WITH_IMM",
        /// A read from a remote MR.
        Read = "RDMA_READ",
        /// A read that invalidates the local MR.
        ReadInv = "RDMA_READ_WITH_INV",
        /// An atomic compare and swap.
        CompareSwap = "ATOMIC_CMP_AND_SWP",
        /// An atomic addition.
        FetchAdd = "ATOMIC_FETCH_AND_ADD",
        /// Makes an MR valid.
        Register = "REG_MR",
        /// Makes an MR invalid.
        Invalidate = "LOCAL_INV",
        /// A compare and swap of some bits. Few devices have this opcode, or those that follow.
        MaskedCompareSwap = "MASKED_ATOMIC_CMP_AND_SWP",
        /// An addition in several fields of a word.
        MaskedFetchAdd = "MASKED_ATOMIC_FETCH_AND_ADD",
        /// An atomic write of one word.
        AtomicWrite = "ATOMIC_WRITE",
        /// A flush to remote memory.
        Flush = "FLUSH",
        /// Binds a memory window, which only user processes have.
        BindMw = "BIND_MW",
        /// A datagram that the adapter segments.
        Lso = "LSO",
        /// A receive, which has no opcode in the verbs.
        Receive = "receive",
    }
}

impl Opcode {
    /// Tells whether the payload goes into a receive.
    pub(crate) fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm | Self::SendInv)
    }

    /// Tells whether the payload goes into a remote MR.
    pub(crate) fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteImm)
    }

    /// Tells whether the payload comes from a remote MR.
    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::ReadInv)
    }

    /// Tells whether it works on one word of a remote MR, and returns the word's old value.
    pub(crate) fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::CompareSwap | Self::FetchAdd | Self::MaskedCompareSwap | Self::MaskedFetchAdd
        )
    }

    /// Tells whether it changes an MR, and sends nothing.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Register | Self::Invalidate)
    }

    /// Tells whether it registers or invalidates an MR.
    pub(crate) fn changes_mr(self) -> bool {
        self.is_local() || matches!(self, Self::SendInv | Self::ReadInv)
    }

    /// Tells whether it has a remote address.
    pub(crate) fn is_remote(self) -> bool {
        self.is_write() || self.is_read() || self.is_atomic()
    }

    /// Tells whether it consumes a receive at the responder.
    pub(crate) fn consumes_receive(self) -> bool {
        self.is_send() || self == Self::WriteImm
    }

    /// Tells whether the device writes to the memory of its SGEs.
    pub(crate) fn scatters(self) -> bool {
        self.is_read() || self.is_atomic() || self == Self::Receive
    }
}

/// What a driver made of a chain of work requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Posted {
    /// It took them all.
    All,
    /// It failed, with `bad_wr` at this index in the chain, if it pointed into the chain.
    Refused(Error, Option<usize>),
}

impl Posted {
    /// Returns the driver's error, if it gave one.
    pub(crate) fn result(self) -> Result {
        match self {
            Self::All => Ok(()),
            Self::Refused(error, _) => Err(error),
        }
    }
}
