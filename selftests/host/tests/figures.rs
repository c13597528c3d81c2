// SPDX-License-Identifier: GPL-2.0

//! Rates, sizes and percentiles, against exact arithmetic.

use crate::{
    report::{latency::Latency, Fraction, Value},
    seeded::for_seeds,
    util::{random::Random, text::size},
};

#[test]
fn fractions_show_three_digits() {
    for (dividend, divisor, shown) in [
        (0, 7, "0"),
        (72, 1, "72"),
        (1, 2, "0.5"),
        (2, 3, "0.667"),
        (1, 4096, "0.000244"),
        (9996, 1000, "10"),
        (123_456, 10, "12346"),
        (5, 0, "5"),
        (u64::MAX, 1, "18446744073709551615"),
    ] {
        assert_eq!(Fraction(dividend, divisor).to_string(), shown);
    }
}

#[test]
fn fractions_are_within_half_a_percent() {
    for_seeds(20_000, |random| {
        let (dividend, divisor) = (random.magnitude(), (random.magnitude() >> 4).max(1));
        let exact = dividend as f64 / divisor as f64;
        let shown: f64 = Fraction(dividend, divisor).to_string().parse().unwrap();
        let close = (shown - exact).abs() <= (exact * 0.005).max(0.5e-9) * 1.001;
        assert!(close, "{dividend}/{divisor} is not {shown}");
    });
}

#[test]
fn sizes_are_rounded_to_a_tenth_of_their_unit() {
    assert_eq!(size(4095).to_string(), "4095 bytes");
    assert_eq!(size(4608).to_string(), "4.5 KiB");
    for_seeds(5000, |random| {
        let bytes = random.magnitude();
        let shown = size(bytes).to_string();
        let (number, unit) = shown.split_once(' ').unwrap();
        let units = ["bytes", "KiB", "MiB", "GiB"];
        let unit = 1024f64.powi(units.iter().position(|&it| it == unit).unwrap() as i32);
        let error = bytes as f64 / unit - number.parse::<f64>().unwrap();
        assert!(error.abs() < 0.052, "{bytes} bytes are not {shown}");
    });
}

fn histogram(durations: &[u64]) -> Latency {
    let mut latency = Latency::new().unwrap();
    durations.iter().for_each(|&nanos| latency.add(nanos));
    latency
}

#[test]
fn percentiles_of_merged_histograms_are_within_one_part_in_64() {
    for_seeds(200, |random| {
        let (count, most) = (1 + random.below(300), random.magnitude());
        let duration = |_| match random.one_in(4) {
            true => random.magnitude(),
            false => random.between(most / 2, most),
        };
        let mut durations: Vec<_> = (0..count).map(duration).collect();
        let (some, others) = durations.split_at(random.below(count + 1));
        let mut latency = histogram(some);
        latency.merge(&histogram(others));

        durations.sort_unstable();
        for percent in [0, 1, 50, 90, 99, 100] {
            let exact = durations[(count * percent).div_ceil(100).max(1) - 1];
            let found = latency.percentile(percent as u64).unwrap();
            assert!(found.abs_diff(exact) <= exact / 64, "{found} for {exact}");
        }
        let summary = latency.summary().unwrap();
        let figures = summary.fields().iter().map(|(_, value)| match value {
            Value::Unsigned(nanos) => *nanos,
            _ => panic!("a figure is missing"),
        });
        let figures: Vec<_> = figures.collect();
        assert!(figures.is_sorted());
        assert_eq!(figures.first(), durations.first());
        assert_eq!(figures.last(), durations.last());
    });
}

#[test]
fn latency_that_was_not_measured_is_not_zero() {
    let summary = histogram(&[]).summary().unwrap();
    let mut fields = summary.fields().iter();
    assert!(fields.all(|(_, value)| matches!(value, Value::Unknown)));
}

/// A `seed=` from an old report must go on repeating its run.
#[test]
fn the_generator_is_splitmix64() {
    let mut random = Random::new(0);
    let bits = [random.bits(), random.bits()];
    assert_eq!(bits, [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
}

#[test]
fn shuffling_reaches_every_order() {
    let mut orders = std::collections::BTreeSet::new();
    for_seeds(500, |random| {
        let mut items = [0, 1, 2, 3];
        random.shuffle(&mut items);
        assert!((0..4).all(|item| items.contains(&item)));
        orders.insert(items);
    });
    assert_eq!(orders.len(), 24);
}
