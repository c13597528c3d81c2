// SPDX-License-Identifier: GPL-2.0

//! The keys of `limits`.

use crate::{
    cmd::conn_keys,
    cmd::size_keys::{self, TYPE},
    ib::types::{ConnParams, CreateRequest, Field, Object, ObjectAttrs},
    parse::{optional, Args, Key, ValueType},
    run::keys::FORCE,
    util::{
        error::{error, DetailedError},
        text::{joined, Named},
    },
};
use core::fmt;
use kernel::prelude::*;

/// Makes the minimum of `key` its default, so that only what is given can be at fault.
const fn min_by_default(key: Key) -> Key {
    match key.value_type {
        ValueType::Number { min, .. } => key.default(min),
        _ => key,
    }
}

const OBJ: Key = Key::new(
    "obj",
    ValueType::EachOf(Object::NAMES),
    "what to create; by default what the other keys describe, or else all",
)
.aliases(&["object"]);
const COUNT: Key = Key::new(
    "count",
    ValueType::Choice(&["max"]),
    "find how many objects can exist at once; a device that is shared needs force=1",
);
const CQE: Key = min_by_default(size_keys::CQE);
const SEND_WR: Key = min_by_default(size_keys::SEND_WR);
const RECV_WR: Key = min_by_default(size_keys::RECV_WR);
const RDMA_CTXS: Key = Key::number("rdma_ctxs", 0, 1 << 24, "max_rdma_ctxs of a QP")
    .default(0)
    .aliases(&["max_rdma_ctxs"]);
const SEND_SGE: Key = min_by_default(size_keys::SEND_SGE);
const RECV_SGE: Key = min_by_default(size_keys::RECV_SGE);
const INLINE: Key = min_by_default(size_keys::INLINE);
const PAGES: Key = min_by_default(size_keys::PAGES);

pub(crate) const KEYS: &[&Key] = &[
    &OBJ, &COUNT, &TYPE, &CQE, &SEND_WR, &RECV_WR, &RDMA_CTXS, &SEND_SGE, &RECV_SGE, &INLINE,
    &PAGES, &FORCE,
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
    }
}

/// What `limits` is asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LimitsMode {
    /// How large can each size be?
    Survey,
    /// Are these sizes granted, and if not, why?
    Request,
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
    /// Whether harm is allowed.
    pub(crate) force: bool,
}

impl Limits {
    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        let given = Field::ALL.iter().filter(|&&field| args.has(key(field)));
        let object = match given.clone().next_back() {
            _ if args.has(&OBJ) => args.choice(&OBJ),
            _ if args.has(&TYPE) => Object::Qp,
            None => Object::All,
            Some(Field::Cqe) => Object::Cq,
            Some(Field::Pages) => Object::Mr,
            Some(_) => Object::Qp,
        };
        // With a list of objects, each key applies to those for which it means something.
        let listed = args.choices(&OBJ, object);
        let has_field = |object: Object, field: &Field| Field::of(object).contains(field);
        let has_type = |object| matches!(object, Object::Qp | Object::All);
        let is_stray = |field: &&Field| !listed.clone().any(|object| has_field(object, field));
        if let Some(field) = given.clone().find(is_stray) {
            let owners = Object::ALL.iter().filter(|&&owner| has_field(owner, field));
            return Err(error!(
                EINVAL,
                "{field} means nothing for obj={}; it is for obj={}",
                joined(listed, ","),
                joined(owners, ", ")
            ));
        }
        if args.has(&TYPE) && !listed.clone().any(has_type) {
            return Err(error!(
                EINVAL,
                "type means nothing for obj={}; it is for obj=qp",
                joined(listed, ",")
            ));
        }
        let has_own_sizes = object != Object::Conn && !Field::of(object).is_empty();
        if !args.has(&COUNT) && object != Object::All && !has_own_sizes {
            return Err(error!(
                EINVAL,
                "obj={object} has no sizes of its own; add count=max to find how many can exist"
            ));
        }

        let given = given.filter(|field| has_field(object, field));
        let mode = if args.has(&COUNT) {
            LimitsMode::Count(conn_keys::params(args))
        } else if given.clone().next().is_some() {
            LimitsMode::Request
        } else {
            LimitsMode::Survey
        };
        let set = |attrs: ObjectAttrs, &field| attrs.with(field, args.number(key(field)));
        Ok(Self {
            mode,
            request: CreateRequest {
                object,
                qp_type: if has_type(object) {
                    args.choice(&TYPE)
                } else {
                    Default::default()
                },
                attrs: given.fold(ObjectAttrs::MIN, set),
            },
            force: args.flag(&FORCE),
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CreateRequest {
            object,
            qp_type,
            attrs,
        } = self.request;
        write!(f, "limits obj={object}")?;
        if matches!(self.mode, LimitsMode::Count(_)) {
            f.write_str(" count=max")?;
        }
        if matches!(object, Object::Qp | Object::All) {
            write!(f, " type={qp_type}")?;
        }
        if self.mode != LimitsMode::Survey {
            let mut fields = Field::of(object).iter();
            fields.try_for_each(|&field| write!(f, " {field}={}", attrs.get(field)))?;
        }
        optional(f, &FORCE, self.force.then_some(1))
    }
}
