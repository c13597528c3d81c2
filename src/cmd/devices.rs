// SPDX-License-Identifier: GPL-2.0

//! `devices`: what there is to test. Asks only what the core has cached, so it always answers.

use crate::{
    ib::{types::Object, Device, UserOnlyDevice},
    ledger,
    report::{record, Record, Run, Value},
    util::text::{Named, Text},
};
use kernel::prelude::*;

/// Lists `devices`, and those that cannot be tested.
pub(crate) fn list(devices: &[Device], user_only: &[UserOnlyDevice]) -> Result<Run> {
    let mut run = Run::new("devices", "devices")?;
    run.facts
        .set("devices", Value::list(devices.iter().map(describe)))?;
    let user_only = user_only.iter().map(|device| {
        record! { "name": Text::of(device.name), "driver": &*device.driver }
    });
    run.facts
        .set("without_kernel_verbs", Value::list(user_only))?;
    run.finish();
    Ok(run)
}

/// Returns what `device` advertises, and which ledgers work on it.
fn describe(device: &Device) -> Result<Record> {
    let ports = device.ports().map(|port| {
        record! {
            "port": port.number(),
            "transport": port.transport().name(),
            "active": port.is_active(),
        }
    });
    let mut counts = Record::default();
    for object in [
        Object::Cq,
        Object::Qp,
        Object::Pd,
        Object::Mr,
        Object::Srq,
        Object::Ah,
    ] {
        counts.set(object.name(), device.max_count(object))?;
    }
    let largest = device.largest();
    record! {
        "name": Text::of(device.name()),
        "driver": device.driver(),
        "firmware": device.firmware(),
        "ports": Value::list(ports),
        "advertised_counts": counts,
        "advertised_sizes": record! {
            "cqe": largest.cqe,
            "send_wr": largest.queues.send_wr,
            "recv_wr": largest.queues.recv_wr,
            "send_sge": largest.queues.send_sge,
            "recv_sge": largest.queues.recv_sge,
            "pages": largest.pages,
        },
        "ledgers": device.ports().next().map(ledger::usable),
    }
}
