#!/usr/bin/env -S python3 -B
# SPDX-License-Identifier: GPL-2.0
"""Usage: fill-cq.py DEVICE QPS fill|overrun

Create a small CQ and QPS queue pairs on it, and print them as a line of JSON.
After a line or the end of the input, flush receives into the CQ: as many as it
holds, or so many that each QP overruns it once. Then exit at once.
"""

import ctypes
import json
import os
import signal
import struct
import sys
import time
from ctypes import CFUNCTYPE, byref, c_int, c_uint32, c_void_p

from ibverbs import IBV_QPT_RC, QpInitAttr, call, open_device, verbs

IBV_QPS_INIT, IBV_QPS_ERR = 1, 6
IBV_QP_STATE = 1
# The state, the access flags, the P_Key index and the port.
INIT_MASK = IBV_QP_STATE | 8 | 16 | 32
IBV_EVENT_CQ_ERR = 0

# Offsets in the structures of <infiniband/verbs.h>, whose ABI is fixed.
CONTEXT_POST_RECV = 216
CQ_CQE = 28
QP_NUM = 52
QP_ATTR_PORT, QP_ATTR_SIZE = 129, 144


def read_u32(pointer: c_void_p, offset: int) -> int:
    return c_uint32.from_address((pointer.value or 0) + offset).value


def modify(qp: c_void_p, state: int, mask: int) -> None:
    attr = ctypes.create_string_buffer(QP_ATTR_SIZE)
    struct.pack_into("i", attr, 0, state)
    struct.pack_into("B", attr, QP_ATTR_PORT, 1)
    if error := verbs.ibv_modify_qp(qp, attr, mask):
        raise OSError(error, "ibv_modify_qp")


def post_receives(context: c_void_p, qp: c_void_p, count: int) -> None:
    # ibv_post_recv() is an inline function, which calls through the context.
    address = c_void_p.from_address((context.value or 0) + CONTEXT_POST_RECV).value
    post = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(address or 0)
    # Nothing arrives, so the buffer need not exist.
    sge = ctypes.create_string_buffer(16)
    request = struct.pack("QPPi", 0, 0, ctypes.addressof(sge), 1)
    for _ in range(count):
        if error := post(qp, request, byref(c_void_p())):
            raise OSError(error, "ibv_post_recv")


def await_overruns(context: c_void_p, count: int) -> None:
    event = ctypes.create_string_buffer(16)
    while count:
        if verbs.ibv_get_async_event(context, event):
            raise OSError(ctypes.get_errno(), "ibv_get_async_event")
        count -= struct.unpack_from("Pi", event)[1] == IBV_EVENT_CQ_ERR


def main() -> None:
    device, count, mode = sys.argv[1:]
    context = open_device(device)
    pd = call("ibv_alloc_pd", context)
    cq = call("ibv_create_cq", context, 4, None, None, 0)
    size = read_u32(cq, CQ_CQE)

    qps = []
    rows = []
    for _ in range(int(count)):
        # siw rounds a depth up to a power of two and does not report it.
        attr = QpInitAttr(None, cq, cq, None, (16, 64, 1, 1, 0), IBV_QPT_RC, 0)
        qp = call("ibv_create_qp", pd, byref(attr))
        modify(qp, IBV_QPS_INIT, INIT_MASK)
        qps.append(qp)
        send, recv = attr.cap[:2]
        rows.append({"qp": read_u32(qp, QP_NUM), "send_wr": send, "recv_wr": recv})
    print(json.dumps({"pid": os.getpid(), "size": size, "qps": rows}), flush=True)
    sys.stdin.readline()

    signal.alarm(30)
    for qp in qps if mode == "overrun" else qps[:1]:
        post_receives(context, qp, size + (mode == "overrun"))
        modify(qp, IBV_QPS_ERR, IBV_QP_STATE)
    if mode == "overrun":
        await_overruns(context, len(qps))
    else:
        # rxe flushes from a work queue.
        time.sleep(0.3)
    os._exit(0)


if __name__ == "__main__":
    main()
