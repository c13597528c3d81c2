// SPDX-License-Identifier: GPL-2.0

//! The keys of `limits`.

use crate::{
    cmd::conn_keys,
    cmd::size_keys::{self, TYPE},
    ib::types::{ConnParams, CreateRequest, Field, MrType, Object, ObjectAttrs, Receives},
    parse::{optional, Args, Key, ValueType},
    run::keys::FORCE,
    util::{
        error::{error, DetailedError},
        text::{display, joined, Named},
    },
};
use core::{fmt, num::NonZeroU32};
use kernel::prelude::*;

/// The most MRs that come with one QP. Destroying them counts as one verb for the watchdog.
const MAX_MRS: u64 = 2048;
/// What [`ValueType::NumberOrMax`] holds for `max`.
const MAX: u64 = u64::MAX;

/// Makes the minimum of `key` its default, so that only what is given can be at fault. It also
/// takes `max`, and values from `from`.
const fn size(mut key: Key, from: u64) -> Key {
    if let ValueType::Number { min, max } = key.value_type {
        key.default = Some(min);
        key.value_type = ValueType::NumberOrMax {
            min: from,
            max,
            is_bare: false,
        };
    }
    key
}

const OBJ: Key = Key::new(
    "obj",
    ValueType::EachOf(Object::NAMES),
    "what to create; by default what the other keys describe, or else all",
)
.aliases(&["object"]);
const COUNT: Key = Key::new(
    "count",
    ValueType::NumberOrMax {
        min: 1,
        max: 1 << 24,
        is_bare: true,
    },
    "whether so many objects fit at once, or how many do; a device that is shared needs force=1 \
     for over half of what is free",
);
const CQE: Key = size(size_keys::CQE, 1);
const SEND_WR: Key = size(size_keys::SEND_WR, 1);
const RECV_WR: Key = size(size_keys::RECV_WR, 0);
const RDMA_CTXS: Key = Key::number("rdma_ctxs", 0, 1 << 24, "max_rdma_ctxs of a QP")
    .default(0)
    .aliases(&["max_rdma_ctxs"]);
const SEND_SGE: Key = size(size_keys::SEND_SGE, 1);
const RECV_SGE: Key = size(size_keys::RECV_SGE, 0);
const INLINE: Key = size(size_keys::INLINE, 0);
const PAGES: Key = size(size_keys::PAGES, 1);
const MRS: Key = Key::number("mrs", 0, MAX_MRS, "MRs to create with each QP").default(0);
const MR_TYPE: Key = Key::choice::<MrType>("mr_type", "the type of an MR");
const SRQ: Key = Key::flag(
    "srq",
    "put a QP on an SRQ, to which recv_wr and recv_sge then apply",
);
const RESIZE: Key = Key::flag("resize", "fail unless a process can resize a CQ");

pub(crate) const KEYS: &[&Key] = &[
    &OBJ, &COUNT, &TYPE, &CQE, &SEND_WR, &RECV_WR, &RDMA_CTXS, &SEND_SGE, &RECV_SGE, &INLINE,
    &PAGES, &MRS, &MR_TYPE, &SRQ, &RESIZE, &FORCE,
];

fn key(field: Field) -> &'static Key {
    match field {
        Field::Cqe => &CQE,
        Field::SendWr => &SEND_WR,
        Field::RecvWr => &RECV_WR,
        Field::RdmaCtxs => &RDMA_CTXS,
        Field::SendSge => &SEND_SGE,
        Field::RecvSge => &RECV_SGE,
        Field::Inline => &INLINE,
        Field::Pages => &PAGES,
        Field::Mrs => &MRS,
    }
}

/// What `limits` is asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LimitsMode {
    /// How large can each size be?
    Survey,
    /// Are these sizes granted, and if not, why?
    Request,
    /// How large can this size be, with the others as given?
    Largest(Field),
    /// How many objects can exist? Connections are made as this says.
    Count(ConnParams),
}

/// The settings of a `limits`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limits {
    /// What is asked.
    pub(crate) mode: LimitsMode,
    /// The object that it is asked about. Sizes that were not given are at their minimum.
    pub(crate) request: CreateRequest,
    /// The number of objects that a count is about, if not as many as there can be.
    pub(crate) count: Option<NonZeroU32>,
    /// Whether a CQ has to be resizable.
    pub(crate) resize: bool,
    /// Whether harm is allowed.
    pub(crate) force: bool,
}

/// Returns the object that the keys describe.
fn object(args: &Args) -> Object {
    let mut given = Field::ALL.iter().filter(|&&field| args.has(key(field)));
    match given.next_back() {
        _ if args.has(&OBJ) => args.choice(&OBJ),
        _ if args.has(&TYPE) || args.has(&SRQ) => Object::Qp,
        None if args.has(&MR_TYPE) => Object::Mr,
        None if args.has(&RESIZE) => Object::Cq,
        None => Object::All,
        Some(Field::Cqe) => Object::Cq,
        Some(Field::Pages) => Object::Mr,
        Some(_) => Object::Qp,
    }
}

/// Tells whether `key` means something for `object`, if that comes with MRs as `args` say.
fn applies(key: &Key, object: Object, args: &Args) -> bool {
    let is = |other: &Key| key.name == other.name;
    if is(&TYPE) {
        matches!(object, Object::Qp | Object::All)
    } else if is(&MRS) || is(&SRQ) {
        object == Object::Qp
    } else if is(&PAGES) || is(&MR_TYPE) {
        object == Object::Mr || object == Object::Qp && args.number::<u64>(&MRS) > 0
    } else if is(&RESIZE) {
        matches!(object, Object::Cq | Object::Qp)
    } else {
        let mut fields = Field::of(object).iter();
        is(&OBJ) || is(&COUNT) || is(&FORCE) || fields.any(|&field| is(self::key(field)))
    }
}

