// SPDX-License-Identifier: GPL-2.0

//! How long a healthy RC QP can be silent while it retransmits.

/// The unit of an ACK timeout, in nanoseconds.
const TIMEOUT_UNIT: u64 = 4096;
/// The largest exponent of an ACK timeout.
const MAX_TIMEOUT: u8 = 31;
/// An adapter may round a short timeout up to a minimum of its own. This is the one allowed for.
const MIN_HARDWARE_TIMEOUT: u8 = 16;
/// The largest retry count, which rxe takes to mean no limit.
const MAX_RETRY_COUNT: u8 = 7;

/// Returns the ACK timeout that has this exponent.
pub(crate) fn ack_timeout_nanos(exponent: u8) -> u64 {
    TIMEOUT_UNIT << exponent.min(MAX_TIMEOUT)
}

/// Returns the delay that an RNR NAK with this code asks for.
pub(crate) fn rnr_timer_nanos(code: u8) -> u64 {
    // From 20 us at 2, the delay doubles at every second code. 0 comes after 31.
    let code = if (1..32).contains(&code) { code } else { 32 };
    let base = if code % 2 == 0 || code == 1 {
        10_000
    } else {
        15_000
    };
    base << (code / 2)
}

/// The attributes of a QP that bound its retransmissions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RetryPolicy {
    /// The exponent of the ACK timeout. 0 is no timeout, as on iWARP, where TCP retransmits.
    pub(crate) ack_timeout: u8,
    /// How often a request is sent again.
    pub(crate) retry_count: u8,
    /// Whether the timeout is a kernel timer, and not an adapter's.
    pub(crate) uses_kernel_timer: bool,
}

impl RetryPolicy {
    /// Tells whether a request whose packets are all dropped is sure to end in an error.
    pub(crate) fn is_bounded(self) -> bool {
        self.ack_timeout != 0 && self.retry_count < MAX_RETRY_COUNT
    }

    /// Returns the longest time that the first try and all retries can take, in nanoseconds.
    pub(crate) fn max_nanos(self) -> u64 {
        let exponent = self.ack_timeout.min(MAX_TIMEOUT);
        let each_try = if exponent == 0 {
            0
        } else if self.uses_kernel_timer {
            // The timer wheel fires up to an eighth late.
            (TIMEOUT_UNIT << exponent) / 8 * 9
        } else {
            // The specification lets an adapter take four times the timeout to notice it.
            (TIMEOUT_UNIT << exponent.max(MIN_HARDWARE_TIMEOUT)) * 4
        };
        each_try * u64::from(self.retry_count.min(MAX_RETRY_COUNT) + 1)
    }
}
