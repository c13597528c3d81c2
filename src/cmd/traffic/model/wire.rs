// SPDX-License-Identifier: GPL-2.0

//! The messages between the two sides. Whatever arrives is taken to be hostile.
//!
//! A frame is `RDMS`, a version, a type, its own length, a body, and an FNV-1a sum of all that.
//! Numbers are little-endian. Zeros may follow, since InfiniBand pads private data.

use super::{
    bw::Timing,
    params::{Bw, Pingpong, TestParams, SIZES},
};
use crate::{
    report::{Kind, Verdict},
    util::text::Named,
};
use core::fmt::{self, Write};

/// Raised whenever a frame changes, or what either side does on the same terms.
pub(crate) const VERSION: u8 = 1;
/// The longest frame, which is what a rejection can carry on InfiniBand.
pub(crate) const LONGEST: usize = 148;
/// The most passes that a client can ask for.
pub(crate) const MAX_PASSES: u16 = 10_000;
const MAGIC: [u8; 4] = *b"RDMS";
const HEADER: usize = 7;
const SUM: usize = 4;
const REASON: usize = LONGEST - HEADER - SUM - 2;

/// The results, by their numbers on the wire.
const VERDICTS: [Verdict; 4] = [
    Verdict::Pass,
    Verdict::Skip,
    Verdict::Inconclusive,
    Verdict::Fail,
];
/// The names of the kinds of finding, by their numbers on the wire.
#[rustfmt::skip]
const KINDS: [&str; 13] = [
    "conformance", "memory", "dma", "icm", "capacity", "reference", "limit", "lost-completion",
    "overrun", "data", "stall", "kernel-warning", "numbers",
];

/// A short text in printable ASCII.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reason([u8; REASON], usize);

impl Reason {
    /// Takes as much of `text` as fits.
    pub(crate) fn of(text: impl fmt::Display) -> Self {
        let mut reason = Self([0; REASON], 0);
        if write!(reason, "{text}").is_err() {
            reason.0.iter_mut().rev().take(3).for_each(|it| *it = b'.');
        }
        reason
    }

    fn push(&mut self, byte: u8) -> fmt::Result {
        let printable = (b' '..=b'~').contains(&byte);
        *self.0.get_mut(self.1).ok_or(fmt::Error)? = if printable { byte } else { b'?' };
        self.1 += 1;
        Ok(())
    }

    fn bytes(&self) -> &[u8] {
        self.0.get(..self.1).unwrap_or_default()
    }
}

impl Write for Reason {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().try_for_each(|byte| self.push(byte))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(core::str::from_utf8(self.bytes()).unwrap_or_default())
    }
}

/// What a client asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Offer {
    /// Names the run. Others cannot guess it.
    pub(crate) token: u64,
    /// The seed of the payloads.
    pub(crate) seed: u64,
    /// How many passes there will be, or 0 for as many as the ledgers need.
    pub(crate) passes: u16,
    /// The work of each.
    pub(crate) params: TestParams,
}

/// How a pass or a run ended for one side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TestResult {
    /// The result.
    pub(crate) verdict: Verdict,
    /// The kind of its first finding, if it failed.
    pub(crate) kind: Kind,
    /// That finding, or why it did not pass.
    pub(crate) reason: Reason,
}

impl TestResult {
    /// Creates a farewell that is about no finding.
    pub(crate) fn new(verdict: Verdict, reason: impl fmt::Display) -> Self {
        Self {
            verdict,
            kind: Kind::Conformance,
            reason: Reason::of(reason),
        }
    }
}

/// One message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    /// Requests the control connection of a pass.
    Hello(Offer),
    /// The same from a client that needs no more passes, in case the server does.
    Spare(Offer),
    /// Requests the data connection of this index, for the run with this token.
    Join(u64, u32),
    /// Rejects a request that may be tried again.
    Wait,
    /// Rejects a request for good.
    Refused(Reason),
    /// Shows that the sender is alive, and says how many requests of its `bw` have completed.
    Beat(u64),
    /// The sender is set up, and this is the key of its buffer if that is exposed.
    Ready(u32),
    /// The sender has posted this many receives in all.
    Credit(u64),
    /// The sender has finished the size of this index.
    Timed(u8, Timing),
    /// Ends a pass, or rejects a [`Self::Spare`] with the result of the run.
    Bye(TestResult),
}

