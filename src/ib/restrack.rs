// SPDX-License-Identifier: GPL-2.0

//! The objects of every consumer of a device, as the RDMA core tracks them.
//!
//! All of this is safe in any context. The core's lock may not be taken in an interrupt, and a
//! reference would hold up the owner's destroy. So an object is read by copies that cannot fault,
//! and what was read counts only if the object is still tracked afterwards.

use super::{Device, Resource, OWNER};
use crate::{
    sys::{
        c::{self, ib_cq, ib_mr, ib_pd, ib_qp, ib_srq, rdma_restrack_entry as Entry},
        layout::{member, Address, Layouts},
    },
    util::{
        error::DetailedError,
        text::{lossy, Text},
    },
};
use core::{fmt, mem::offset_of};
use kernel::{
    bindings::{self, task_struct},
    page::PAGE_SIZE,
    prelude::*,
    sync::SetOnce,
};

/// Who made an object.
#[derive(Clone, Copy, Default, Hash, PartialEq)]
pub(crate) struct Owner {
    name: [u8; 32],
    /// The process, as the initial PID namespace knows it. A kernel module has none.
    pub(crate) pid: Option<u32>,
}

impl Owner {
    /// Reads the owner in the `rdma_restrack_entry` at `entry`.
    pub(crate) fn of(entry: Address) -> Option<Self> {
        if entry.number(member!(Entry, user))? != 0 {
            return Self::of_thread(entry.follow(member!(Entry, task))?);
        }
        let name = entry.follow(member!(Entry, kern_name))?.c_string();
        Some(Self { name, pid: None })
    }

    /// Returns the process that is calling.
    pub(crate) fn current() -> Option<Self> {
        Self::of_thread(Address(kernel::current!().as_ptr() as u64))
    }

    fn of_thread(thread: Address) -> Option<Self> {
        let pid = thread.number(member!(task_struct, tgid))?;
        // An object keeps only the thread that made it, and can outlive the process.
        let leader = thread.follow(member!(task_struct, group_leader));
        let leader = leader.filter(|leader| leader.number(member!(task_struct, pid)) == Some(pid));
        let name = leader
            .unwrap_or(thread)
            .plus(offset_of!(task_struct, comm) as u64);
        Some(Self {
            name: name.c_string(),
            pid: Some(pid as u32),
        })
    }

    /// Reads who uses the `ib_qp` at `qp`.
    pub(crate) fn of_qp(qp: Address) -> Option<Self> {
        let creator = Self::of(qp.plus(offset_of!(ib_qp, res) as u64))?;
        // rdma_cm makes the QPs of most kernel consumers, but each allocates its own PD.
        let pd = qp.follow(member!(ib_qp, pd))?;
        let pd_owner = || Self::of(pd.plus(offset_of!(ib_pd, res) as u64));
        let consumer = creator.pid.is_none().then(pd_owner).flatten();
        Some(consumer.unwrap_or(creator))
    }

    /// Tells whether both are the same module, or processes of the same name.
    pub(crate) fn has_name_of(&self, other: &Self) -> bool {
        self.name == other.name && self.pid.is_some() == other.pid.is_some()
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
        Some(Self {
            address: qp,
            number: qp.number(member!(ib_qp, qp_num))? as u32,
            owner: Owner::of_qp(qp)?,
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

/// What the core knows of an object of any type.
#[derive(Clone, Copy)]
pub(crate) struct ObjectInfo {
    /// Its `rdma_restrack_entry`.
    pub(crate) entry: Address,
    /// Who holds it.
    pub(crate) owner: Owner,
    /// For a PD, how many objects use it.
    pub(crate) users: u32,
}

/// Where the loaded core keeps the list of each type of object.
#[derive(Clone, Copy)]
pub(crate) struct RestrackLayout {
    root_size: u64,
    array_offset: u64,
}

impl RestrackLayout {
    /// Reads the layout.
    #[inline(never)]
    pub(crate) fn new(layouts: &Layouts) -> Result<Self, DetailedError> {
        let types = layouts.of("ib_core")?;
        Ok(Self {
            root_size: types
                .structure("rdma_restrack_root", "rdma_restrack_root")?
                .size,
            array_offset: types.structure("rdma_restrack_root.xa", "xarray")?.offset,
        })
    }

    /// Like [`Self::new`], but reads BTF only once. The core stays loaded as long as this module.
    pub(crate) fn of_core() -> Result<Self, DetailedError> {
        static LAYOUT: SetOnce<RestrackLayout> = SetOnce::new();

        if let Some(layout) = LAYOUT.copy() {
            return Ok(layout);
        }
        let layout = Self::new(&Layouts::load()?)?;
        LAYOUT.populate(layout);
        Ok(layout)
    }
}

/// The core's lists of the objects of one device.
///
/// # Invariants
///
/// `roots` belongs to `device`, and has an XArray for each type where `layout` says.
pub(crate) struct Restrack {
    device: Device,
    roots: Address,
    layout: RestrackLayout,
}

impl Restrack {
    /// Finds the lists of `device`, whose removal the value holds off.
    pub(crate) fn open(device: &Device, layout: RestrackLayout) -> Result<Self> {
        // SAFETY: The device is valid, and this is constant once it is allocated.
        let roots = Address(unsafe { (*device.as_ptr()).res } as u64);
        // INVARIANT: There is a root for each type, laid out as the loaded core says.
        Ok(Self {
            device: Device::open(device.adapter())?,
            roots,
            layout,
        })
    }

    fn list(&self, restrack_type: c::rdma_restrack_type) -> Address {
        let root = u64::from(restrack_type) * self.layout.root_size;
        self.roots.plus(root + self.layout.array_offset)
    }

    /// Returns the first entry of `list`, which is from [`Self::list`], from index `from` on.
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
        self.walk(self.list(c::RDMA_RESTRACK_CQ), move |entry| {
            let cq = entry.container(member!(ib_cq, res));
            wanted(cq).then(|| self.cq(cq)).flatten()
        })
    }

    /// Yields an item for each QP, which is `None` unless `wanted` accepts one of its CQs.
    pub(crate) fn qps<'a>(
        &'a self,
        wanted: impl Fn(Address) -> bool + 'a,
    ) -> impl Iterator<Item = Option<QpInfo>> + 'a {
        self.walk(self.list(c::RDMA_RESTRACK_QP), move |entry| {
            let qp = entry.container(member!(ib_qp, res));
            let send = qp.follow(member!(ib_qp, send_cq))?;
            let recv = qp.follow(member!(ib_qp, recv_cq))?;
            (wanted(send) || wanted(recv)).then(|| QpInfo::read(qp, [send, recv]))?
        })
    }

    /// Yields an item for each object of `resource`, or else for each context of a process.
    pub(crate) fn objects(
        &self,
        resource: Option<Resource>,
    ) -> impl Iterator<Item = Option<ObjectInfo>> + '_ {
        let list = self.list(resource.map_or(c::RDMA_RESTRACK_CTX, Resource::restrack_type));
        self.walk(list, move |entry| {
            let (owner, users) = match resource {
                Some(Resource::Qp) => (Owner::of_qp(entry.container(member!(ib_qp, res)))?, 0),
                Some(Resource::Pd) => {
                    let pd = entry.container(member!(ib_pd, res));
                    (Owner::of(entry)?, pd.number(member!(ib_pd, usecnt))? as u32)
                }
                _ => (Owner::of(entry)?, 0),
            };
            Some(ObjectInfo {
                entry,
                owner,
                users,
            })
        })
    }

