#!/usr/bin/env -S python3 -B
# SPDX-License-Identifier: GPL-2.0
"""Usage: neighbour.py DEVICE

Until killed, allocate kernel memory of every kind, and create and destroy
verbs objects on DEVICE, in bursts of random size. Print the count of bursts.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import random
import socket
import sys
import time

from ibverbs import IBV_QPT_RC, QpInitAttr, call, open_device, verbs


def burst(context: ctypes.c_void_p, size: int, max_qps: int) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(min(size, max_qps)):
            pd = call("ibv_alloc_pd", context)
            stack.callback(verbs.ibv_dealloc_pd, pd)
            cq = call("ibv_create_cq", context, 16, None, None, 0)
            stack.callback(verbs.ibv_destroy_cq, cq)
            attr = QpInitAttr(None, cq, cq, None, (4, 4, 1, 1, 0), IBV_QPT_RC, 0)
            qp = call("ibv_create_qp", pd, ctypes.byref(attr))
            stack.callback(verbs.ibv_destroy_qp, qp)
        for _ in range(size):
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            file = os.memfd_create("neighbour")
            stack.callback(os.close, file)
            os.write(file, bytes(256 << 10))
            stack.enter_context(mmap.mmap(file, 0))
        time.sleep(0.3)


def main() -> None:
    context = open_device(sys.argv[1])
    sizes = random.Random(1)
    # On siw, a process gets ENOSPC once it has 144 queues.
    max_qps = 40 if sys.argv[1].startswith("siw") else 200
    for count in itertools.count(1):
        burst(context, sizes.randint(1, 200), max_qps)
        print(count, flush=True)


if __name__ == "__main__":
    main()
