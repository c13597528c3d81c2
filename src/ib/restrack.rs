// SPDX-License-Identifier: GPL-2.0

//! The CQs and QPs of every consumer of a device, as the RDMA core tracks them.
//!
//! All of this is safe in any context. The core's lock may not be taken in an interrupt, and a
//! reference would hold up the owner's destroy. So an object is read by copies that cannot fault,
//! and what was read counts only if the object is still tracked afterwards.

use super::{Device, OWNER};
use crate::{
    sys::{
        c::{self, ib_cq, ib_pd, ib_qp, rdma_restrack_entry as Entry},
        layout::{Address, Layouts},
    },
    util::{btf::Member, error::DetailedError, text::lossy},
};
use core::{fmt, mem::offset_of};
use kernel::{
    bindings::{self, task_struct},
    prelude::*,
};

/// Describes a member of a structure that the kernel's headers declare.
macro_rules! member {
    ($type:ty, $($name:ident).+) => {
        Member {
            offset: offset_of!($type, $($name).+) as u64,
            size: size_of_member(|structure: &$type| &structure.$($name).+),
            length: 1,
        }
    };
}

fn size_of_member<T, M>(_: fn(&T) -> &M) -> u64 {
    size_of::<M>() as u64
}

/// Who made an object.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Owner {
    name: [u8; 32],
    /// The process, as the initial PID namespace knows it. A kernel module has none.
    pub(crate) pid: Option<u32>,
}

impl Owner {
    fn of(entry: Address) -> Option<Self> {
        let mut owner = Self::default();
        let name = if entry.number(member!(Entry, user))? == 0 {
            entry.follow(member!(Entry, kern_name))?
        } else {
            let thread = entry.follow(member!(Entry, task))?;
            let pid = thread.number(member!(task_struct, tgid))?;
            owner.pid = Some(pid as u32);
            // The object keeps only the thread that made it, and can outlive the process.
            let leader = thread.follow(member!(task_struct, group_leader));
            let leader =
                leader.filter(|leader| leader.number(member!(task_struct, pid)) == Some(pid));
            leader
                .unwrap_or(thread)
                .plus(offset_of!(task_struct, comm) as u64)
        };
        let bytes = (0..).map_while(|index| name.plus(index).bytes().filter(|byte| *byte != [0]));
        for (to, [byte]) in owner.name.iter_mut().zip(bytes) {
            *to = byte;
        }
        Some(owner)
    }

    /// Displays the name of the module or the process.
    pub(crate) fn name(&self) -> impl fmt::Display + '_ {
        lossy(&self.name)
    }

    /// Tells whether the owner is this module.
    pub(crate) fn is_us(&self) -> bool {
        self.pid.is_none() && self.name.starts_with(OWNER.to_bytes_with_nul())
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "process {} (pid {pid})", self.name()),
            None => write!(f, "module {}", self.name()),
        }
    }
}

/// What the core knows of a CQ.
#[derive(Clone, Copy)]
pub(crate) struct CqInfo {
    /// Its `ib_cq`.
    pub(crate) address: Address,
    /// The core's number for it, which is not soon used again.
    pub(crate) id: u32,
    /// Who made it.
    pub(crate) owner: Owner,
    /// The completions that it has room for.
    pub(crate) size: u32,
    /// The queues that complete on it. A QP has two.
    pub(crate) users: u32,
    /// Whether consumers share it through `ib_cq_pool_get()`.
    pub(crate) pooled: bool,
}

/// What the core knows of a QP.
#[derive(Clone, Copy)]
pub(crate) struct QpInfo {
    /// Its `ib_qp`.
    pub(crate) address: Address,
    /// Its number.
    pub(crate) number: u32,
    /// Who uses it.
    pub(crate) owner: Owner,
    /// The CQs of its send and its receive queue.
    pub(crate) cqs: [Address; 2],
    /// Whether it receives through an SRQ.
    pub(crate) has_srq: bool,
    kind: c::ib_qp_type,
}

impl QpInfo {
    fn read(qp: Address, cqs: [Address; 2]) -> Option<Self> {
        let creator = Owner::of(qp.plus(offset_of!(ib_qp, res) as u64))?;
        // rdma_cm makes the QPs of most kernel consumers, but each allocates its own PD.
        let pd = qp.follow(member!(ib_qp, pd))?;
        let pd_owner = || Owner::of(pd.plus(offset_of!(ib_pd, res) as u64));
        let consumer = creator.pid.is_none().then(pd_owner).flatten();
        Some(Self {
            address: qp,
            number: qp.number(member!(ib_qp, qp_num))? as u32,
            owner: consumer.unwrap_or(creator),
            cqs,
            has_srq: qp.number(member!(ib_qp, srq))? != 0,
            kind: qp.number(member!(ib_qp, qp_type))? as c::ib_qp_type,
        })
    }

    /// Returns the name of its type.
    pub(crate) fn qp_type(&self) -> &'static str {
        match self.kind {
            c::IB_QPT_SMI => "smi",
            c::IB_QPT_GSI => "gsi",
            c::IB_QPT_RC => "rc",
            c::IB_QPT_UC => "uc",
            c::IB_QPT_UD => "ud",
            c::IB_QPT_RAW_PACKET => "raw",
            c::IB_QPT_XRC_INI | c::IB_QPT_XRC_TGT => "xrc",
            _ => "driver",
        }
    }

    /// Tells whether it is a port's QP 1.
    pub(crate) fn is_gsi(&self) -> bool {
        self.kind == c::IB_QPT_GSI
    }

    /// Tells whether it is a port's QP 0 or 1, which only the MAD layer makes.
    pub(crate) fn is_special(&self) -> bool {
        self.is_gsi() || self.kind == c::IB_QPT_SMI
    }
}

