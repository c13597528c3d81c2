// SPDX-License-Identifier: GPL-2.0

//! `user-misuse`: verbs with wrong arguments, on objects that are in use, and out of order.

use crate::{
    catalog::{group, multicast_qp},
    connection::Endpoint,
    drivers::Symptom,
    keys::BoundWindow,
    pair::{sge, Buffer, Pair},
    port::{Port, SMALL},
    regions::wrong_key,
    trials::{either, need, refuse, require, Outcome, Trials},
};
use rdmastress_verbs::{
    c, page_size, take_failed_destroy, Ah, Cq, Errno, Interface, Memory, Mr, Mw, Pd, Protection,
    Qp, QpSpec, Span, Srq,
};

const WRITE: u32 = c::IBV_ACCESS_LOCAL_WRITE;
/// A right that does not exist, and is not among those that a driver may ignore.
const UNKNOWN_RIGHT: u32 = 1 << 19;

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    registrations(trials, port)?;
    advice(trials, port);
    creates(trials, port, Interface::Ioctl);
    port.through(Interface::Write, trials, |trials, port| {
        creates(trials, port, Interface::Write)
    })?;
    resizes(trials, port);
    destroys(trials, port);
    rdma_cm(trials, port);
    Ok(())
}

fn registrations(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    let memory = Memory::new(3 * page_size())?;
    let read_only = Memory::new(3 * page_size())?;
    read_only.protect(2 * page_size()..read_only.bytes(), Protection::Read)?;
    let all = Span::all(&memory);
    // The pages before the one that is missing have been pinned by then.
    let too_long = Span {
        bytes: memory.bytes() + 1,
        ..all
    };
    let wrapping = Span {
        bytes: usize::MAX - 100,
        ..all
    };
    let table = [
        (
            "REMOTE_WRITE without LOCAL_WRITE",
            all,
            c::IBV_ACCESS_REMOTE_WRITE,
        ),
        (
            "REMOTE_ATOMIC without LOCAL_WRITE",
            all,
            c::IBV_ACCESS_REMOTE_ATOMIC,
        ),
        ("an unknown right", all, UNKNOWN_RIGHT),
        ("an inaccessible last page", too_long, WRITE),
        (
            "a read-only last page, for writing",
            Span::all(&read_only),
            WRITE,
        ),
        ("a range that wraps around", wrapping, WRITE),
        (
            "an on-demand range that wraps around",
            wrapping,
            WRITE | c::IBV_ACCESS_ON_DEMAND,
        ),
    ];
    // What makes an unmodified driver warn runs only on request.
    let avoids_wrapping = port.has_known_fault(Symptom::HugeMrWarns) && port.target.trial.is_none();
    for (what, span, access) in table {
        trials.run(format_args!("ibv_reg_mr of {what}"), || {
            need(!avoids_wrapping || span.bytes != wrapping.bytes)?;
            refuse(Mr::new(&port.pd, span, access))
        });
        trials.run(format_args!("ibv_rereg_mr to {what}"), || {
            let mr = Mr::new(&port.pd, all, WRITE)?;
            let span = Some(span)
                .filter(|span| span.bytes != all.bytes || span.address() != all.address());
            refuse(mr.reregister(None, span, Some(access)))
        });
    }
    trials.run(
        "ibv_reg_mr at an address of another offset in its page",
        || refuse(Mr::at(&port.pd, all, all.address() + 1, WRITE)),
    );
    for paging in [0, c::IBV_ACCESS_ON_DEMAND] {
        trials.run("ibv_reg_mr of no bytes", || {
            either(Mr::new(&port.pd, Span { bytes: 0, ..all }, WRITE | paging))
        });
    }
    trials.run(
        "ibv_reg_mr on demand, with an inaccessible last page",
        || either(Mr::new(&port.pd, too_long, WRITE | c::IBV_ACCESS_ON_DEMAND)),
    );
    trials.run("ibv_rereg_mr of read-only pages, for writing", || {
        refuse(Mr::new(&port.pd, Span::all(&read_only), 0)?.reregister(None, None, Some(WRITE)))
    });
    trials.run("ibv_rereg_mr that changes nothing", || {
        either(Mr::new(&port.pd, all, 0)?.reregister(None, None, None))
    });
    Ok(())
}

fn advice(trials: &mut Trials<'_>, port: &Port) {
    const PREFETCH: u32 = c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    for what in [
        "a wrong key",
        "a pinned MR",
        "another PD",
        "a range past the MR",
        "a read-only MR",
    ] {
        trials.run(format_args!("ibv_advise_mr with {what}"), || {
            need(port.pages_on_demand(0))?;
            let valid = Buffer::new(port, 1, WRITE | c::IBV_ACCESS_ON_DEMAND)?;
            let memory = &valid.memory;
            let (pd, access) = match what {
                "a pinned MR" => (&port.pd, WRITE),
                "another PD" => (&port.other_pd, WRITE | c::IBV_ACCESS_ON_DEMAND),
                "a read-only MR" => (&port.pd, c::IBV_ACCESS_ON_DEMAND),
                _ => (&port.pd, WRITE | c::IBV_ACCESS_ON_DEMAND),
            };
            let mr = Mr::new(pd, Span::all(memory), access)?;
            let key = if what == "a wrong key" {
                wrong_key(mr.lkey())
            } else {
                mr.lkey()
            };
            let offset = page_size() * usize::from(what == "a range past the MR");
            // The driver has taken a reference for the first entry when it comes to the second.
            let sges = [
                sge(memory, 0, 8, valid.mr.lkey()),
                sge(memory, offset, page_size(), key),
            ];
            either(port.pd.advise(PREFETCH, false, &sges))?;
            refuse(port.pd.advise(PREFETCH, true, &sges))
        });
    }
}

