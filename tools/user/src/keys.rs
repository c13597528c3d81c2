// SPDX-License-Identifier: GPL-2.0

//! `user-keys`: each wrong PD, right and range, on each sort of region and in each bind.

use crate::{
    cmd::check::contract::{AccessFlags, BadKey, End, Opcode, PairSetup, Region, Step},
    drivers::Symptom,
    pair::{sge, Buffer, Pair},
    port::Port,
    regions::{local_invalidate, Backing},
    scripts::{invalidate, register, registered, request, Scripts},
    trials::{need, Outcome, Trials},
};
use rdmastress_verbs::{c, page_size, BindInfo, Memory, Mr, Mw, Protection, SendWr, Span};

const LOCAL_WRITE: u32 = c::IBV_ACCESS_LOCAL_WRITE;
const BINDABLE: u32 = LOCAL_WRITE | c::IBV_ACCESS_MW_BIND;

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    let mut scripts = Scripts::new(port)?;
    let rc = PairSetup {
        misuse: true,
        ..PairSetup::default()
    };
    let other_pd = PairSetup {
        other_pd: true,
        ..rc
    };
    for (backing, turn) in Backing::ALL.into_iter().zip(0..) {
        // Each wrong thing is tried with each opcode, but not on each sort of region.
        let mut opcodes = [Opcode::Write, Opcode::Read, Opcode::FetchAdd]
            .into_iter()
            .cycle()
            .skip(turn);
        let mut post = |bad_key| {
            Step::Post(
                End::A,
                request(opcodes.next().unwrap_or_default(), 64).with_bad_key(bad_key),
            )
        };
        let plain = |op| Step::Post(End::A, request(op, 64));
        let without = |access, op| vec![plain(op), register(Region::Remote, access), plain(op)];
        let mut table = vec![
            (other_pd, vec![post(BadKey::None)]),
            (rc, vec![post(BadKey::Before)]),
            (rc, vec![post(BadKey::Past)]),
            (rc, vec![post(BadKey::Wrap)]),
            (
                rc,
                vec![Step::Deregister(Region::Remote), post(BadKey::None)],
            ),
            (rc, without(AccessFlags::ReadOnly, Opcode::Write)),
            (rc, without(AccessFlags::NoRead, Opcode::Read)),
            (rc, without(AccessFlags::NoAtomic, Opcode::FetchAdd)),
        ];
        if backing.window_type().is_some() {
            table.extend([
                (rc, vec![invalidate(Region::Remote), post(BadKey::None)]),
                (
                    rc,
                    vec![
                        register(Region::Remote, AccessFlags::All),
                        post(BadKey::StaleRkey),
                    ],
                ),
                (
                    rc,
                    vec![
                        Step::Deliver(request(Opcode::SendInv, 64)),
                        plain(Opcode::Write),
                    ],
                ),
            ]);
        } else {
            table.extend([
                (rc, vec![post(BadKey::WrongRkey)]),
                (rc, vec![post(BadKey::LocalPast)]),
                (
                    rc,
                    vec![
                        register(Region::Local, AccessFlags::ReadOnly),
                        plain(Opcode::Read),
                    ],
                ),
            ]);
        }
        for (index, (setup, steps)) in table.iter().enumerate() {
            let is_repeated = index == turn;
            trials.run_if(is_repeated, backing, || {
                scripts.run(*setup, backing, &|_| registered(steps.clone()))
            });
        }
    }

    for mw_type in [c::IBV_MW_TYPE_1, c::IBV_MW_TYPE_2] {
        for bad_bind in BAD_BINDS {
            let title = format!("binding a window of type {mw_type} {}", bad_bind.title);
            trials.run_if(mw_type == c::IBV_MW_TYPE_2, title, || {
                bind(port, mw_type, bad_bind)
            });
        }
    }
    windows(trials, port);
    paging(trials, port);
    Ok(())
}

/// A bind that must fail.
struct BadBind {
    title: &'static str,
    /// Whether the window and the MR are in another PD than the QP.
    in_other_pd: (bool, bool),
    mr_access: c::ibv_access_flags,
    /// Returns the address and the length, given those of the MR.
    range: fn(u64, u64) -> (u64, u64),
    symptom: Option<Symptom>,
}