/// The core's lists of the objects of one device.
///
/// # Invariants
///
/// `cqs` and `qps` are XArrays of `device`, and so valid for as long as that is held.
pub(crate) struct Restrack {
    device: Device,
    cqs: Address,
    qps: Address,
}

impl Restrack {
    /// Finds the lists of `device`, whose removal the value holds off.
    #[inline(never)]
    pub(crate) fn open(device: &Device, layouts: &Layouts) -> Result<Self, DetailedError> {
        let types = layouts.of("ib_core")?;
        let root = types.structure("rdma_restrack_root", "rdma_restrack_root")?;
        let array = types.structure("rdma_restrack_root.xa", "xarray")?;
        // SAFETY: The device is valid, and this is constant once it is allocated.
        let roots = Address(unsafe { (*device.as_ptr()).res } as u64);
        let list = |kind: u32| roots.plus(u64::from(kind) * root.size + array.offset);
        // INVARIANT: There is a root for each kind, laid out as the loaded core says.
        Ok(Self {
            device: Device::open(device.adapter())?,
            cqs: list(c::RDMA_RESTRACK_CQ),
            qps: list(c::RDMA_RESTRACK_QP),
        })
    }

    /// Returns the first entry of `list`, which is one of our two, from index `from` on.
    fn next(&self, list: Address, mut from: usize) -> Option<(usize, Address)> {
        let array = list.0 as *mut bindings::xarray;
        // SAFETY: The array is valid by the invariant, and the search needs only RCU, which it
        // takes.
        let entry =
            unsafe { bindings::xa_find(array, &mut from, u32::MAX as usize, bindings::XA_PRESENT) };
        (!entry.is_null()).then_some((from, Address(entry as u64)))
    }

    /// Yields for each entry of `list` the result of `read`, or `None` if it was removed meanwhile.
    fn walk<'a, T>(
        &'a self,
        list: Address,
        read: impl Fn(Address) -> Option<T> + 'a,
    ) -> impl Iterator<Item = Option<T>> + 'a {
        let mut from = 0;
        core::iter::from_fn(move || {
            let (index, entry) = self.next(list, from)?;
            from = index + 1;
            Some(read(entry).filter(|_| self.next(list, index) == Some((index, entry))))
        })
    }

    /// Yields an item for each CQ, oldest first, which is `None` unless `wanted` accepts it.
    ///
    /// The `None`s let a caller bound the walk, and not only its results.
    pub(crate) fn cqs<'a>(
        &'a self,
        wanted: impl Fn(Address) -> bool + 'a,
    ) -> impl Iterator<Item = Option<CqInfo>> + 'a {
        self.walk(self.cqs, move |entry| {
            let cq = entry.container(member!(ib_cq, res));
            wanted(cq).then(|| self.cq(cq)).flatten()
        })
    }

    /// Yields an item for each QP, which is `None` unless `wanted` accepts one of its CQs.
    pub(crate) fn qps<'a>(
        &'a self,
        wanted: impl Fn(Address) -> bool + 'a,
    ) -> impl Iterator<Item = Option<QpInfo>> + 'a {
        self.walk(self.qps, move |entry| {
            let qp = entry.container(member!(ib_qp, res));
            let send = qp.follow(member!(ib_qp, send_cq))?;
            let recv = qp.follow(member!(ib_qp, recv_cq))?;
            (wanted(send) || wanted(recv)).then(|| QpInfo::read(qp, [send, recv]))?
        })
    }

    /// Returns the core's number for the `ib_cq` at `cq`, if that belongs to this device.
    pub(crate) fn cq_id(&self, cq: Address) -> Option<u32> {
        let is_of_device = cq.number(member!(ib_cq, device))? == self.device.as_ptr() as u64;
        let id = cq.number(member!(ib_cq, res.id)).filter(|_| is_of_device)?;
        Some(id as u32)
    }

    /// Reads the `ib_cq` at `cq`, if that belongs to this device. It need not be tracked any more.
    pub(crate) fn cq(&self, cq: Address) -> Option<CqInfo> {
        Some(CqInfo {
            address: cq,
            id: self.cq_id(cq)?,
            owner: Owner::of(cq.plus(offset_of!(ib_cq, res) as u64))?,
            size: cq.number(member!(ib_cq, cqe))? as u32,
            users: cq.number(member!(ib_cq, usecnt))? as u32,
            pooled: cq.number(member!(ib_cq, cqe_used))? != 0,
        })
    }

    /// Reads the CQ of this device that has the `rdma_restrack_entry` at `entry`, if one does.
    pub(crate) fn cq_around(&self, entry: Address) -> Option<CqInfo> {
        let is_cq = entry.number(member!(Entry, type_))? == u64::from(c::RDMA_RESTRACK_CQ);
        is_cq.then(|| self.cq(entry.container(member!(ib_cq, res))))?
    }
}
