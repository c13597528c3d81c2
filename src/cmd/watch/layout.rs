// SPDX-License-Identifier: GPL-2.0

//! A driver's description of its queues, resolved against the BTF of the loaded module.

use crate::{
    drivers::{
        internals::{
            cq_state::{CqDecoder, CqState, DriverCq},
            queues::{CompletionDecoder, CqArgument, FailedRequest, OverrunTest, Queues},
        },
        Internals,
    },
    ib::{CqInfo, Device, QpInfo},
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

/// A CQ number in an adapter's event has 24 bits. The rest of its word is reserved.
const CQN_MASK: u64 = 0xff_ffff;

/// The CQ that a call reports an overrun of.
#[derive(Clone, Copy)]
pub(super) enum OverrunCq {
    /// The `ib_cq` here, which may be of any device of the driver.
    At(Address),
    /// The CQ of this device that has this number.
    Numbered(u32),
}

/// A resolved [`OverrunTest`].
enum CallTest {
    Result(c_int),
    Argument(Argument, u64),
}

/// A resolved [`CqArgument`].
enum CqSource {
    Pointer(Argument, Member),
    DeviceAndNumber([Argument; 2], Address),
}

/// A resolved [`Queues`].
pub(super) struct QueueLayout {
    pub(super) queues: &'static Queues,
    cq: Member,
    cq_number: Member,
    pub(super) decoder: Result<KBox<dyn CqDecoder>, DetailedError>,
    /// Absent if the driver has none, or if its layout is not as expected.
    completions: Option<KBox<dyn CompletionDecoder>>,
    qp: Member,
    depths: [Member; 2],
    user_send_ring: Option<Member>,
    gsi_depths: Option<[Member; 2]>,
    test: CallTest,
    source: CqSource,
}

/// Finds arguments of the overrun function. What can be read depends on where that is hooked.
fn arguments<const N: usize>(
    queues: &Queues,
    types: &Types<'_>,
    names: [&str; N],
) -> Result<[Argument; N], DetailedError> {
    match queues.overrun_test {
        OverrunTest::Returns(_) => queues.overrun_function.arguments(types, names),
        OverrunTest::Argument(..) => queues.overrun_function.entry_arguments(types, names),
    }
}

impl QueueLayout {
    /// Resolves the description that the driver of `device` has.
    #[inline(never)]
    pub(super) fn of(device: &Device, layouts: &Layouts) -> Result<KBox<Self>, DetailedError> {
        let internals = Internals::of(device);
        let Some(queues) = &internals.queues else {
            let name = device.driver()?;
            let known = Internals::all().filter(|known| known.queues.is_some());
            let known = joined(known.map(|known| known.module), ", ");
            return Err(error!(EOPNOTSUPP, "{name} is not one of {known}"));
        };
        let types = &layouts.of(internals.module)?;
        let depths = |[send, recv]: [&str; 2]| -> Result<_, DetailedError> {
            Ok([types.number(send)?, types.number(recv)?])
        };
        let user_send_ring = queues.user_send_ring.map(|path| types.number(path));
        let layout = Self {
            queues,
            cq: types.structure(queues.cq, "ib_cq")?,
            cq_number: types.number(queues.cq_number)?,
            decoder: (queues.cq_decoder)(types),
            completions: (queues.completions.as_ref())
                .and_then(|hooks| (hooks.decoder)(types).ok()),
            qp: types.structure(queues.qp, "ib_qp")?,
            depths: depths(queues.depths)?,
            user_send_ring: user_send_ring.transpose()?,
            gsi_depths: queues.gsi_depths.map(depths).transpose()?,
            test: match queues.overrun_test {
                OverrunTest::Returns(error) => CallTest::Result(error.to_errno()),
                OverrunTest::Argument(name, value) => {
                    let [argument] = arguments(queues, types, [name])?;
                    CallTest::Argument(argument, value)
                }
            },
            source: match queues.overrun_cq {
                CqArgument::Pointer {
                    name,
                    member,
                    structure,
                } => {
                    let [argument] = arguments(queues, types, [name])?;
                    CqSource::Pointer(argument, types.structure(member, structure)?)
                }
                CqArgument::DeviceAndNumber(names) => CqSource::DeviceAndNumber(
                    arguments(queues, types, names)?,
                    internals.locate(device, layouts)?.address,
                ),
            },
        };
        Ok(KBox::new(layout, GFP_KERNEL)?)
    }

    /// Returns the CQ that has overrun, if `call` says that one has.
    pub(super) fn overrun_cq(&self, call: &Call<'_>) -> Option<OverrunCq> {
        let is_overrun = match self.test {
            CallTest::Result(result) => call.result == result,
            CallTest::Argument(argument, value) => call.get(argument) == value,
        };
        if !is_overrun {
            return None;
        }
        match self.source {
            CqSource::Pointer(argument, member) => {
                let driver_cq = Address(call.get(argument)).container(member);
                Some(OverrunCq::At(driver_cq.plus(self.cq.offset)))
            }
            CqSource::DeviceAndNumber([device, number], watched) => {
                let number = (call.get(number) & CQN_MASK) as u32;
                (Address(call.get(device)) == watched).then_some(OverrunCq::Numbered(number))
            }
        }
    }

    /// Returns the driver's number for the `ib_cq` at `cq`.
    pub(super) fn number(&self, cq: Address) -> Option<u32> {
        Some(cq.container(self.cq).number(self.cq_number)? as u32)
    }

    /// Reads the indices of a CQ, and whether it is armed.
    pub(super) fn state(&self, info: &CqInfo, has_overrun: bool) -> Option<CqState> {
        self.decoder.as_ref().ok()?.state(DriverCq {
            address: info.address.container(self.cq),
            size: info.size,
            is_user: info.owner.pid.is_some(),
            has_overrun,
        })
    }

    /// Returns the functions whose calls [`Self::failed_request`] can decode.
    pub(super) fn completion_functions(&self) -> &'static [Function] {
        let hooks = self
            .completions
            .as_ref()
            .and(self.queues.completions.as_ref());
        hooks.map_or(&[], |hooks| hooks.functions)
    }

    /// Returns the request that `call` completes with an error, if it does.
    pub(super) fn failed_request(&self, call: &Call<'_>) -> Option<FailedRequest> {
        self.completions.as_ref()?.failed_request(call)
    }

    /// Displays `number` as the driver logs it.
    pub(super) fn label(&self, number: u32) -> impl fmt::Display {
        let label = self.queues.label;
        display(move |f| label(number, f))
    }

    /// Returns how many requests the send and the receive queue of `qp` can hold.
    pub(super) fn depths(&self, qp: &QpInfo) -> [Option<u32>; 2] {
        let gsi_depths = self.gsi_depths.filter(|_| qp.is_gsi());
        let [send, recv] = gsi_depths.unwrap_or(self.depths);
        let ring = self.user_send_ring.filter(|_| qp.owner.pid.is_some());
        let read = |member| Some(qp.address.container(self.qp).number(member)? as u32);
        [
            read(ring.unwrap_or(send)),
            read(recv).filter(|_| !qp.has_srq),
        ]
    }
}
