// SPDX-License-Identifier: GPL-2.0

//! The case `boundaries`: payloads at each position around a page boundary, and MRs of each page
//! size and offset.
//!
//! The pages of an MR lie in reverse order, so a copy that runs past the end of one goes astray.

use super::{
    connector::Qps,
    contract::{layout, End, Opcode, Rule, Violation},
    keys::Check,
    loopback::{self, compare, post, spec_of, Loopback, TrialResult},
    trials::{Trials, SMALL},
};
use crate::{
    ib::{
        types::{QpCap, QpType},
        Ah, Buffer, Cq, MappedMr, Mr, QpSpec, Span, WorkRequest, QKEY,
    },
    run::Worker,
    sys::compat::EOPNOTSUPP,
    util::random::Random,
};
use core::{
    cell::{Cell, RefCell},
    fmt,
};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The largest page of an MR.
const MAX_PAGE: usize = if PAGE_SIZE > 1 << 16 {
    PAGE_SIZE
} else {
    1 << 16
};
/// The pages at each end. Payloads lie around the boundary in the middle.
const PAGES: usize = 4;
/// The bytes before and after a payload that must stay as they are.
const MARGIN: usize = 8;
/// A payload of up to this many bytes is tried at every position.
const TINY: usize = 9;
/// Rounds after the first only repeat the code paths for the ledgers, with one payload in this many.
const THINNING: usize = 13;

/// What is the same for all payloads of a trial.
#[derive(Clone, Copy)]
struct Setup {
    qp_type: QpType,
    ops: &'static [Opcode],
    /// Whether the SGEs go through MRs, and not the PD's DMA key.
    via_mr: bool,
    page: usize,
    /// Where the MRs start in their first page. Unless this is 0, only a few payloads are tried.
    mr_offset: usize,
}

/// A payload, and where it starts in the pages of its source and of its destination.
#[derive(Clone, Copy, Default)]
struct Payload {
    op: Opcode,
    bytes: usize,
    from: usize,
    to: usize,
}

impl Setup {
    /// Calls `each` with the size of every payload, and its two offsets.
    fn payloads(
        &self,
        mtu: usize,
        each: &mut dyn FnMut(usize, usize, usize) -> TrialResult,
    ) -> TrialResult {
        let page = self.page;
        let boundary = PAGES / 2 * page;
        if self.mr_offset > 0 {
            let end = PAGES * page - self.mr_offset;
            for bytes in [1, 100, page.min(2 * PAGE_SIZE) + 1] {
                each(bytes, self.mr_offset, end - bytes)?;
                each(bytes, end - bytes, self.mr_offset)?;
                each(bytes, boundary - 1, boundary + page / 2 - bytes / 2)?;
            }
            return Ok(());
        }

        // Drivers copy, pad or inline a payload according to such sizes.
        let around = |size: usize| size - 1..=size + 1;
        let sizes = [16, 32, 64, 128, 256, mtu.min(page / 2), page];
        let is_datagram = self.qp_type == QpType::Ud;
        for bytes in Iterator::chain(1..=TINY, sizes.into_iter().flat_map(around)) {
            let is_tried = |&before: &usize| {
                bytes <= TINY || before <= 2 || before == bytes / 2 || before >= bytes - 1
            };
            for before in (0..=bytes).filter(is_tried) {
                if !is_datagram || bytes <= mtu {
                    each(bytes, boundary - before, boundary - (bytes - before))?;
                }
            }
        }
        // The boundary lies within the header that precedes a datagram.
        for after in (1..layout::GRH as usize).filter(|_| is_datagram).step_by(2) {
            each(TINY, boundary, boundary + after)?;
        }
        Ok(())
    }
}

/// The pages of one end.
struct Window<'a> {
    buffer: &'a Buffer<'a>,
    /// Where they start in the buffer.
    base: usize,
    setup: Setup,
    mr: Option<MappedMr<'a>>,
}

