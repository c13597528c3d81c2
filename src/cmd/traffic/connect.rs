// SPDX-License-Identifier: GPL-2.0

//! Creates the data QPs of a pass, and connects each to its counterpart.

use super::{
    channel::MAX_QP_LISTS,
    error::PassError,
    model::wire::{Frame, Message, QpNumbers},
    object_list::{throttle, ObjectList},
    pass::Pass,
    path::{self, DataPath},
    request_filter::{BoxedRequest, RequestFilter},
    side::{accept, ConnectMode},
    stats::Stats,
};
use crate::{
    ib::{cm::CmId, types::QpState, ConnectAttrs, OwnedQp, Qp, QpSpec},
    sys,
    util::random::Random,
};
use core::ops::Range;
use kernel::prelude::*;

/// The longest wait for a connection request between two polls of the control channel.
const REQUEST_POLL_MS: u32 = 20;
/// How many lists of QPs a side creates before it connects the first. That hides the round trip,
/// and still keeps either side from getting far ahead of the other.
const LISTS_AHEAD: u32 = 8;

// A peer can be that far ahead of the lists that it has had, and this side as far behind them.
static_assert!(2 * (LISTS_AHEAD as usize + 1) <= MAX_QP_LISTS);

/// Returns an empty list with room for all the QPs of a side.
pub(super) fn new_list<'a, 'b>(pass: &Pass<'a>) -> Result<ObjectList<'a, OwnedQp<'b>>> {
    let test = &pass.side.test;
    let throttled = test.uses_cm.then_some(pass.port);
    ObjectList::new(pass.worker, test.params.qps(), throttled)
}

/// Makes the connections of one side.
pub(super) struct Connector<'a, 'b> {
    pub(super) pass: &'b Pass<'a>,
    /// Describes the QP of an index.
    pub(super) spec: &'b dyn Fn(u32) -> Result<QpSpec<'a>>,
    /// Posts the first receives of the QP of an index. It is called for each, in order.
    pub(super) prepare: &'b mut dyn FnMut(u32, &Qp<'a>) -> Result,
}