/// Why bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DecodeError {
    /// They are of some other protocol.
    Foreign,
    /// They are of this other version.
    Version(u8),
    /// Some are missing or wrong.
    Damaged,
    /// There are too many.
    Oversized,
    /// The type is unknown, or a field is out of its range.
    Invalid,
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("the message is not from rdmastress"),
            Self::Version(it) => {
                write!(f, "the message is of protocol version {it}, not {VERSION}")
            }
            Self::Damaged => f.write_str("the message is truncated or damaged"),
            Self::Oversized => f.write_str("the message is oversized"),
            Self::Invalid => f.write_str("the message has a field that is out of range"),
        }
    }
}

fn sum(bytes: &[u8]) -> [u8; SUM] {
    let step = |sum: u32, &byte: &u8| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    bytes.iter().fold(0x811c_9dc5, step).to_le_bytes()
}

/// An encoded message.
pub(crate) struct Frame([u8; LONGEST], usize);

impl Frame {
    /// Returns the bytes to send.
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.get(..self.1).unwrap_or_default()
    }

    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        for (to, from) in self.0.iter_mut().skip(self.1).zip(bytes) {
            *to = *from;
            self.1 += 1;
        }
        self
    }

    fn words(&mut self, words: &[u32]) -> &mut Self {
        words
            .iter()
            .fold(self, |frame, it| frame.put(&it.to_le_bytes()))
    }

    fn offer(&mut self, offer: &Offer) -> &mut Self {
        self.put(&offer.token.to_le_bytes())
            .put(&offer.seed.to_le_bytes());
        self.put(&offer.passes.to_le_bytes());
        match offer.params {
            TestParams::Pingpong(it) => self
                .put(&[0, it.mode as u8, it.split.into(), it.srq.into()])
                .words(&[it.qps, it.rounds, it.size, it.cqs]),
            TestParams::Bw(it) => self
                .put(&[1, it.op as u8, it.capped.into(), it.bidir.into()])
                .words(&[
                    it.size.unwrap_or(0),
                    it.iters,
                    it.tx_depth,
                    it.rx_depth,
                    it.cqe,
                ]),
        }
    }
}

/// What is left of a body.
struct Body<'a>(&'a [u8]);

impl Body<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (first, rest) = self.0.split_first_chunk().ok_or(DecodeError::Damaged)?;
        self.0 = rest;
        Ok(*first)
    }

    fn word(&mut self) -> Result<u32, DecodeError> {
        self.take().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64, DecodeError> {
        self.take().map(u64::from_le_bytes)
    }

    fn choice<T: Copy>(&mut self, choices: &[T]) -> Result<T, DecodeError> {
        let [index] = self.take()?;
        choices
            .get(usize::from(index))
            .copied()
            .ok_or(DecodeError::Invalid)
    }

    fn flag(&mut self) -> Result<bool, DecodeError> {
        self.choice(&[false, true])
    }

    fn reason(&mut self) -> Result<Reason, DecodeError> {
        let (mut reason, bytes) = (Reason::of(""), core::mem::take(&mut self.0));
        let pushed = bytes.iter().try_for_each(|&byte| reason.push(byte));
        pushed.map(|()| reason).map_err(|_| DecodeError::Oversized)
    }

    fn offer(&mut self) -> Result<Offer, DecodeError> {
        let (token, seed, passes) = (self.long()?, self.long()?, u16::from_le_bytes(self.take()?));
        let params = match self.flag()? {
            false => TestParams::Pingpong(Pingpong {
                mode: self.choice(Named::ALL)?,
                split: self.flag()?,
                srq: self.flag()?,
                qps: self.word()?,
                rounds: self.word()?,
                size: self.word()?,
                cqs: self.word()?,
            }),
            true => TestParams::Bw(Bw {
                op: self.choice(Named::ALL)?,
                capped: self.flag()?,
                bidir: self.flag()?,
                size: Some(self.word()?).filter(|&it| it != 0),
                iters: self.word()?,
                tx_depth: self.word()?,
                rx_depth: self.word()?,
                cqe: self.word()?,
            }),
        };
        let valid = params.is_valid() && passes <= MAX_PASSES;
        valid
            .then_some(Offer {
                token,
                seed,
                passes,
                params,
            })
            .ok_or(DecodeError::Invalid)
    }
}

