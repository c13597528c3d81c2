// SPDX-License-Identifier: GPL-2.0

//! Measures the memory that an object takes, by creating a few.

use crate::{
    ib::{
        cm::Endpoint,
        factory::{CheckStop, Created, Factory, Parents, Visitor},
        types::{CreateRequest, Field, Object},
        AhAttr, Port,
    },
    ledger::MemoryMeter,
    report::record,
    run::Worker,
};
use kernel::prelude::*;

/// Creates `size` objects of `request`, of at most `estimate` bytes each, and reports their cost.
///
/// Returns their mean bytes, unless they could not be created or measured.
pub(super) fn measure(
    worker: &Worker<'_>,
    request: &CreateRequest,
    size: u64,
    estimate: u64,
) -> Result<Option<u64>> {
    let Some(mut sample) = Sample::open(worker, request.object, size, estimate)? else {
        return Ok(None);
    };
    // If a create fails, the run itself will fail in the same way and explain why.
    let bytes = sample.mean_bytes(worker.job().port()?, *request).ok();
    Sample::close(sample, bytes)?;
    Ok(bytes)
}

/// A few objects that are created only to be measured.
struct Sample<'a> {
    worker: &'a Worker<'a>,
    meter: MemoryMeter,
    size: u64,
}

impl<'a> Sample<'a> {
    /// Attaches the probes, or notes in the report why that failed.
    #[inline(never)]
    fn open(
        worker: &'a Worker<'a>,
        object: Object,
        size: u64,
        estimate: u64,
    ) -> Result<Option<KBox<Self>>> {
        let job = worker.job();
        let port = job.port()?;
        job.set_progress(format_args!("measuring a {}", object.noun()));
        match worker.outside_verbs(|| MemoryMeter::open(port, size, estimate.saturating_mul(size)))
        {
            Ok(meter) => Ok(Some(KBox::new(
                Self {
                    worker,
                    meter,
                    size,
                },
                GFP_KERNEL,
            )?)),
            Err(error) => {
                let mut run = job.run.lock();
                run.note(format_args!("the budget uses an estimate: {error}"))?;
                Ok(None)
            }
        }
    }

    /// Detaches the probes, and reports that each object took `bytes`.
    #[inline(never)]
    fn close(sample: KBox<Self>, bytes: Option<u64>) -> Result {
        let Self { worker, size, .. } = *sample;
        let job = worker.job();
        let recorded = sample.meter.record_warnings(&mut job.run.lock());
        // Detaching waits for the whole machine.
        worker.outside_verbs(|| drop(sample));
        recorded.and(worker.check_stop())?;

        let facts = record! { "objects": size, "bytes_per_object": bytes };
        job.run.lock().facts.set("budget_sample", facts)
    }

    /// Returns the mean bytes of an object of `request`, or of one QP of a connection.
    #[inline(never)]
    fn mean_bytes(&mut self, port: Port<'_>, mut request: CreateRequest) -> Result<u64> {
        if request.object == Object::Conn {
            request.object = Object::Qp;
        }
        let ah_attr = (request.object == Object::Ah).then(|| AhAttr::loopback(port));
        let ah_attr = ah_attr.transpose()?;
        let endpoint = match request.object {
            Object::CmId => Endpoint::find(port, &self.worker.job().net, None)?,
            _ => None,
        };
        // The CQ that QPs share is budgeted by itself, so a small one will do here.
        let parents = Parents::new(port, &request.with(Field::Cqe, 1))?;
        let factory = Factory {
            ah_attr: ah_attr.as_ref(),
            endpoint: endpoint.as_ref(),
            ..parents.factory(request)
        };
        factory.visit(self)
    }
}

impl Visitor for &mut Sample<'_> {
    type Output = u64;

    #[inline(never)]
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<u64> {
        let check_stop = || self.worker.check_stop();
        let mut objects = KVVec::with_capacity(self.size as usize, GFP_KERNEL)?;
        let created = (0..self.size).try_for_each(|_| {
            check_stop()?;
            let created = self.meter.charge(|| create(&check_stop))?;
            Ok(objects.push(created.object, GFP_KERNEL)?)
        });
        let bytes = created.and_then(|()| self.worker.outside_verbs(|| self.meter.bytes()));
        // A QP with a pool of MRs can rightly take seconds to destroy.
        for object in objects.drain_all() {
            self.meter.charge(|| drop(object));
            self.worker.beat();
        }
        Ok(bytes?.div_ceil(self.size.max(1)))
    }
}