const VALID: BadBind = BadBind {
    title: "",
    in_other_pd: (false, false),
    mr_access: BINDABLE,
    range: |start, bytes| (start, bytes),
    symptom: None,
};

const BAD_BINDS: &[BadBind] = &[
    BadBind {
        title: "of another PD than the QP and the MR",
        in_other_pd: (true, false),
        ..VALID
    },
    BadBind {
        title: "to an MR of another PD",
        in_other_pd: (false, true),
        ..VALID
    },
    BadBind {
        title: "through a QP of another PD",
        in_other_pd: (true, true),
        ..VALID
    },
    BadBind {
        title: "to an MR without MW_BIND",
        mr_access: LOCAL_WRITE,
        ..VALID
    },
    BadBind {
        title: "for writes to an MR without LOCAL_WRITE",
        mr_access: c::IBV_ACCESS_MW_BIND,
        ..VALID
    },
    BadBind {
        title: "a byte before the MR",
        range: |start, bytes| (start - 1, bytes),
        ..VALID
    },
    BadBind {
        title: "a byte past the MR",
        range: |start, bytes| (start, bytes + 1),
        ..VALID
    },
    BadBind {
        title: "to a range that wraps around",
        range: |_, _| (u64::MAX - 7, 16),
        symptom: Some(Symptom::BindWrapsAround),
        ..VALID
    },
];

fn bind(port: &Port, mw_type: c::ibv_mw_type, bad: &BadBind) -> Outcome {
    need(port.has_windows(mw_type))?;
    let pd = |is_other| if is_other { &port.other_pd } else { &port.pd };
    let pair = Pair::rc(port)?;
    let memory = Memory::new(1)?;
    let span = Span {
        memory: &memory,
        offset: 64,
        bytes: 256,
    };
    let window = Mw::new(pd(bad.in_other_pd.0), mw_type)?;
    let mr = Mr::new(pd(bad.in_other_pd.1), span, bad.mr_access)?;
    let (address, bytes) = (bad.range)(span.address(), span.bytes as u64);
    let info = BindInfo {
        mr: &mr,
        address,
        bytes,
        access: c::IBV_ACCESS_REMOTE_WRITE,
    };
    let outcome = pair.b.fails(window.bind(&pair.b.qp, 0, info));
    outcome
        .map_err(|failure| port.name_known_fault(failure, |symptom| Some(symptom) == bad.symptom))
}

/// A window that B has bound to all of a buffer.
pub struct BoundWindow<'a> {
    pub pair: Pair<'a>,
    pub buffer: Buffer,
    pub window: Mw,
}

impl<'a> BoundWindow<'a> {
    pub fn new(port: &'a Port, mw_type: c::ibv_mw_type) -> Outcome<Self> {
        need(port.has_windows(mw_type))?;
        let bound = Self {
            pair: Pair::rc(port)?,
            buffer: Buffer::new(port, 1, BINDABLE)?,
            window: Mw::new(&port.pd, mw_type)?,
        };
        bound.pair.b.succeeds(bound.bind())?;
        Ok(bound)
    }

    fn bind(&self) -> rdmastress_verbs::Result {
        let Buffer { memory, mr } = &self.buffer;
        let info = BindInfo {
            mr,
            address: memory.address(0),
            bytes: memory.bytes() as u64,
            access: c::IBV_ACCESS_REMOTE_WRITE,
        };
        self.window.bind(&self.pair.b.qp, 0, info)
    }

    pub fn write_from(&self, source: &Buffer) -> SendWr<'static> {
        SendWr {
            rkey: self.window.rkey(),
            remote_addr: self.buffer.memory.address(64),
            ..source.request(c::IBV_WR_RDMA_WRITE, 8)
        }
    }
}

/// The rules that tell the two types of window apart.
fn windows(trials: &mut Trials<'_>, port: &Port) {
    trials.run("binding a window of type 2 that is bound", || {
        let bound = BoundWindow::new(port, c::IBV_MW_TYPE_2)?;
        bound.pair.b.fails(bound.bind())
    });
    trials.run(
        "RDMA_WRITE to a window of type 2 through another QP",
        || {
            need(!port.target.is_iwarp)?;
            let bound = BoundWindow::new(port, c::IBV_MW_TYPE_2)?;
            let other = Pair::rc(port)?;
            other
                .a
                .fails(other.a.qp.post_send(&[bound.write_from(&bound.buffer)]))
        },
    );
    trials.run("LOCAL_INV of a window of type 1", || {
        let BoundWindow { pair, window, .. } = &BoundWindow::new(port, c::IBV_MW_TYPE_1)?;
        pair.b
            .fails(pair.b.qp.post_send(&[local_invalidate(window.rkey())]))
    });
}

