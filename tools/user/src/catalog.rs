// SPDX-License-Identifier: GPL-2.0

//! Each sort of object that a process can create. Several cases go through this one list.

use crate::port::Port;
use nix::sys::memfd::{memfd_create, MFdFlags};
use rdmastress_verbs::{
    c, Ah, CompChannel, Cq, Errno, Memory, Mr, Mw, Pd, Qp, QpSpec, Result, Span, Srq, Xrcd,
};
use std::any::Any;

/// An object, and those that it needs. Dropping it destroys them.
pub type Held = Box<dyn Any>;

/// One way to create an object.
pub struct Create {
    pub name: &'static str,
    /// Whether the device has to grant it. If not, a refusal says that it is not supported.
    pub is_advertised: fn(&Port) -> bool,
    pub run: fn(&Port) -> Result<Held>,
}

fn held<T: 'static>(object: Result<T>) -> Result<Held> {
    Ok(Box::new(object?))
}

/// Calls `change` on a new object, and keeps the object.
fn changed<T: 'static>(object: Result<T>, change: impl FnOnce(&T) -> Result) -> Result<Held> {
    held(object.and_then(|object| change(&object).map(|()| object)))
}

fn cq(port: &Port) -> Result<Cq> {
    Cq::new(&port.context, 16, None, 0)
}

/// Registers a range that begins and ends within a page.
fn mr(port: &Port, access: c::ibv_access_flags) -> Result<Mr> {
    let memory = Memory::new(3 * rdmastress_verbs::page_size())?;
    let span = Span {
        memory: &memory,
        offset: 100,
        bytes: memory.bytes() - 200,
    };
    Mr::new(&port.pd, span, access | c::IBV_ACCESS_LOCAL_WRITE)
}

fn qp(port: &Port, qp_type: c::ibv_qp_type) -> Result<Qp> {
    Qp::new(port.qp_spec(qp_type))
}

fn has_srqs(port: &Port) -> bool {
    port.attrs.orig_attr.max_srq > 0
}

fn has_xrc(port: &Port) -> bool {
    port.has(c::IBV_DEVICE_XRC)
}

/// Returns the GID and the LID of a multicast group to which nothing is sent.
pub fn group(number: u8) -> ([u8; 16], u16) {
    (
        [0xff, 0x01, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x7e, number],
        0xc07e,
    )
}

/// Returns a UD QP that may be attached to a group.
pub fn multicast_qp(port: &Port) -> Result<Qp> {
    // Joining a group changes the filters of the port.
    if !port.target.may_misuse || port.attrs.orig_attr.max_mcast_grp == 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    let qp = qp(port, c::IBV_QPT_UD)?;
    let attr = c::ibv_qp_attr {
        qp_state: c::IBV_QPS_INIT,
        port_num: port.target.port,
        pkey_index: port.target.pkey_index.unwrap_or(0),
        ..Default::default()
    };
    qp.modify(
        attr,
        c::IBV_QP_STATE | c::IBV_QP_PORT | c::IBV_QP_PKEY_INDEX | c::IBV_QP_QKEY,
    )?;
    Ok(qp)
}

const fn required(name: &'static str, run: fn(&Port) -> Result<Held>) -> Create {
    Create {
        name,
        is_advertised: |_| true,
        run,
    }
}

const fn optional(name: &'static str, run: fn(&Port) -> Result<Held>) -> Create {
    Create {
        name,
        is_advertised: |_| false,
        run,
    }
}

const fn advertised(
    name: &'static str,
    is_advertised: fn(&Port) -> bool,
    run: fn(&Port) -> Result<Held>,
) -> Create {
    Create {
        name,
        is_advertised,
        run,
    }
}

