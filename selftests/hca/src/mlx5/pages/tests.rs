// SPDX-License-Identifier: GPL-2.0

//! The pool against a driver that answers every request at once.

use super::*;

const QP: u64 = 1024;

fn started() -> Pool {
    let mut pool = Pool::default();
    pool.give((0..START_PAGES).collect()).unwrap();
    pool.start();
    pool
}

/// Answers one request. Returns false if there is none.
fn answer(pool: &mut Pool, now: Instant) -> bool {
    match pool.request(now) {
        None => return false,
        Some(pages @ 1..) => pool.give((0..pages.unsigned_abs()).collect()).unwrap(),
        Some(pages) => drop(pool.take(pages.unsigned_abs())),
    }
    pool.close_request();
    true
}

fn settle(pool: &mut Pool, now: Instant) {
    answer(pool, now);
    assert!(!answer(pool, now), "one answer should be enough");
}

fn create(pool: &mut Pool, now: Instant) -> Result<(), Status> {
    if !pool.charge(QP)? {
        assert!(answer(pool, now));
        assert!(pool.charge(QP)?);
    }
    Ok(())
}

/// Creates and destroys `count` QPs. Returns the pages held at the peak and at the end.
fn burst(pool: &mut Pool, count: u64, now: Instant) -> (u64, u64) {
    (0..count).for_each(|_| create(pool, now).unwrap());
    let peak = pool.held();
    (0..count).for_each(|_| pool.uncharge(QP));
    settle(pool, now);
    (peak, pool.held())
}

#[test]
fn a_burst_gives_back_what_it_took() {
    let mut pool = started();
    pool.mark();
    assert_eq!(burst(&mut pool, 4096, Instant::now()), (1160, 264));
    assert_eq!((pool.given, pool.returned), (896, 896));
}

#[test]
fn lost_bytes_accumulate_until_teardown() {
    let mut pool = started();
    pool.faults.lose = 256;
    let held = [(); 3].map(|()| burst(&mut pool, 4096, Instant::now()).1);
    assert_eq!(held, [392, 648, 904]);
    assert_eq!(pool.in_use(), OWN_PAGES + 3 * 256);
    pool.stop();
    assert_eq!(pool.take(u64::MAX).len(), 904);
}

#[test]
fn late_pages_are_held_until_the_delay_ends() {
    let mut pool = started();
    let now = Instant::now();
    pool.faults.late = Duration::from_secs(3);
    assert_eq!([(); 3].map(|()| burst(&mut pool, 2048, now).1), [648; 3]);
    settle(&mut pool, now + Duration::from_secs(2));
    assert_eq!(pool.held(), 648);
    settle(&mut pool, now + Duration::from_secs(3));
    assert_eq!(pool.held(), START_PAGES);
}

#[test]
fn a_limit_refuses_the_create_that_would_exceed_it() {
    let mut pool = started();
    let now = Instant::now();
    pool.faults.limit = Some(500);
    (0..(500 - OWN_PAGES) * 4).for_each(|_| create(&mut pool, now).unwrap());
    assert_eq!(create(&mut pool, now), Err(Status::ExceedsLimit));
    assert_eq!(pool.held(), 500);
}

#[test]
fn pages_in_use_are_never_handed_back() {
    let mut pool = started();
    let now = Instant::now();
    (0..1024).for_each(|_| create(&mut pool, now).unwrap());
    pool.faults.limit = Some(1);
    pool.take(u64::MAX);
    assert_eq!(pool.held(), OWN_PAGES + 256);
}

#[test]
fn one_request_is_open_at_a_time() {
    let mut pool = started();
    let now = Instant::now();
    assert_eq!(pool.charge(200 * PAGE_SIZE), Ok(false));
    assert_eq!(pool.request(now), Some(128));
    assert_eq!(pool.request(now), None);
    pool.cannot_give();
    assert!(pool.close_request());
    assert_eq!(pool.request(now), None);
}
