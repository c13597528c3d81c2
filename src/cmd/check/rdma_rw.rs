// SPDX-License-Identifier: GPL-2.0

//! The case `rdma-rw`: READs and WRITEs as the storage targets make them.
//!
//! The core turns a scatterlist into one request, a chain of them, or registrations of MRs. It
//! takes MRs for a READ on iWARP or of more than `max_sgl_rd` entries, and with `force_mr`.

use super::{
    contract::{End, Opcode, Rule, Violation, WrSpec},
    keys::Check,
    loopback::{self, compare, Loopback, TrialError, TrialResult},
    trials::SMALL,
};
use crate::{
    drivers::Symptom,
    ib::{
        types::{CqKind, PollContext, QpCap, QpType},
        Buffer, Cq, MappedMr, MrKeys, Pages, Qp, QpSpec, Span, Transfer, TransferSpec, Transport,
    },
    run::Worker,
    sys::compat::EOPNOTSUPP,
    util::{random::Random, text::display},
};
use core::cell::{Cell, RefCell};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The most pages that the core puts in one MR.
const PAGES_PER_MR: usize = 256;
/// Where the data starts in the remote MR, and how many bytes are checked behind it.
const MARGIN: usize = 77;

/// A scatterlist.
#[derive(Clone, Copy)]
struct Shape {
    pages: usize,
    /// The bytes that it leaves out of its first page, and of its last.
    trim: (usize, usize),
    sg_offset: usize,
}

const fn shape(pages: usize, trim: (usize, usize), sg_offset: usize) -> Shape {
    Shape {
        pages,
        trim,
        sg_offset,
    }
}

const SHAPES: [Shape; 6] = [
    shape(1, (0, 0), 0),
    shape(1, (511, PAGE_SIZE - 611), 9),
    shape(2, (PAGE_SIZE - 1, PAGE_SIZE - 1), 0),
    shape(5, (512, 512), PAGE_SIZE + 3),
    // More entries than a request has SGEs.
    shape(35, (8, 1000), 0),
    shape(PAGES_PER_MR + 1, (0, 1), 0),
];

/// The memory of all trials.
struct Memory<'a> {
    local: Pages<'a>,
    /// What one side holds before a transfer, and should hold after it.
    expected: KVVec<u8>,
    actual: KVVec<u8>,
}

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    let port = worker.job().port()?;
    let device = port.device();
    // A list that takes two MRs fails if an IOMMU merges its entries, so consumers stay below that.
    let chains_mrs = port.transport() == Transport::Iwarp && device.dma_device().is_none();
    let shapes = &SHAPES[..SHAPES.len() - usize::from(!chains_mrs)];
    let pages = shapes.iter().map(|shape| shape.pages).max().unwrap_or(0) + 1;
    let remote = Buffer::new(device, pages * PAGE_SIZE, 2 * PAGE_SIZE as u32)?;
    let memory = Memory {
        local: Pages::new(device, pages)?,
        expected: KVVec::from_elem(0, pages * PAGE_SIZE, GFP_KERNEL)?,
        actual: KVVec::from_elem(0, pages * PAGE_SIZE, GFP_KERNEL)?,
    };
    let memory = KBox::new(RefCell::new(memory), GFP_KERNEL)?;
    let used_mrs = Cell::new(false);
    let result = loopback::run(worker, check, &|loopback, trials| {
        for op in [Opcode::Write, Opcode::Read] {
            for &shape in shapes {
                let trial = RwTrial {
                    loopback,
                    remote: &remote,
                    used_mrs: &used_mrs,
                    op,
                    shape,
                };
                let what = display(|f| write!(f, "rdma_rw on {} SG entries", shape.pages));
                loopback.trial(trials, &what, &|| {
                    trial.run(&mut *memory.try_borrow_mut().map_err(|_| EBUSY)?)
                })?;
            }
        }
        Ok(())
    });
    let mut run = worker.job().run.lock();
    run.facts.set("used_mrs", used_mrs.get())?;
    result
}

/// Tells whether data has arrived up to `bytes` before its place. A byte can be right by chance.
fn starts_early(violation: &Violation, bytes: usize) -> bool {
    matches!(violation.rule, Rule::WrongData(first, _) if (-(bytes as isize)..0).contains(&first))
}

struct RwTrial<'a> {
    loopback: &'a Loopback<'a>,
    remote: &'a Buffer<'a>,
    used_mrs: &'a Cell<bool>,
    op: Opcode,
    shape: Shape,
}

