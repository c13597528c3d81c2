// SPDX-License-Identifier: GPL-2.0

//! Rejects and counts the connection requests that are malformed or not allowed.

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

/// The most rejections that are logged.
const MAX_LOGGED: u64 = 32;

/// Why a request is rejected for good.
#[derive(Clone, Copy)]
pub(super) enum RejectReason {
    /// Its sender may not connect.
    NotAllowed,
    /// Its private data is not a message, or not one that is valid now.
    Malformed,
    /// It asks for more resources than this side admits.
    Excessive,
}

/// A connection request. It is boxed, since it is passed down through the frames of a pass.
pub(super) type BoxedRequest<'a> = KBox<ConnectRequest<'a>>;

/// A listener that passes on only well-formed requests from clients that may connect.
pub(super) struct RequestFilter<'a> {
    pub(super) listener: Listener<'a>,
    allow: Option<PrefixList>,
    /// The token of the only run that is served, if this is a local run.
    local_token: Option<u64>,
    /// A count for each [`RejectReason`].
    rejected: [AtomicU64; 3],
}

impl<'a> RequestFilter<'a> {
    #[inline(never)]
    pub(super) fn new(
        endpoint: Endpoint<'a>,
        conn_params: ConnParams,
        allow: Option<&PrefixList>,
        local_token: Option<u64>,
    ) -> Result<KBox<Self>> {
        let busy = Message::Busy.encode();
        let filter = Self {
            listener: Listener::with_busy_reply(endpoint, conn_params, busy.bytes())?,
            allow: allow.copied(),
            local_token,
            rejected: Default::default(),
        };
        Ok(KBox::new(filter, GFP_KERNEL)?)
    }

    /// Rejects `request` for good, and sends `detail` to the client.
    #[inline(never)]
    pub(super) fn refuse(
        &self,
        request: BoxedRequest<'_>,
        reason: RejectReason,
        detail: &dyn fmt::Display,
    ) {
        if self.rejected[reason as usize].fetch_add(1, Relaxed) < MAX_LOGGED {
            log!(pr_info, "refused {}: {detail}", request.from);
        }
        reject(request, &Message::Refused(Reason::of(detail)));
    }

    /// Waits up to `millis` for a request, and returns it with its message.
    #[inline(never)]
    pub(super) fn next(&self, millis: u32) -> Option<(BoxedRequest<'a>, Message)> {
        let request = KBox::new(self.listener.next(millis)?, GFP_KERNEL).ok()?;
        let from = request.from;
        let message = Message::decode(&request.data);
        let token = match message {
            Ok(Message::Start(test)) => Some(test.token),
            Ok(Message::Connect { token, .. }) => Some(token),
            _ => None,
        };
        if self.allow.is_some_and(|allow| !allow.contains(from)) {
            self.refuse(
                request,
                RejectReason::NotAllowed,
                &format_args!("{from} is not in allow="),
            );
            return None;
        }
        if self.local_token.is_some() && self.local_token != token {
            let detail = "this port belongs to a local run";
            self.refuse(request, RejectReason::NotAllowed, &detail);
            return None;
        }
        match message {
            Ok(message) => Some((request, message)),
            Err(error) => {
                self.refuse(request, RejectReason::Malformed, &error);
                None
            }
        }
    }

    /// Like [`Self::next`], during a run: returns a request only if its message `is_wanted`.
    ///
    /// Another client that wants to start is told to try again, and any other request is refused.
    #[inline(never)]
    pub(super) fn next_if(
        &self,
        millis: u32,
        is_wanted: &mut dyn FnMut(&Message) -> bool,
    ) -> Option<BoxedRequest<'a>> {
        let (request, message) = self.next(millis)?;
        if is_wanted(&message) {
            return Some(request);
        }
        match message {
            Message::Start(_) | Message::ExtraPass(_) => reject(request, &Message::Busy),
            _ => self.refuse(request, RejectReason::Malformed, &"the message is not due"),
        }
        None
    }

    /// Returns how many requests were refused for each reason.
    pub(super) fn counts(&self) -> Result<Record> {
        let count = |reason: RejectReason| self.rejected[reason as usize].load(Relaxed);
        record! {
            "not_allowed": count(RejectReason::NotAllowed),
            "malformed": count(RejectReason::Malformed),
            "excessive": count(RejectReason::Excessive),
        }
    }
}

/// Rejects `request`, with `message` as the private data.
#[inline(never)]
pub(super) fn reject(request: BoxedRequest<'_>, message: &Message) {
    KBox::into_inner(request).reject(message.encode().bytes());
}
