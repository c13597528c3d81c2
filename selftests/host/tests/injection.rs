// SPDX-License-Identifier: GPL-2.0

//! Which requests are failed, and which failure a finding is blamed on.

use crate::{
    cmd::table::{Command, Work},
    commands::accepted,
    ledger::injection::{keys::Inject, FailedSites, Injection, Origin, Site},
    report::{Finding, Kind, Run},
    trace::Request,
    util::text::{Named, Text},
};
use kernel::prelude::*;

const CREATE: &str = "rxe_queue_init+0x1/0x9 [rdma_rxe];__ib_create_cq+0x1/0x9 [ib_core]";
const SEND: &str = "rxe_init_packet+0x1/0x9 [rdma_rxe];rxe_requester+0x1/0x9 [rdma_rxe];kthread";
const MAD: &str = "ib_create_send_mad+0x1/0x9 [ib_core];ib_send_cm_req+0x1/0x9 [ib_cm]";

/// Returns the site of `stack`, whose frames have semicolons between them.
fn site_of(stack: &str, is_ours: bool) -> Site {
    let mut symbols = KVVec::new();
    for symbol in stack.split(';') {
        symbols.push(Text::of(symbol).unwrap(), GFP_KERNEL).unwrap();
    }
    let key = stack.bytes().map(u64::from).sum();
    let is_followed = &|module: &str| module != "xfs";
    Site::new(key, Request::Memory, symbols, is_followed, is_ours)
}

fn settings(keys: &str) -> Inject {
    match accepted(format!("check inject=1 {keys}")) {
        Command::Run(_, Work::Check(check)) => check.inject.unwrap(),
        other => panic!("not a check: {other:?}"),
    }
}

/// Plans for work whose `trials` each make two calls from each of `stacks`.
fn planned(keys: &str, earlier: &FailedSites, stacks: &[&str], trials: u32) -> Injection {
    let mut injection = Injection::new(settings(keys), earlier.clone());
    for (index, stack) in stacks.iter().enumerate() {
        injection.add_site(site_of(stack, true)).unwrap();
        for trial in 1..=trials {
            injection.add_calls(index, trial, 2).unwrap();
        }
    }
    let command = &|trial: u32, inject: Inject| Text::of(format!("trial={trial}{inject}"));
    injection.plan(false, command).unwrap();
    injection
}

fn calls(injection: &Injection) -> Vec<(usize, u32, u16)> {
    let failures = injection.failures().iter();
    failures
        .map(|one| (one.site, one.trial, one.call))
        .collect()
}

#[test]
fn only_the_requests_of_the_work_are_failed() {
    let origin = |inner: &str| site_of(&format!("{inner};{CREATE}"), true).origin;
    assert_eq!(site_of(CREATE, false).origin, Origin::Work);
    assert_eq!(origin("sk_alloc;sock_create_kern"), Origin::Work);
    assert_eq!(origin("mthca_free_cq+0x1 [ib_mthca]"), Origin::Teardown);
    assert_eq!(origin("mthca_freeze+0x1 [ib_mthca]"), Origin::Work);
    for inner in [
        "krealloc_noprof;rdmastress::ib::cm::add+0x1 [rdmastress]",
        "__get_vm_area_node;__vmalloc_node_range_noprof",
        "pte_alloc_one;handle_mm_fault",
        "xfs_buf_alloc+0x1 [xfs]",
    ] {
        assert_eq!(origin(inner), Origin::Other, "{inner}");
    }

    // A track calls the RDMA core only for its own readings.
    let under_us = format!("{CREATE};rdmastress::read+0x1 [rdmastress]");
    assert_eq!(site_of(&under_us, true).origin, Origin::Work);
    assert_eq!(site_of(&under_us, false).origin, Origin::Other);
}

#[test]
fn a_site_keeps_its_number_across_builds() {
    let id = |stack: &str| site_of(stack, true).id;
    assert_eq!(id(CREATE), id(&CREATE.replace("0x1", "0x24")));
    assert_ne!(id(CREATE), id(&CREATE.replace("_cq", "_srq")));
}

#[test]
fn a_create_is_failed_once_and_the_data_path_in_many_trials() {
    let earlier = FailedSites::new().unwrap();
    let mut first = planned("", &earlier, &[CREATE, SEND], 80);
    let chosen = calls(&first);
    assert_eq!(
        chosen[..4],
        [(0, 80, 1), (0, 80, 2), (1, 10, 1), (1, 10, 2)]
    );
    assert_eq!(chosen.len(), 2 + 16);

    first.count(0).unwrap();
    first.count(2).unwrap();
    let later = || calls(&planned("", &earlier, &[CREATE, SEND], 80));
    assert_eq!(later(), [(1, 40, 1), (1, 40, 2), (1, 80, 1), (1, 80, 2)]);
    let mut finding = Finding::new(Kind::Stall, "stall").unwrap();
    first.blame(2, &mut finding).unwrap();
    assert_eq!(later(), []);
}

#[test]
fn a_fatal_failure_is_injected_only_on_request() {
    let sites = |keys: &str| {
        let injection = planned(keys, &FailedSites::default(), &[SEND, MAD], 1);
        let sites = calls(&injection).into_iter().map(|(site, ..)| site);
        (sites.collect::<Vec<_>>(), injection.has_spared())
    };
    assert_eq!(sites("call=1"), (vec![1], true));
    assert_eq!(sites("call=1 site=all"), (vec![0, 1], false));
    let one = format!("call=1 site={}", site_of(SEND, true).id);
    assert_eq!(sites(&one), (vec![0], false));
}

#[test]
fn a_finding_is_blamed_only_on_a_failure_that_explains_it() {
    let mut injection = planned("", &FailedSites::default(), &[CREATE, MAD], 1);
    injection.count(2).unwrap();
    let mut run = Run::default();
    for kind in [Kind::KernelWarning, Kind::Memory, Kind::Dma] {
        run.find(Finding::new(kind, "fault").unwrap()).unwrap();
    }
    let measured = Text::of(&injection.failures()[0].command).unwrap();
    run.findings_mut()[1].command = Some(measured);
    injection.blame_all(&mut run).unwrap();
    let summaries: Vec<_> = run.findings().iter().map(|one| &*one.summary).collect();
    assert_eq!(
        summaries,
        [
            "fault (after a failed allocation in ib_create_send_mad, under ib_send_cm_req)",
            "fault (after a failed allocation in rxe_queue_init, under __ib_create_cq)",
            "fault",
        ]
    );
}

#[test]
fn the_group_repeats_the_cases_that_take_injection() {
    let runs = |text: &str| match accepted(text) {
        Command::Run(_, Work::Check(check)) => {
            let runs = check.runs();
            runs.map(|(case, inject)| (case.name(), inject.is_some()))
                .collect::<Vec<_>>()
        }
        other => panic!("not a check: {other:?}"),
    };
    assert_eq!(runs("check only=no-memory"), [("inject", false)]);
    let group = runs("check only=inject skip=traffic force=1");
    assert!(group.contains(&("cycle-qp", true)) && group.iter().all(|run| run.1));
    for name in ["opcodes", "limits", "exhaust-qp", "zero-cq", "inject"] {
        assert!(!group.contains(&(name, true)), "{name}");
    }
    let all = runs("check inject=1 force=1");
    assert_eq!(all.iter().filter(|run| run.0 == "opcodes").count(), 1);
}

#[test]
fn printed_keys_parse_to_themselves() {
    for keys in ["", "site=all", "site=0xffffffff call=3"] {
        let printed = settings(keys).to_string().replace(" inject=1", "");
        assert_eq!(settings(&printed), settings(keys));
    }
}
