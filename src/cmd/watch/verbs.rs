// SPDX-License-Identifier: GPL-2.0

//! The verbs whose refusals are caught, and where their arguments hold the sizes.
//!
//! Each is hooked at the method in the device's own table, so this needs to know no driver.

use crate::{
    ib::{types::Object, Owner},
    sys::layout::Address,
    trace::{Call, Function},
    util::{
        btf::{Argument, Member, Types},
        error::DetailedError,
        text::text,
    },
};
use kernel::prelude::*;

/// The most sizes of one verb.
pub(super) const MAX_SIZES: usize = 5;

/// A number that a verb is asked with.
pub(super) struct Size {
    /// Its name, as a key of `limits` if it is one.
    pub(super) key: &'static str,
    source: Source,
    /// The member of `ib_device_attr` that advertises its limit.
    max: Option<&'static str>,
}

enum Source {
    /// The argument at this position, of this many bytes.
    Argument(usize, u64),
    /// This member of the structure that the second argument points to.
    Attribute(&'static str),
}

const fn size(key: &'static str, source: Source, max: Option<&'static str>) -> Size {
    Size { key, source, max }
}

pub(super) struct Verb {
    pub(super) name: &'static str,
    /// What it creates, if the device advertises a count of that.
    pub(super) object: Option<Object>,
    pub(super) sizes: &'static [Size],
    /// Its members of `ib_device_ops`. Not every kernel or driver has each.
    methods: &'static [&'static CStr],
    /// The structure that its first argument points to.
    target: &'static str,
    /// Its `enum uverbs_default_objects`, by which a cgroup is charged before the method is called.
    uverbs_id: Option<u64>,
}

impl Verb {
    /// Declares one that is not a method of the device.
    pub(super) const fn named(name: &'static str) -> Self {
        Self::new(name, &[], "")
    }

    const fn new(name: &'static str, methods: &'static [&CStr], target: &'static str) -> Self {
        Self {
            name,
            object: None,
            sizes: &[],
            methods,
            target,
            uverbs_id: None,
        }
    }

    const fn creates(mut self, object: Object, uverbs_id: u64) -> Self {
        self.object = Some(object);
        self.uverbs_id = Some(uverbs_id);
        self
    }

    const fn with(mut self, sizes: &'static [Size]) -> Self {
        self.sizes = sizes;
        self
    }

    /// Returns the verb that creates a uverbs object of type `id`.
    pub(super) fn creating(id: u64) -> Option<&'static Self> {
        VERBS.iter().find(|verb| verb.uverbs_id == Some(id))
    }

    /// Returns the one that opens the device.
    pub(super) fn open_device() -> &'static Self {
        &VERBS[0]
    }

    /// Tells whether its method returns an `ERR_PTR`, as those that register memory do.
    pub(super) fn returns_pointer(&self) -> bool {
        self.object == Some(Object::Mr)
    }
}

use Source::{Argument as Arg, Attribute as Attr};

const LENGTH: Size = size("length", Arg(2, 8), Some("max_mr_size"));

#[rustfmt::skip]
static VERBS: [Verb; 12] = [
    Verb::new("open_device", &[c"alloc_ucontext"], "ib_ucontext"),
    Verb::new("alloc_pd", &[c"alloc_pd"], "ib_pd").creates(Object::Pd, 1),
    Verb::new("create_cq", &[c"create_cq", c"create_user_cq"], "ib_cq").creates(Object::Cq, 3)
        .with(&[size("cqe", Attr("ib_cq_init_attr.cqe"), Some("max_cqe"))]),
    Verb::new("resize_cq", &[c"resize_cq", c"resize_user_cq"], "ib_cq")
        .with(&[size("cqe", Arg(1, 4), Some("max_cqe"))]),
    Verb::new("create_qp", &[c"create_qp"], "ib_qp").creates(Object::Qp, 4).with(&[
        size("send_wr", Attr("ib_qp_init_attr.cap.max_send_wr"), Some("max_qp_wr")),
        size("recv_wr", Attr("ib_qp_init_attr.cap.max_recv_wr"), Some("max_qp_wr")),
        size("send_sge", Attr("ib_qp_init_attr.cap.max_send_sge"), Some("max_send_sge")),
        size("recv_sge", Attr("ib_qp_init_attr.cap.max_recv_sge"), Some("max_recv_sge")),
        size("inline", Attr("ib_qp_init_attr.cap.max_inline_data"), None),
    ]),
    Verb::new("modify_qp", &[c"modify_qp"], "ib_qp").with(&[
        size("qp_state", Attr("ib_qp_attr.qp_state"), None),
        size("attr_mask", Arg(2, 4), None),
    ]),
    Verb::new("create_srq", &[c"create_srq"], "ib_srq").creates(Object::Srq, 5).with(&[
        size("recv_wr", Attr("ib_srq_init_attr.attr.max_wr"), Some("max_srq_wr")),
        size("recv_sge", Attr("ib_srq_init_attr.attr.max_sge"), Some("max_srq_sge")),
    ]),
    Verb::new("create_ah", &[c"create_user_ah"], "ib_ah").creates(Object::Ah, 6),
    Verb::new("reg_mr", &[c"reg_user_mr"], "ib_pd").creates(Object::Mr, 7).with(&[LENGTH]),
    Verb::new("reg_dmabuf_mr", &[c"reg_user_mr_dmabuf"], "ib_pd").creates(Object::Mr, 7)
        .with(&[LENGTH]),
    Verb::new("alloc_mr", &[c"alloc_mr"], "ib_pd").creates(Object::Mr, 7).with(&[
        size("pages", Arg(2, 4), Some("max_fast_reg_page_list_len")),
        size("mr_type", Arg(1, 4), None),
    ]),
    Verb::new("alloc_mr_integrity", &[c"alloc_mr_integrity"], "ib_pd").creates(Object::Mr, 7).with(&[
        size("pages", Arg(1, 4), Some("max_pi_fast_reg_page_list_len")),
        size("meta_pages", Arg(2, 4), Some("max_pi_fast_reg_page_list_len")),
    ]),
];

