// SPDX-License-Identifier: GPL-2.0

//! `user-traffic` and `user-regions`: requests that break no rule.

use crate::{
    cmd::check::{
        cases::Case,
        contract::{
            layout,
            scripts::{self, ScriptParams, TrialScript, DATA_OPCODES},
            AccessFlags, Arming, BadKey, End, Opcode, PairSetup, Region, Step, WrSpec,
        },
    },
    drivers::Symptom,
    ib::types::{QpState, QpType},
    pair::{sge, Buffer, Pair, TIMEOUT},
    port::Port,
    regions::Backing,
    report::Kind,
    scripts::{invalidate, message, register, registered, request, Scripts},
    trials::{grant, need, require, Failure, Outcome, Trials},
    util::text::Named,
};
use rdmastress_verbs::{c, page_size, Errno};
use std::cell::RefCell;

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    let mut scripts = Scripts::new(port)?;
    for &qp_type in QpType::ALL {
        let setup = PairSetup {
            qp_type,
            srq: qp_type == QpType::Ud,
            ..PairSetup::default()
        };
        trials.run("each opcode, inline data, a list and a flush", || {
            let opcodes = DATA_OPCODES.map(|op| {
                Step::Deliver(WrSpec {
                    via_mr: op.is_read(),
                    ..WrSpec::new(op, 200)
                })
            });
            let send = WrSpec::new(Opcode::Send, 48);
            let receive = WrSpec::room_for(64, qp_type);
            let others = [
                Step::Deliver(WrSpec {
                    inline: true,
                    sges: 2,
                    ..send
                }),
                Step::PostInList(End::B, receive),
                Step::PostInList(
                    End::A,
                    WrSpec {
                        unsignalled: true,
                        ..send
                    },
                ),
                Step::Post(End::A, receive),
            ];
            scripts.run(setup, Backing::Pinned, &|_| {
                registered(opcodes.into_iter().chain(others))
            })
        });
    }
    for (end, solicited) in [(End::A, false), (End::B, false), (End::B, true)] {
        trials.run("a completion channel", || {
            // The module's case `arming` reports that fault, and waiting for its event takes long.
            need(!solicited || !port.has_known_fault(Symptom::SolicitedAtSender))?;
            scripts.run(PairSetup::default(), Backing::Pinned, &|_| {
                arming(end, solicited)
            })
        });
    }
    trials.run("a reset and a new connection", || {
        scripts.run(PairSetup::default(), Backing::Pinned, &|_| reconnection())
    });
    trials.run("a CQ that is destroyed with an event unread", || {
        unread_event(port)
    });
    for (entries, polled) in [(1000, 0), (8, 3), (300, 3)] {
        let title = format!("a CQ that is resized to {entries} entries while it holds completions");
        trials.run(title, || resize(port, entries, polled));
    }

    // The module repeats these under the ledgers. Here they test the rings that a process maps.
    let script = TrialScript::new()
        .map(RefCell::new)
        .map_err(|_| Errno::ENOMEM)?;
    for case in [Case::Opcodes, Case::Srq] {
        let params = ScriptParams {
            seed: 0,
            sequences: 0,
            vectors: 1,
        };
        let visited = scripts::each(case, params, &mut |setup, writer| {
            trials.run_once(format_args!("a script of the case {case}"), || {
                scripts.run(setup, Backing::Pinned, &|profile| {
                    let mut script = script.borrow_mut();
                    let written = script.write(profile, setup, writer);
                    written.map_or(Vec::new(), |()| script.steps().to_vec())
                })
            });
            Ok(())
        });
        visited.map_err(|_| Errno::ENOMEM)?;
    }
    Ok(())
}

/// Arms a CQ twice. Each time, three messages must raise one event.
fn arming(end: End, solicited: bool) -> Vec<Step> {
    let arm = Step::Arm(
        end,
        Arming {
            solicited,
            report_missed: false,
        },
    );
    let marked = Step::Deliver(WrSpec {
        solicited,
        ..WrSpec::new(Opcode::Send, 64)
    });
    [arm, message(), marked, marked].repeat(2)
}

fn reconnection() -> Vec<Step> {
    let through = |end, states: &[QpState]| {
        states
            .iter()
            .map(|&state| Step::Modify(end, state))
            .collect::<Vec<_>>()
    };
    let to_rts = [QpState::Init, QpState::Rtr, QpState::Rts];
    [
        vec![message()],
        through(End::A, &[QpState::Sqd, QpState::Rts, QpState::Reset]),
        through(End::B, &[QpState::Error, QpState::Reset]),
        through(End::B, &to_rts),
        through(End::A, &to_rts),
        vec![message()],
    ]
    .concat()
}

fn unread_event(port: &Port) -> Outcome {
    let buffer = Buffer::new(port, 8, c::IBV_ACCESS_LOCAL_WRITE)?;
    let pair = Pair::rc(port)?;
    grant("ibv_req_notify_cq", pair.b.cq.arm(false))?;
    pair.send(&buffer, 0)?;
    if !port.channel.is_readable(TIMEOUT.as_millis() as i32)? {
        let what = "poll(2) never reported the event of an armed CQ";
        return Err(Failure::breach(Kind::LostCompletion, "missing-event", what));
    }
    drop(pair);
    require(
        !port.channel.is_readable(0)?,
        "spurious-event",
        "the event has outlived its CQ",
    )
}

