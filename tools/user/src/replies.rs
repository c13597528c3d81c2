// SPDX-License-Identifier: GPL-2.0

//! `user-replies`: each create, with each buffer for its reply unwritable in whole and in part.
//!
//! A driver writes its reply last, so this takes it into the error path that has most to undo.

use crate::{
    catalog::{Create, CREATES},
    connection::{Endpoint, EVENT_TIME},
    objects,
    port::Port,
    trials::{grant, need, refuse, require, Failure, Outcome, Trials},
};
use rdmastress_verbs::{
    c, page_size, record_replies, with_unwritable, Errno, Interface, Memory, Protection, Qp, Reply,
};

/// The most places at which one reply is cut.
const MAX_CUTS: usize = 8;

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    let mut seen = Vec::new();
    each_create(trials, port, &mut seen);
    if seen.is_empty() {
        return Err(Failure::Inconclusive(
            "no system call of libibverbs could be intercepted".into(),
        ));
    }
    port.through(Interface::InvokeWrite, trials, |trials, port| {
        each_create(trials, port, &mut seen)
    })?;
    rdma_cm(trials, port);
    Ok(())
}

/// Returns the numbers of bytes after which `reply` is to be unwritable.
fn cuts(reply: &Reply) -> Vec<usize> {
    // The core writes a reply at once, and a driver may do so field by field.
    let step = if reply.is_of_driver() {
        (reply.bytes / MAX_CUTS).max(1).next_multiple_of(8)
    } else {
        reply.bytes
    };
    let mut cuts: Vec<_> = (0..reply.bytes).step_by(step).collect();
    cuts.extend((reply.bytes > 4 && !reply.is_of_driver()).then(|| reply.bytes - 1));
    cuts
}

/// `seen` has the replies of the earlier creates.
fn each_create(trials: &mut Trials<'_>, port: &Port, seen: &mut Vec<Reply>) {
    for create in CREATES {
        let (created, replies) = record_replies(|| (create.run)(port));
        if created.is_err() {
            continue;
        }
        drop(created);
        let last_call = replies.last().map(|reply| reply.call);
        for reply in replies {
            let is_new = !seen.iter().any(|other| other.is_like(&reply));
            seen.push(reply);
            // An earlier call of this create makes a parent, which has had its own trials.
            if !is_new && Some(reply.call) != last_call {
                continue;
            }
            for writable in cuts(&reply) {
                let title = format!(
                    "{}, with {writable} of {} bytes writable in {reply}",
                    create.name, reply.bytes
                );
                trials.run_if(is_new, title, || attempt(port, create, reply, writable));
            }
        }
        trials.run_once(
            format_args!("{}, after those that failed", create.name),
            || objects::create(port, create).map(drop),
        );
    }
}

/// Returns how many objects of each type the kernel holds for the context.
fn count_objects(port: &Port) -> Outcome<Vec<u32>> {
    let types = [
        c::UVERBS_OBJECT_PD,
        c::UVERBS_OBJECT_CQ,
        c::UVERBS_OBJECT_QP,
        c::UVERBS_OBJECT_SRQ,
        c::UVERBS_OBJECT_MR,
        c::UVERBS_OBJECT_MW,
        c::UVERBS_OBJECT_AH,
        c::UVERBS_OBJECT_XRCD,
    ];
    let count = |object| match port.context.count_objects(port.target.driver_id, object) {
        Ok(count) => Ok(count),
        // The kernel does not know the types that the device lacks. The port has a PD.
        Err(Errno::ENOENT) if object != c::UVERBS_OBJECT_PD => Ok(0),
        Err(errno) => Err(Failure::Inconclusive(format!(
            "the objects of the context cannot be counted: {errno:?}"
        ))),
    };
    types.into_iter().map(count).collect()
}

fn attempt(port: &Port, create: &Create, reply: Reply, writable: usize) -> Outcome {
    let before = count_objects(port)?;
    let (created, call) = with_unwritable(reply, writable, || (create.run)(port))?;
    drop(created);
    // A provider that caches something makes other calls the second time.
    let call = call.ok_or_else(Failure::unsupported)?;
    if writable < reply.written {
        refuse(call)?;
    }
    require(
        count_objects(port)? == before,
        "object-left",
        "the context has kept an object that the process was not told of",
    )
}

fn rdma_cm(trials: &mut Trials<'_>, port: &Port) {
    let half_writable = || -> Outcome<Memory> {
        let memory = Memory::new(2 * page_size())?;
        memory.protect(page_size()..memory.bytes(), Protection::Read)?;
        Ok(memory)
    };
    for writable in [0, 2] {
        trials.run(
            format_args!("a CM ID, with {writable} bytes writable in its reply"),
            || {
                let Endpoint { channel, .. } = Endpoint::new(c::RDMA_PS_TCP)?;
                refuse(channel.create_id_replying_to(&half_writable()?, page_size() - writable))
            },
        );
    }
    trials.run(
        "a connect request, with no bytes and with 16 writable in its reply",
        || {
            need(port.target.is_active)?;
            let qp = Qp::new(port.qp_spec(c::IBV_QPT_RC))?;
            let listener = Endpoint::listening(port, c::RDMA_PS_TCP)?;
            let client = Endpoint::new(c::RDMA_PS_TCP)?;
            client.resolve(port, &listener)?;
            client.connect(port, &qp)?;
            need(listener.channel.has_event(EVENT_TIME)?)?;
            for writable in [0, 16] {
                refuse(
                    listener
                        .channel
                        .get_event_replying_to(&half_writable()?, page_size() - writable),
                )?;
            }
            require(
                listener.channel.has_event(EVENT_TIME)?,
                "missing-event",
                "the request is lost",
            )?;
            grant("rdma_reject", listener.take_request()?.id.reject(&[]))
        },
    );
}
