// SPDX-License-Identifier: GPL-2.0

//! Where each driver keeps its numbers and depths, and how it shows that a CQ has overrun.
//!
//! Everything is given by name, and looked up in the BTF of the loaded driver.

use crate::{
    ib::{Device, QpInfo},
    sys::{
        compat::EOPNOTSUPP,
        layout::{Address, Layouts},
    },
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::{error, DetailedError},
        text::{display, joined},
    },
};
use core::fmt;
use kernel::prelude::*;

/// A row of the driver table.
pub(super) struct Driver {
    module: &'static str,
    /// The `ib_cq` in the driver's CQ.
    cq: &'static str,
    /// The number in the driver's CQ.
    number: &'static str,
    /// Writes a number as the driver logs it.
    label: fn(u32, &mut fmt::Formatter<'_>) -> fmt::Result,
    /// The `ib_qp` in the driver's QP.
    qp: &'static str,
    /// The depths of the send and the receive queue.
    depths: [&'static str; 2],
    /// The size of the send ring, if the driver does not know the depth of a process's queue.
    user_send_ring: Option<&'static str>,
    /// The depths of QP 1, if they are kept elsewhere.
    gsi_depths: Option<[&'static str; 2]>,
    /// A function that is called for each overrun.
    pub(super) function: Function,
    sign: Sign,
    subject: Subject,
}

/// What tells an overrun from other calls of the function.
enum Sign {
    /// It returns this error.
    Fails(Error),
    /// This argument has this value.
    Passes(&'static str, u64),
}

/// How the function is told the CQ.
enum Subject {
    /// This argument points to this part of the driver's CQ, which has this type.
    Cq(&'static str, &'static str, &'static str),
    /// The first argument points to the device that has its `ib_device` at this path, and the
    /// second is the number.
    Number([&'static str; 2], &'static str),
}

const IB_EVENT_CQ_ERR: u64 = 0;
/// The type of an entry in the event queue of a Mellanox adapter.
const EQE_CQ_ERROR: u64 = 4;
/// The rest of such an entry's word is reserved.
const CQN_MASK: u64 = 0xff_ffff;

const DRIVERS: &[Driver] = &[
    Driver {
        module: "rdma_rxe",
        cq: "rxe_cq.ibcq",
        number: "rxe_cq.elem.index",
        label: |number, f| write!(f, "cq#{number}"),
        qp: "rxe_qp.ibqp",
        depths: ["rxe_qp.sq.max_wr", "rxe_qp.rq.max_wr"],
        user_send_ring: None,
        gsi_depths: None,
        function: Function(c"rdma_rxe:rxe_cq_post"),
        sign: Sign::Fails(EBUSY),
        subject: Subject::Cq("cq", "rxe_cq", "rxe_cq"),
    },
    Driver {
        module: "siw",
        cq: "siw_cq.base_cq",
        number: "siw_cq.id",
        label: |number, f| write!(f, "CQ[{number}]"),
        qp: "siw_qp.base_qp",
        depths: ["siw_qp.attrs.sq_size", "siw_qp.attrs.rq_size"],
        user_send_ring: None,
        gsi_depths: None,
        function: Function(c"siw:siw_cq_event"),
        sign: Sign::Passes("etype", IB_EVENT_CQ_ERR),
        subject: Subject::Cq("cq", "siw_cq", "siw_cq"),
    },
    Driver {
        module: "ib_mthca",
        cq: "mthca_cq.ibcq",
        number: "mthca_cq.cqn",
        label: |number, f| write!(f, "CQN {number:06x}"),
        qp: "mthca_qp.ibqp",
        depths: ["mthca_qp.sq.max", "mthca_qp.rq.max"],
        user_send_ring: None,
        gsi_depths: None,
        function: Function(c"ib_mthca:mthca_cq_event"),
        sign: Sign::Passes("event_type", IB_EVENT_CQ_ERR),
        subject: Subject::Number(["dev", "cqn"], "mthca_dev.ib_dev"),
    },
    Driver {
        module: "mlx4_ib",
        cq: "mlx4_ib_cq.ibcq",
        number: "mlx4_ib_cq.mcq.cqn",
        label: |number, f| write!(f, "CQN {number:06x}"),
        qp: "mlx4_ib_qp.ibqp",
        depths: ["mlx4_ib_qp.sq.max_post", "mlx4_ib_qp.rq.max_post"],
        user_send_ring: Some("mlx4_ib_qp.sq.wqe_cnt"),
        gsi_depths: None,
        function: Function(c"mlx4_ib:mlx4_ib_cq_event"),
        sign: Sign::Passes("type", EQE_CQ_ERROR),
        subject: Subject::Cq("cq", "mlx4_ib_cq.mcq", "mlx4_cq"),
    },
    Driver {
        module: "mlx5_ib",
        cq: "mlx5_ib_cq.ibcq",
        number: "mlx5_ib_cq.mcq.cqn",
        label: |number, f| write!(f, "CQN {number:#x}"),
        qp: "mlx5_ib_qp.ibqp",
        depths: ["mlx5_ib_qp.sq.max_post", "mlx5_ib_qp.rq.max_post"],
        user_send_ring: Some("mlx5_ib_qp.sq.wqe_cnt"),
        gsi_depths: Some([
            "mlx5_ib_qp.gsi.cap.max_send_wr",
            "mlx5_ib_qp.gsi.cap.max_recv_wr",
        ]),
        function: Function(c"mlx5_ib:mlx5_ib_cq_event"),
        sign: Sign::Passes("type", EQE_CQ_ERROR),
        subject: Subject::Cq("mcq", "mlx5_ib_cq.mcq", "mlx5_core_cq"),
    },
];

/// Names the CQs of `device` that its driver makes behind the core's back, if it makes any.
pub(super) fn hidden_cqs(device: &Device) -> Option<&'static str> {
    device.is_run_by("mlx5_ib").then_some(
        "the CQs of enhanced IPoIB, of Ethernet and of DEVX are neither listed nor watched; for \
         the first two, look for mlx5e_cq_error_event in dmesg, which names the interface",
    )
}

impl Driver {
    /// Tells whether an overrun shows only when the function returns.
    pub(super) fn shows_at_return(&self) -> bool {
        matches!(self.sign, Sign::Fails(_))
    }

    fn arguments<const N: usize>(
        &self,
        types: &Types<'_>,
        names: [&str; N],
    ) -> Result<[Argument; N], DetailedError> {
        match self.shows_at_return() {
            true => self.function.arguments(types, names),
            false => self.function.entry_arguments(types, names),
        }
    }
}

/// The CQ that a call reports an overrun of.
#[derive(Clone, Copy)]
pub(super) enum Victim {
    /// The `ib_cq` here, which may be of any device of the driver.
    At(Address),
    /// The CQ of this device that has this number.
    Numbered(u32),
}

enum Test {
    Result(c_int),
    Argument(Argument, u64),
}

enum Source {
    Cq(Argument, Member),
    Number([Argument; 2], Address),
}

/// A row of the table, checked against the driver that is loaded.
pub(super) struct Layout {
    pub(super) driver: &'static Driver,
    cq: Member,
    number: Member,
    qp: Member,
    depths: [Member; 2],
    user_send_ring: Option<Member>,
    gsi_depths: Option<[Member; 2]>,
    test: Test,
    source: Source,
}

impl Layout {
    /// Looks up the row for the driver of `device`.
    pub(super) fn of(device: &Device, layouts: &Layouts) -> Result<Self, DetailedError> {
        let Some(driver) = DRIVERS.iter().find(|it| device.is_run_by(it.module)) else {
            let (name, known) = (device.driver()?, DRIVERS.iter().map(|it| it.module));
            let known = joined(known, ", ");
            return Err(error!(EOPNOTSUPP, "{name} is not one of {known}"));
        };
        let types = &layouts.of(driver.module)?;
        let pair = |[send, recv]: [&str; 2]| -> Result<_, DetailedError> {
            Ok([types.number(send)?, types.number(recv)?])
        };
        let ring = driver.user_send_ring.map(|it| types.number(it));
        Ok(Self {
            driver,
            cq: types.structure(driver.cq, "ib_cq")?,
            number: types.number(driver.number)?,
            qp: types.structure(driver.qp, "ib_qp")?,
            depths: pair(driver.depths)?,
            user_send_ring: ring.transpose()?,
            gsi_depths: driver.gsi_depths.map(pair).transpose()?,
            test: match driver.sign {
                Sign::Fails(error) => Test::Result(error.to_errno()),
                Sign::Passes(name, value) => {
                    let [argument] = driver.arguments(types, [name])?;
                    Test::Argument(argument, value)
                }
            },
            source: match driver.subject {
                Subject::Cq(name, path, type_name) => {
                    let [argument] = driver.arguments(types, [name])?;
                    Source::Cq(argument, types.structure(path, type_name)?)
                }
                Subject::Number(names, path) => Source::Number(
                    driver.arguments(types, names)?,
                    Address::around(device, types, path)?,
                ),
            },
        })
    }

    /// Returns the CQ that has overrun, if `call` says that one has.
    pub(super) fn victim(&self, call: &Call<'_>) -> Option<Victim> {
        let overran = match self.test {
            Test::Result(result) => call.result == result,
            Test::Argument(argument, value) => call.get(argument) == value,
        };
        match self.source {
            _ if !overran => None,
            Source::Cq(argument, member) => {
                let outer = Address(call.get(argument)).container(member);
                Some(Victim::At(outer.plus(self.cq.offset)))
            }
            Source::Number([device, number], ours) => (Address(call.get(device)) == ours)
                .then(|| Victim::Numbered((call.get(number) & CQN_MASK) as u32)),
        }
    }

    /// Returns the driver's number for the `ib_cq` at `cq`.
    pub(super) fn number(&self, cq: Address) -> Option<u32> {
        Some(cq.container(self.cq).number(self.number)? as u32)
    }

    /// Displays `number` as the driver logs it.
    pub(super) fn label(&self, number: u32) -> impl fmt::Display {
        let label = self.driver.label;
        display(move |f| label(number, f))
    }

    /// Returns how many requests the send and the receive queue of `qp` can hold.
    pub(super) fn depths(&self, qp: &QpInfo) -> [Option<u32>; 2] {
        let special = self.gsi_depths.filter(|_| qp.is_gsi());
        let [send, recv] = special.unwrap_or(self.depths);
        let ring = self.user_send_ring.filter(|_| qp.owner.pid.is_some());
        let read = |member| Some(qp.address.container(self.qp).number(member)? as u32);
        [
            read(ring.unwrap_or(send)),
            read(recv).filter(|_| !qp.has_srq),
        ]
    }
}
