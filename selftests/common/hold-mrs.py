#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: hold-mrs.py DEVICE

For each line of standard input, which is a number of KiB, deregister the MR
that is held, register one of that size, and print "holding".
"""

import ctypes
import mmap
import sys

from ibverbs import call, open_device, verbs

IBV_ACCESS_LOCAL_WRITE = 1
# The MR starts within a page, and so covers one more than its size fills.
OFFSET = 100


def main() -> None:
    pd = call("ibv_alloc_pd", open_device(sys.argv[1]))
    memory = mmap.mmap(-1, 128 << 20, flags=mmap.MAP_PRIVATE)
    start = ctypes.byref(ctypes.c_char.from_buffer(memory), OFFSET)
    mr = None
    for line in sys.stdin:
        if mr and verbs.ibv_dereg_mr(mr):
            sys.exit("ibv_dereg_mr failed")
        size = ctypes.c_size_t(int(line) << 10)
        mr = call("ibv_reg_mr", pd, start, size, IBV_ACCESS_LOCAL_WRITE)
        print("holding", flush=True)


if __name__ == "__main__":
    main()