impl<'a> Connector<'a, '_> {
    /// Fills `qps`. Unless rdma_cm has connected them, the peer's may not yet be able to receive.
    pub(super) fn connect_all(
        &mut self,
        qps: &mut ObjectList<'_, OwnedQp<'a>>,
        stats: &mut Stats,
    ) -> Result<(), PassError> {
        if self.pass.side.test.uses_cm {
            return self.connect_through_cm(qps);
        }
        self.close_listener();
        let path = path::agree(self.pass)?;
        stats.path = Some(path.ah_attr.summary);
        self.connect_by_modify(qps, &path)
    }

    /// Nobody reads the listener for the rest of the pass, so it is closed, and other clients learn
    /// at once that the server is busy.
    fn close_listener(&self) {
        match self.pass.side.mode {
            ConnectMode::Passive(filter) if !self.pass.side.is_local => filter.listener.close(),
            _ => (),
        }
    }

    /// Services the channel, and once a second logs that `connected` QPs are done.
    #[inline(never)]
    fn poll(&self, connected: u32, announced: &mut u64) -> Result<(), PassError> {
        let channel = self.pass.channel;
        channel.poll_and_check()?;
        if channel.now().saturating_sub(*announced) >= sys::SECOND {
            let all = self.pass.side.test.params.qps();
            self.pass
                .announce(format_args!("{connected}/{all} connections"));
            *announced = channel.now();
        }
        Ok(())
    }

    #[inline(never)]
    fn connect_by_modify(
        &mut self,
        qps: &mut ObjectList<'_, OwnedQp<'a>>,
        path: &DataPath,
    ) -> Result<(), PassError> {
        let pass = self.pass;
        let uses_kernel_timer = pass.port.device().properties().uses_kernel_timer;
        pass.retry_policy
            .set(path.conn_params.retry_policy_without_cm(uses_kernel_timer));

        let all = pass.side.test.params.qps();
        let per_list = QpNumbers::CAPACITY as u32;
        let indices = |list: u32| list * per_list..all.min((list + 1) * per_list);
        let lists = all.div_ceil(per_list);
        let mut psns = Random::new(path.psn_seed);
        let mut announced = sys::now();
        let mut connected = 0;
        for list in 0..lists + LISTS_AHEAD {
            if list < lists {
                for index in indices(list) {
                    self.poll(connected, &mut announced)?;
                    qps.push(self.create(index, path)?)?;
                }
                send_numbers(pass, qps, indices(list));
            }
            let Some(due) = list.checked_sub(LISTS_AHEAD).map(indices) else {
                continue;
            };
            let peers = pass.channel.wait_for_qps()?;
            if peers.iter().len() != due.len() {
                return Err(PassError::inconclusive(
                    "the peer has another number of QPs",
                ));
            }
            for dest_qpn in peers.iter() {
                self.poll(connected, &mut announced)?;
                let qp = qps.get(connected as usize).ok_or(ERANGE)?.qp()?;
                let attrs = ConnectAttrs {
                    dest_qpn,
                    psn: psns.bits() as u32,
                    ..self.attrs(qp, path)
                };
                qp.modify(QpState::Init, QpState::Rtr, &attrs)
                    .and_then(|()| qp.modify(QpState::Rtr, QpState::Rts, &attrs))
                    .map_err(|error| step_error("connect QP", connected, error))?;
                connected += 1;
            }
        }
        Ok(())
    }

    fn attrs<'p>(&self, qp: &Qp<'_>, path: &'p DataPath) -> ConnectAttrs<'p> {
        let side = self.pass.side;
        ConnectAttrs {
            params: path.conn_params,
            remote_access: side.test.params.exposes_memory(side.role),
            ..ConnectAttrs::to(qp, Some(&path.ah_attr))
        }
    }

    /// Creates a QP, and takes it to INIT with its first receives posted.
    #[inline(never)]
    fn create(&mut self, index: u32, path: &DataPath) -> Result<OwnedQp<'a>, PassError> {
        let qp = Qp::new(&(self.spec)(index)?);
        let qp = qp.map_err(|error| step_error("create QP", index, error))?;
        let qp = KBox::new(qp, GFP_KERNEL)?;
        qp.advance(QpState::Init, &self.attrs(&qp, path))
            .and_then(|()| (self.prepare)(index, &qp))
            .map_err(|error| step_error("initialise QP", index, error))?;
        Ok(OwnedQp::Plain(qp))
    }

    #[inline(never)]
    fn connect_through_cm(
        &mut self,
        qps: &mut ObjectList<'_, OwnedQp<'a>>,
    ) -> Result<(), PassError> {
        let pass = self.pass;
        let mut announced = sys::now();
        for index in 0..pass.side.test.params.qps() {
            self.poll(index, &mut announced)?;
            let spec = (self.spec)(index)?;
            let prepare = &mut |qp: &Qp<'a>| (self.prepare)(index, qp);
            let id = match pass.side.mode {
                ConnectMode::Passive(filter) => {
                    let request = wait_for_request(pass, filter, index)?;
                    accept(request, &spec, prepare)
                        .map_err(|error| step_error("accept connection", index, error))
                }
                _ => request_connection(pass, index, &spec, prepare),
            }?;
            if index == 0 {
                pass.retry_policy
                    .set(id.retry_policy(&pass.side.conn_params));
            }
            qps.push(OwnedQp::Cm(id))?;
        }
        self.close_listener();
        Ok(())
    }
}

#[inline(never)]
fn request_connection<'a>(
    pass: &Pass<'a>,
    index: u32,
    spec: &QpSpec<'a>,
    prepare: &mut dyn FnMut(&Qp<'a>) -> Result,
) -> Result<CmId<'a>, PassError> {
    throttle(pass.port);
    let request = encode_connect(pass.side.test.token, index);
    let check_stop = || pass.channel.poll_and_check().map(drop);
    pass.side
        .connect(pass.worker, spec, &request, prepare, &check_stop)
}

#[inline(never)]
fn wait_for_request<'a>(
    pass: &Pass<'_>,
    filter: &RequestFilter<'a>,
    wanted: u32,
) -> Result<BoxedRequest<'a>, PassError> {
    let is_wanted = &mut |message: &Message| match *message {
        Message::Connect { token, index } => token == pass.side.test.token && index == wanted,
        _ => false,
    };
    pass.channel
        .wait_for("connect", || filter.next_if(REQUEST_POLL_MS, is_wanted))
}

#[inline(never)]
fn step_error(action: &str, index: u32, error: Error) -> PassError {
    PassError::failed_to(format_args!("{action} {}", index + 1))(error)
}

// A `Message` is large. These keep it out of the stack frames from which QPs are created.

#[inline(never)]
fn encode_connect(token: u64, index: u32) -> Frame {
    Message::Connect { token, index }.encode()
}

#[inline(never)]
fn send_numbers(pass: &Pass<'_>, qps: &[OwnedQp<'_>], indices: Range<u32>) {
    let listed = indices.filter_map(|index| qps.get(index as usize));
    let numbers = QpNumbers::of(listed.map(OwnedQp::number));
    pass.channel.send(&Message::Qps(numbers));
}
