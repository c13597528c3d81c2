// SPDX-License-Identifier: GPL-2.0

//! Numbers and durations, in the forms in which people write them.

/// Reads `4096`, `4,096`, `0x1000`, or a decimal number with a binary unit: `4k`, `4KB`, `4KiB`.
pub(super) fn number(word: &str) -> Option<u64> {
    if let Some(digits) = word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        // `from_str_radix` alone would take a sign.
        return u64::from_str_radix(digits, 16)
            .ok()
            .filter(|_| !digits.starts_with('+'));
    }
    let digits = word.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let mut unit = word.strip_prefix(digits)?.chars();
    let shift = match unit.next().map(|c| c.to_ascii_lowercase()) {
        None => 0,
        Some('k') => 10,
        Some('m') => 20,
        Some('g') => 30,
        Some('t') => 40,
        Some(_) => return None,
    };
    if !is_any_of(unit.as_str(), &["", "b", "ib"]) {
        return None;
    }
    decimal(digits)?.checked_mul(1 << shift)
}

/// Reads `128`, `0x80` or `000080`. Drivers pad only hexadecimal numbers with zeros.
pub(super) fn logged(word: &str) -> Option<u32> {
    let prefixed = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    let digits = prefixed.unwrap_or(word);
    let is_decimal = !word.starts_with('0') && word.bytes().all(|byte| byte.is_ascii_digit());
    let number = u32::from_str_radix(digits, if is_decimal { 10 } else { 16 });
    number.ok().filter(|_| !digits.starts_with('+'))
}

/// Reads a number of seconds: `90`, `90s`, `5m`, `5min`, `1h30m`, `2d`.
pub(super) fn seconds(word: &str) -> Option<u64> {
    const UNITS: [(&[&str], u64); 4] = [
        (&["s", "sec", "secs", "second", "seconds"], 1),
        (&["m", "min", "mins", "minute", "minutes"], 60),
        (&["h", "hr", "hrs", "hour", "hours"], 60 * 60),
        (&["d", "day", "days"], 24 * 60 * 60),
    ];
    let with_units = || {
        let mut rest = word;
        let mut total = 0u64;
        while !rest.is_empty() {
            let (count, after_count) = split_before(rest, |c| c.is_ascii_alphabetic());
            let (unit, after_unit) = split_before(after_count, |c| c.is_ascii_digit());
            let (_, length) = UNITS.iter().find(|(names, _)| is_any_of(unit, names))?;
            total = total.checked_add(decimal(count)?.checked_mul(*length)?)?;
            rest = after_unit;
        }
        Some(total)
    };
    // Units of time come first, so that `m` means minutes.
    with_units().or_else(|| number(word))
}

/// Reads `yes`, `no`, and their usual synonyms.
pub(super) fn flag(word: &str) -> Option<u64> {
    if is_any_of(word, &["y", "yes", "on", "true"]) {
        Some(1)
    } else if is_any_of(word, &["n", "no", "off", "false"]) {
        Some(0)
    } else {
        number(word).filter(|&value| value <= 1)
    }
}

/// Tells whether `word` has the form of one number, and is as likely to be meant as a list.
///
/// `128,256` and `100,200` are such. `1,000`, `4,096` and `65,536` are not.
pub(super) fn could_be_list(word: &str) -> bool {
    let all_groups = |is_round: fn(u64) -> bool| {
        let mut groups = word.split(',');
        groups.all(|group| !group.starts_with('0') && decimal(group).is_some_and(is_round))
    };
    word.contains(',') && (all_groups(u64::is_power_of_two) || all_groups(|group| group % 10 == 0))
}

/// Reads decimal digits, which may be in groups of three with `,` or `_` between them.
fn decimal(digits: &str) -> Option<u64> {
    let mut groups = digits.split([',', '_']);
    let first = groups.next()?;
    let is_grouped = first.len() < digits.len();
    // `1,5` and `0,500` are fractions in much of the world.
    if is_grouped && (first.len() > 3 || first.starts_with('0')) {
        return None;
    }
    let value_of = |group: &str| {
        group
            .parse::<u64>()
            .ok()
            .filter(|_| !group.starts_with('+'))
    };
    groups.try_fold(value_of(first)?, |total, group| {
        let value = value_of(group).filter(|_| group.len() == 3)?;
        total.checked_mul(1000)?.checked_add(value)
    })
}

fn is_any_of(word: &str, known: &[&str]) -> bool {
    known.iter().any(|known| known.eq_ignore_ascii_case(word))
}

/// Splits `text` before the first character for which `ends` holds, or else at its end.
pub(super) fn split_before(text: &str, ends: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(ends).unwrap_or(text.len()))
}
