# SPDX-License-Identifier: GPL-2.0
"""The little of libibverbs that the tests' helper programs need, through ctypes."""

import ctypes
import itertools
import struct
import sys
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint32, c_void_p
from typing import Any

verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
IBV_QPT_RC = 2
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


def read_u32(pointer: c_void_p, offset: int) -> int:
    return c_uint32.from_address((pointer.value or 0) + offset).value


def modify(qp: c_void_p, state: int, mask: int) -> None:
    attr = ctypes.create_string_buffer(QP_ATTR_SIZE)
    struct.pack_into("i", attr, 0, state)
    struct.pack_into("B", attr, QP_ATTR_PORT, 1)
    if error := verbs.ibv_modify_qp(qp, attr, mask):
        raise OSError(error, "ibv_modify_qp")


def inline(context: c_void_p, offset: int, *arguments: Any) -> Any:
    """Return a verb that is an inline function, which calls through the context."""
    address = c_void_p.from_address((context.value or 0) + offset).value
    return CFUNCTYPE(c_int, *arguments)(address or 0)


def post_receives(context: c_void_p, qp: c_void_p, count: int) -> None:
    post = inline(context, CONTEXT_POST_RECV, c_void_p, c_void_p, c_void_p)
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
