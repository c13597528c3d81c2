// SPDX-License-Identifier: GPL-2.0

//! The messages between the two sides. Whatever arrives is taken to be hostile.
//!
//! A frame is `RDMS`, a version, a type, its own length, a body, and an FNV-1a checksum of all that.
//! Numbers are little-endian. Zeros may follow, since InfiniBand pads private data.

use super::{
    bw::Timing,
    params::{Bw, Pingpong, TestParams, SWEEP_SIZES},
};
use crate::{
    report::{Kind, Verdict},
    util::text::Named,
};
use core::fmt::{self, Write};

/// Raised whenever a frame changes, or what either side does with the same parameters.
pub(crate) const VERSION: u8 = 1;
/// The longest frame, which is what a rejection can carry on InfiniBand.
pub(crate) const MAX_FRAME_BYTES: usize = 148;
/// The most passes that a client can ask for.
pub(crate) const MAX_PASSES: u16 = 10_000;
const MAGIC: [u8; 4] = *b"RDMS";
const HEADER_BYTES: usize = 7;
const CHECKSUM_BYTES: usize = 4;
const MAX_REASON_BYTES: usize = MAX_FRAME_BYTES - HEADER_BYTES - CHECKSUM_BYTES - 2;

/// The results, by their numbers on the wire.
const VERDICTS: [Verdict; 4] = [
    Verdict::Pass,
    Verdict::Skip,
    Verdict::Inconclusive,
    Verdict::Fail,
];
/// The names of the kinds of finding, by their numbers on the wire.
#[rustfmt::skip]
const KINDS: [&str; 14] = [
    "conformance", "memory", "dma", "icm", "capacity", "reference", "limit", "lost-completion",
    "overrun", "data", "stall", "kernel-warning", "numbers", "growth",
];

/// A short text in printable ASCII.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reason {
    buffer: [u8; MAX_REASON_BYTES],
    length: u8,
}

impl Reason {
    /// Takes as much of `text` as fits.
    pub(crate) fn of(text: impl fmt::Display) -> Self {
        let mut reason = Self {
            buffer: [0; MAX_REASON_BYTES],
            length: 0,
        };
        if write!(reason, "{text}").is_err() {
            reason.buffer[MAX_REASON_BYTES - 3..].fill(b'.');
        }
        reason
    }

    fn push(&mut self, byte: u8) -> fmt::Result {
        let is_printable = (b' '..=b'~').contains(&byte);
        let next = self.buffer.get_mut(usize::from(self.length));
        *next.ok_or(fmt::Error)? = if is_printable { byte } else { b'?' };
        self.length += 1;
        Ok(())
    }

    fn bytes(&self) -> &[u8] {
        self.buffer.get(..self.length.into()).unwrap_or_default()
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
pub(crate) struct TestRequest {
    /// A random number that identifies the run, and that others cannot guess.
    pub(crate) token: u64,
    /// The seed of the payloads.
    pub(crate) seed: u64,
    /// How many passes there will be, or 0 for as many as the ledgers need.
    pub(crate) passes: u16,
    /// The work of each pass.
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
    /// Creates a result that has no finding.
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
    Start(TestRequest),
    /// Like [`Self::Start`], from a client that needs no more passes, in case the server does.
    ExtraPass(TestRequest),
    /// Requests a data connection.
    Connect {
        /// The token of the run.
        token: u64,
        /// The index of the connection.
        index: u32,
    },
    /// Rejects a request that may be tried again.
    Busy,
    /// Rejects a request for good.
    Refused(Reason),
    /// Shows that the sender is alive, and says how many requests of its `bw` have completed.
    Heartbeat(u64),
    /// The sender is set up, and this is the key of its buffer if that is exposed.
    Ready(u32),
    /// The sender has posted this many receives in all.
    Credit(u64),
    /// The sender has finished the size of this index.
    Timing(u8, Timing),
    /// Ends a pass, or rejects a [`Self::ExtraPass`] with the result of the run.
    Result(TestResult),
}

/// Why bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DecodeError {
    /// They are of some other protocol.
    BadMagic,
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
            Self::BadMagic => f.write_str("the message is not from rdmastress"),
            Self::Version(version) => {
                write!(
                    f,
                    "the message is of protocol version {version}, not {VERSION}"
                )
            }
            Self::Damaged => f.write_str("the message is truncated or damaged"),
            Self::Oversized => f.write_str("the message is oversized"),
            Self::Invalid => f.write_str("the message has a field that is out of range"),
        }
    }
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let step = |sum: u32, &byte: &u8| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    bytes.iter().fold(0x811c_9dc5, step).to_le_bytes()
}

