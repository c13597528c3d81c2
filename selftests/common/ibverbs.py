# SPDX-License-Identifier: GPL-2.0
"""The little of libibverbs that the tests' helper programs need, through ctypes."""

import ctypes
import itertools
import sys
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_void_p
from typing import Any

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


def call(name: str, *args: object, returns: Any = c_void_p) -> Any:
    """Call a function that returns a pointer, and raise its errno if that is NULL."""
    function = getattr(verbs, name)
    function.restype = returns
    result = function(*args)
    if not result:
        raise OSError(ctypes.get_errno(), name)
    # ctypes returns a plain int, which it would truncate to 32 bits as an argument.
    return c_void_p(result) if returns is c_void_p else result


def open_device(name: str) -> Any:
    devices = call("ibv_get_device_list", None, returns=POINTER(c_void_p))
    for device in map(c_void_p, itertools.takewhile(bool, devices)):
        if call("ibv_get_device_name", device, returns=c_char_p) == name.encode():
            return call("ibv_open_device", device)
    sys.exit(f"no device {name}")
