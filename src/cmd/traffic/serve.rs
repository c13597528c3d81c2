// SPDX-License-Identifier: GPL-2.0

//! `serve`: the server for other hosts' runs, one at a time, each with ledgers of its own.

mod session;

use super::{
    demand::{check_side, demand},
    error::PassError,
    for_throughput,
    keys::Serve,
    model::{params::TestParams, Role},
    request_filter::{RejectReason, RequestFilter},
};
use crate::{
    cmd::{
        admission::{self, Admission, ForceReason, Policy},
        local_path, support, Target,
    },
    ib::{types::Object, Port},
    report::{Record, Value},
    run::{Job, Scenario, Worker},
    util::{error::DetailedError, text::Text},
};
use core::fmt;
use kernel::prelude::*;
use session::ClientSession;

/// The longest wait for a connection request between two checks for a stop.
const REQUEST_POLL_MS: u32 = 100;
/// The most clients that a report describes, and the most findings that it holds.
const MAX_LISTED: usize = 256;
/// The most rows in the tables of all its findings, and again in those of all its clients.
const MAX_ROWS: usize = 16384;

/// The part of the report that describes the clients. It must not grow with what they do.
struct ClientReports {
    served: u32,
    clients: KVVec<Record>,
    /// How many more rows the tables of `clients` may have.
    client_rows_left: usize,
    /// How many more rows the tables of the job's findings may have.
    finding_rows_left: usize,
}

impl ClientReports {
    fn is_full(&self) -> bool {
        self.clients.len() >= MAX_LISTED
    }
}

struct Server {
    serve: Serve,
    policy: Policy,
}

/// Returns the run for a `serve`.
pub(in crate::cmd) fn plan(
    serve: Serve,
    target: &Target<'_>,
) -> Result<KBox<dyn Scenario>, DetailedError> {
    local_path::check_keys(target.port, &serve.conn_params)?;
    let policy = Policy::new(serve.force, target.budget);
    Ok(KBox::new(Server { serve, policy }, GFP_KERNEL)?)
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serve.fmt(f)
    }
}

impl Scenario for Server {
    fn title(&self) -> Result<Text> {
        Text::of("serve")
    }

    fn ends_at_timeout(&self) -> bool {
        true
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let Some(filter) = self.listen(worker.job())? else {
            return Ok(());
        };
        let mut reports = ClientReports {
            served: 0,
            clients: KVVec::new(),
            client_rows_left: MAX_ROWS,
            finding_rows_left: MAX_ROWS,
        };
        let mut serve_all = || -> Result {
            while self.serve.clients != Some(reports.served) {
                let mut session = self.wait_for_client(worker, &filter, reports.served)?;
                session.serve(&mut reports)?;
                reports.served = reports.served.saturating_add(1);
            }
            Ok(())
        };
        let result = serve_all();
        report(worker.job(), &filter, reports)?;
        result
    }
}

impl Server {
    /// Starts to listen, or records why that is not possible.
    #[inline(never)]
    fn listen<'a>(&self, job: &'a Job) -> Result<Option<KBox<RequestFilter<'a>>>> {
        let serve = &self.serve;
        let Some(endpoint) = support::endpoint(job, job.port()?, Some(serve.addr), None)? else {
            return Ok(None);
        };
        if !support::has_rc(job, endpoint.port())? {
            return Ok(None);
        }
        job.run.lock().facts.set("address", Text::of(serve.addr))?;
        let conn_params = for_throughput(serve.conn_params);
        match RequestFilter::new(endpoint, conn_params, serve.allow.as_ref(), None) {
            Ok(filter) => Ok(Some(filter)),
            Err(error) => {
                PassError::failed_to("listen")(error).report(Role::Client, &mut job.run.lock())?;
                Ok(None)
            }
        }
    }

    /// Waits for a request for a new run that this side admits.
    #[inline(never)]
    fn wait_for_client<'a>(
        &self,
        worker: &'a Worker<'a>,
        filter: &'a RequestFilter<'a>,
        served: u32,
    ) -> Result<KBox<ClientSession<'a>>> {
        worker.job().set_progress(format_args!(
            "listening on {} port {}; served {served}",
            self.serve.addr, self.serve.conn_params.tcp_port
        ));
        filter.listener.open();
        loop {
            worker.check_stop()?;
            let Some((request, test)) = filter.next_run(REQUEST_POLL_MS) else {
                continue;
            };
            if let Err(error) = self.admit(worker, &test.params) {
                filter.refuse(request, RejectReason::Excessive, &error);
                continue;
            }
            return ClientSession::new(worker, filter, &test, request);
        }
    }

    #[inline(never)]
    fn new_admission(&self, port: Port<'_>) -> Result<KBox<Admission>> {
        // The listener and the requests that wait for it are CM IDs of this run.
        let admission = Admission::with_own(port, self.policy, Some(Object::CmId));
        Ok(KBox::new(admission, GFP_KERNEL)?)
    }

    /// Fails unless this side has the resources for `params`, and may use them.
    #[inline(never)]
    fn admit(&self, worker: &Worker<'_>, params: &TestParams) -> Result<(), DetailedError> {
        let port = worker.job().port()?;
        let mut admission = self.new_admission(port)?;
        check_side(params, port, Role::Server, &admission)?;

        admission.policy.require_force(ForceReason::RemoteClient);
        let demand = demand(params, port, 1);
        let cost = admission::cost(worker, &admission, &demand)?;
        admission.admit(&demand, cost).map(drop)
    }
}

#[inline(never)]
fn report(job: &Job, filter: &RequestFilter<'_>, reports: ClientReports) -> Result {
    let mut run = job.run.lock();
    run.facts.set("served", reports.served)?;
    run.facts.set("refused", filter.counts())?;
    run.facts.set("clients", Value::list(reports.clients))?;
    if reports.served == 0 {
        run.note("no client was served, so nothing was tested")?;
    }
    Ok(())
}