impl<'a> Window<'a> {
    /// Returns where the `bytes` at `offset` lie in the buffer, page by page.
    fn spans(&self, offset: usize, bytes: usize, is_mr: bool) -> impl Iterator<Item = Span> {
        let (base, page) = (self.base, self.setup.page);
        let end = offset + bytes;
        let shift = page.trailing_zeros();
        (offset >> shift..((end + page - 1) >> shift).min(PAGES)).map(move |index| {
            let start = offset.max(index * page);
            let place = if is_mr { PAGES - 1 - index } else { index };
            Span {
                offset: base + place * page + (start - index * page),
                bytes: (end.min((index + 1) * page) - start) as u32,
            }
        })
    }

    #[inline(never)]
    fn map(&mut self, loopback: &'a Loopback<'a>, cq: &'a Cq<'a>) -> Result {
        let Setup {
            page, mr_offset, ..
        } = self.setup;
        // A bounce buffer need not be aligned as its memory is.
        if !loopback.port.device().has_fast_registration() || !self.buffer.is_aligned_to(page) {
            return Err(EOPNOTSUPP);
        }
        let mr = Mr::new(&loopback.pd, PAGES as u32)?;
        let spans = self.spans(mr_offset, PAGES * page - 2 * mr_offset, true);
        let iova = MappedMr::IOVA + mr_offset as u64;
        self.mr = Some(MappedMr::new(
            mr,
            cq,
            self.buffer,
            spans,
            page as u32,
            iova,
        )?);
        Ok(())
    }

    fn write(&self, offset: usize, mut source: &[u8]) -> Result {
        for span in self.spans(offset, source.len(), self.mr.is_some()) {
            let (part, rest) = source.split_at_checked(span.bytes as usize).ok_or(ERANGE)?;
            self.buffer.write(span.offset, part)?;
            source = rest;
        }
        Ok(())
    }

    fn read(&self, offset: usize, target: &mut [u8]) -> Result {
        let mut done = 0;
        for span in self.spans(offset, target.len(), self.mr.is_some()) {
            let part = target.get_mut(done..done + span.bytes as usize);
            self.buffer.read(span.offset, part.ok_or(ERANGE)?)?;
            done += span.bytes as usize;
        }
        Ok(())
    }

    /// Returns what an SGE calls the `bytes` at `offset`.
    fn sge(&self, offset: usize, bytes: usize) -> Span {
        let offset = match self.mr {
            Some(_) => offset - self.setup.mr_offset,
            None => self.base + offset,
        };
        let bytes = bytes as u32;
        Span { offset, bytes }
    }
}

/// The memory of all trials.
struct Memory {
    expected: KVVec<u8>,
    actual: KVVec<u8>,
    random: Random,
}

struct BoundaryTrial<'a> {
    loopback: &'a Loopback<'a>,
    buffer: &'a Buffer<'a>,
    memory: &'a RefCell<Memory>,
    setup: Setup,
    /// One payload in this many is tried.
    stride: usize,
    /// The latest payload, for a finding.
    payload: Cell<Payload>,
}

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    let device = worker.job().port()?.device();
    let buffer = Buffer::new(device, 2 * PAGES * MAX_PAGE, MAX_PAGE as u32)?;
    let memory = RefCell::new(Memory {
        expected: KVVec::from_elem(0, 3 * PAGE_SIZE, GFP_KERNEL)?,
        actual: KVVec::from_elem(0, 3 * PAGE_SIZE, GFP_KERNEL)?,
        random: Random::new(0),
    });
    // A failure is planned by the calls of the survey, so that has to do the same work.
    let stride = Cell::new(if check.inject.is_some() { THINNING } else { 1 });
    loopback::run(worker, check, &|loopback, trials| {
        let stride = stride.replace(THINNING);
        table(trials, &mut |trials, setup| {
            let trial = BoundaryTrial {
                loopback,
                buffer: &buffer,
                memory: &memory,
                setup,
                stride,
                payload: Cell::default(),
            };
            loopback.trial(trials, &trial, &|| trial.run())
        })
    })
}

