// SPDX-License-Identifier: GPL-2.0

//! Answers the door: turns away strangers and nonsense, and counts them.

use super::model::wire::{Message, Reason};
use crate::{
    ib::{
        cm::{ConnectRequest, Endpoint, Listener},
        types::ConnParams,
    },
    parse::PrefixList,
    report::{record, Record},
    sys::log,
};
use core::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use kernel::prelude::*;

/// The most refusals that are logged.
const MAX_LOGGED: u64 = 32;

/// Why a request is refused.
#[derive(Clone, Copy)]
pub(super) enum Ground {
    /// It is from someone who may not connect.
    Stranger,
    /// It is not a message, or not one that is due.
    Malformed,
    /// It asks for more than this side will give.
    Excessive,
}

/// A listener that passes on only well-formed requests from those who may connect.
pub(super) struct RequestFilter<'a> {
    pub(super) listener: Listener<'a>,
    allow: Option<PrefixList>,
    /// The token of the only run that is served, if this is a local run.
    only: Option<u64>,
    refused: [AtomicU64; 3],
}

impl<'a> RequestFilter<'a> {
    pub(super) fn new(
        at: Endpoint<'a>,
        conn_params: ConnParams,
        allow: Option<PrefixList>,
        only: Option<u64>,
    ) -> Result<Self> {
        let listener = Listener::with_busy_reply(at, conn_params, Message::Wait.encode().bytes())?;
        Ok(Self {
            listener,
            allow,
            only,
            refused: Default::default(),
        })
    }

    /// Rejects `request`, and tells it why.
    pub(super) fn refuse(
        &self,
        request: ConnectRequest<'_>,
        ground: Ground,
        reason: impl fmt::Display,
    ) {
        if self.refused[ground as usize].fetch_add(1, Relaxed) < MAX_LOGGED {
            log!(pr_info, "refused {}: {reason}", request.from);
        }
        request.reject(Message::Refused(Reason::of(reason)).encode().bytes());
    }

    /// Deals with a request that is not the one that is awaited.
    pub(super) fn put_off(&self, request: ConnectRequest<'_>, message: &Message) {
        match message {
            Message::Hello(_) | Message::Spare(_) => request.reject(Message::Wait.encode().bytes()),
            _ => self.refuse(request, Ground::Malformed, "the message is not due"),
        }
    }

    /// Waits up to `millis` for a request.
    pub(super) fn next(&self, millis: u32) -> Option<(ConnectRequest<'a>, Message)> {
        let request = self.listener.next(millis)?;
        let (from, message) = (request.from, Message::decode(&request.data));
        let token = match message {
            Ok(Message::Hello(offer)) => Some(offer.token),
            Ok(Message::Join(token, _)) => Some(token),
            _ => None,
        };
        match message {
            _ if self.allow.is_some_and(|it| !it.contains(from)) => self.refuse(
                request,
                Ground::Stranger,
                format_args!("{from} is not in allow="),
            ),
            _ if self.only.is_some() && self.only != token => self.refuse(
                request,
                Ground::Stranger,
                "this port belongs to a local run",
            ),
            Err(flaw) => self.refuse(request, Ground::Malformed, flaw),
            Ok(message) => return Some((request, message)),
        }
        None
    }

    /// Returns how many requests were refused on each ground.
    pub(super) fn refusals(&self) -> Result<Record> {
        let [stranger, malformed, excessive] = self.refused.each_ref().map(|it| it.load(Relaxed));
        record! { "not_allowed": stranger, "malformed": malformed, "excessive": excessive }
    }
}
