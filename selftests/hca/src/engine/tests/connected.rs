// SPDX-License-Identifier: GPL-2.0

//! RC and UC: data, keys, retries and errors.

use super::rig::{opcode::*, Syndrome::*, *};

#[test]
fn a_send_is_gathered_and_scattered() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    rig.put(DATA, b"world");
    rig.receive(B, &[data(KEY, DATA + 100, 3), data(KEY, DATA + 200, 64)]);
    rig.post(
        A,
        SEND_IMMEDIATE,
        0,
        42,
        &[inline(b"hello, whole "), data(KEY, DATA, 5)],
    );
    assert_eq!(rig.get(DATA + 100, 4), b"hel\0");
    assert_eq!(rig.get(DATA + 200, 16), b"lo, whole world\0");
    let received = &rig.poll(B)[0];
    assert_eq!(
        (received.error, received.length, received.immediate),
        (None, 18, 42)
    );
    assert!(rig.poll(A).is_empty());
}

#[test]
fn rdma_and_atomics_reach_the_responders_memory() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    let (target, sink) = (remote(KEY, DATA), data(KEY, DATA + 8, 8));
    let operands = |swap: u64, compare: u64| [swap.to_be_bytes(), compare.to_be_bytes()].concat();
    rig.send(A, WRITE, &[target.clone(), inline(&5u64.to_le_bytes())]);
    for (opcode, swap, compare, old) in [
        (FETCH_ADD, 2, 0, 5u64),
        (COMPARE_SWAP, 1, 6, 7),
        (COMPARE_SWAP, 9, 7, 7),
    ] {
        rig.send(
            A,
            opcode,
            &[target.clone(), operands(swap, compare), sink.clone()],
        );
        assert_eq!(rig.get(DATA + 8, 8), old.to_le_bytes());
    }
    rig.send(A, READ, &[target, sink]);
    assert_eq!(rig.get(DATA + 8, 8), 9u64.to_le_bytes());
    rig.send(A, WRITE, &[remote(0xbad, 0)]);
    assert_eq!(rig.errors(A), [None; 6]);
}

#[test]
fn a_key_allows_only_its_own_range_pd_and_rights() {
    let changes: [fn(&mut Region); 6] = [
        |region| region.key += 1,
        |region| region.pd += 1,
        |region| region.start += 1,
        |region| region.length = 3,
        |region| region.access = !access::REMOTE_WRITE,
        |region| region.is_free = true,
    ];
    for change in changes {
        let mut rig = Rig::pair(Service::Rc, &[]);
        let mut changed = region(KEY);
        change(&mut changed);
        rig.engine.keys.insert(changed);
        rig.send(A, WRITE, &[remote(KEY, DATA), inline(b"four")]);
        assert_eq!(rig.errors(A), [Some(RemoteAccess)]);
        let event = QpEvent::AccessViolation;
        assert_eq!(rig.engine.take_events(), [Event::Qp { qp: B, event }]);
        assert!(rig.is_in(A, State::Error) && rig.is_in(B, State::Error));
        assert_eq!(rig.get(DATA, 4), [0; 4]);
    }
}

#[test]
fn each_bad_request_has_its_syndrome() {
    let good = data(KEY, DATA, 8);
    for (opcode, segments, syndrome) in [
        (SEND, vec![data(KEY + 1, DATA, 8)], LocalProtection),
        (SEND, vec![data(KEY, u64::MAX, 8)], LocalProtection),
        (SEND, vec![data(KEY, DATA, 0x7fff_ffff)], LocalLength),
        (SEND, vec![data(KEY, DATA, 0xffff_ffff)], LocalQpOperation),
        (
            READ,
            vec![remote(KEY, DATA), data(KEY + 1, DATA, 8)],
            LocalProtection,
        ),
        (READ, vec![], LocalQpOperation),
        (0x3f, vec![], LocalQpOperation),
        (
            FETCH_ADD,
            vec![remote(KEY, DATA + 4), vec![0; 16], good],
            RemoteInvalidRequest,
        ),
    ] {
        let mut rig = Rig::pair(Service::Rc, &[]);
        rig.post(A, opcode, 0, 0, &segments);
        assert_eq!(rig.errors(A), [Some(syndrome)], "opcode {opcode:#x}");
        assert!(rig.is_in(A, State::Error));
    }
}