/// Pages that cannot be had when a request needs them, and the rules of ATOMIC_WRITE and FLUSH.
fn paging(trials: &mut Trials<'_>, port: &Port) {
    const WRITABLE: u32 = LOCAL_WRITE | c::IBV_ACCESS_REMOTE_WRITE;
    for (protection, name) in [
        (Protection::None, "inaccessible"),
        (Protection::Read, "read-only"),
    ] {
        trials.run(
            format_args!("RDMA_WRITE to an on-demand page that has become {name}"),
            || {
                need(port.pages_on_demand(c::IBV_ODP_SUPPORT_WRITE))?;
                let pair = Pair::rc(port)?;
                let source = Buffer::new(port, 1, 0)?;
                let Buffer { memory, mr } =
                    Buffer::new(port, 1, WRITABLE | c::IBV_ACCESS_ON_DEMAND)?;
                let write = [SendWr {
                    rkey: mr.rkey(),
                    remote_addr: memory.address(0),
                    ..source.request(c::IBV_WR_RDMA_WRITE, 8)
                }];
                pair.a.succeeds(pair.a.qp.post_send(&write))?;
                memory.protect(0..page_size(), protection)?;
                pair.a.fails(pair.a.qp.post_send(&write))
            },
        );
    }

    for (paging, name) in [(0, "pinned"), (c::IBV_ACCESS_ON_DEMAND, "on-demand")] {
        let prepare = |access| -> Outcome<_> {
            need(paging == 0 || port.pages_on_demand(c::IBV_ODP_SUPPORT_WRITE))?;
            let send_ops = c::IBV_QP_EX_WITH_ATOMIC_WRITE | c::IBV_QP_EX_WITH_FLUSH;
            Ok((
                Pair::new(port, PairSetup::default(), send_ops)?,
                Buffer::new(port, 1, access | paging)?,
            ))
        };
        for (access, offset, what) in [
            (WRITABLE, 4, "at an odd address"),
            (WRITABLE, page_size(), "past the MR"),
            (LOCAL_WRITE, 0, "without REMOTE_WRITE"),
        ] {
            trials.run_once(format_args!("ATOMIC_WRITE {what}, to {name} pages"), || {
                let (Pair { a, .. }, Buffer { memory, mr }) = &prepare(access)?;
                a.fails(a.qp.post_atomic_write(0, mr.rkey(), memory.address(offset), [1; 8]))
            });
        }
        for (access, offset, what) in [
            (WRITABLE, 0, "without FLUSH_GLOBAL"),
            (c::IBV_ACCESS_FLUSH_GLOBAL, 1, "past the MR"),
        ] {
            trials.run_once(format_args!("FLUSH {what}, of {name} pages"), || {
                let (Pair { a, .. }, Buffer { memory, mr }) = &prepare(access)?;
                a.fails(a.qp.post_flush(
                    0,
                    sge(memory, offset, memory.bytes(), mr.rkey()),
                    c::IBV_FLUSH_GLOBAL,
                    c::IBV_FLUSH_RANGE,
                ))
            });
        }
        // A driver may refuse the registration or the request, since this memory is not persistent.
        trials.run(format_args!("a persistent FLUSH of {name} pages"), || {
            let (Pair { a, .. }, Buffer { memory, .. }) = &prepare(0)?;
            let Ok(mr) = Mr::new(
                &port.pd,
                Span::all(memory),
                c::IBV_ACCESS_FLUSH_PERSISTENT | paging,
            ) else {
                return Ok(());
            };
            let posted = a.qp.post_flush(
                0,
                sge(memory, 8, 64, mr.rkey()),
                c::IBV_FLUSH_PERSISTENT,
                c::IBV_FLUSH_RANGE,
            );
            posted.map_or(Ok(()), |()| a.completion().map(drop))
        });
    }
}