fn creates(trials: &mut Trials<'_>, port: &Port, interface: Interface) {
    let Port { context, pd, .. } = port;
    let attrs = &port.attrs.orig_attr;
    let past = |limit: i32| limit.saturating_add(1) as u32;
    let mut run = |what: &str, work: &dyn Fn() -> Outcome| {
        trials.run(format_args!("{what} {interface}"), work)
    };

    // A size past the advertised one may be granted.
    run("a CQ past max_cqe", &|| {
        either(Cq::new(
            context,
            past(attrs.max_cqe) as i32,
            Some(&port.channel),
            0,
        ))
    });
    run("a CQ on a vector that does not exist", &|| {
        refuse(Cq::new(context, 4, Some(&port.channel), context.vectors()))
    });
    run("an SRQ past max_srq_wr", &|| {
        either(Srq::new(pd, past(attrs.max_srq_wr), 1))
    });
    run("an SRQ past max_srq_sge", &|| {
        either(Srq::new(pd, 4, past(attrs.max_srq_sge)))
    });
    let caps = [
        (
            "max_qp_wr in its send queue",
            c::ibv_qp_cap {
                max_send_wr: past(attrs.max_qp_wr),
                ..SMALL
            },
        ),
        (
            "max_qp_wr in its receive queue",
            c::ibv_qp_cap {
                max_recv_wr: past(attrs.max_qp_wr),
                ..SMALL
            },
        ),
        (
            "max_sge",
            c::ibv_qp_cap {
                max_recv_sge: past(attrs.max_sge),
                ..SMALL
            },
        ),
        (
            "any size of inline data",
            c::ibv_qp_cap {
                max_inline_data: 1 << 20,
                ..SMALL
            },
        ),
    ];
    for (what, cap) in caps {
        run(&format!("a QP past {what}"), &|| {
            either(Qp::new(QpSpec {
                cap,
                ..port.qp_spec(c::IBV_QPT_RC)
            }))
        });
    }
    run("a QP of the kernel's type GSI", &|| {
        refuse(Qp::new(port.qp_spec(1)))
    });
    run("a window of type 3", &|| refuse(Mw::new(pd, 3)));
    // Some providers make an AH without the kernel.
    run("an AH on port 0", &|| {
        either(Ah::new(
            pd,
            c::ibv_ah_attr {
                port_num: 0,
                ..port.require_path()?
            },
        ))
    });
    run("a query of port 0", &|| refuse(context.query_port(0)));
    run("a QP that goes from RESET to RTS", &|| {
        need(!port.target.is_iwarp)?;
        let attr = c::ibv_qp_attr {
            qp_state: c::IBV_QPS_RTS,
            ..Default::default()
        };
        refuse(Qp::new(port.qp_spec(c::IBV_QPT_RC))?.modify(attr, c::IBV_QP_STATE))
    });
    run("an RC QP in a multicast group", &|| {
        let (gid, lid) = group(1);
        refuse(Qp::new(port.qp_spec(c::IBV_QPT_RC))?.attach(gid, lid))
    });
}

fn resizes(trials: &mut Trials<'_>, port: &Port) {
    for entries in [0, port.attrs.orig_attr.max_cqe.saturating_add(1)] {
        trials.run(
            format_args!("a CQ that is resized to {entries} entries"),
            || either(Cq::new(&port.context, 4, None, 0)?.resize(entries)),
        );
    }
    trials.run(
        "a CQ that is resized to fewer entries than it holds",
        || {
            need(port.target.is_active)?;
            let buffer = Buffer::new(port, 8, WRITE)?;
            let pair = Pair::rc(port)?;
            (0..8).try_for_each(|id| pair.send(&buffer, id))?;
            // An adapter may accept this, and overrun the CQ.
            if pair.b.cq.resize(1).is_ok() {
                return Ok(());
            }
            for id in 0..8 {
                require(
                    pair.b.completion()?.id == id,
                    "out-of-order",
                    "the refusal has changed what it holds",
                )?;
            }
            Ok(())
        },
    );
    trials.run("an SRQ that is resized past max_srq_wr", || {
        either(Srq::new(&port.pd, 4, 1)?.modify(
            Some(port.attrs.orig_attr.max_srq_wr.saturating_add(1) as u32),
            None,
        ))
    });
}