/// Returns the keys that apply to `object`. With a list of objects, each must apply to one.
fn keys_for(object: Object, args: &Args) -> Result<Args, DetailedError> {
    let listed = args.choices(&OBJ, object);
    let is_stray = |key: &Key| !listed.clone().any(|object| applies(key, object, args));
    if let Some(key) = KEYS.iter().find(|key| args.has(key) && is_stray(key)) {
        let owners = Object::All
            .expand()
            .filter(|&owner| applies(key, owner, args));
        return Err(error!(
            EINVAL,
            "{} means nothing for obj={}; it is for obj={}",
            key.name,
            joined(listed, ","),
            joined(owners, ", ")
        ));
    }
    let is_foreign = |key: &&Key, name: &str| key.name == name && !applies(key, object, args);
    Ok(args.filtered(|name| !KEYS.iter().any(|key| is_foreign(key, name)))?)
}

/// Returns what a QP receives with. Consumers give sizes of 0 to one that is on an SRQ too.
fn receives(object: Object, args: &Args) -> Result<Receives, DetailedError> {
    let is_zero = |key| args.given(key) == Some(0u64);
    match (is_zero(&RECV_WR), is_zero(&RECV_SGE)) {
        _ if args.flag(&SRQ) => Ok(Receives::Srq),
        (false, false) => Ok(Receives::Own),
        _ if object != Object::Qp => Err(error!(
            EINVAL,
            "obj={object} needs a receive queue; only obj=qp can have recv_wr=0"
        )),
        (true, _) => Ok(Receives::None),
        (false, true) => Err(error!(EINVAL, "recv_sge=0 needs recv_wr=0 or srq=1")),
    }
}

/// Returns what is asked about `request`.
fn mode(request: &CreateRequest, args: &Args) -> Result<LimitsMode, DetailedError> {
    let object = request.object;
    let is_max = |&field: &Field| args.given(key(field)) == Some(MAX);
    let mut maximised = request.fields().filter(is_max);
    let sizes = Field::ALL.iter().map(|&field| key(field));
    let mut descriptions = Iterator::chain(sizes, [&MR_TYPE, &SRQ, &RESIZE]);
    let has_own_sizes = object != Object::Conn && !Field::of(object).is_empty();
    match (maximised.next(), maximised.next()) {
        (Some(first), Some(second)) => Err(error!(
            EINVAL,
            "only one of {first} and {second} can be max, since each may limit the other"
        )),
        (Some(field), None) if args.has(&COUNT) => {
            Err(error!(EINVAL, "a count needs a number for {field}"))
        }
        _ if args.has(&COUNT) => Ok(LimitsMode::Count(conn_keys::params(args))),
        _ if object != Object::All && !has_own_sizes => Err(error!(
            EINVAL,
            "obj={object} has no sizes of its own; add count=max to find how many can exist"
        )),
        (Some(field), None) => Ok(LimitsMode::Largest(field)),
        _ if descriptions.any(|key| args.has(key)) => Ok(LimitsMode::Request),
        _ => Ok(LimitsMode::Survey),
    }
}

impl Limits {
    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        let object = object(args);
        let args = &keys_for(object, args)?;
        let mut request = CreateRequest {
            object,
            qp_type: args.choice(&TYPE),
            attrs: ObjectAttrs {
                mrs: args.number(&MRS),
                mr_type: args.choice(&MR_TYPE),
                receives: receives(object, args)?,
                ..ObjectAttrs::MIN
            },
        };
        for field in request.fields() {
            // A size that is `max` is too large to be given, and so starts at its minimum.
            let size: u32 = args.number(key(field));
            request = request.with(field, size.max(field.min_value()));
        }
        Ok(Self {
            mode: mode(&request, args)?,
            request,
            count: args.given(&COUNT).and_then(NonZeroU32::new),
            resize: args.flag(&RESIZE),
            force: args.flag(&FORCE),
        })
    }

    /// Displays the key `count`.
    pub(crate) fn count_key(&self) -> impl fmt::Display + '_ {
        display(|f| match self.count {
            Some(count) => write!(f, "count={count}"),
            None => f.write_str("count=max"),
        })
    }
}

/// Displays the keys that make `attrs` those of an unusual sort of object, each after a space.
pub(crate) fn variant_keys(attrs: &ObjectAttrs) -> impl fmt::Display + '_ {
    display(|f| {
        let mr_type = Some(attrs.mr_type).filter(|&mr_type| mr_type != MrType::MemReg);
        optional(f, &MR_TYPE, mr_type)?;
        optional(f, &RECV_WR, (attrs.receives == Receives::None).then_some(0))?;
        optional(f, &SRQ, (attrs.receives == Receives::Srq).then_some(1))
    })
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CreateRequest {
            object,
            qp_type,
            mut attrs,
        } = self.request;
        write!(f, "limits obj={object}")?;
        if matches!(self.mode, LimitsMode::Count(_)) {
            write!(f, " {}", self.count_key())?;
        }
        if matches!(object, Object::Qp | Object::All) {
            write!(f, " type={qp_type}")?;
        }
        for field in self.request.fields() {
            match self.mode {
                LimitsMode::Survey => (),
                LimitsMode::Largest(largest) if largest == field => write!(f, " {field}=max")?,
                _ => write!(f, " {field}={}", attrs.get(field))?,
            }
        }
        // A workaround may have left a QP with no MRs.
        if object != Object::Mr && attrs.mrs == 0 {
            attrs.mr_type = MrType::MemReg;
        }
        write!(f, "{}", variant_keys(&attrs))?;
        optional(f, &RESIZE, self.resize.then_some(1))?;
        optional(f, &FORCE, self.force.then_some(1))
    }
}
