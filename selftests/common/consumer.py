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
    QpInitAttr,
    await_overruns,
    call,
    inline,
    modify,
    open_device,
    post_receives,
    read_u32,
)

CONTEXT_POLL_CQ, CONTEXT_REQ_NOTIFY_CQ = 96, 104
WC_SIZE = 48
IBV_ACCESS_LOCAL_WRITE = 1
NOBODY = 65534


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
            attr = QpInitAttr(None, cq, cq, None, (send_wr, recv_wr, 1, 1, 0), IBV_QPT_RC, 0)
            self.unused_qps.append(call("ibv_create_qp", self.pd, byref(attr)))

    def flush(self, qps: int, receives: int) -> None:
        """Complete that many receives on each of that many QPs, which uses them up."""
        for _ in range(qps):
            qp = self.unused_qps.pop()
            modify(qp, IBV_QPS_INIT, INIT_MASK)
            post_receives(self.context, qp, receives)
            modify(qp, IBV_QPS_ERR, IBV_QP_STATE)
        # rxe flushes from a work queue.
        time.sleep(0.3)

    def poll(self, most: int) -> int:
        poll = inline(self.context, CONTEXT_POLL_CQ, c_void_p, c_int, c_void_p)
        return int(poll(self.latest_cq, most, ctypes.create_string_buffer(most * WC_SIZE)))

    def arm(self, solicited_only: int) -> None:
        arm = inline(self.context, CONTEXT_REQ_NOTIFY_CQ, c_void_p, c_int)
        if error := arm(self.latest_cq, solicited_only):
            raise OSError(error, "ibv_req_notify_cq")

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

    def mr(self, kib: int) -> None:
        self.buffers.append(mmap.mmap(-1, kib << 10, flags=mmap.MAP_PRIVATE))
        start = byref(ctypes.c_char.from_buffer(self.buffers[-1]))
        call("ibv_reg_mr", self.pd, start, ctypes.c_size_t(kib << 10), IBV_ACCESS_LOCAL_WRITE)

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
