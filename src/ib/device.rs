// SPDX-License-Identifier: GPL-2.0

//! A device that is in use.

use super::{
    factory::CreateError,
    types::{AtomicQuirks, MrType, Object, ObjectAttrs, Properties, QpCap, Quirk, Quirks},
    Adapter, Port,
};
use crate::{
    sys::{
        self, c,
        compat::{unsigned, EOPNOTSUPP},
        Net,
    },
    util::{
        name::DeviceName,
        text::{lossy, named, Named, Text},
    },
};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};
use kernel::{bindings, page::PAGE_SIZE, prelude::*, sync::Arc};

named! {
    /// A type of object that restrack counts.
    Resource {
        /// Protection domains.
        Pd = "pd",
        /// Completion queues.
        Cq = "cq",
        /// Queue pairs.
        Qp = "qp",
        /// Memory regions.
        Mr = "mr",
        /// Shared receive queues.
        Srq = "srq",
        /// rdma_cm identifiers.
        CmId = "cm_id",
    }
}

impl Resource {
    pub(super) fn restrack_type(self) -> c::rdma_restrack_type {
        match self {
            Self::Pd => c::RDMA_RESTRACK_PD,
            Self::Cq => c::RDMA_RESTRACK_CQ,
            Self::Qp => c::RDMA_RESTRACK_QP,
            Self::Mr => c::RDMA_RESTRACK_MR,
            Self::Srq => c::RDMA_RESTRACK_SRQ,
            Self::CmId => c::RDMA_RESTRACK_CM_ID,
        }
    }

    /// Returns the resource that `object` is counted as, if it is counted.
    pub(crate) fn of(object: Object) -> Option<Self> {
        match object {
            Object::Pd => Some(Self::Pd),
            Object::Cq => Some(Self::Cq),
            Object::Qp => Some(Self::Qp),
            Object::Mr => Some(Self::Mr),
            Object::Srq => Some(Self::Srq),
            Object::CmId => Some(Self::CmId),
            Object::Ah | Object::Conn | Object::All => None,
        }
    }
}

/// A reference to a device, which blocks its removal. Holders must watch [`Adapter::is_removed`].
///
/// # Invariants
///
/// `adapter` has been acquired for this value.
pub(crate) struct Device {
    adapter: Arc<Adapter>,
    failed_destroys: AtomicU64,
    destroy_errno: AtomicI32,
    /// The latest refused create: its [`Object`] above its errno, or 0.
    refusal: AtomicU64,
    applied_quirks: AtomicQuirks,
    loses_packets: AtomicBool,
}

impl Device {
    /// Starts to use `adapter`. Fails with `ENODEV` if its removal has begun.
    pub(crate) fn open(adapter: &Arc<Adapter>) -> Result<Self> {
        adapter.acquire()?;
        // INVARIANT: Just acquired.
        Ok(Self {
            adapter: adapter.clone(),
            failed_destroys: AtomicU64::new(0),
            destroy_errno: AtomicI32::new(0),
            loses_packets: AtomicBool::new(false),
            refusal: AtomicU64::new(0),
            applied_quirks: AtomicQuirks::default(),
        })
    }