impl RwTrial<'_> {
    #[inline(never)]
    fn run(&self, memory: &mut Memory<'_>) -> TrialResult {
        let loopback = self.loopback;
        let device = loopback.port.device();
        if !device.has_fast_registration() || device.max_read_sges() == 0 {
            return Err(EOPNOTSUPP.into());
        }
        let kind = CqKind::Allocated(PollContext::Workqueue);
        let create = || Cq::of_kind(device, kind, 128, 0);
        let cqs = &KBox::new([create()?, create()?], GFP_KERNEL)?;
        let cq = &cqs[End::A as usize];
        let mr = MappedMr::whole(&loopback.pd, cq, self.remote)?;
        let queues = QpCap {
            send_sge: device.largest().queues.send_sge.min(4),
            // The core adds a request for each of these, and an MR if it may need any.
            rdma_ctxs: 2,
            // Enough for a chain that has one SGE in each request.
            send_wr: if self.shape.pages < 64 { 64 } else { 320 },
            ..SMALL
        };
        let qps = loopback.connect(&QpSpec::new(loopback.port, &loopback.pd, cq, queues), cqs)?;
        let qp = qps.get(End::A)?;
        loopback.register(qp, cq, &mr)?;
        // A later transfer takes the MRs of an earlier one, and may have to invalidate them first.
        for id in 1..=2 {
            self.transfer(memory, qp, cq, mr.keys(), id)?;
        }
        loopback.worker.begin_teardown();
        Ok(())
    }

    #[inline(never)]
    fn transfer(
        &self,
        memory: &mut Memory<'_>,
        qp: &Qp<'_>,
        cq: &Cq<'_>,
        remote: MrKeys<'_>,
        id: u64,
    ) -> TrialResult {
        let Shape {
            pages,
            trim: (head, tail),
            sg_offset,
        } = self.shape;
        let listed = pages * PAGE_SIZE - head - tail;
        let bytes = listed - sg_offset;
        let is_read = self.op == Opcode::Read;
        let (from, to) = if is_read {
            (MARGIN, head + sg_offset)
        } else {
            (head + sg_offset, MARGIN)
        };

        let used = pages * PAGE_SIZE + 2 * MARGIN;
        let source = memory.actual.get_mut(..used).ok_or(ERANGE)?;
        let expected = memory.expected.get_mut(..used).ok_or(ERANGE)?;
        // A trial that is repeated alone has the same data, and so the same finding.
        let mut random = Random::new((bytes as u64) << 8 | u64::from(is_read) << 4 | id);
        random.fill(source);
        random.fill(expected);
        memory.local.write(if is_read { expected } else { source });
        self.remote
            .write(0, if is_read { source } else { expected })?;
        expected[to..to + bytes].copy_from_slice(&source[from..from + bytes]);

        let spec = TransferSpec {
            id,
            opcode: self.op,
            local: Span {
                offset: head,
                bytes: listed as u32,
            },
            sg_offset: sg_offset as u32,
            remote,
            remote_offset: MARGIN as u64,
        };
        let request = WrSpec::new(self.op, bytes as u32);
        self.execute(qp, cq, &mut memory.local, &spec, &request)?;

        let (local, actual) = (&memory.local, source);
        let differs = &mut || {
            if is_read {
                local.read(actual);
            } else {
                self.remote.read(0, actual)?;
            }
            Ok(compare(expected, actual, to))
        };
        let result = self.loopback.wait_for_data(&request, differs, QpType::Rc);
        // The core itself skips the entries that lie wholly before the offset.
        let in_entry = sg_offset.min((head + sg_offset) % PAGE_SIZE);
        result.map_err(|error| match &error {
            TrialError::Fault(fault) if is_read && starts_early(&fault.violation, in_entry) => {
                error.showing(Symptom::SgOffsetIgnored)
            }
            _ => error,
        })
    }

    fn execute(
        &self,
        qp: &Qp<'_>,
        cq: &Cq<'_>,
        local: &mut Pages<'_>,
        spec: &TransferSpec<'_>,
        request: &WrSpec,
    ) -> TrialResult {
        let mut transfer = match Transfer::new(qp, local, spec)? {
            Ok(transfer) => transfer,
            // A lack of memory or of bounce buffers says nothing about the driver.
            Err(error @ (ENOMEM | EIO)) => return Err(error.into()),
            Err(error) => return Err(Rule::VerbFailed("rdma_rw_ctx_init", error).into()),
        };
        self.used_mrs
            .set(self.used_mrs.get() || transfer.uses_mrs());
        let result = match transfer.post()? {
            Ok(()) => self.loopback.succeed(cq, spec.id, request).map(drop),
            Err(error) => Err(Violation::of(*request, Rule::Refused(error)).into()),
        };
        self.loopback.worker.destroy(transfer);
        result
    }
}