/// Returns the argument at `index` as a pointer.
pub(super) fn pointer(call: &Call<'_>, index: usize) -> Address {
    Address(call.get(Argument { index, size: 8 }))
}

/// A method of one device.
pub(super) struct Method {
    pub(super) verb: &'static Verb,
    /// It has the member's name.
    pub(super) function: Function,
    pub(super) address: usize,
    device: Member,
    /// The `rdma_restrack_entry` of the first argument. An AH has none.
    entry: Option<Member>,
    /// Those of [`Source::Attribute`].
    attributes: [Option<Member>; MAX_SIZES],
    /// What the device advertises for each size.
    pub(super) max: [Option<u64>; MAX_SIZES],
}

impl Method {
    /// Finds the methods of the `ib_device` at `device`, given the `types` of the core.
    #[inline(never)]
    pub(super) fn all(device: Address, types: &Types<'_>) -> Result<KVec<Self>, DetailedError> {
        let mut methods = KVec::<Self>::new();
        for verb in &VERBS {
            for &name in verb.methods {
                let function = Function(name);
                let member = types.any_pointer(&text!("ib_device.ops.{}", function.name())?);
                let address = member.ok().and_then(|member| device.number(member));
                let address = address.unwrap_or(0) as usize;
                if address != 0 && methods.iter().all(|method| method.address != address) {
                    let method = Self::new(verb, function, address, device, types)?;
                    methods.push(method, GFP_KERNEL)?;
                }
            }
        }
        Ok(methods)
    }

    #[inline(never)]
    fn new(
        verb: &'static Verb,
        function: Function,
        address: usize,
        device: Address,
        types: &Types<'_>,
    ) -> Result<Self, DetailedError> {
        let target = verb.target;
        let entry = text!("{target}.res")?;
        let entry = (target != "ib_ah").then(|| types.structure(&entry, "rdma_restrack_entry"));
        let mut method = Self {
            verb,
            function,
            address,
            device: types.pointer(&text!("{target}.device")?, "ib_device")?,
            entry: entry.transpose()?,
            attributes: Default::default(),
            max: Default::default(),
        };
        let resolved = method.attributes.iter_mut().zip(&mut method.max);
        for ((attribute, max), size) in resolved.zip(verb.sizes) {
            if let Source::Attribute(path) = size.source {
                *attribute = Some(types.number(path)?);
            }
            if let Some(name) = size.max {
                *max = device.number(types.number(&text!("ib_device.attrs.{name}")?)?);
            }
        }
        Ok(method)
    }

    /// Returns the `ib_device` that `call` is for.
    pub(super) fn device(&self, call: &Call<'_>) -> Option<Address> {
        pointer(call, 0).follow(self.device)
    }

    /// Returns the module that has made `call`, or `None` if it is for a process.
    pub(super) fn module(&self, call: &Call<'_>) -> Option<Owner> {
        let target = pointer(call, 0);
        let owner = match self.verb.target {
            "ib_qp" => Owner::of_qp(target)?,
            _ => Owner::of(target.plus(self.entry?.offset))?,
        };
        owner.pid.is_none().then_some(owner)
    }

    /// Reads the sizes as `call` begins, since the driver overwrites them with what it grants.
    pub(super) fn sizes(&self, call: &Call<'_>) -> [u64; MAX_SIZES] {
        let mut values = [0; MAX_SIZES];
        let sizes = self.verb.sizes.iter().zip(self.attributes);
        for (value, (size, attribute)) in values.iter_mut().zip(sizes) {
            *value = match size.source {
                Source::Argument(index, size) => call.get(Argument { index, size }),
                Source::Attribute(_) => attribute
                    .and_then(|member| pointer(call, 1).number(member))
                    .unwrap_or(0),
            };
        }
        values
    }
}