/// The library would free what the kernel has kept, so these destroys go past it.
fn destroys(trials: &mut Trials<'_>, port: &Port) {
    let destroy = |command, handle| port.context.destroy_by_handle(command, handle);
    type Child = fn(&Port, &Pd) -> Result<Box<dyn std::any::Any>, Errno>;
    let children: [(&str, Child); 5] = [
        ("an MR", |_, pd| {
            Ok(Box::new(Mr::new(pd, Span::all(&Memory::new(1)?), 0)?))
        }),
        ("a window", |_, pd| {
            Ok(Box::new(Mw::new(pd, c::IBV_MW_TYPE_1)?))
        }),
        ("an SRQ", |_, pd| Ok(Box::new(Srq::new(pd, 4, 1)?))),
        ("a QP", |port, pd| {
            Ok(Box::new(Qp::new(QpSpec {
                pd,
                ..port.qp_spec(c::IBV_QPT_RC)
            })?))
        }),
        ("a re-registered MR", |port, pd| {
            let mr = Mr::new(&port.pd, Span::all(&Memory::new(1)?), 0)?;
            mr.reregister(Some(pd), None, None)?;
            Ok(Box::new(mr))
        }),
    ];
    for (name, create) in children {
        trials.run(format_args!("destroying a PD that has {name}"), || {
            let pd = Pd::new(&port.context)?;
            let _child = create(port, &pd)?;
            refuse(destroy(c::IB_USER_VERBS_CMD_DEALLOC_PD, pd.kernel_handle()))
        });
    }
    trials.run("destroying the CQ and the SRQ of a QP", || {
        need(port.attrs.orig_attr.max_srq > 0)?;
        let cq = Cq::new(&port.context, 4, None, 0)?;
        let srq = Srq::new(&port.pd, 4, 1)?;
        let _qp = Qp::new(QpSpec {
            cq: &cq,
            srq: Some(&srq),
            ..port.qp_spec(c::IBV_QPT_RC)
        })?;
        refuse(destroy(c::IB_USER_VERBS_CMD_DESTROY_CQ, cq.kernel_handle()))?;
        refuse(destroy(
            c::IB_USER_VERBS_CMD_DESTROY_SRQ,
            srq.kernel_handle(),
        ))
    });
    trials.run("destroying a QP that is in a multicast group", || {
        let qp = multicast_qp(port)?;
        let (gid, lid) = group(1);
        let _attachment = qp.attach(gid, lid)?;
        refuse(destroy(c::IB_USER_VERBS_CMD_DESTROY_QP, qp.kernel_handle()))
    });
    for mw_type in [c::IBV_MW_TYPE_1, c::IBV_MW_TYPE_2] {
        trials.run(
            format_args!("destroying an MR that has a window of type {mw_type}"),
            || {
                need(port.target.is_active)?;
                let bound = BoundWindow::new(port, mw_type)?;
                // A later MR would get the freed handle, and be destroyed in place of the first.
                let source = Buffer::new(port, 1, 0)?;
                if destroy(
                    c::IB_USER_VERBS_CMD_DEREG_MR,
                    bound.buffer.mr.kernel_handle(),
                )
                .is_err()
                {
                    return Ok(());
                }
                // A driver may allow it, if the window then gives no access.
                let a = &bound.pair.a;
                // On iWARP a WRITE completes before the peer has judged it.
                let outcome = need(!port.target.is_iwarp)
                    .and_then(|()| a.fails(a.qp.post_send(&[bound.write_from(&source)])));
                drop(bound);
                take_failed_destroy();
                outcome
            },
        );
    }
    trials.run(
        "destroying by a handle of another type, and by one that does not exist",
        || {
            let commands = [
                c::IB_USER_VERBS_CMD_DEREG_MR,
                c::IB_USER_VERBS_CMD_DEALLOC_MW,
                c::IB_USER_VERBS_CMD_DESTROY_AH,
                c::IB_USER_VERBS_CMD_DESTROY_CQ,
                c::IB_USER_VERBS_CMD_DESTROY_QP,
                c::IB_USER_VERBS_CMD_DESTROY_SRQ,
            ];
            let pd = Pd::new(&port.context)?;
            commands.into_iter().try_for_each(|command| {
                refuse(destroy(command, pd.kernel_handle()))?;
                refuse(destroy(command, u32::MAX))
            })
        },
    );
}

fn rdma_cm(trials: &mut Trials<'_>, port: &Port) {
    trials.run("calls on a CM ID that has no address", || {
        let Endpoint { id, .. } = Endpoint::new(c::RDMA_PS_TCP)?;
        refuse(id.reject(&[]))?;
        refuse(id.notify())?;
        refuse(id.establish())?;
        refuse(id.qp_attr(c::IBV_QPS_INIT))?;
        refuse(id.set_option(c::RDMA_OPTION_ID_TOS, &[0; 3]))?;
        refuse(id.set_option(1000, &[0]))
    });
    trials.run("calls on a listener that are for a connection", || {
        let Endpoint { id, .. } = Endpoint::listening(port, c::RDMA_PS_TCP)?;
        refuse(id.bind(port.socket_address(0)?))?;
        refuse(id.listen(1))?;
        refuse(id.resolve_route())?;
        either(id.reject(&[]))?;
        either(id.notify())?;
        either(id.disconnect())
    });
}
