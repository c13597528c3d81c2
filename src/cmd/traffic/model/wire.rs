// SPDX-License-Identifier: GPL-2.0

//! The messages between the two sides. Whatever arrives is taken to be hostile.
//!
//! A frame is `RDMS`, a version, a type, its own length, a body, and an FNV-1a checksum of all that.
//! Numbers are little-endian. Zeros may follow, since InfiniBand pads private data.

use super::{
    bw::Timing,
    diagnosis::{PathFailure, MAX_PROBE_BYTES},
    params::{Bw, Pingpong, TestParams, SWEEP_SIZES},
};
use crate::{
    ib::types::path::{GidEntry, PkeyEntry, PortAddress, MTUS},
    report::{Kind, Verdict},
    util::text::Named,
};
use core::{
    fmt::{self, Write},
    net::IpAddr,
};

/// Raised whenever a frame changes, or what either side does with the same parameters.
///
/// The header and [`Message::Refused`] never change, so that a server can tell any client why.
pub(crate) const VERSION: u8 = 2;
/// The longest frame, which is what a rejection can carry on InfiniBand.
pub(crate) const MAX_FRAME_BYTES: usize = 148;
/// The most passes that a client can ask for.
pub(crate) const MAX_PASSES: u16 = 10_000;
const MAGIC: [u8; 4] = *b"RDMS";
const HEADER_BYTES: usize = 7;
const CHECKSUM_BYTES: usize = 4;
const MAX_REASON_BYTES: usize = MAX_FRAME_BYTES - HEADER_BYTES - CHECKSUM_BYTES - 3;
/// The bytes of a QP number, and of other fields that stay below 16M.
const SHORT_BYTES: usize = 3;

/// The results, by their numbers on the wire.
const VERDICTS: [Verdict; 4] = [
    Verdict::Pass,
    Verdict::Skip,
    Verdict::Inconclusive,
    Verdict::Fail,
];
/// The names of the kinds of finding, by their numbers on the wire.
#[rustfmt::skip]
const KINDS: [&str; 15] = [
    "conformance", "memory", "dma", "icm", "capacity", "reference", "limit", "lost-completion",
    "overrun", "data", "stall", "kernel-warning", "numbers", "growth", "port",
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
    /// Whether rdma_cm connects the data QPs, and not `ib_modify_qp`.
    pub(crate) uses_cm: bool,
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
    /// How the path failed, if it did. The client then sends probes.
    pub(crate) path_failure: Option<PathFailure>,
}

impl TestResult {
    /// Creates a result that has no finding.
    pub(crate) fn new(verdict: Verdict, reason: impl fmt::Display) -> Self {
        Self {
            verdict,
            kind: Kind::Conformance,
            reason: Reason::of(reason),
            path_failure: None,
        }
    }
}

/// One end of the path of the data QPs. The server repeats all but the address from the client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PathEnd {
    /// The sender's port.
    pub(crate) address: PortAddress,
    /// The seed of the first PSNs.
    pub(crate) psn_seed: u64,
    /// The transport's retry count.
    pub(crate) retry: u8,
    /// The exponent of the ACK timeout.
    pub(crate) ack_timeout: u8,
}

/// The numbers of some QPs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QpNumbers {
    numbers: [[u8; SHORT_BYTES]; Self::CAPACITY],
    length: u8,
}

impl QpNumbers {
    /// The most that fit in a frame.
    pub(crate) const CAPACITY: usize =
        (MAX_FRAME_BYTES - HEADER_BYTES - CHECKSUM_BYTES) / SHORT_BYTES;

    /// Takes as many of `numbers` as fit.
    pub(crate) fn of(numbers: impl Iterator<Item = u32>) -> Self {
        let mut list = Self {
            numbers: [[0; SHORT_BYTES]; Self::CAPACITY],
            length: 0,
        };
        for (to, number) in list.numbers.iter_mut().zip(numbers) {
            let [bytes @ .., _] = number.to_le_bytes();
            *to = bytes;
            list.length += 1;
        }
        list
    }

    /// Returns the numbers.
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        let numbers = self.numbers.iter().take(self.length.into());
        numbers.map(|&[low, middle, high]| u32::from_le_bytes([low, middle, high, 0]))
    }
}