impl Message {
    /// Returns the frame.
    pub(crate) fn encode(&self) -> Frame {
        let mut frame = Frame([0; LONGEST], 0);
        frame.put(&MAGIC).put(&[VERSION, 0, 0]);
        let (code, _) = match self {
            Self::Hello(offer) => (1, frame.offer(offer)),
            Self::Spare(offer) => (2, frame.offer(offer)),
            Self::Join(token, index) => (3, frame.put(&token.to_le_bytes()).words(&[*index])),
            Self::Wait => (4, &mut frame),
            Self::Refused(reason) => (5, frame.put(reason.bytes())),
            Self::Beat(count) => (6, frame.put(&count.to_le_bytes())),
            Self::Ready(rkey) => (7, frame.words(&[*rkey])),
            Self::Credit(count) => (8, frame.put(&count.to_le_bytes())),
            Self::Timed(index, it) => {
                frame.put(&[*index]).put(&it.nanos.to_le_bytes());
                (9, frame.put(&it.peak.to_le_bytes()))
            }
            Self::Bye(it) => {
                let verdict = VERDICTS.iter().position(|&known| known == it.verdict);
                let kind = KINDS.iter().position(|&known| known == it.kind.name());
                frame.put(&[verdict.unwrap_or(2) as u8, kind.unwrap_or(0) as u8]);
                (10, frame.put(it.reason.bytes()))
            }
        };
        (frame.0[5], frame.0[6]) = (code, (frame.1 + SUM) as u8);
        let sum = sum(frame.bytes());
        frame.put(&sum);
        frame
    }

    /// Checks `bytes`, and returns their message.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut header = Body(bytes.strip_prefix(&MAGIC).ok_or(DecodeError::Foreign)?);
        let [version, code, length] = header.take()?;
        if version != VERSION {
            return Err(DecodeError::Version(version));
        }
        if usize::from(length) > LONGEST {
            return Err(DecodeError::Oversized);
        }
        let (frame, padding) = bytes
            .split_at_checked(length.into())
            .ok_or(DecodeError::Damaged)?;
        let (summed, given) = frame.split_last_chunk().ok_or(DecodeError::Damaged)?;
        if sum(summed) != *given {
            return Err(DecodeError::Damaged);
        }
        let mut body = Body(summed.get(HEADER..).ok_or(DecodeError::Damaged)?);
        let message = match code {
            1 => Self::Hello(body.offer()?),
            2 => Self::Spare(body.offer()?),
            3 => Self::Join(body.long()?, body.word()?),
            4 => Self::Wait,
            5 => Self::Refused(body.reason()?),
            6 => Self::Beat(body.long()?),
            7 => Self::Ready(body.word()?),
            8 => Self::Credit(body.long()?),
            9 => match (body.take()?, body.long()?, body.long()?) {
                ([index], ..) if usize::from(index) >= SIZES => return Err(DecodeError::Invalid),
                ([index], nanos, peak) => Self::Timed(index, Timing { nanos, peak }),
            },
            10 => {
                let (verdict, name) = (body.choice(&VERDICTS)?, body.choice(&KINDS)?);
                let kind = Kind::ALL.iter().find(|it| it.name() == name);
                let (kind, reason) = (*kind.ok_or(DecodeError::Invalid)?, body.reason()?);
                Self::Bye(TestResult {
                    verdict,
                    kind,
                    reason,
                })
            }
            _ => return Err(DecodeError::Invalid),
        };
        match body.0.is_empty() && padding.iter().all(|&byte| byte == 0) {
            true => Ok(message),
            false => Err(DecodeError::Oversized),
        }
    }
}
