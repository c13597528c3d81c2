// SPDX-License-Identifier: GPL-2.0

//! `user-objects`: each sort of object and each query, through each interface of the kernel.

use crate::{
    catalog::{Create, Held, CREATES},
    port::Port,
    trials::{grant, need, require, Outcome, Trials},
};
use rdmastress_verbs::{c, Interface, Qp, Srq};
use std::{fs, path::Path};

/// Makes one object, and judges a refusal.
pub fn create(port: &Port, create: &Create) -> Outcome<Held> {
    let result = (create.run)(port);
    need(result.is_ok() || (create.is_advertised)(port))?;
    grant("the create", result)
}

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    each_object(trials, port, Interface::Ioctl);
    // The drivers' error paths are the same for the others, and each site takes two repetitions.
    if port.target.injects {
        return Ok(());
    }
    trials.run_once("the attributes in sysfs", || attributes(port));
    for interface in [Interface::InvokeWrite, Interface::Write] {
        port.through(interface, trials, |trials, port| {
            each_object(trials, port, interface)
        })?;
    }
    Ok(())
}

fn each_object(trials: &mut Trials<'_>, port: &Port, interface: Interface) {
    // The last two have the same handlers.
    let is_repeated = interface != Interface::InvokeWrite;
    for entry in CREATES {
        trials.run_if(
            is_repeated,
            format_args!("{} {interface}", entry.name),
            || create(port, entry).map(drop),
        );
    }
    trials.run_if(
        is_repeated,
        format_args!("the tables of the port {interface}"),
        || tables(port),
    );
    trials.run_if(
        is_repeated,
        format_args!("a query of a QP {interface}"),
        || {
            let qp = Qp::new(port.qp_spec(c::IBV_QPT_RC))?;
            let attr = grant("ibv_query_qp", qp.query(c::IBV_QP_STATE | c::IBV_QP_CAP))?;
            // iWARP has other states.
            let is_new = attr.qp_state == c::IBV_QPS_RESET || port.target.is_iwarp;
            require(is_new, "wrong-field", "a new QP is not in RESET")
        },
    );
    trials.run_if(
        is_repeated,
        format_args!("a query of an SRQ {interface}"),
        || {
            need(port.attrs.orig_attr.max_srq > 0)?;
            let srq = Srq::new(&port.pd, 4, 1)?;
            let attr = grant("ibv_query_srq", srq.query())?;
            require(
                attr.max_wr >= 4 && attr.max_sge >= 1,
                "wrong-field",
                "it is smaller than was asked for",
            )
        },
    );
}

/// Reads each attribute and counter of the device and the port. A driver may refuse any of them.
fn attributes(port: &Port) -> Outcome {
    let device = Path::new("/sys/class/infiniband").join(&port.target.device);
    let own = device.join(format!("ports/{}", port.target.port));
    let directories = [own.join("counters"), own.join("hw_counters"), own, device];
    let files = directories
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    need(files.filter(|file| fs::read(file.path()).is_ok()).count() > 0)
}

/// Requires that the two ways to read a GID agree.
fn tables(port: &Port) -> Outcome {
    let Port {
        context, target, ..
    } = port;
    if let Some(index) = target.pkey_index {
        grant(
            "ibv_query_pkey",
            context.query_pkey(target.port, index.into()),
        )?;
    }
    // The table can have changed in between, and has the entries of every port.
    let read = || context.query_gid_table(1024);
    let table = read()?;
    for &(number, index, gid) in table
        .iter()
        .filter(|&&(number, ..)| number == u32::from(target.port))
        .take(4)
    {
        let is_same = context.query_gid(number as u8, index as i32) == Ok(gid);
        require(
            is_same || read()? != table,
            "wrong-field",
            "ibv_query_gid and ibv_query_gid_table disagree",
        )?;
    }
    Ok(())
}