#[test]
fn a_qp_can_forbid_what_a_key_allows() {
    let mut rig = Rig::pair(Service::Rc, &[(RIGHTS, access::REMOTE_WRITE)]);
    rig.send(B, WRITE, &[remote(KEY, DATA), inline(b"x")]);
    rig.send(B, READ, &[remote(KEY, DATA), data(KEY, DATA, 1)]);
    assert_eq!(rig.errors(B), [None, Some(RemoteInvalidRequest)]);
}

#[test]
fn a_bad_receive_fails_both_sides_and_flushes_the_rest() {
    for (entry, responder, requester) in [
        (data(KEY, DATA, 3), LocalLength, RemoteInvalidRequest),
        (data(KEY + 1, DATA, 4), LocalProtection, RemoteOperation),
    ] {
        let mut rig = Rig::pair(Service::Rc, &[]);
        rig.receive(B, &[entry]);
        rig.receive(B, &[]);
        rig.write_wqe(A, SEND, 0, 0, &[inline(b"four")]);
        rig.post(A, SEND, 0, 0, &[]);
        assert_eq!(rig.errors(A), [Some(requester), Some(Flushed)]);
        assert_eq!(rig.errors(B), [Some(responder), Some(Flushed)]);
    }
}

#[test]
fn a_send_waits_for_a_receive_as_often_as_it_may() {
    let mut rig = Rig::pair(Service::Rc, &[(RNR_RETRIES, 2)]);
    rig.send(A, SEND, &[]);
    rig.wait();
    rig.receive(B, &[]);
    rig.wait();
    assert_eq!(rig.errors(A), [None]);
    assert!(!rig.engine.has_timers());
    rig.send(A, SEND, &[]);
    rig.wait();
    assert_eq!(rig.errors(A), []);
    rig.wait();
    assert_eq!(rig.errors(A), [Some(RnrRetriesExceeded)]);

    let mut rig = Rig::pair(Service::Rc, &[(RNR_RETRIES, 7)]);
    rig.send(A, SEND, &[]);
    (0..20).for_each(|_| rig.wait());
    assert_eq!(rig.errors(A), []);
}

#[test]
fn an_unanswered_request_times_out_after_its_retries() {
    for (setting, sender) in [((DLID, 5), A), ((RECEIVE_PSN, 1), B)] {
        let mut rig = Rig::pair(Service::Rc, &[setting]);
        rig.send(sender, WRITE, &[remote(0, 0)]);
        assert_eq!(rig.errors(sender), []);
        rig.wait();
        assert_eq!(rig.errors(sender), [Some(RetriesExceeded)]);
    }
    for (timeout, outcome) in [(14, vec![Some(RetriesExceeded)]), (0, vec![])] {
        let mut rig = Rig::pair(Service::Rc, &[(RETRIES, 2), (TIMEOUT, timeout)]);
        rig.engine.destroy_qp(B);
        rig.send(A, SEND, &[]);
        rig.wait();
        rig.wait();
        assert_eq!(rig.errors(A), []);
        rig.wait();
        assert_eq!(rig.errors(A), outcome);
    }
}

#[test]
fn a_late_peer_is_reached_by_a_retry_and_told_once() {
    let mut rig = Rig::pair(Service::Rc, &[(RETRIES, 1)]);
    rig.modify(B, Transition::ToReset);
    rig.send(A, WRITE, &[remote(0, 0)]);
    rig.send(A, WRITE, &[remote(0, 0)]);
    rig.ready_to_receive(B, A, &[]);
    rig.wait();
    assert_eq!(rig.errors(A), [None, None]);
    let event = QpEvent::Established;
    assert_eq!(rig.engine.take_events(), [Event::Qp { qp: B, event }]);
}

