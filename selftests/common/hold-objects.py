#!/usr/bin/env -S python3 -B
# SPDX-License-Identifier: GPL-2.0
"""Usage: hold-objects.py DEVICE NAME SORT=COUNT...

As a process called NAME, create so many objects of each sort, or fewer if one
is refused. The sorts are ctx, pd, cq, qp, srq and mr, of which each pins
one page. Print how many of each were granted, and keep them until killed.
"""

import ctypes
import mmap
import signal
import struct
import sys
from collections.abc import Callable

from ibverbs import IBV_QPT_RC, QpInitAttr, call, open_device

PR_SET_NAME = 15


def main() -> None:
    device, name, *wanted = sys.argv[1:]
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode(errors="surrogateescape"))
    context = open_device(device)
    pd = call("ibv_alloc_pd", context)
    cq = call("ibv_create_cq", context, 16, None, None, 0)
    page = ctypes.c_char.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    srq_attr = ctypes.create_string_buffer(struct.pack("PIII", 0, 1, 1, 0))

    def create_qp() -> object:
        attr = QpInitAttr(None, cq, cq, None, (1, 1, 1, 1, 0), IBV_QPT_RC, 0)
        return call("ibv_create_qp", pd, ctypes.byref(attr))

    creates: dict[str, Callable[[], object]] = {
        "ctx": lambda: open_device(device),
        "pd": lambda: call("ibv_alloc_pd", context),
        "cq": lambda: call("ibv_create_cq", context, 1, None, None, 0),
        "qp": create_qp,
        "srq": lambda: call("ibv_create_srq", pd, srq_attr),
        "mr": lambda: call("ibv_reg_mr", pd, ctypes.byref(page), ctypes.c_size_t(1), 0),
    }
    granted = []
    for sort, count in (word.split("=") for word in wanted):
        held = 0
        try:
            while held < int(count):
                creates[sort]()
                held += 1
        except OSError:
            pass
        granted.append(held)
    print(*granted, flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