/// The memory that a side exposes to RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RemoteBuffer {
    /// Its first address.
    pub(crate) address: u64,
    /// Its key.
    pub(crate) rkey: u32,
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
    /// The sender is set up, and this is its buffer if that is exposed.
    Ready(RemoteBuffer),
    /// Each QP of the sender has posted at least this many receives in all.
    Credit(u64),
    /// The sender has finished the size of this index.
    Timing(u8, Timing),
    /// Ends a pass, or rejects a [`Self::ExtraPass`] with the result of the run.
    Result(TestResult),
    /// The sender's end of the path, for `ib_modify_qp`.
    Path(PathEnd),
    /// The sender's next QPs, which are in INIT.
    Qps(QpNumbers),
    /// After a path has failed, asks for a probe of this many bytes. As a request for a connection,
    /// it asks only for a rejection.
    Probe(u32),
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
            Self::Version(version) => write!(
                f,
                "the hosts have protocol version {version} and version {VERSION}; load the same \
                 release of rdmastress on both"
            ),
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

    /// Writes each value in the number of bytes that comes with it.
    fn put_sized(&mut self, fields: &[(u32, usize)]) -> &mut Self {
        fields.iter().fold(self, |frame, &(value, bytes)| {
            frame.put(value.to_le_bytes().get(..bytes).unwrap_or_default())
        })
    }

    /// A request for a connection has room for only 56 bytes on InfiniBand.
    fn put_test(&mut self, test: &TestRequest) -> &mut Self {
        self.put(&test.token.to_le_bytes())
            .put(&test.seed.to_le_bytes());
        self.put(&test.passes.to_le_bytes())
            .put(&[test.uses_cm.into()]);
        match test.params {
            TestParams::Pingpong(params) => self
                .put(&[0, params.mode as u8, params.split.into(), params.srq.into()])
                .put_u32s(&[params.qps, params.rounds, params.size, params.cqs]),
            TestParams::Bw(params) => {
                let flags = [params.sweep, params.capped, params.bidir, params.verify];
                let flags = flags
                    .iter()
                    .rfold(0, |bits, &flag| bits << 1 | u8::from(flag));
                self.put(&[1, params.op as u8, flags]).put_sized(&[
                    (params.qps, 2),
                    (params.size, SHORT_BYTES),
                    (params.iters, 4),
                    (params.duration.unwrap_or(0), 2),
                    (params.tx_depth, SHORT_BYTES),
                    (params.rx_depth, SHORT_BYTES),
                    (params.cqe, SHORT_BYTES),
                    (params.inline, 2),
                ])
            }
        }
    }

    fn put_path(&mut self, end: &PathEnd) -> &mut Self {
        let address = &end.address;
        self.put_u32s(&[address.lid])
            .put(&[address.gid.is_some().into()]);
        if let Some(entry) = address.gid {
            self.put(&[entry.index])
                .put(&entry.gid.octets())
                .put(&[entry.gid_type as u8]);
        }
        self.put(&[address.needs_grh.into(), address.pkey.is_some().into()]);
        if let Some(entry) = address.pkey {
            self.put(&entry.index.to_le_bytes())
                .put(&entry.pkey.to_le_bytes());
        }
        let mtu = MTUS.iter().position(|&mtu| mtu == address.mtu);
        self.put(&[mtu.unwrap_or(0) as u8, address.max_reads])
            .put(&end.psn_seed.to_le_bytes())
            .put(&[end.retry, end.ack_timeout])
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

    /// Reads a number of `bytes` bytes, which is at most 4.
    fn sized(&mut self, bytes: usize) -> Result<u32, DecodeError> {
        let split = self.rest.split_at_checked(bytes);
        let (first, rest) = split.ok_or(DecodeError::Damaged)?;
        self.rest = rest;
        Ok(first
            .iter()
            .rfold(0, |value, &byte| value << 8 | u32::from(byte)))
    }

    /// Reads a byte that may not exceed `max`.
    fn up_to(&mut self, max: u8) -> Result<u8, DecodeError> {
        let [value] = self.take()?;
        (value <= max).then_some(value).ok_or(DecodeError::Invalid)
    }

    fn u16(&mut self) -> Result<u16, DecodeError> {
        self.take().map(u16::from_le_bytes)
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
        let passes = self.u16()?;
        let uses_cm = self.flag()?;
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
            let op = self.choice(Named::ALL)?;
            let flags = self.up_to(0xf)?;
            let [sweep, capped, bidir, verify] = [0, 1, 2, 3].map(|bit| flags >> bit & 1 == 1);
            TestParams::Bw(Bw {
                op,
                sweep,
                capped,
                bidir,
                verify,
                qps: self.sized(2)?,
                size: self.sized(SHORT_BYTES)?,
                iters: self.u32()?,
                duration: Some(self.sized(2)?).filter(|&seconds| seconds != 0),
                tx_depth: self.sized(SHORT_BYTES)?,
                rx_depth: self.sized(SHORT_BYTES)?,
                cqe: self.sized(SHORT_BYTES)?,
                inline: self.sized(2)?,
            })
        };
        let valid = params.is_valid() && passes <= MAX_PASSES;
        valid
            .then_some(TestRequest {
                token,
                seed,
                passes,
                uses_cm,
                params,
            })
            .ok_or(DecodeError::Invalid)
    }

    fn path(&mut self) -> Result<PathEnd, DecodeError> {
        let lid = self.u32()?;
        let mut gid = None;
        if self.flag()? {
            gid = Some(GidEntry {
                index: self.up_to(u8::MAX)?,
                gid: self.take::<16>()?.into(),
                gid_type: self.choice(Named::ALL)?,
            });
        }
        let needs_grh = self.flag()?;
        let mut pkey = None;
        if self.flag()? {
            pkey = Some(PkeyEntry {
                index: self.u16()?,
                pkey: self.u16()?,
            });
        }
        // A QP that is connected to a group would send to every member.
        let is_one_port = |entry: GidEntry| {
            let ip = entry.gid.to_canonical();
            let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
            !ip.is_multicast() && !ip.is_unspecified() && !is_broadcast
        };
        if !gid.map_or(!needs_grh, is_one_port) {
            return Err(DecodeError::Invalid);
        }
        Ok(PathEnd {
            address: PortAddress {
                lid,
                gid,
                needs_grh,
                pkey,
                mtu: self.choice(&MTUS)?,
                max_reads: self.up_to(u8::MAX)?,
            },
            psn_seed: self.u64()?,
            retry: self.up_to(7)?,
            ack_timeout: self.up_to(31)?,
        })
    }

    fn qp_numbers(&mut self) -> Result<QpNumbers, DecodeError> {
        let list = QpNumbers::of(core::iter::from_fn(|| self.sized(SHORT_BYTES).ok()));
        // QP 0 and QP 1 are those of the port's management.
        let is_valid = list.length > 0 && list.iter().all(|number| number > 1);
        is_valid.then_some(list).ok_or(DecodeError::Invalid)
    }
}

