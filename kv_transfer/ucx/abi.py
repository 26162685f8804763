"""The structures and functions of ucp.h that kvrelay uses.

UCX reads only the fields that `field_mask` names, so a structure here may stop before the real
one does, and works with every release from 1.14 on.
"""

import ctypes
from ctypes import c_char, c_char_p, c_int, c_int8, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

API_VERSION = (1, 14)
IN_PROGRESS, BUSY, CANCELED = 1, -15, -16
FEATURE_RMA, FEATURE_WAKEUP, FEATURE_AM = 1 << 1, 1 << 4, 1 << 6
EP_CLIENT_SERVER, EP_SEND_CLIENT_ID = 1 << 0, 1 << 2
ERR_HANDLING_PEER = 1
CLOSE_FORCE = 1
WHOLE_MESSAGE = 1
MEMORY_TYPE_CUDA = 1

ConnectionCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
ErrorCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)


def _struct(**fields: Any) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


class Params:
    """Builds a structure and sets the mask bit of each field passed. `bits` maps field to bit."""

    def __init__(self, bits: dict[str, int], mask: Any = c_uint64, **fields: Any) -> None:
        self._type, self._bits = _struct(mask=mask, **fields), bits

    def __call__(self, **values: Any) -> Any:
        return self._type(sum(1 << self._bits[name] for name in values), **values)


SockAddr = _struct(address=c_char_p, length=c_uint32)
SockAddrStorage = c_uint64 * 16
ErrorHandler = _struct(callback=ErrorCallback, argument=c_void_p)
ConnectionHandler = _struct(callback=ConnectionCallback, argument=c_void_p)
Lane = _struct(transport=c_char_p, device=c_char_p)
Lanes = _struct(entries=ctypes.POINTER(Lane), count=c_uint, entry_size=c_size_t)

context_params = Params(
    {"features": 0, "shared_by_threads": 5},
    features=c_uint64,
    unused=c_uint64 * 4,
    shared_by_threads=c_int,
)
context_attributes = Params(
    {"memory_types": 2}, request_size=c_size_t, thread_mode=c_int, memory_types=c_uint64
)
worker_params = Params(
    {"thread_mode": 0, "flags": 5, "client_id": 8},
    thread_mode=c_int,
    cpu_mask=c_uint64 * 16,
    unused=c_uint64 * 3,
    flags=c_uint64,
    name=c_char_p,
    am_alignment=c_size_t,
    client_id=c_uint64,
)
map_params = Params({"address": 0, "length": 1}, address=c_void_p, length=c_size_t)
listener_params = Params(
    {"address": 0, "handler": 2}, address=SockAddr, unused=c_void_p * 2, handler=ConnectionHandler
)
listener_attributes = Params({"address": 0}, address=SockAddrStorage)
connection_attributes = Params({"client_id": 1}, address=SockAddrStorage, client_id=c_uint64)
endpoint_params = Params(
    {"error_mode": 1, "handler": 2, "address": 4, "flags": 5, "connection": 6},
    worker_address=c_void_p,
    error_mode=c_int,
    handler=ErrorHandler,
    user_data=c_void_p,
    flags=c_uint,
    address=SockAddr,
    connection=c_void_p,
)
endpoint_attributes = Params(
    {"lanes": 3}, name=c_char * 32, local=SockAddrStorage, remote=SockAddrStorage, lanes=Lanes
)
message_handler_params = Params(
    {"id": 0, "flags": 1, "callback": 2, "argument": 3},
    id=c_uint,
    flags=c_uint32,
    callback=c_void_p,
    argument=c_void_p,
)
request_params = Params(
    {"flags": 4, "memory": 8}, mask=c_uint32, flags=c_uint32, unused=c_uint64 * 7, memory=c_void_p
)

_P, _STATUS = c_void_p, c_int8
SIGNATURES: dict[str, tuple[Any, ...]] = {  # result, then arguments
    "ucp_get_version_string": (c_char_p,),
    "ucs_status_string": (c_char_p, _STATUS),
    "ucp_config_read": (_STATUS, c_char_p, c_char_p, _P),
    "ucp_config_modify": (_STATUS, _P, c_char_p, c_char_p),
    "ucp_config_release": (None, _P),
    "ucp_init_version": (_STATUS, c_uint, c_uint, _P, _P, _P),
    "ucp_cleanup": (None, _P),
    "ucp_context_print_info": (None, _P, _P),
    "ucp_context_query": (_STATUS, _P, _P),
    "ucp_mem_map": (_STATUS, _P, _P, _P),
    "ucp_mem_unmap": (_STATUS, _P, _P),
    "ucp_rkey_pack": (_STATUS, _P, _P, _P, _P),
    "ucp_rkey_buffer_release": (None, _P),
    "ucp_rkey_destroy": (None, _P),
    "ucp_worker_create": (_STATUS, _P, _P, _P),
    "ucp_worker_destroy": (None, _P),
    "ucp_worker_get_efd": (_STATUS, _P, _P),
    "ucp_worker_progress": (c_uint, _P),
    "ucp_worker_arm": (_STATUS, _P),
    "ucp_worker_set_am_recv_handler": (_STATUS, _P, _P),
    "ucp_listener_create": (_STATUS, _P, _P, _P),
    "ucp_listener_query": (_STATUS, _P, _P),
    "ucp_conn_request_query": (_STATUS, _P, _P),
    "ucp_ep_create": (_STATUS, _P, _P, _P),
    "ucp_ep_query": (_STATUS, _P, _P),
    "ucp_ep_rkey_unpack": (_STATUS, _P, c_char_p, _P),
    "ucp_request_check_status": (_STATUS, _P),
    "ucp_request_free": (None, _P),
    # These return 0 if done, a negative status if failed, or else a request's address.
    "ucp_put_nbx": (ctypes.c_ssize_t, _P, _P, c_size_t, c_uint64, _P, _P),
    "ucp_get_nbx": (ctypes.c_ssize_t, _P, _P, c_size_t, c_uint64, _P, _P),
    "ucp_am_send_nbx": (ctypes.c_ssize_t, _P, c_uint, _P, c_size_t, _P, c_size_t, _P),
    "ucp_ep_flush_nbx": (ctypes.c_ssize_t, _P, _P),
    "ucp_ep_close_nbx": (ctypes.c_ssize_t, _P, _P),
}