#[test]
fn uc_drops_in_silence_and_recovers_from_its_own_error() {
    let mut rig = Rig::pair(Service::Uc, &[]);
    rig.send(A, SEND, &[]);
    rig.send(A, WRITE, &[remote(KEY + 1, DATA), inline(b"x")]);
    rig.send(A, READ, &[remote(KEY, DATA)]);
    rig.send(A, SEND, &[]);
    assert_eq!(
        rig.errors(A),
        [None, None, Some(LocalQpOperation), Some(Flushed)]
    );
    assert!(rig.is_in(A, State::SendError) && rig.is_in(B, State::ReadyToSend));
    rig.receive(A, &[]);
    rig.send(B, SEND, &[]);
    rig.modify(A, Transition::SqeToRts);
    rig.send(A, SEND, &[]);
    assert_eq!(rig.errors(A), [None, None]);
}

#[test]
fn a_registered_key_follows_its_pages_until_it_is_invalidated() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    let fast = |key, max_pages| Region {
        buffer: Some(Buffer {
            pages: Pages::List(Vec::new()),
            log_page_size: 12,
        }),
        is_free: true,
        max_pages: Some(max_pages),
        ..region(key)
    };
    rig.engine.keys.insert(fast(0x2000, 2));
    rig.post(B, REGISTER, 0, 0x2001, &[]);
    rig.send(A, WRITE, &[remote(0x2001, 0x10ffe), inline(b"abcd")]);
    assert_eq!(
        [rig.get(DATA + 0x3ffe, 2), rig.get(DATA + 0x2000, 2)],
        [b"ab", b"cd"]
    );
    rig.receive(B, &[]);
    rig.post(A, SEND_INVALIDATE, 0, 0x2001, &[]);
    assert_eq!(rig.poll(B)[0].immediate, 0x2001);
    rig.send(A, WRITE, &[remote(0x2001, 0x10ffe), inline(b"abcd")]);
    assert_eq!(rig.errors(A), [None, Some(RemoteAccess)]);

    let in_use = Region {
        is_free: false,
        ..fast(KEY, 2)
    };
    let foreign = Region {
        pd: PD + 1,
        ..fast(KEY, 2)
    };
    for refused in [region(KEY), fast(KEY, 1), in_use, foreign] {
        let mut rig = Rig::pair(Service::Rc, &[]);
        rig.engine.keys.insert(refused);
        rig.post(A, REGISTER, 0, KEY, &[]);
        assert_eq!(rig.errors(A), [Some(KeyChangeRefused)]);
    }
}

#[test]
fn translations_in_icm_are_read_at_each_use() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    let buffer = Some(Buffer {
        pages: Pages::Icm(0x100),
        log_page_size: 12,
    });
    rig.engine.keys.insert(Region {
        buffer,
        ..region(KEY)
    });
    for entry in [DATA + 0x1001, DATA + 0x2001, 0] {
        rig.put(DATA + 0x100, &entry.to_be_bytes());
        rig.send(A, WRITE, &[remote(KEY, DATA), inline(b"x")]);
    }
    assert_eq!(
        [rig.get(DATA + 0x1000, 1), rig.get(DATA + 0x2000, 1)],
        [b"x"; 2]
    );
    assert_eq!(rig.errors(A), [None, None, Some(RemoteAccess)]);
}

#[test]
fn a_transport_that_is_not_modelled_fails_its_requests() {
    let mut rig = Rig::pair(Service::Unsupported, &[]);
    rig.send(A, SEND, &[]);
    assert_eq!(rig.errors(A), [Some(LocalQpOperation)]);
}
