#!/usr/bin/python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: bad-peer.py ADDRESS PORT

Send bad requests to a "serve" under test, and require the reason for each refusal.
Then get a good request accepted, and exit without using the connection. For InfiniBand and RoCE, which can
connect without a QP.
"""

import ctypes as c
import socket
import struct
import sys

CONNECT_RESPONSE, REJECTED = 5, 8
RDMA_PS_TCP = 0x106
REFUSED = 5


class Param(c.Structure):
    """struct rdma_conn_param"""

    _fields_ = [
        ("data", c.c_void_p),
        ("length", c.c_uint8),
        ("others", c.c_uint8 * 6),
        ("qp_num", c.c_uint32),
    ]


class Event(c.Structure):
    """struct rdma_cm_event"""

    _fields_ = [
        ("id", c.c_void_p),
        ("listen_id", c.c_void_p),
        ("event", c.c_int),
        ("status", c.c_int),
        ("param", Param),
    ]


cm = c.CDLL("librdmacm.so.1")
cm.rdma_create_event_channel.restype = c.c_void_p
channel = c.c_void_p(cm.rdma_create_event_channel())


def next_event(result: int) -> tuple[int, bytes]:
    """Return the type and the private data of the event that follows a call."""
    event = c.POINTER(Event)()
    if result or cm.rdma_get_cm_event(channel, c.byref(event)):
        sys.exit("an rdma_cm call failed")
    kind = event.contents.event
    param = event.contents.param
    data = c.string_at(param.data, param.length) if param.data else b""
    cm.rdma_ack_cm_event(event)
    return kind, data


def connect(data: bytes, qp_num: int) -> tuple[int, bytes]:
    """Request a connection, and return the answer."""
    to = struct.pack("=H", socket.AF_INET) + struct.pack("!H", int(sys.argv[2]))
    to += socket.inet_aton(sys.argv[1]) + bytes(8)
    cm_id = c.c_void_p()
    cm.rdma_create_id(channel, c.byref(cm_id), None, RDMA_PS_TCP)
    next_event(cm.rdma_resolve_addr(cm_id, None, to, 5000))
    next_event(cm.rdma_resolve_route(cm_id, 5000))
    param = Param(
        data=c.cast(c.c_char_p(data), c.c_void_p), length=len(data), qp_num=qp_num
    )
    answer = next_event(cm.rdma_connect(cm_id, c.byref(param)))
    cm.rdma_destroy_id(cm_id)
    return answer


def frame(code: int, body: bytes, version: int = 2, length: int | None = None) -> bytes:
    """Return a message with a correct FNV-1a checksum."""
    data = b"RDMS" + bytes([version, code, length or len(body) + 11]) + body
    total = 0x811C9DC5
    for byte in data:
        total = (total ^ byte) * 0x01000193 % 2**32
    return data + struct.pack("<I", total)


def offer(
    qps: int = 1, size: int = 64, mode: int = 0, cqs: int = 64, split: int = 0
) -> bytes:
    """Return the body that asks for a pingpong."""
    return struct.pack(
        "<QQH5B4I", 7, 7, 0, 0, 0, mode, split, 0, qps, 1, size, min(qps, cqs)
    )


CASES = [
    (b"", "not from rdmastress"),
    (b"\xff" * 56, "not from rdmastress"),
    (frame(1, offer(), version=1), "version 1 and version 2; load the same release"),
    (frame(1, offer())[:30], "truncated"),
    (frame(1, offer()[:20]), "truncated"),
    (frame(1, offer() + b"more"), "oversized"),
    (frame(1, offer(), length=255), "oversized"),
    (frame(1, offer(qps=2**32 - 1)), "out of range"),
    (frame(1, offer(mode=9)), "out of range"),
    (frame(3, bytes(12)), "no such run"),
    (frame(1, offer(qps=2**16, size=2**20)), "over the memory budget"),
    (frame(1, offer(qps=2**18, cqs=2**18, split=1)), "CQs could starve"),
]

for number, (request, reason) in enumerate(CASES, 1000):
    outcome, reply = connect(request, number)
    if (
        outcome != REJECTED
        # A refusal is in the client's version of the protocol.
        or reply[4:6] != bytes([request[4] if request[:4] == b"RDMS" else 2, REFUSED])
        or reason.encode() not in reply
    ):
        sys.exit(f"{request!r} gave event {outcome} and {reply!r}, not: {reason}")
if connect(frame(1, offer()), 2000)[0] != CONNECT_RESPONSE:
    sys.exit("a good request was not accepted")