pub const CREATES: &[Create] = &[
    required("a context", |port| held(port.device.open())),
    required("a PD", |port| held(Pd::new(&port.context))),
    required("a completion channel", |port| {
        held(CompChannel::new(&port.context))
    }),
    required("a CQ", |port| held(cq(port))),
    required("a CQ on a channel and the last vector", |port| {
        held(Cq::new(
            &port.context,
            1000,
            Some(&port.channel),
            port.context.vectors() - 1,
        ))
    }),
    optional("a resized CQ", |port| {
        changed(cq(port), |cq| cq.resize(200))
    }),
    optional("a moderated CQ", |port| {
        changed(cq(port), |cq| cq.moderate(4, 10))
    }),
    required("an MR", |port| {
        held(mr(
            port,
            c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_REMOTE_READ,
        ))
    }),
    required("an MR with relaxed ordering", |port| {
        held(mr(port, c::IBV_ACCESS_RELAXED_ORDERING))
    }),
    required("an MR of 1 MiB", |port| {
        held(Mr::new(&port.pd, Span::all(&Memory::new(1 << 20)?), 0))
    }),
    advertised(
        "an on-demand MR",
        |port| port.pages_on_demand(0),
        |port| held(mr(port, c::IBV_ACCESS_ON_DEMAND)),
    ),
    optional(
        "an MR re-registered for another PD and other rights",
        |port| {
            changed(mr(port, 0), |mr| {
                mr.reregister(Some(&port.other_pd), None, Some(c::IBV_ACCESS_REMOTE_READ))
            })
        },
    ),
    optional("an MR re-registered for other memory", |port| {
        changed(mr(port, 0), |mr| {
            mr.reregister(None, Some(Span::all(&Memory::new(1 << 16)?)), None)
        })
    }),
    advertised(
        "a window of type 1",
        |port| port.has_windows(c::IBV_MW_TYPE_1),
        |port| held(Mw::new(&port.pd, c::IBV_MW_TYPE_1)),
    ),
    advertised(
        "a window of type 2",
        |port| port.has_windows(c::IBV_MW_TYPE_2),
        |port| held(Mw::new(&port.pd, c::IBV_MW_TYPE_2)),
    ),
    advertised("an SRQ", has_srqs, |port| held(Srq::new(&port.pd, 4, 1))),
    advertised(
        "a resized SRQ",
        |port| port.has(c::IBV_DEVICE_SRQ_RESIZE),
        |port| changed(Srq::new(&port.pd, 4, 1), |srq| srq.modify(Some(100), None)),
    ),
    optional("an RC QP", |port| held(qp(port, c::IBV_QPT_RC))),
    optional("a UC QP", |port| held(qp(port, c::IBV_QPT_UC))),
    optional("a UD QP", |port| held(qp(port, c::IBV_QPT_UD))),
    optional("a raw packet QP", |port| {
        held(qp(port, c::IBV_QPT_RAW_PACKET))
    }),
    optional("an RC QP on an SRQ", |port| {
        let srq = Srq::new(&port.pd, 4, 1)?;
        held(Qp::new(QpSpec {
            srq: Some(&srq),
            ..port.qp_spec(c::IBV_QPT_RC)
        }))
    }),
    optional("an extended QP", |port| {
        held(Qp::new(QpSpec {
            send_ops: c::IBV_QP_EX_WITH_SEND,
            ..port.qp_spec(c::IBV_QPT_RC)
        }))
    }),
    optional("a QP in two multicast groups", |port| {
        let qp = multicast_qp(port)?;
        held(
            [1, 2]
                .map(group)
                .into_iter()
                .map(|(gid, lid)| qp.attach(gid, lid))
                .collect::<Result<Vec<_>>>(),
        )
    }),
    advertised(
        "an XRC domain that is opened twice through a file",
        has_xrc,
        |port| {
            let file = memfd_create(c"xrcd", MFdFlags::MFD_CLOEXEC)?.into();
            let open = || Xrcd::open(&port.context, Some(&file));
            held(Ok((open()?, open()?)))
        },
    ),
    advertised("an XRC SRQ", has_xrc, |port| {
        held(Xrcd::open(&port.context, None)?.create_srq(&port.pd, &port.cq))
    }),
    advertised(
        "an XRC QP that receives, and is opened again",
        has_xrc,
        |port| {
            let domain = Xrcd::open(&port.context, None)?;
            let qp = domain.create_qp()?;
            held(Ok((domain.open_qp(&qp)?, qp)))
        },
    ),
    optional("an XRC QP that sends", |port| {
        held(qp(port, c::IBV_QPT_XRC_SEND))
    }),
    advertised(
        "an AH",
        |port| port.target.is_active,
        |port| held(Ah::new(&port.pd, port.require_path()?)),
    ),
];
