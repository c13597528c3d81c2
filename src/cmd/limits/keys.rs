// SPDX-License-Identifier: GPL-2.0

//! The keys of `limits`.

use crate::{
    cmd::conn_keys,
    cmd::size_keys::{self, TYPE},
    ib::types::{ConnParams, CreateRequest, Field, Object, ObjectAttrs},
    parse::{number, Args, Key, Takes},
    run::keys::FORCE,
    util::{
        error::{error, DetailedError},
        text::{joined, Named},
    },
};
use core::fmt;
use kernel::prelude::*;

/// Makes the least value of `key` its default, so that only what is given can be at fault.
const fn least(key: Key) -> Key {
    let default = match key.takes {
        Takes::Number(min, _) => Some(min),
        _ => None,
    };
    Key { default, ..key }
}

const OBJ: Key = Key {
    name: "obj",
    takes: Takes::Choice(Object::NAMES),
    default: None,
    help: "what to create; by default what the other keys describe, or else all",
};
const COUNT: Key = Key {
    name: "count",
    takes: Takes::Choice(&["max"]),
    default: None,
    help: "find how many objects can exist at once; a device that is shared needs force=1",
};
const CQE: Key = least(size_keys::CQE);
const SEND_WR: Key = least(size_keys::SEND_WR);
const RECV_WR: Key = least(size_keys::RECV_WR);
const RDMA_CTXS: Key = number("rdma_ctxs", 0, 1 << 24, 0, "max_rdma_ctxs of a QP");
const SEND_SGE: Key = least(size_keys::SEND_SGE);
const RECV_SGE: Key = least(size_keys::RECV_SGE);
const INLINE: Key = least(size_keys::INLINE);
const PAGES: Key = least(size_keys::PAGES);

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
pub(crate) enum Question {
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
    pub(crate) question: Question,
    /// The object that it is asked about. Sizes that were not given are at their least.
    pub(crate) request: CreateRequest,
    /// Whether harm is allowed.
    pub(crate) force: bool,
}

impl Limits {
    pub(crate) fn new(args: &Args<'_>) -> Result<Self, DetailedError> {
        let mut given = Field::ALL.iter().filter(|&&field| args.has(key(field)));
        let object = match given.clone().next_back() {
            _ if args.has(&OBJ) => args.choice(&OBJ),
            _ if args.has(&TYPE) => Object::Qp,
            None => Object::All,
            Some(Field::Cqe) => Object::Cq,
            Some(Field::Pages) => Object::Mr,
            Some(_) => Object::Qp,
        };
        let question = match (args.has(&COUNT), given.clone().next()) {
            (true, _) => Question::Count(conn_keys::params(args)),
            (false, Some(_)) => Question::Request,
            (false, None) => Question::Survey,
        };

        if let Some(field) = given.find(|field| !Field::of(object).contains(field)) {
            let objects = Object::ALL
                .iter()
                .filter(|&&it| Field::of(it).contains(field));
            let objects = joined(objects, ", ");
            return Err(error!(
                EINVAL,
                "{field} means nothing for obj={object}; it is for obj={objects}"
            ));
        }
        if args.has(&TYPE) && !matches!(object, Object::Qp | Object::All) {
            return Err(error!(
                EINVAL,
                "type means nothing for obj={object}; it is for obj=qp"
            ));
        }
        let has_own_sizes = object != Object::Conn && !Field::of(object).is_empty();
        if !args.has(&COUNT) && object != Object::All && !has_own_sizes {
            return Err(error!(
                EINVAL,
                "obj={object} has no sizes of its own; add count=max to find how many can exist"
            ));
        }

        let set = |attrs: ObjectAttrs, &field| attrs.with(field, args.small(key(field)));
        Ok(Self {
            question,
            request: CreateRequest {
                object,
                qp_type: args.choice(&TYPE),
                attrs: Field::ALL.iter().fold(ObjectAttrs::MIN, set),
            },
            force: args.number(&FORCE) == 1,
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
        if matches!(self.question, Question::Count(_)) {
            f.write_str(" count=max")?;
        }
        if matches!(object, Object::Qp | Object::All) {
            write!(f, " type={qp_type}")?;
        }
        if self.question != Question::Survey {
            let mut fields = Field::of(object).iter();
            fields.try_for_each(|&field| write!(f, " {field}={}", attrs.get(field)))?;
        }
        f.write_str(if self.force { " force=1" } else { "" })
    }
}
