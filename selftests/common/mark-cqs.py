#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: mark-cqs.py DEVICE

Create a CQ and destroy it, and mark whether that worked, until the track is settled.
"""

import json
import os
import sys

from ibverbs import call, open_device, verbs


def mark(has_failed: bool) -> bool:
    """Mark, and tell whether the verdict is settled."""
    node = os.open("/dev/rdmastress", os.O_RDWR)
    os.write(node, f"mark failed={has_failed:d} format=json\n".encode())
    with os.fdopen(node) as answer:
        return bool(json.load(answer)["runs"][0]["settled"])


def main() -> None:
    context = open_device(sys.argv[1])
    while True:
        try:
            has_failed = (
                verbs.ibv_destroy_cq(call("ibv_create_cq", context, 4, None, None, 0))
                != 0
            )
        except OSError:
            has_failed = True
        if mark(has_failed):
            return


if __name__ == "__main__":
    main()