    /// Returns the device in a form that can be kept without blocking its removal.
    pub(crate) fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }

    /// Returns the C structure, which is valid for as long as `self`.
    pub(crate) fn as_ptr(&self) -> *mut c::ib_device {
        self.adapter.raw.as_ptr()
    }

    /// Tells whether `other` is this very value, on which its objects record failed destroys.
    pub(super) fn is(&self, other: &Self) -> bool {
        core::ptr::eq(self, other)
    }

    /// Returns what the device advertises.
    pub(super) fn attrs(&self) -> &c::ib_device_attr {
        // SAFETY: The device is valid by the type invariant, and this never changes once registered.
        unsafe { &(*self.as_ptr()).attrs }
    }

    pub(super) fn ops(&self) -> &c::ib_device_ops {
        // SAFETY: The device is valid by the type invariant, and this never changes once registered.
        unsafe { &(*self.as_ptr()).ops }
    }

    /// Returns the present name.
    pub(crate) fn name(&self) -> DeviceName {
        // SAFETY: The device is valid by the type invariant. A concurrent rename may tear the
        // copy, but any bytes are a valid result.
        let name = unsafe { (&raw const (*self.as_ptr()).name).read_volatile() };
        DeviceName::truncated(&name)
    }

    fn driver_name(&self) -> &[u8] {
        // SAFETY: The device is valid by the type invariant, and its driver cannot be unloaded
        // before it is removed. The name is a C string in that module, or a static one.
        unsafe { CStr::from_char_ptr(c::rdmastress_driver_name(self.as_ptr())) }.to_bytes()
    }

    /// Returns the name of the driver's module.
    pub(crate) fn driver(&self) -> Result<Text> {
        Text::of(lossy(self.driver_name()))
    }

    /// Tells whether `module` is the driver's.
    pub(crate) fn has_driver(&self, module: &str) -> bool {
        self.driver_name() == module.as_bytes()
    }

    /// Returns the vendor's number for this model, which is its PCI device ID.
    pub(crate) fn vendor_part_id(&self) -> u32 {
        self.attrs().vendor_part_id
    }

    /// Tells whether the device is a PCI function itself.
    pub(crate) fn is_pci_function(&self) -> bool {
        // SAFETY: The device is valid by the type invariant.
        unsafe { c::rdmastress_parent_is_pci(self.as_ptr()) }
    }

    /// Returns the address of the `struct device` that memory is mapped for, if any is.
    pub(crate) fn dma_device(&self) -> Option<u64> {
        // SAFETY: The device is valid by the type invariant, and this never changes once registered.
        let device = unsafe { (*self.as_ptr()).dma_device };
        (!device.is_null()).then_some(device as u64)
    }

    /// Returns the size of the largest streaming mapping, if bounce buffers limit that.
    pub(crate) fn max_mapping_bytes(&self) -> Option<usize> {
        let device = self.dma_device()? as *mut kernel::bindings::device;
        // SAFETY: The DMA device outlives the RDMA device, which is valid by the type invariant.
        let bytes = unsafe { kernel::bindings::dma_max_mapping_size(device) };
        (1..usize::MAX).contains(&bytes).then_some(bytes)
    }

    /// Returns the version of the firmware, if there is any.
    pub(crate) fn firmware(&self) -> Result<Option<Text>> {
        // `IB_FW_VERSION_NAME_MAX` is 32.
        let mut version = [0u8; 64];
        // SAFETY: The device is valid by the type invariant, and the buffer is long enough.
        unsafe { c::ib_get_device_fw_str(self.as_ptr(), version.as_mut_ptr()) };
        let version = Text::of(lossy(&version))?;
        Ok((!version.is_empty()).then_some(version))
    }

    /// Returns the driver's `enum rdma_driver_id`.
    pub(crate) fn driver_id(&self) -> u32 {
        self.ops().driver_id
    }

    /// Returns what is known of the driver, beyond what the device advertises.
    pub(crate) fn properties(&self) -> &'static Properties {
        self.adapter.properties
    }

    /// Notes that the run makes the device lose packets, so that a long wait for one is futile.
    pub(crate) fn expect_lost_packets(&self) {
        self.loses_packets.store(true, Relaxed);
    }

    /// See [`Self::expect_lost_packets`].
    pub(super) fn loses_packets(&self) -> bool {
        self.loses_packets.load(Relaxed)
    }

    /// Records that `quirk` has changed what a run does, so that its report lists it.
    pub(crate) fn apply_quirk(&self, quirk: Quirk) {
        self.applied_quirks.add(Quirks::NONE.with(quirk));
    }

    /// Tells whether the driver has `quirk`, which the caller must then apply.
    pub(crate) fn avoids(&self, quirk: Quirk) -> bool {
        let has_quirk = self.properties().quirks.has(quirk);
        if has_quirk {
            self.apply_quirk(quirk);
        }
        has_quirk
    }

    /// Returns the quirks that have been applied through this handle.
    pub(crate) fn applied_quirks(&self) -> &AtomicQuirks {
        &self.applied_quirks
    }

    /// Tells whether tasks in `net` may use the device.
    pub(crate) fn is_visible_in(&self, net: &Net) -> bool {
        // SAFETY: The device and the namespace are valid by their type invariants.
        unsafe { c::rdma_dev_access_netns(self.as_ptr(), net.as_ptr()) }
    }

    /// Returns the ports.
    pub(crate) fn ports(&self) -> impl Iterator<Item = Port<'_>> + Clone {
        // SAFETY: The device is valid by the type invariant.
        let first = unsafe { c::rdmastress_start_port(self.as_ptr()) };
        (first..).map_while(|number| Port::new(self, number))
    }

    /// Returns how many of `object` the device says can exist, if it says.
    pub(crate) fn max_count(&self, object: Object) -> Option<u64> {
        let attrs = self.attrs();
        let max = match object {
            Object::Cq => attrs.max_cq,
            Object::Qp => attrs.max_qp,
            Object::Pd => attrs.max_pd,
            Object::Mr => attrs.max_mr,
            Object::Srq => attrs.max_srq,
            Object::Ah => attrs.max_ah,
            Object::Conn => attrs.max_qp / 2,
            Object::CmId | Object::All => 0,
        };
        let max = unsigned(max);
        (max > 0).then_some(max.into())
    }

    /// Returns the largest sizes that the device advertises. It advertises no inline size.
    pub(crate) fn largest(&self) -> ObjectAttrs {
        let attrs = self.attrs();
        ObjectAttrs {
            cqe: unsigned(attrs.max_cqe),
            queues: QpCap {
                send_wr: unsigned(attrs.max_qp_wr),
                recv_wr: unsigned(attrs.max_qp_wr),
                send_sge: unsigned(attrs.max_send_sge),
                recv_sge: unsigned(attrs.max_recv_sge),
                ..QpCap::default()
            },
            pages: attrs.max_fast_reg_page_list_len,
            ..ObjectAttrs::MIN
        }
    }

    /// Returns the largest sizes that the device advertises for an SRQ.
    pub(crate) fn largest_srq(&self) -> QpCap {
        QpCap {
            recv_wr: unsigned(self.attrs().max_srq_wr),
            recv_sge: unsigned(self.attrs().max_srq_sge),
            ..QpCap::default()
        }
    }

    /// Returns how many completion vectors there are.
    pub(crate) fn vectors(&self) -> u32 {
        // SAFETY: The device is valid by the type invariant, and this never changes once registered.
        unsigned(unsafe { (*self.as_ptr()).num_comp_vectors }).max(1)
    }

    /// Returns how many READs a QP can have outstanding: from its peer, and each way.
    pub(super) fn reads(&self) -> (u32, u32) {
        let incoming = unsigned(self.attrs().max_qp_rd_atom);
        let outgoing = unsigned(self.attrs().max_qp_init_rd_atom);
        (incoming, incoming.min(outgoing))
    }

    /// Returns the most SGEs that a READ can scatter to, or 0 if the device has no READs.
    pub(crate) fn max_read_sges(&self) -> u32 {
        match self.reads() {
            (_, 0) => 0,
            _ => unsigned(self.attrs().max_sge_rd).max(1),
        }
    }

    fn has_capability(&self, flag: c::ib_device_cap_flags) -> bool {
        self.attrs().device_cap_flags & flag as u64 != 0
    }

    /// Tells whether the device has fast-registration MRs.
    pub(crate) fn has_fast_registration(&self) -> bool {
        self.has_capability(c::IB_DEVICE_MEM_MGT_EXTENSIONS) && self.ops().alloc_mr.is_some()
    }

    /// Returns the most pages that the device advertises for an MR of `mr_type`, or 0.
    pub(crate) fn max_pages(&self, mr_type: MrType) -> u32 {
        let attrs = self.attrs();
        let has = |flag: c::rdmastress_kernel_caps| attrs.kernel_cap_flags & u64::from(flag) != 0;
        match mr_type {
            MrType::MemReg => attrs.max_fast_reg_page_list_len,
            MrType::SgGaps if has(c::RDMASTRESS_SG_GAPS_REG) => attrs.max_fast_reg_page_list_len,
            MrType::Integrity if has(c::RDMASTRESS_INTEGRITY_HANDOVER) => {
                attrs.max_pi_fast_reg_page_list_len
            }
            MrType::SgGaps | MrType::Integrity => 0,
        }
    }

    /// Tells whether the driver has the method with which a process resizes a CQ.
    pub(crate) fn resizes_cqs(&self) -> bool {
        self.ops().resize_user_cq.is_some()
    }

    /// Returns the sizes that the pages of an MR can have, which are its bits.
    pub(crate) fn page_sizes(&self) -> u64 {
        self.attrs().page_size_cap
    }

    /// Tells whether a QP can be attached to a multicast group.
    pub(crate) fn has_multicast(&self) -> bool {
        self.attrs().max_mcast_grp > 0 && self.attrs().max_mcast_qp_attach > 0
    }

    /// Tells whether the device advertises atomics.
    pub(crate) fn has_atomics(&self) -> bool {
        self.attrs().atomic_cap != c::IB_ATOMIC_NONE
    }

    /// Tells whether the device advertises that it can resize an SRQ.
    pub(crate) fn resizes_srqs(&self) -> bool {
        self.has_capability(c::IB_DEVICE_SRQ_RESIZE)
    }

    /// Returns how many of `resource` exist, over all consumers.
    pub(crate) fn count(&self, resource: Resource) -> u32 {
        let restrack_type = resource.restrack_type();
        // SAFETY: The device is valid by the type invariant.
        unsigned(unsafe { c::rdma_restrack_count(self.as_ptr(), restrack_type, true) })
    }

    /// Returns how many objects of all types exist, over all consumers.
    pub(crate) fn objects(&self) -> u64 {
        let counts = Resource::ALL.iter().map(|&resource| self.count(resource));
        counts.map(u64::from).sum()
    }

    /// Returns how many times processes have the device open.
    pub(crate) fn contexts(&self) -> u32 {
        // SAFETY: The device is valid by the type invariant.
        unsigned(unsafe { c::rdma_restrack_count(self.as_ptr(), c::RDMA_RESTRACK_CTX, true) })
    }

    /// Returns the bytes in the largest contiguous allocation, unless the driver pages its queues.
    pub(crate) fn max_contiguous(&self) -> Option<u64> {
        let bytes = (PAGE_SIZE as u64) << bindings::MAX_PAGE_ORDER;
        (!self.properties().pages_queues).then_some(bytes)
    }

    /// Records that the create of an `object` failed with `error`, and returns that.
    #[cold]
    pub(super) fn record_refusal(&self, object: Object, error: Error) -> Error {
        if error != EOPNOTSUPP {
            let errno = u64::from(error.to_errno().unsigned_abs());
            self.refusal.store((object as u64) << 32 | errno, Relaxed);
        }
        error
    }

    /// Returns the latest create that was refused through this handle, and forgets it.
    pub(crate) fn take_refusal(&self) -> Option<CreateError> {
        let refusal = self.refusal.swap(0, Relaxed);
        let object = *Object::ALL.get((refusal >> 32) as usize)?;
        let errno = || Error::from_errno((refusal as i32).saturating_neg());
        (refusal != 0).then(|| CreateError {
            object,
            errno: errno(),
        })
    }

    /// Records what a destroy returned.
    pub(super) fn record_destroy(&self, result: c_int) {
        if result == 0 {
            return;
        }
        self.failed_destroys.fetch_add(1, Relaxed);
        // Every thread that gets here must see the errno afterwards, or it would free the buffer
        // of an object that still exists.
        let stored = self
            .destroy_errno
            .compare_exchange(0, result, Relaxed, Relaxed);
        if stored.is_ok() {
            // The object stays, and it points to this module's name and handlers.
            sys::pin_module();
        }
    }

    /// Returns how many destroys have failed, and the error of the first.
    pub(crate) fn failed_destroys(&self) -> Option<(u64, Error)> {
        let errno = self.destroy_errno.load(Relaxed);
        let error = || Error::from_errno(errno.saturating_abs().saturating_neg());
        (errno != 0).then(|| (self.failed_destroys.load(Relaxed), error()))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.adapter.release();
    }
}
