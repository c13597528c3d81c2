// SPDX-License-Identifier: GPL-2.0

//! The faults that unmodified drivers are known to have.

use crate::util::text::named;

/// A fault of one driver.
#[derive(Debug)]
pub(crate) struct KnownFault {
    /// What a run sees of it.
    pub(crate) symptom: Symptom,
    /// The function at fault, and what it does wrong.
    pub(crate) cause: &'static str,
}

/// A fault of an unmodified driver that an injected failure runs into.
#[derive(Debug)]
pub(crate) struct FragilePath {
    /// What a report calls it.
    pub(crate) name: &'static str,
    /// The functions that are on the stack of that failure.
    pub(crate) functions: &'static [&'static str],
    /// A function that the work must also call, for the failure to matter.
    pub(crate) only_with: Option<&'static str>,
    /// The function that then warns, if that is all that follows. Otherwise the kernel or the
    /// device is damaged for good, and the failure is injected only on request.
    pub(crate) warns_in: Option<&'static str>,
    /// The function at fault, and what it does wrong.
    pub(crate) cause: &'static str,
}

named! {
    /// What a run sees of a known fault. Several drivers may show the same.
    Symptom {
        /// The deepest SRQ is one request short of the advertised depth.
        SrqDepthOffByOne = "srq-depth-off-by-one",
        /// Data goes to or comes from the wrong bytes of an on-demand MR.
        OnDemandDataMisplaced = "on-demand-data-misplaced",
        /// A window's key reaches all of its MR.
        WindowBoundsIgnored = "window-bounds-ignored",
        /// A window can be bound to a range that wraps around the address space.
        BindWrapsAround = "bind-wraps-around",
        /// A process's completion of a SEND with invalidate lacks `IBV_WC_WITH_INV`.
        InvalidateFlagMissing = "invalidate-flag-missing",
        /// A user MR is at its address in the process, whatever `iova` it was given.
        IovaIgnored = "iova-ignored",
        /// The kernel warns at a user MR whose range wraps around.
        HugeMrWarns = "huge-mr-warns",
        /// A process's receive of no SGE is refused.
        EmptyReceiveRefused = "empty-receive-refused",
        /// A move to RESET returns `EINVAL`, and is made all the same.
        ResetReturnsError = "reset-returns-error",
        /// A QP that was reset cannot go to INIT again.
        InitRefusedAfterReset = "init-refused-after-reset",
        /// After a reset, completions are lost or name the wrong requests.
        CompletionsWrongAfterReset = "completions-wrong-after-reset",
        /// A QP that was reset with sends outstanding stalls when it is used again.
        StallAfterReset = "stall-after-reset",
        /// A send that was posted in SQD is not sent on the return to RTS.
        StallAfterSqd = "stall-after-sqd",
        /// Fenced requests stall when they are retransmitted.
        FenceStallsRetry = "fence-stalls-retry",
        /// A send that waits for a receive runs out of transport retries.
        RnrWaitTimesOut = "rnr-wait-uses-retries",
        /// A UC QP goes to ERR at a message that is too long, without a length error.
        UcLengthFailsQp = "uc-length-fails-qp",
        /// A QP that was attached to a group cannot be detached.
        AttachRacesDetach = "attach-races-detach",
        /// A poll gives `EINVAL` while another QP of its CQ is being destroyed.
        PollFindsDestroyedQp = "poll-finds-destroyed-qp",
        /// A fenced WRITE overtakes the READs before it.
        WriteIgnoresFence = "write-ignores-fence",
        /// A fenced READ fails, and `bad_wr` is not set.
        FencedReadFails = "fenced-read-fails",
        /// A later request completes before a READ.
        ReadOvertaken = "read-overtaken",
        /// A READ that is flushed completes twice.
        ReadFlushedTwice = "read-flushed-twice",
        /// An MR starts at its first SG entry, and not at the offset in that.
        SgOffsetIgnored = "sg-offset-ignored",
        /// A READ of no SGE is refused.
        EmptyReadRefused = "empty-read-refused",
        /// `IB_WR_LOCAL_INV` is refused.
        LocalInvRefused = "local-inv-refused",
        /// `IB_WR_SEND_WITH_IMM` is refused.
        SendWithImmRefused = "send-with-imm-refused",
        /// A SEND of more than two SGEs is refused, although the QP was granted them.
        WideSendRefused = "wide-send-refused",
        /// After a request is refused, valid ones get `ENOMEM`, and a flush completes it.
        RefusalBlocksQueue = "refusal-blocks-queue",
        /// `IB_EVENT_SQ_DRAINED` does not come.
        NoSqDrainedEvent = "no-sq-drained-event",
        /// `IB_EVENT_QP_LAST_WQE_REACHED` does not come.
        NoLastWqeEvent = "no-last-wqe-event",
        /// A flush raises no event on a CQ that is armed for solicited completions.
        FlushIsUnsolicited = "flush-is-unsolicited",
        /// Arming for solicited completions cancels an arming for all.
        SolicitedCancelsAll = "solicited-cancels-all",
        /// A solicited SEND raises an event at the sender, and none at the receiver.
        SolicitedAtSender = "solicited-at-sender",
        /// Arming for solicited completions arms for all.
        SolicitedArmsForAll = "solicited-arms-for-all",
        /// The same, but only together with `IB_CQ_REPORT_MISSED_EVENTS`.
        ReportMissedArmsForAll = "report-missed-arms-for-all",
    }
}
