// SPDX-License-Identifier: GPL-2.0

//! The state, GIDs and error counters of each port, and what has happened to the device.

use crate::{
    ib::{
        types::{
            path::{GidEntry, GidType},
            QpState,
        },
        Device, Port,
    },
    report::{record, Finding, Fraction, Kind, Record, Run, Value},
    run::Worker,
    sys::{self, SECOND},
    util::text::{errno, lossy, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The error counters of the performance management agent, in a port's `counters` directory.
const AGENT_COUNTERS: &[&str] = &[
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_rcv_constraint_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
    "VL15_dropped",
];

/// Those of drivers, in `hw_counters`.
const DRIVER_COUNTERS: &[&str] = &[
    // mlx5, some of whose names other drivers share.
    "duplicate_request",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "out_of_buffer",
    "out_of_sequence",
    "packet_seq_err",
    "req_cqe_error",
    "req_remote_access_errors",
    "req_remote_invalid_request",
    "req_rnr_retries_exceeded",
    "req_transport_retries_exceeded",
    "resp_cqe_error",
    "resp_local_length_error",
    "resp_remote_access_errors",
    "rnr_nak_retry_err",
    "rx_icrc_encapsulated",
    // rxe.
    "completer_retry_err",
    "out_of_seq_request",
    "rcvd_rnr_err",
    "rcvd_seq_err",
    "retry_exceeded_err",
    "retry_rnr_exceeded_err",
    "send_err",
    "send_rnr_err",
];

/// The rows of the tables so far.
#[derive(Default)]
struct Tables {
    ports: KVVec<Record>,
    gids: KVVec<Record>,
    errors: KVVec<Record>,
}

/// Reports every port of the device. The `chosen` one has to be active.
#[inline(never)]
pub(super) fn report(worker: &Worker<'_>, chosen: Port<'_>) -> Result {
    let device = chosen.device();
    let run = &worker.job().run;
    // These come first, so that they are in the report even if the driver then hangs.
    report_history(device, &mut run.lock())?;
    check_active(chosen, &mut run.lock())?;

    let mut tables = Tables::default();
    for port in device.ports() {
        tables.add_port(worker, port)?;
        tables.add_gids(port)?;
        tables.add_errors(worker, port)?;
    }
    let facts = &mut run.lock().facts;
    facts.set("ports", Value::list(tables.ports))?;
    facts.set("gids", Value::list(tables.gids))?;
    facts.set("error_counters", Value::list(tables.errors))
}

/// Records a finding, whose `fault` is its name, about the port of this `number` or the device.
fn fail(run: &mut Run, fault: &str, number: Option<u32>, summary: impl fmt::Display) -> Result {
    let facts = record! { "fault": fault, "port": number }?;
    run.find(Finding::new(Kind::Port, summary)?.with_facts(facts))
}

#[inline(never)]
fn check_active(chosen: Port<'_>, run: &mut Run) -> Result {
    if chosen.is_active() {
        return Ok(());
    }
    let (number, state) = (chosen.number(), chosen.state_name());
    let hint = match state {
        "INIT" | "ARMED" => "; the link is up, but no subnet manager has activated it",
        _ => "",
    };
    let summary = if chosen.device().ports().any(Port::is_active) {
        text!("port {number} is {state}{hint}")?
    } else {
        text!("the device has no active port: port {number} is {state}{hint}")?
    };
    fail(run, "not-active", Some(number), summary)
}

#[inline(never)]
fn report_history(device: &Device, run: &mut Run) -> Result {
    let history = &device.adapter().history;
    let ago = |time: u64| sys::now().saturating_sub(time) / SECOND;
    let (seconds, resets) = (ago(history.since), history.resets);
    let facts = record! {
        "resets": resets,
        "seconds": seconds,
        "port_errors": history.port_errors(),
    };
    run.facts.set("recent", facts)?;
    if resets > 0 {
        run.note(format_args!(
            "the device came back {seconds} s ago, as after a reset or a reload of its driver"
        ))?;
    }
    let Some(seconds) = history.fatal_error().map(ago) else {
        return Ok(());
    };
    let summary =
        text!("the device reported a fatal error {seconds} s ago, and has not been reset");
    fail(run, "fatal-error", None, summary?)
}

impl Tables {
    /// Asks the driver about `port` and its QP 1, and records what is wrong with them.
    #[inline(never)]
    fn add_port(&mut self, worker: &Worker<'_>, port: Port<'_>) -> Result {
        worker.check_stop()?;
        let link = port.link();
        let qp1 = port.qp1_state().transpose();
        let number = port.number();
        let run = &mut *worker.job().run.lock();
        if let Some(error) = link.err().or(qp1.err()).map(errno) {
            let summary = text!("the driver fails to answer a query about port {number}: {error}")?;
            fail(run, "query-failed", Some(number), summary)?;
        }
        if port.is_active() && qp1 == Ok(Some(QpState::Error)) {
            let summary = text!(
                "QP 1 of port {number} is in error, so no connection can be made until the device \
                 is reset or added again"
            )?;
            fail(run, "qp1-error", Some(number), summary)?;
        }

        let link = link.ok();
        let netdev = port.netdev();
        let row = record! {
            "port": number,
            "state": port.state_name(),
            "physical": link.and_then(|link| link.physical_state),
            "gbps": link.and_then(|link| link.mbps).map(|mbps| Fraction(mbps, 1000)),
            "mtu": link.and_then(|link| link.mtu),
            "lid": link.and_then(|link| link.lid),
            "sm_lid": link.and_then(|link| link.sm_lid),
            "netdev": netdev.as_ref().map(|netdev| Text::of(lossy(&netdev.name))),
            "qp1": qp1.ok().flatten().map(|state| text!("{state}")),
        }?;
        Ok(self.ports.push(row, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn add_gids(&mut self, port: Port<'_>) -> Result {
        // On InfiniBand, an entry that has no GUID still has the subnet's prefix.
        let has_guid = |entry: &GidEntry| {
            entry.gid.to_bits() as u64 != 0 || entry.gid_type != GidType::InfiniBand
        };
        for entry in port.gids()?.into_iter().filter(has_guid) {
            let row = record! {
                "port": port.number(),
                "index": u32::from(entry.index),
                "type": entry.gid_type.name(),
                "gid": Text::of(entry.gid),
            }?;
            self.gids.push(row, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Adds the counters of `port` that are not 0. They have no dates, so none is a finding.
    #[inline(never)]
    fn add_errors(&mut self, worker: &Worker<'_>, port: Port<'_>) -> Result {
        let number = port.number();
        let mut add = |counter: &str, count: u64| match count {
            0 => Ok::<_, Error>(()),
            _ => {
                let row = record! { "port": number, "counter": counter, "count": count }?;
                Ok(self.errors.push(row, GFP_KERNEL)?)
            }
        };
        if let Some(netdev) = port.netdev() {
            add("carrier_down_count", netdev.carrier_downs.into())?;
        }
        let mut has_counters = false;
        for (directory, names) in [
            ("counters", AGENT_COUNTERS),
            ("hw_counters", DRIVER_COUNTERS),
        ] {
            for name in names {
                worker.check_stop()?;
                if let Some(count) = port.counter(directory, name) {
                    has_counters = true;
                    add(name, count)?;
                }
            }
        }
        if has_counters {
            return Ok(());
        }
        let mut run = worker.job().run.lock();
        run.note("the driver's error counters, if it has any, could not be read")
    }
}
