// SPDX-License-Identifier: GPL-2.0

//! How long a QP may be silent.

use crate::{
    cmd::traffic::model::{MIN_STALL_TICKS, TICKS_PER_SECOND},
    ib::types::{rnr_timer_nanos, RetryPolicy},
};

fn policy(ack_timeout: u8, retry_count: u8, uses_kernel_timer: bool) -> RetryPolicy {
    RetryPolicy {
        ack_timeout,
        retry_count,
        uses_kernel_timer,
    }
}

#[test]
fn a_stall_outlasts_every_retry() {
    for (uses_kernel_timer, lateness) in [(true, 1.12), (false, 4.0)] {
        for ack_timeout in 1..=31 {
            for retry_count in 0..=7 {
                let each_try = lateness * 4.096e-6 * 2f64.powi(ack_timeout.into());
                let policy = policy(ack_timeout, retry_count, uses_kernel_timer);
                let sender = policy.stall_ticks(true);
                let receiver = policy.stall_ticks(false);
                let seconds = f64::from(sender) / f64::from(TICKS_PER_SECOND);
                assert!(
                    seconds >= each_try * f64::from(retry_count + 1),
                    "{policy:?}"
                );
                assert!(receiver >= sender + 2 * TICKS_PER_SECOND, "{policy:?}");
            }
        }
    }
}

#[test]
fn short_timeouts_give_a_prompt_verdict() {
    assert_eq!(policy(17, 6, true).stall_ticks(false), MIN_STALL_TICKS);
    assert_eq!(policy(0, 0, false).stall_ticks(false), MIN_STALL_TICKS);
    assert!(policy(18, 6, true).stall_ticks(false) < 11 * TICKS_PER_SECOND);
}

#[test]
fn some_transports_never_give_up() {
    assert!(policy(17, 6, true).is_bounded());
    assert!(!policy(17, 7, true).is_bounded());
    assert!(!policy(0, 6, false).is_bounded());
}

#[test]
fn a_driver_may_report_any_numbers() {
    let wild = policy(u8::MAX, u8::MAX, false);
    let largest = policy(31, 7, false);
    assert_eq!(wild.stall_ticks(false), largest.stall_ticks(false));
}

#[test]
fn rnr_timers_are_those_of_the_specification() {
    let micros = [0, 1, 2, 3, 12, 23, 31].map(|code| rnr_timer_nanos(code) / 1000);
    assert_eq!(micros, [655_360, 10, 20, 30, 640, 30_720, 491_520]);
}
