// SPDX-License-Identifier: GPL-2.0

//! `wait_until`, on a clock that only its sleeps and the tests advance.

#[path = "../../../src/sys/wait.rs"]
mod source;

use crate::sys::{MILLISECOND, SECOND};
use kernel::prelude::*;
use source::{wait_until, PollMode};
use std::cell::Cell;

const MODES: [PollMode; 4] = [
    PollMode::Spin,
    PollMode::Backoff,
    PollMode::SleepMs(10),
    PollMode::BlockingMs(100),
];

thread_local! {
    static NOW: Cell<u64> = const { Cell::new(0) };
}

fn now() -> u64 {
    NOW.get()
}

fn advance(nanos: u64) {
    NOW.set(now() + nanos);
}

fn sleep(millis: u32) {
    advance(u64::from(millis) * MILLISECOND);
}

fn sleep_micros(micros: u32) {
    advance(u64::from(micros) * 1000);
}

/// Waits up to a second for `is_done`, with polls that take a millisecond.
fn wait(
    mode: PollMode,
    check_stop: &dyn Fn() -> Result,
    is_done: impl Fn() -> bool,
) -> Result<bool> {
    NOW.set(0);
    wait_until(check_stop, SECOND, mode, |_| {
        advance(MILLISECOND);
        Ok(is_done())
    })
}

#[test]
fn a_condition_that_never_holds_times_out_on_time() {
    for mode in MODES {
        assert_eq!(wait(mode, &|| Ok(()), || false), Ok(false));
        assert!((SECOND..SECOND + 20 * MILLISECOND).contains(&now()));
    }
}

#[test]
fn coarse_jiffies_do_not_lengthen_the_timeout() {
    let oversleep = || {
        advance(20 * MILLISECOND);
        Ok(())
    };
    for mode in MODES {
        assert_eq!(wait(mode, &oversleep, || false), Ok(false));
        assert!((SECOND..SECOND + 40 * MILLISECOND).contains(&now()));
    }
}

#[test]
fn the_condition_is_polled_once_more_after_the_timeout() {
    for mode in MODES {
        let is_done = |waited| Ok::<_, Error>(waited >= SECOND);
        let check_stop = || {
            advance(MILLISECOND);
            Ok(())
        };
        assert_eq!(wait_until(&check_stop, SECOND, mode, is_done), Ok(true));
    }
}

#[test]
fn a_pause_does_not_use_up_the_timeout() {
    const PAUSE: u64 = 3600 * SECOND;

    for mode in MODES {
        let pause_once = || {
            if now() < PAUSE {
                advance(PAUSE);
            }
            Ok(())
        };
        let is_done = || now() > PAUSE + SECOND / 3;
        assert_eq!(wait(mode, &pause_once, is_done), Ok(true));
        assert_eq!(wait(mode, &pause_once, || false), Ok(false));
    }
}

#[test]
fn a_stop_ends_a_wait_unless_the_condition_holds() {
    for mode in MODES {
        assert_eq!(wait(mode, &|| Err(EINTR), || false), Err(EINTR));
        assert_eq!(wait(mode, &|| Err(EINTR), || true), Ok(true));
    }
}

#[test]
fn spinning_does_not_sleep_until_the_loop_has_long_been_idle() {
    NOW.set(0);
    PollMode::Spin.rest(49 * MILLISECOND);
    assert_eq!(now(), 0);
    PollMode::Spin.rest(50 * MILLISECOND);
    assert!(now() > 0);
}
