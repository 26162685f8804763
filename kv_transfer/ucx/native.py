"""Loads csrc/transfer.c through ctypes, and mirrors its structures."""

import ctypes
import importlib.util
from ctypes import c_int, c_int64, c_uint64, c_void_p
from typing import Any

UCP_FUNCTIONS = (
    "ucp_put_nbx",
    "ucp_am_send_nbx",
    "ucp_request_check_status",
    "ucp_request_free",
    "ucp_worker_progress",
)

_P = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {  # result, then arguments
    "kv_progress": (c_int, _P, _P, c_int64),
    "kv_reap": (c_int64, _P, _P, c_int64),
    "kv_put": (c_int64, _P, _P, _P, _P, c_uint64, c_uint64, _P, c_int64, _P),
    "kv_pack": (c_int64, _P, _P, c_int64, _P, _P, _P),
}


class PackerState(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("ucp", "endpoint")),
        *((name, c_uint64) for name in ("pool", "message_bytes", "message_spans", "sent", "acked")),
    )


class UnpackerState(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("ucp", "endpoint")),
        *((name, c_uint64) for name in ("pool", "pool_bytes", "written", "end", "acked")),
        *((name, c_uint64) for name in ("owes_ack", "refused")),
    )


class Native:
    """The C functions are attributes of `call`. They reach UCX through the table at `ucp`."""

    def __init__(self, path: str, ucx: ctypes.CDLL) -> None:
        self.call = ctypes.CDLL(path)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self.call, name)
            function.restype, function.argtypes = result, arguments
        functions = [ctypes.cast(getattr(ucx, name), c_void_p) for name in UCP_FUNCTIONS]
        self._table = (c_void_p * len(functions))(*functions)
        self.ucp = ctypes.addressof(self._table)


def load_native(ucx: ctypes.CDLL) -> Native | None:
    """None if the C was not built, or does not load."""
    spec = importlib.util.find_spec("kv_transfer.ucx._native")
    try:
        return Native(spec.origin, ucx) if spec and spec.origin else None
    except (OSError, AttributeError):
        return None