fn table(
    trials: &mut Trials<'_>,
    visit: &mut dyn FnMut(&mut Trials<'_>, Setup) -> Result,
) -> Result {
    let plain = Setup {
        qp_type: QpType::Rc,
        ops: &[Opcode::Send, Opcode::Write, Opcode::Read],
        via_mr: true,
        page: PAGE_SIZE,
        mr_offset: 0,
    };
    let sweeps: [(QpType, &[Opcode], bool); 9] = [
        (QpType::Rc, &[Opcode::Send], false),
        (QpType::Rc, &[Opcode::Send], true),
        (QpType::Rc, &[Opcode::Write], false),
        (QpType::Rc, &[Opcode::Write], true),
        (QpType::Rc, &[Opcode::Read], false),
        (QpType::Rc, &[Opcode::Read], true),
        (QpType::Uc, &[Opcode::Write], false),
        (QpType::Ud, &[Opcode::Send], false),
        (QpType::Ud, &[Opcode::Send], true),
    ];
    for (qp_type, ops, via_mr) in sweeps {
        visit(
            trials,
            Setup {
                qp_type,
                ops,
                via_mr,
                ..plain
            },
        )?;
    }
    let advertised = trials.port.device().page_sizes();
    let sizes = (9..=MAX_PAGE.trailing_zeros()).filter(|shift| advertised >> shift & 1 == 1);
    for page in sizes.map(|shift| 1usize << shift) {
        for mr_offset in [1, page / 2 + 8, page - 1] {
            visit(
                trials,
                Setup {
                    page,
                    mr_offset,
                    ..plain
                },
            )?;
        }
    }
    Ok(())
}

impl fmt::Display for BoundaryTrial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setup {
            qp_type,
            page,
            mr_offset,
            ..
        } = self.setup;
        let Payload { from, to, .. } = self.payload.get();
        write!(
            f,
            "on {qp_type}, from offset {from} to {to} in pages of {page} bytes"
        )?;
        if mr_offset > 0 {
            write!(f, ", in MRs from offset {mr_offset}")?;
        }
        Ok(())
    }
}

