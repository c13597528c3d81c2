// SPDX-License-Identifier: GPL-2.0

//! Narrowing down a failed path, on made-up networks.

use crate::{
    cmd::traffic::model::diagnosis::{
        Conclusion, Diagnosis, FailedPath, PathFailure, Probe, ProbeResult, MAX_PROBES,
    },
    ib::types::path::{GidEntry, GidType, MTUS},
    seeded::for_seeds,
};

const LOST: ProbeResult = ProbeResult::Failed(PathFailure::Lost);

/// Diagnoses messages of `bytes` from the first of `gids` GIDs, between two ports of one host.
fn diagnose(bytes: u32, gids: u8, mut network: impl FnMut(Probe) -> ProbeResult) -> Diagnosis {
    let entry = |index| GidEntry {
        index,
        gid: ((0xfd00 << 112) | u128::from(index)).into(),
        gid_type: GidType::RoceV2,
    };
    let table: Vec<_> = (0..gids).map(entry).collect();
    let path = FailedPath {
        bytes,
        gid: table.first().copied(),
        table: &table,
        may_be_filtered: true,
    };
    let mut probes = 0;
    let diagnosis = Diagnosis::of(&path, &mut |probe| {
        probes += 1;
        Ok(network(probe))
    });
    assert!(probes <= MAX_PROBES);
    let diagnosis = diagnosis.unwrap();
    assert!(diagnosis.record().is_ok());
    diagnosis
}

/// Sends `probe` over a path of `mtu` that drops each packet whose padded payload exceeds `limit`.
fn narrow(probe: Probe, mtu: u16, limit: u32) -> ProbeResult {
    let mtu = probe.mtu.unwrap_or(mtu);
    if probe.bytes.min(mtu.into()).next_multiple_of(4) <= limit {
        ProbeResult::Arrived(mtu)
    } else {
        LOST
    }
}

#[test]
fn the_largest_packet_is_found_exactly() {
    for_seeds(2000, |random| {
        let mtu = random.pick(&MTUS);
        let limit = random.between(1, 1100) as u32 * 4;
        let bytes = random.between(1, 9000) as u32;
        let diagnosis = diagnose(bytes, 2, |probe| narrow(probe, mtu, limit));
        let packet = bytes.min(mtu.into());
        let expected = if packet <= limit {
            (Conclusion::Works(packet), "unknown")
        } else {
            let working = MTUS
                .into_iter()
                .filter(|&mtu| u32::from(mtu) <= limit)
                .max();
            let conclusion = Conclusion::SmallMtu {
                largest: limit,
                mtu,
                working,
            };
            (conclusion, if limit < 256 { "filter" } else { "mtu" })
        };
        assert_eq!((diagnosis.conclusion, diagnosis.cause()), expected);
    });
}

#[test]
fn one_loss_by_chance_blames_nothing_that_works() {
    for lost in 0..MAX_PROBES {
        for limit in [4096, 980] {
            let mut numbers = 0..;
            let diagnosis = diagnose(65536, 3, |probe| match numbers.next() {
                Some(number) if number == lost => LOST,
                _ => narrow(probe, 1024, limit),
            });
            match diagnosis.conclusion {
                Conclusion::SmallMtu { largest, .. } => assert_eq!(largest, limit),
                _ => assert_eq!(diagnosis.cause(), "unknown"),
            }
        }
    }
}

#[test]
fn the_gids_that_work_are_named() {
    let diagnosis = diagnose(64, 200, |probe| match probe.gid {
        Some(3 | 5) => ProbeResult::Arrived(1024),
        Some(1) => ProbeResult::Untried,
        _ => LOST,
    });
    assert_eq!(diagnosis.cause(), "gid");
    let text = diagnosis.to_string();
    assert!(
        text.ends_with("these do: gid=3 (fd00::3, roce-v2), gid=5 (fd00::5, roce-v2)"),
        "{text}"
    );
}

#[test]
fn a_filter_is_blamed_only_where_the_address_resolves() {
    assert_eq!(diagnose(64, 4, |_| LOST).cause(), "filter");
    for result in [
        ProbeResult::Failed(PathFailure::Unresolved),
        ProbeResult::Untried,
    ] {
        assert_eq!(diagnose(64, 4, |_| result).cause(), "unknown");
    }
}
