#!/usr/bin/env -S python3 -B
# SPDX-License-Identifier: GPL-2.0
"""Usage: consumer.py DEVICE

Stand in for an application. Each line of standard input names a method of Consumer
and its numbers. The answer is a line with "ok" and the result, or the name of an errno.
"""

import ctypes
import errno
import mmap
import os
import resource
import struct
import sys
import time
from ctypes import byref, c_int, c_void_p

from ibverbs import (
    CQ_CQE,
    IBV_QP_STATE,
    IBV_QPS_ERR,
    IBV_QPS_INIT,
    IBV_QPT_RC,
    INIT_MASK,
    QP_ATTR_SIZE,
    QP_NUM,
    QpInitAttr,
    await_overruns,
    call,
    inline,
    modify,
    open_device,
    post_receives,
    read_u32,
    verbs,
)

CONTEXT_POLL_CQ, CONTEXT_REQ_NOTIFY_CQ = 96, 104
CONTEXT_POST_SRQ_RECV, CONTEXT_POST_SEND = 168, 208
PORT_ATTR_LID = 34
WC_SIZE = 48
IBV_QPS_RTR, IBV_QPS_RTS = 2, 3
# What an RC QP needs for those two.
RTR_MASK, RTS_MASK = 0x129181, 0x12E01
IBV_SRQ_LIMIT = 2
IBV_WR_SEND = 2
PR_SET_NAME = 15
IBV_ACCESS_LOCAL_WRITE = 1
NOBODY = 65534


def check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


