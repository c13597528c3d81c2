#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: neighbour.py DEVICE

Until killed, allocate kernel memory of every sort, and create and destroy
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
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_void_p

verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
IBV_QPT_RC = 2


class QpInitAttr(ctypes.Structure):
    _fields_ = [
        ("context", c_void_p),
        ("send_cq", c_void_p),
        ("recv_cq", c_void_p),
        ("srq", c_void_p),
        ("cap", c_uint32 * 5),
        ("qp_type", c_int),
        ("sq_sig_all", c_int),
    ]


def call(name, *args, returns=c_void_p):
    function = getattr(verbs, name)
    function.restype = returns
    result = function(*args)
    if not result:
        raise OSError(ctypes.get_errno(), name)
    return c_void_p(result) if returns is c_void_p else result


def open_device(name):
    devices = call("ibv_get_device_list", None, returns=POINTER(c_void_p))
    for device in map(c_void_p, itertools.takewhile(bool, devices)):
        if call("ibv_get_device_name", device, returns=c_char_p) == name.encode():
            return call("ibv_open_device", device)
    sys.exit(f"no device {name}")


def burst(context, size, most_qps):
    with contextlib.ExitStack() as stack:
        for _ in range(min(size, most_qps)):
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


def main():
    context = open_device(sys.argv[1])
    sizes = random.Random(1)
    # On siw, a process gets ENOSPC once it has 144 queues.
    most_qps = 40 if sys.argv[1].startswith("siw") else 200
    for count in itertools.count(1):
        burst(context, sizes.randint(1, 200), most_qps)
        print(count, flush=True)


if __name__ == "__main__":
    main()