impl BoundaryTrial<'_> {
    #[inline(never)]
    fn run(&self) -> TrialResult {
        let BoundaryTrial {
            loopback, setup, ..
        } = *self;
        let path = loopback.connector.path();
        let has_reads = setup.ops.contains(&Opcode::Read);
        // iWARP has only RC, and reads only into an MR.
        if path.is_none() && (setup.qp_type != QpType::Rc || has_reads && !setup.via_mr)
            || has_reads && loopback.port.device().max_read_sges() == 0
        {
            return Err(EOPNOTSUPP.into());
        }
        let cqs = &*loopback.cqs()?;
        let windows = self.windows(&cqs[End::A as usize])?;
        let ah = path.filter(|_| setup.qp_type == QpType::Ud);
        let ah = ah.map(|path| Ah::new(&loopback.pd, path)).transpose()?;
        // Few drivers register an MR on any other type of QP.
        let mut qps = None;
        for mr in windows.iter().filter_map(|window| window.mr.as_ref()) {
            let registrar = match &mut qps {
                Some(qps) => qps,
                None => qps.insert(self.connect(QpType::Rc, cqs, None)?),
            };
            loopback.register(registrar.get(End::A)?, &cqs[End::A as usize], mr)?;
        }
        let qps = match qps.filter(|_| setup.qp_type == QpType::Rc) {
            Some(qps) => qps,
            None => self.connect(setup.qp_type, cqs, ah.as_ref())?,
        };

        let mtu = path.map_or(1024, |path| path.mtu_bytes() as usize);
        let mut to_skip = 0;
        for &op in setup.ops {
            setup.payloads(mtu, &mut |bytes, from, to| {
                if to_skip > 0 {
                    to_skip -= 1;
                    return Ok(());
                }
                to_skip = self.stride - 1;
                self.payload.set(Payload {
                    op,
                    bytes,
                    from,
                    to,
                });
                self.transfer(&qps, cqs, &windows)
            })?;
        }
        loopback.worker.begin_teardown();
        Ok(())
    }

    /// Returns the pages of A and of B.
    #[inline(never)]
    fn windows<'b>(&'b self, cq: &'b Cq<'b>) -> Result<KBox<[Window<'b>; 2]>> {
        let setup = self.setup;
        let windows = [0, PAGES * MAX_PAGE].map(|base| Window {
            buffer: self.buffer,
            base,
            setup,
            mr: None,
        });
        let mut windows = KBox::new(windows, GFP_KERNEL)?;
        let is_remote = setup.ops.iter().any(|op| op.is_remote());
        for (window, needs_mr) in windows
            .iter_mut()
            .zip([setup.via_mr, setup.via_mr || is_remote])
        {
            if needs_mr {
                window.map(self.loopback, cq)?;
            }
        }
        Ok(windows)
    }

    #[inline(never)]
    fn connect<'b>(
        &'b self,
        qp_type: QpType,
        cqs: &'b [Cq<'b>; 2],
        ah: Option<&'b Ah<'b>>,
    ) -> Result<KBox<Qps<'b>>> {
        let loopback = self.loopback;
        // With the DMA key, a payload takes an SGE for each chunk of the buffer that it touches.
        let sges = if MAX_PAGE >= PAGES * PAGE_SIZE { 1 } else { 2 };
        let queues = QpCap {
            send_sge: sges,
            recv_sge: sges,
            ..SMALL
        };
        let spec = QpSpec {
            qp_type,
            buffer: Some(self.buffer),
            ah,
            ..QpSpec::new(loopback.port, &loopback.pd, &cqs[0], queues)
        };
        loopback.connect(&spec, cqs)
    }

    /// Moves the latest payload, and checks it and the bytes around it.
    #[inline(never)]
    fn transfer(&self, qps: &Qps<'_>, cqs: &[Cq<'_>; 2], [a, b]: &[Window<'_>; 2]) -> TrialResult {
        let Payload {
            op,
            bytes,
            from,
            to,
        } = self.payload.get();
        let (source, sink) = if op.is_read() { (b, a) } else { (a, b) };
        let header = layout::header(self.setup.qp_type) as usize;
        // The range that is checked, and where the payload starts in it.
        let start = to.saturating_sub(header + MARGIN);
        let checked = (to + bytes + MARGIN).min(PAGES * self.setup.page) - start;
        let at = to - start;

        let memory = &mut *self.memory.try_borrow_mut().map_err(|_| EBUSY)?;
        let expected = memory.expected.get_mut(..checked).ok_or(ERANGE)?;
        let actual = memory.actual.get_mut(..checked).ok_or(ERANGE)?;
        memory.random.fill(expected);
        sink.write(start, expected)?;
        // Even a payload of one byte then differs from what it replaces.
        let data = &mut expected[at..at + bytes];
        data.iter_mut().for_each(|byte| *byte = !*byte);
        source.write(from, data)?;

        let (local, remote) = if op.is_read() { (to, from) } else { (from, to) };
        let span = a.sge(local, bytes);
        let request = WorkRequest {
            local_mr: a.mr.as_ref().map(MappedMr::keys),
            remote_addr: MappedMr::IOVA + remote as u64,
            rkey: b.mr.as_ref().map_or(0, |mr| mr.keys().rkey),
            remote_qpn: qps.get(End::B)?.number(),
            remote_qkey: QKEY,
            ..WorkRequest::new(op, 1, &span)
        };
        if op.is_send() {
            self.send(qps, cqs, &request, b, b.sge(to - header, header + bytes))?;
        } else {
            self.loopback
                .execute(qps.get(End::A)?, &cqs[End::A as usize], &request)?;
        }

        let differs = &mut || {
            sink.read(start, actual)?;
            // The header of a datagram may hold anything.
            actual[at - header..at].copy_from_slice(&expected[at - header..at]);
            Ok(compare(expected, actual, at))
        };
        self.loopback
            .wait_for_data(&spec_of(&request), differs, self.setup.qp_type)
    }

    #[inline(never)]
    fn send(
        &self,
        qps: &Qps<'_>,
        [cq_a, cq_b]: &[Cq<'_>; 2],
        request: &WorkRequest<'_>,
        sink: &Window<'_>,
        room: Span,
    ) -> TrialResult {
        let receive = WorkRequest {
            local_mr: sink.mr.as_ref().map(MappedMr::keys),
            ..WorkRequest::new(Opcode::Receive, 2, &room)
        };
        post(qps.get(End::B)?, &receive)?;
        self.loopback.execute(qps.get(End::A)?, cq_a, request)?;
        let spec = spec_of(&receive);
        if self.loopback.succeed(cq_b, receive.id, &spec)?.bytes != room.bytes {
            return Err(Violation::of(spec, Rule::WrongField("byte_len")).into());
        }
        Ok(())
    }
}
