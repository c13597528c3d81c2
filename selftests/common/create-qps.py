#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: create-qps.py DEVICE keep|drop RATE

Until killed, create RATE QPs a second on DEVICE, and keep them all or destroy
each at once. Print the count of QPs.
"""

import ctypes
import itertools
import sys
import time

from ibverbs import IBV_QPT_RC, QpInitAttr, call, open_device, verbs


def main() -> None:
    context = open_device(sys.argv[1])
    pd = call("ibv_alloc_pd", context)
    cq = call("ibv_create_cq", context, 16, None, None, 0)
    for count in itertools.count(1):
        attr = QpInitAttr(None, cq, cq, None, (4, 4, 1, 1, 0), IBV_QPT_RC, 0)
        qp = call("ibv_create_qp", pd, ctypes.byref(attr))
        if sys.argv[2] == "drop":
            verbs.ibv_destroy_qp(qp)
        print(count, flush=True)
        time.sleep(1 / float(sys.argv[3]))


if __name__ == "__main__":
    main()
