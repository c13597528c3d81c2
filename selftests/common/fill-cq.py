#!/usr/bin/env -S python3 -B
# SPDX-License-Identifier: GPL-2.0
"""Usage: fill-cq.py DEVICE QPS fill|overrun

Create a small CQ and QPS queue pairs on it, and print them as a line of JSON.
After a line or the end of the input, flush receives into the CQ: as many as it
holds, or so many that each QP overruns it once. Then exit at once.
"""

import json
import os
import signal
import sys
import time
from ctypes import byref

from ibverbs import (
    CQ_CQE,
    IBV_QP_STATE,
    IBV_QPS_ERR,
    IBV_QPS_INIT,
    IBV_QPT_RC,
    INIT_MASK,
    QP_NUM,
    QpInitAttr,
    await_overruns,
    call,
    modify,
    open_device,
    post_receives,
    read_u32,
)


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
