// SPDX-License-Identifier: GPL-2.0

//! Rejects and counts the connection requests that are malformed or not allowed.

use super::model::wire::{DecodeError, Frame, Message, Reason, TestRequest};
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
    net::IpAddr,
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

/// Examines the message of a request, and returns the reply if the request is to be rejected.
type CheckMessage<'a> = dyn FnMut(&ConnectRequest<'_>, &Message) -> Option<Frame> + 'a;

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

    /// Tells whether `allow=` admits `ip`.
    pub(super) fn allows(&self, ip: IpAddr) -> bool {
        self.allow.is_none_or(|allow| allow.contains(ip))
    }

    /// Rejects `request` for good, and sends `detail` to the client.
    pub(super) fn refuse(
        &self,
        request: BoxedRequest<'_>,
        reason: RejectReason,
        detail: &dyn fmt::Display,
    ) {
        let reply = self.refusal(&request, reason, detail);
        reject(request, &reply);
    }

    /// Counts and logs the refusal of `request`, and returns the reply to it.
    #[inline(never)]
    fn refusal(
        &self,
        request: &ConnectRequest<'_>,
        reason: RejectReason,
        detail: &dyn fmt::Display,
    ) -> Frame {
        if self.rejected[reason as usize].fetch_add(1, Relaxed) < MAX_LOGGED {
            log!(pr_info, "refused {}: {detail}", request.from);
        }
        let refusal = Message::Refused(Reason::of(detail));
        match Message::decode(&request.data) {
            Err(DecodeError::Version(version)) => refusal.encode_as(version),
            _ => refusal.encode(),
        }
    }

    /// Waits up to `millis` for a request, and returns it unless [`Self::rejection_for`] rejects it.
    #[inline(never)]
    fn next_checked(&self, millis: u32, check: &mut CheckMessage<'_>) -> Option<BoxedRequest<'a>> {
        let request = self.next_boxed(millis)?;
        let Some(reply) = self.rejection_for(&request, check) else {
            return Some(request);
        };
        reject(request, &reply);
        None
    }

    #[inline(never)]
    fn next_boxed(&self, millis: u32) -> Option<BoxedRequest<'a>> {
        KBox::new(self.listener.next(millis)?, GFP_KERNEL).ok()
    }

    /// Returns the reply to reject `request` with, unless it is allowed and `check` passes it.
    #[inline(never)]
    fn rejection_for(
        &self,
        request: &ConnectRequest<'_>,
        check: &mut CheckMessage<'_>,
    ) -> Option<Frame> {
        let refuse =
            |reason, detail: &dyn fmt::Display| Some(self.refusal(request, reason, detail));
        let from = request.from;
        if !self.allows(from) {
            return refuse(
                RejectReason::NotAllowed,
                &format_args!("{from} is not in allow="),
            );
        }
        let message = Message::decode(&request.data);
        let token = match &message {
            Ok(Message::Connect { token, .. }) => Some(*token),
            _ => None,
        };
        if self.local_token.is_some() && self.local_token != token {
            return refuse(
                RejectReason::NotAllowed,
                &"this port belongs to a local run",
            );
        }
        match &message {
            Ok(Message::Probe(_)) => Some(Message::Busy.encode()),
            Ok(message) => check(request, message),
            Err(error) => refuse(RejectReason::Malformed, error),
        }
    }

    /// Waits up to `millis` for a request to start a run, and returns it with what it asks for.
    #[inline(never)]
    pub(super) fn next_run(&self, millis: u32) -> Option<(BoxedRequest<'a>, TestRequest)> {
        let mut asked = None;
        let request = self.next_checked(millis, &mut |request, message| {
            if let Message::Start(test) = message {
                asked = Some(*test);
                return None;
            }
            Some(self.refusal(
                request,
                RejectReason::Malformed,
                &"no such run is in progress",
            ))
        });
        request.zip(asked)
    }

    /// Waits up to `millis` for a request during a run, and returns it if its message `is_wanted`.
    ///
    /// Another client that wants to start is told to try again, and any other request is refused.
    pub(super) fn next_if(
        &self,
        millis: u32,
        is_wanted: &mut dyn FnMut(&Message) -> bool,
    ) -> Option<BoxedRequest<'a>> {
        self.next_checked(millis, &mut |request, message| match message {
            _ if is_wanted(message) => None,
            Message::Start(_) | Message::ExtraPass(_) => Some(Message::Busy.encode()),
            _ => Some(self.refusal(request, RejectReason::Malformed, &"the message is not due")),
        })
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

/// Rejects `request`, with `reply` as the private data.
#[inline(never)]
pub(super) fn reject(request: BoxedRequest<'_>, reply: &Frame) {
    KBox::into_inner(request).reject(reply.bytes());
}