impl Message {
    /// Returns the frame.
    pub(crate) fn encode(&self) -> Frame {
        self.encode_as(VERSION)
    }

    /// Like [`Self::encode`], for a peer of `version`, which can read only [`Self::Refused`].
    #[inline(never)]
    pub(crate) fn encode_as(&self, version: u8) -> Frame {
        let mut frame = Frame {
            buffer: [0; MAX_FRAME_BYTES],
            length: 0,
        };
        // The type and the length are filled in once the body is written.
        frame.put(&MAGIC).put(&[version, 0, 0]);
        let (code, _) = match self {
            Self::Start(test) => (1, frame.put_test(test)),
            Self::ExtraPass(test) => (2, frame.put_test(test)),
            Self::Connect { token, index } => {
                (3, frame.put(&token.to_le_bytes()).put_u32s(&[*index]))
            }
            Self::Busy => (4, &mut frame),
            Self::Refused(reason) => (5, frame.put(reason.bytes())),
            Self::Heartbeat(count) => (6, frame.put(&count.to_le_bytes())),
            Self::Ready(buffer) => {
                frame.put(&buffer.address.to_le_bytes());
                (7, frame.put_u32s(&[buffer.rkey]))
            }
            Self::Credit(count) => (8, frame.put(&count.to_le_bytes())),
            Self::Timing(index, timing) => {
                frame.put(&[*index]).put(&timing.messages.to_le_bytes());
                frame.put(&timing.nanos.to_le_bytes());
                (9, frame.put(&timing.peak.to_le_bytes()))
            }
            Self::Result(result) => {
                let verdict = VERDICTS.iter().position(|&known| known == result.verdict);
                let kind = KINDS.iter().position(|&known| known == result.kind.name());
                frame.put(&[verdict.unwrap_or(2) as u8, kind.unwrap_or(0) as u8]);
                frame.put(&[result.path_failure.map_or(0, |failure| failure as u8 + 1)]);
                (10, frame.put(result.reason.bytes()))
            }
            Self::Path(end) => (11, frame.put_path(end)),
            Self::Qps(list) => {
                let numbers = list.numbers.iter().take(list.length.into());
                (
                    12,
                    numbers.fold(&mut frame, |frame, bytes| frame.put(bytes)),
                )
            }
            Self::Probe(bytes) => (13, frame.put_u32s(&[*bytes])),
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
            7 => Self::Ready(RemoteBuffer {
                address: body.u64()?,
                rkey: body.u32()?,
            }),
            8 => Self::Credit(body.u64()?),
            9 => Self::Timing(
                body.up_to(SWEEP_SIZES as u8 - 1)?,
                Timing {
                    messages: body.u64()?,
                    nanos: body.u64()?,
                    peak: body.u64()?,
                },
            ),
            10 => {
                let verdict = body.choice(&VERDICTS)?;
                let name = body.choice(&KINDS)?;
                let kind = Kind::ALL.iter().find(|kind| kind.name() == name);
                let kind = *kind.ok_or(DecodeError::Invalid)?;
                let failures = [None, Some(PathFailure::Lost), Some(PathFailure::Unresolved)];
                let path_failure = body.choice(&failures)?;
                let reason = body.reason()?;
                Self::Result(TestResult {
                    verdict,
                    kind,
                    reason,
                    path_failure,
                })
            }
            11 => Self::Path(body.path()?),
            12 => Self::Qps(body.qp_numbers()?),
            13 => match body.u32()? {
                bytes @ 1..=MAX_PROBE_BYTES => Self::Probe(bytes),
                _ => return Err(DecodeError::Invalid),
            },
            _ => return Err(DecodeError::Invalid),
        };
        if !body.rest.is_empty() || padding.iter().any(|&byte| byte != 0) {
            return Err(DecodeError::Oversized);
        }
        Ok(message)
    }
}
