// SPDX-License-Identifier: GPL-2.0

//! The choice of the call site that has taken leaked references.

use crate::ledger::analysis::{
    gauge::Gauge,
    takers::{
        cancel_local_pairs, choose_by_code, choose_by_puts, has_begun_to_grow,
        has_per_cpu_decrement,
    },
};

#[test]
fn hooks_wait_for_two_new_highs_after_the_warm_up() {
    let grows = |values: &[i64]| {
        let mut gauge = Gauge::new(0, 0);
        for &value in values {
            gauge.interval(value).unwrap();
        }
        has_begun_to_grow(&gauge)
    };
    assert!(grows(&[5, 6, 7]));
    assert!(grows(&[0, 1, 1, 1, 2]));
    for healthy in [&[][..], &[9, 10], &[9, 9, 9], &[0, 3, 0, 3], &[0, 1, 2, 2]] {
        assert!(!grows(healthy), "{healthy:?}");
    }
}

#[test]
fn the_taker_without_a_put_is_chosen() {
    assert_eq!(choose_by_puts(&[100], &[], 100), Some(0));
    assert_eq!(choose_by_puts(&[700, 300, 100], &[300, 700], 100), Some(2));
    // It leaks in one call of ten.
    assert_eq!(choose_by_puts(&[5000, 1000], &[5000, 900], 100), Some(1));
    // Some references are in use at the reading.
    assert_eq!(choose_by_puts(&[700, 102], &[697], 100), Some(1));
}

#[test]
fn a_put_belongs_to_a_take_in_its_own_function() {
    let (mut takes, mut puts) = ([100, 100, 100, 300], [100, 200]);
    cancel_local_pairs(&mut takes, &mut puts, &|take, _| take != 0, 100);
    assert_eq!((takes, puts), ([100, 0, 100, 300], [0, 200]));
}

#[test]
fn puts_that_leave_a_doubt_choose_nobody() {
    // The leak is inline, and the hooked taker puts what it takes.
    assert_eq!(choose_by_puts(&[100], &[100], 100), None);
    // Either could own the put.
    assert_eq!(choose_by_puts(&[100, 100], &[100], 100), None);
    // The site whose count fits is paired with a put, and the other one leaks.
    assert_eq!(choose_by_puts(&[300, 100], &[200, 100], 100), Some(0));
    // Its puts are spread over two sites, so that both takers are unpaired.
    assert_eq!(choose_by_puts(&[300, 100], &[200, 50, 50], 100), None);
    assert_eq!(choose_by_puts(&[50, 50], &[], 100), None);
    assert_eq!(choose_by_puts(&[2], &[], 2), None);
}

#[test]
fn with_inline_puts_only_a_function_without_one_is_chosen() {
    assert_eq!(choose_by_code(&[900, 100], &|_| false, 100), Some(1));
    assert_eq!(choose_by_code(&[900, 100], &|index| index == 1, 100), None);
    assert_eq!(choose_by_code(&[100, 100], &|index| index == 1, 100), None);
    assert_eq!(choose_by_code(&[900, 50], &|_| false, 100), None);
    assert_eq!(choose_by_code(&[1], &|_| false, 1), None);
}

#[test]
fn an_inline_put_is_told_from_other_per_cpu_code() {
    let has_put = |instruction: &[u8]| has_per_cpu_decrement(&[instruction, &[0xc3]].concat());
    // decl %gs:(%rax), %gs:(%r12) and %gs:0(%rbp)
    assert!(has_put(&[0x65, 0xff, 0x08]));
    assert!(has_put(&[0x65, 0x41, 0xff, 0x0c, 0x24]));
    assert!(has_put(&[0x65, 0xff, 0x4d, 0x00]));
    // incl %gs:(%rax), decl %gs:0(%rip) and decl (%rax)
    assert!(!has_put(&[0x65, 0xff, 0x00]));
    assert!(!has_put(&[0x65, 0xff, 0x0d, 0, 0, 0, 0]));
    assert!(!has_put(&[0x90, 0xff, 0x08]));
}