class Consumer:
    """Each verb acts on the latest context and CQ."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.context = self.pd = self.latest_cq = c_void_p()
        self.unused_qps: list[c_void_p] = []
        self.buffers: list[mmap.mmap] = []

    def open(self) -> None:
        self.context = open_device(self.device)
        self.pd = call("ibv_alloc_pd", self.context)

    def cq(self, entries: int) -> int:
        channel = call("ibv_create_comp_channel", self.context)
        self.latest_cq = call("ibv_create_cq", self.context, entries, None, channel, 0)
        return read_u32(self.latest_cq, CQ_CQE)

    def qps(self, count: int, send_wr: int, recv_wr: int) -> None:
        cq = self.latest_cq
        for _ in range(count):
            attr = QpInitAttr(
                None, cq, cq, None, (send_wr, recv_wr, 1, 1, 0), IBV_QPT_RC, 0
            )
            self.unused_qps.append(call("ibv_create_qp", self.pd, byref(attr)))

    def flush(self, qps: int, receives: int, wait: bool = True) -> None:
        """Complete that many receives on each of that many QPs, which uses them up."""
        for _ in range(qps):
            qp = self.unused_qps.pop()
            modify(qp, IBV_QPS_INIT, INIT_MASK)
            post_receives(self.context, qp, receives)
            modify(qp, IBV_QPS_ERR, IBV_QP_STATE)
        # rxe flushes from a work queue.
        time.sleep(0.3 if wait else 0)

    def full_cqs(self, count: int) -> None:
        """Fill that many CQs, each from a QP that cannot overrun it."""
        for left in reversed(range(count)):
            size = self.cq(7)
            self.qps(1, 0, size)
            self.flush(1, size, wait=left == 0)

    def poll(self, most: int) -> int:
        poll = inline(self.context, CONTEXT_POLL_CQ, c_void_p, c_int, c_void_p)
        return int(
            poll(self.latest_cq, most, ctypes.create_string_buffer(most * WC_SIZE))
        )

    def arm(self, solicited_only: int) -> None:
        arm = inline(self.context, CONTEXT_REQ_NOTIFY_CQ, c_void_p, c_int)
        check(arm(self.latest_cq, solicited_only))

    def read_overrun(self) -> None:
        await_overruns(self.context, 1)

    def poll_slowly(self, seconds: int) -> None:
        """Answer at once. Then keep the CQ full, with a new QP for each completion polled."""
        print("ok", flush=True)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.poll(1)
            self.qps(1, 1, 1)
            self.flush(1, 1)

    def register(self, buffer: mmap.mmap) -> None:
        start = byref(ctypes.c_char.from_buffer(buffer))
        size = ctypes.c_size_t(len(buffer))
        call("ibv_reg_mr", self.pd, start, size, IBV_ACCESS_LOCAL_WRITE)

    def mr(self, kib: int) -> None:
        self.buffers.append(mmap.mmap(-1, kib << 10, flags=mmap.MAP_PRIVATE))
        self.register(self.buffers[-1])

    def all_mrs(self, kib: int) -> None:
        """Register one buffer again and again."""
        self.mr(kib)
        while True:
            self.register(self.buffers[-1])

    def open_all(self) -> None:
        device = c_void_p.from_address(self.context.value or 0)
        while True:
            call("ibv_open_device", device)

    def all_pds(self) -> None:
        while True:
            call("ibv_alloc_pd", self.context)

    def rename(self) -> None:
        ctypes.CDLL(None).prctl(PR_SET_NAME, b'"\nok 9 \x1b[2J\xff')

    def connect_to_itself(self, qp: c_void_p, gid_index: int) -> None:
        gid, port = ctypes.create_string_buffer(16), ctypes.create_string_buffer(64)
        check(verbs.ibv_query_gid(self.context, 1, gid_index, gid))
        check(verbs.ibv_query_port(self.context, 1, port))
        (lid,) = struct.unpack_from("H", port, PORT_ATTR_LID)
        attr = ctypes.create_string_buffer(QP_ATTR_SIZE)
        # The MTU and the peer's QP, and then the address.
        struct.pack_into("i16xI", attr, 8, 1, read_u32(qp, QP_NUM))
        struct.pack_into("16s4xBB2xH3xBB", attr, 56, gid.raw, gid_index, 1, lid, 1, 1)
        modify(qp, IBV_QPS_INIT, INIT_MASK)
        for state, mask in (IBV_QPS_RTR, RTR_MASK), (IBV_QPS_RTS, RTS_MASK):
            struct.pack_into("i", attr, 0, state)
            check(verbs.ibv_modify_qp(qp, attr, mask))

    def srq_qp(self, gid_index: int) -> int:
        """Make a QP on an SRQ that is at its limit, and return its number."""
        attr = ctypes.create_string_buffer(struct.pack("PIII", 0, 8, 1, 0))
        srq = call("ibv_create_srq", self.pd, attr)
        post = inline(self.context, CONTEXT_POST_SRQ_RECV, c_void_p, c_void_p, c_void_p)
        for _ in range(2):
            check(post(srq, bytes(32), byref(c_void_p())))
        check(verbs.ibv_modify_srq(srq, struct.pack("III", 0, 0, 2), IBV_SRQ_LIMIT))
        cq = self.latest_cq
        init = QpInitAttr(None, cq, cq, srq, (4, 0, 1, 0, 16), IBV_QPT_RC, 0)
        self.unused_qps.append(call("ibv_create_qp", self.pd, byref(init)))
        self.connect_to_itself(self.unused_qps[-1], gid_index)
        return read_u32(self.unused_qps[-1], QP_NUM)

    def send(self) -> None:
        """Send an empty message."""
        request = struct.pack("QPPii96x", 0, 0, 0, 0, IBV_WR_SEND)
        post = inline(self.context, CONTEXT_POST_SEND, c_void_p, c_void_p, c_void_p)
        check(post(self.unused_qps[-1], request, byref(c_void_p())))

    def memlock(self, kib: int) -> None:
        """Set the limit of "ulimit -l", and become a user to whom it applies."""
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (kib << 10, kib << 10))
        os.setuid(NOBODY)


def main() -> None:
    consumer = Consumer(sys.argv[1])
    for line in sys.stdin:
        name, *numbers = line.split()
        try:
            print("ok", getattr(consumer, name)(*map(int, numbers)), flush=True)
        except OSError as error:
            print(errno.errorcode.get(error.errno or 0), flush=True)


if __name__ == "__main__":
    main()
