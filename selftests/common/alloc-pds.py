#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: alloc-pds.py DEVICE PDS

At SIGUSR1, open DEVICE and allocate so many PDs. Then, until killed, allocate
and free one more; exit if that fails. Print "waiting" and "holding".
"""

import signal
import sys
import time

from ibverbs import call, open_device, verbs


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print("waiting", flush=True)
    signal.sigwait([signal.SIGUSR1])
    context = open_device(sys.argv[1])
    for _ in range(int(sys.argv[2])):
        call("ibv_alloc_pd", context)
    print("holding", flush=True)
    while True:
        verbs.ibv_dealloc_pd(call("ibv_alloc_pd", context))
        time.sleep(0.005)


if __name__ == "__main__":
    main()