/// An encoded message.
pub(crate) struct Frame {
    buffer: [u8; MAX_FRAME_BYTES],
    length: usize,
}

impl Frame {
    /// Returns the bytes to send.
    pub(crate) fn bytes(&self) -> &[u8] {
        self.buffer.get(..self.length).unwrap_or_default()
    }

    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        for (to, from) in self.buffer.iter_mut().skip(self.length).zip(bytes) {
            *to = *from;
            self.length += 1;
        }
        self
    }

    fn put_u32s(&mut self, values: &[u32]) -> &mut Self {
        values
            .iter()
            .fold(self, |frame, value| frame.put(&value.to_le_bytes()))
    }

    fn put_test(&mut self, test: &TestRequest) -> &mut Self {
        self.put(&test.token.to_le_bytes())
            .put(&test.seed.to_le_bytes());
        self.put(&test.passes.to_le_bytes());
        match test.params {
            TestParams::Pingpong(params) => self
                .put(&[0, params.mode as u8, params.split.into(), params.srq.into()])
                .put_u32s(&[params.qps, params.rounds, params.size, params.cqs]),
            TestParams::Bw(params) => self
                .put(&[
                    1,
                    params.op as u8,
                    params.capped.into(),
                    params.bidir.into(),
                ])
                .put_u32s(&[
                    params.size.unwrap_or(0),
                    params.iters,
                    params.tx_depth,
                    params.rx_depth,
                    params.cqe,
                ]),
        }
    }
}