/// Resizes the CQ of B with four completions in it, after `polled` others have been through it.
fn resize(port: &Port, entries: i32, polled: u64) -> Outcome {
    let buffer = Buffer::new(port, 8, c::IBV_ACCESS_LOCAL_WRITE)?;
    let pair = Pair::rc(port)?;
    let cq = &pair.b.cq;
    let take = |id| {
        let is_next = pair.b.succeeds(Ok::<_, Errno>(()))?.id == id;
        require(
            is_next,
            "out-of-order",
            "the completions did not come in their order",
        )
    };
    // In a ring of this size, those that it holds can wrap around.
    grant("ibv_resize_cq", cq.resize(5))?;
    for id in 0..polled * 2 {
        pair.send(&buffer, id)?;
        take(id)?;
    }
    (100..104).try_for_each(|id| pair.send(&buffer, id))?;
    grant("ibv_resize_cq", cq.resize(entries))?;
    require(
        cq.entries() >= entries,
        "wrong-field",
        "it has fewer entries than were asked for",
    )?;
    (104..106).try_for_each(|id| pair.send(&buffer, id))?;
    (100..106).try_for_each(take)?;
    require(
        cq.poll()?.is_none(),
        "completed-twice",
        "it gave a completion too many",
    )
}

/// Uses each sort of region in each way that its rights allow.
pub fn regions(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    let mut scripts = Scripts::new(port)?;
    let rc = PairSetup::default();
    let each_opcode = |bytes| {
        [Opcode::Write, Opcode::Read, Opcode::FetchAdd].map(|op| Step::Deliver(request(op, bytes)))
    };
    for backing in Backing::ALL {
        trials.run(format_args!("{backing}, made valid again"), || {
            let again = [
                register(Region::Remote, AccessFlags::All),
                Step::Deliver(request(Opcode::Write, 100)),
            ];
            let steps = [
                &each_opcode(200)[..],
                &[Step::Deliver(request(Opcode::SendInv, 64))],
                &again,
                &[invalidate(Region::Remote)],
                &again,
            ];
            scripts.run(rc, backing, &|_| registered(steps.concat()))
        });
        trials.run_once(format_args!("{backing}, from end to end"), || {
            let mut steps = Vec::new();
            for op in [Opcode::Write, Opcode::Read] {
                steps.extend(
                    [BadKey::Head, BadKey::Tail]
                        .map(|edge| Step::Deliver(request(op, 100).with_bad_key(edge))),
                );
                steps.push(Step::Deliver(request(op, layout::MAX_BYTES)));
            }
            steps.push(Step::Post(
                End::B,
                WrSpec {
                    sges: 3,
                    ..request(Opcode::Receive, layout::MAX_BYTES)
                },
            ));
            steps.push(Step::Post(
                End::A,
                WrSpec {
                    sges: 2,
                    ..request(Opcode::Send, layout::MAX_BYTES)
                },
            ));
            steps.push(Step::Deliver(request(Opcode::CompareSwap, 8)));
            scripts.run(rc, backing, &|_| registered(steps.clone()))
        });
        trials.run_once(format_args!("{backing}, with each set of rights"), || {
            let steps = AccessFlags::ALL.iter().flat_map(|&access| {
                [register(Region::Remote, access)]
                    .into_iter()
                    .chain(each_opcode(64))
            });
            scripts.run(rc, backing, &|_| registered(steps.clone()))
        });
    }
    for paging in [0, c::IBV_ACCESS_ON_DEMAND] {
        let backing = if paging == 0 {
            Backing::Pinned
        } else {
            Backing::OnDemand
        };
        trials.run(format_args!("ATOMIC_WRITE and FLUSH on {backing}"), || {
            atomic_write_and_flush(port, paging)
        });
    }
    trials.run("advice about on-demand pages", || advice(port));
    Ok(())
}

fn atomic_write_and_flush(port: &Port, paging: c::ibv_access_flags) -> Outcome {
    const VALUE: [u8; 8] = *b"12345678";
    need(paging == 0 || port.pages_on_demand(c::IBV_ODP_SUPPORT_WRITE))?;
    let pair = Pair::new(
        port,
        PairSetup::default(),
        c::IBV_QP_EX_WITH_ATOMIC_WRITE | c::IBV_QP_EX_WITH_FLUSH,
    )?;
    let access =
        c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_FLUSH_GLOBAL;
    let Buffer { memory, mr } = Buffer::new(port, 2 * page_size(), access | paging)?;
    let offset = page_size() + 24;
    let a = &pair.a;
    a.succeeds(a.qp.post_atomic_write(0, mr.rkey(), memory.address(offset), VALUE))?;
    for level in [c::IBV_FLUSH_RANGE, c::IBV_FLUSH_MR] {
        a.succeeds(a.qp.post_flush(
            0,
            sge(&memory, 8, page_size(), mr.rkey()),
            c::IBV_FLUSH_GLOBAL,
            level,
        ))?;
    }

    let mut expected = vec![0; memory.bytes()];
    expected.splice(offset..offset + VALUE.len(), VALUE);
    let mut found = vec![0; memory.bytes()];
    memory.read(0, &mut found)?;
    if found != expected {
        return Err(Failure::breach(
            Kind::Data,
            "wrong-memory",
            "the memory is not what it should be",
        ));
    }
    Ok(())
}

fn advice(port: &Port) -> Outcome {
    need(port.pages_on_demand(0))?;
    let Buffer { memory, mr } = Buffer::new(
        port,
        4 * page_size(),
        c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_ON_DEMAND,
    )?;
    let sges = [
        sge(&memory, 1, page_size(), mr.lkey()),
        sge(&memory, 3 * page_size(), page_size(), mr.lkey()),
    ];
    // The last of these is still being followed when the MR is deregistered.
    for waits in [true, false] {
        for advice in [
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
        ] {
            memory.discard()?;
            grant("ibv_advise_mr", port.pd.advise(advice, waits, &sges))?;
        }
    }
    Ok(())
}