    /// Yields for each MR how many pages of a process's memory it covers.
    pub(crate) fn user_mr_pages(&self) -> impl Iterator<Item = Option<u64>> + '_ {
        self.walk(self.list(c::RDMA_RESTRACK_MR), |entry| {
            let mr = entry.container(member!(ib_mr, res));
            let is_user = entry.number(member!(Entry, user))? != 0
                && mr.number(member!(ib_mr, type_))? == u64::from(c::IB_MR_TYPE_USER);
            let offset = mr.number(member!(ib_mr, iova))? % PAGE_SIZE as u64;
            // An implicit MR has the greatest length, and pages on demand.
            let end = mr.number(member!(ib_mr, length))?.checked_add(offset + 1)? - 1;
            is_user.then(|| end.div_ceil(PAGE_SIZE as u64))
        })
    }

    /// Returns the name of the driver's module.
    pub(crate) fn driver(&self) -> Result<Text> {
        self.device.driver()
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

    /// Reads the `ib_qp` at `qp`, if that belongs to this device.
    pub(crate) fn qp(&self, qp: Address) -> Option<QpInfo> {
        let send = qp.follow(member!(ib_qp, send_cq))?;
        let recv = qp.follow(member!(ib_qp, recv_cq))?;
        let is_of_device = qp.number(member!(ib_qp, device))? == self.device.as_ptr() as u64;
        is_of_device.then(|| QpInfo::read(qp, [send, recv]))?
    }

    /// Reads the QP with this `number`, unless that is 0 or 1.
    pub(crate) fn qp_numbered(&self, number: u32) -> Option<QpInfo> {
        let (index, entry) = self.next(self.list(c::RDMA_RESTRACK_QP), number as usize)?;
        (index == number as usize).then(|| self.qp(entry.container(member!(ib_qp, res))))?
    }

    /// Reads the owner of the `ib_srq` at `srq`, if that belongs to this device.
    pub(crate) fn srq_owner(&self, srq: Address) -> Option<Owner> {
        let is_of_device = srq.number(member!(ib_srq, device))? == self.device.as_ptr() as u64;
        is_of_device.then(|| Owner::of(srq.plus(offset_of!(ib_srq, res) as u64)))?
    }

    /// Tells whether a CQ that was read earlier still exists.
    pub(crate) fn is_tracked(&self, cq: &CqInfo) -> bool {
        let entry = cq.address.plus(offset_of!(ib_cq, res) as u64);
        let index = cq.id as usize;
        self.next(self.list(c::RDMA_RESTRACK_CQ), index) == Some((index, entry))
    }

    /// Returns the name of the IPoIB interface that `cq` belongs to, if it belongs to one.
    pub(crate) fn ipoib_interface(&self, cq: &CqInfo) -> Option<[u8; 16]> {
        if cq.owner.pid.is_some() || !cq.owner.name.starts_with(b"ib_ipoib\0") {
            return None;
        }
        let context = cq.address.number(member!(ib_cq, cq_context))? as usize;
        let mut name = [0; 16];
        // SAFETY: The device is valid, the name has `IFNAMSIZ` bytes, and the context is only
        // compared.
        unsafe { c::rdmastress_ipoib_name(self.device.as_ptr(), context, name.as_mut_ptr()) }
            .then_some(name)
    }

    /// Reads the CQ of this device that has the `rdma_restrack_entry` at `entry`, if one does.
    pub(crate) fn cq_around(&self, entry: Address) -> Option<CqInfo> {
        let is_cq = entry.number(member!(Entry, type_))? == u64::from(c::RDMA_RESTRACK_CQ);
        is_cq.then(|| self.cq(entry.container(member!(ib_cq, res))))?
    }
}