/// Reads the fields of a frame in order.
struct Reader<'a> {
    rest: &'a [u8],
}

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (first, rest) = self.rest.split_first_chunk().ok_or(DecodeError::Damaged)?;
        self.rest = rest;
        Ok(*first)
    }

    fn u32(&mut self) -> Result<u32, DecodeError> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, DecodeError> {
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
        let mut reason = Reason::of("");
        let bytes = core::mem::take(&mut self.rest);
        let pushed = bytes.iter().try_for_each(|&byte| reason.push(byte));
        pushed.map(|()| reason).map_err(|_| DecodeError::Oversized)
    }

    fn test(&mut self) -> Result<TestRequest, DecodeError> {
        let token = self.u64()?;
        let seed = self.u64()?;
        let passes = u16::from_le_bytes(self.take()?);
        let is_pingpong = !self.flag()?;
        let params = if is_pingpong {
            TestParams::Pingpong(Pingpong {
                mode: self.choice(Named::ALL)?,
                split: self.flag()?,
                srq: self.flag()?,
                qps: self.u32()?,
                rounds: self.u32()?,
                size: self.u32()?,
                cqs: self.u32()?,
            })
        } else {
            TestParams::Bw(Bw {
                op: self.choice(Named::ALL)?,
                capped: self.flag()?,
                bidir: self.flag()?,
                size: Some(self.u32()?).filter(|&size| size != 0),
                iters: self.u32()?,
                tx_depth: self.u32()?,
                rx_depth: self.u32()?,
                cqe: self.u32()?,
            })
        };
        let valid = params.is_valid() && passes <= MAX_PASSES;
        valid
            .then_some(TestRequest {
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
    #[inline(never)]
    pub(crate) fn encode(&self) -> Frame {
        let mut frame = Frame {
            buffer: [0; MAX_FRAME_BYTES],
            length: 0,
        };
        // The type and the length are filled in once the body is written.
        frame.put(&MAGIC).put(&[VERSION, 0, 0]);
        let (code, _) = match self {
            Self::Start(test) => (1, frame.put_test(test)),
            Self::ExtraPass(test) => (2, frame.put_test(test)),
            Self::Connect { token, index } => {
                (3, frame.put(&token.to_le_bytes()).put_u32s(&[*index]))
            }
            Self::Busy => (4, &mut frame),
            Self::Refused(reason) => (5, frame.put(reason.bytes())),
            Self::Heartbeat(count) => (6, frame.put(&count.to_le_bytes())),
            Self::Ready(rkey) => (7, frame.put_u32s(&[*rkey])),
            Self::Credit(count) => (8, frame.put(&count.to_le_bytes())),
            Self::Timing(index, timing) => {
                frame.put(&[*index]).put(&timing.nanos.to_le_bytes());
                (9, frame.put(&timing.peak.to_le_bytes()))
            }
            Self::Result(result) => {
                let verdict = VERDICTS.iter().position(|&known| known == result.verdict);
                let kind = KINDS.iter().position(|&known| known == result.kind.name());
                frame.put(&[verdict.unwrap_or(2) as u8, kind.unwrap_or(0) as u8]);
                (10, frame.put(result.reason.bytes()))
            }
        };
        frame.buffer[HEADER_BYTES - 2] = code;
        frame.buffer[HEADER_BYTES - 1] = (frame.length + CHECKSUM_BYTES) as u8;
        let sum = checksum(frame.bytes());
        frame.put(&sum);
        frame
    }

    /// Checks `bytes`, and returns their message.
    #[inline(never)]
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut header = Reader {
            rest: bytes.strip_prefix(&MAGIC).ok_or(DecodeError::BadMagic)?,
        };
        let [version, code, length] = header.take()?;
        if version != VERSION {
            return Err(DecodeError::Version(version));
        }
        if usize::from(length) > MAX_FRAME_BYTES {
            return Err(DecodeError::Oversized);
        }
        let (frame, padding) = bytes
            .split_at_checked(length.into())
            .ok_or(DecodeError::Damaged)?;
        let (summed, given) = frame.split_last_chunk().ok_or(DecodeError::Damaged)?;
        if checksum(summed) != *given {
            return Err(DecodeError::Damaged);
        }
        let mut body = Reader {
            rest: summed.get(HEADER_BYTES..).ok_or(DecodeError::Damaged)?,
        };
        let message = match code {
            1 => Self::Start(body.test()?),
            2 => Self::ExtraPass(body.test()?),
            3 => Self::Connect {
                token: body.u64()?,
                index: body.u32()?,
            },
            4 => Self::Busy,
            5 => Self::Refused(body.reason()?),
            6 => Self::Heartbeat(body.u64()?),
            7 => Self::Ready(body.u32()?),
            8 => Self::Credit(body.u64()?),
            9 => match (body.take()?, body.u64()?, body.u64()?) {
                ([index], ..) if usize::from(index) >= SWEEP_SIZES => {
                    return Err(DecodeError::Invalid)
                }
                ([index], nanos, peak) => Self::Timing(index, Timing { nanos, peak }),
            },
            10 => {
                let verdict = body.choice(&VERDICTS)?;
                let name = body.choice(&KINDS)?;
                let kind = Kind::ALL.iter().find(|kind| kind.name() == name);
                let kind = *kind.ok_or(DecodeError::Invalid)?;
                let reason = body.reason()?;
                Self::Result(TestResult {
                    verdict,
                    kind,
                    reason,
                })
            }
            _ => return Err(DecodeError::Invalid),
        };
        if !body.rest.is_empty() || padding.iter().any(|&byte| byte != 0) {
            return Err(DecodeError::Oversized);
        }
        Ok(message)
    }
}
