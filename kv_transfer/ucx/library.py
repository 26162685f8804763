"""Loads one UCX library, and says what it can do on this machine."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from ctypes import byref, c_size_t, c_void_p

from kv_transfer.interface import TransferError
from kv_transfer.ucx import abi
from kv_transfer.ucx.native import load_native

# Read by UCX as it loads. An operator's own values win.
ENVIRONMENT = {
    "UCX_TCP_TX_SEG_SIZE": "128K",  # puts over TCP travel in segments, of 8K by default
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_TCP_MAX_IOV": "18",  # the pieces that one system call gathers, with two for headers
    "UCX_TCP_CM_REUSEADDR": "y",  # a restarted node can listen on its old port at once
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_HANDLE_ERRORS": "none",  # signals are the server's to handle
    "UCX_DEBUG_SIGNO": "0",
    "UCX_LOG_FILE": "stderr",
}


class Ucx:
    """A loaded library. Its functions are attributes of `call`."""

    def __init__(self, path: str) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            self.path, self.call = path, ctypes.CDLL(path)
            for name, (result, *arguments) in abi.SIGNATURES.items():
                function = getattr(self.call, name)
                function.restype, function.argtypes = result, arguments
        except (OSError, AttributeError) as error:
            raise TransferError(f"UCX does not load: {error}") from None
        self.version: str = self.call.ucp_get_version_string().decode()
        self.release = tuple(map(int, self.version.split(".")[:2]))
        if self.release < abi.API_VERSION:
            # A fence is safe only if we know the connection's lanes.
            raise TransferError(
                f"{path} is UCX {self.version}, which does not report a connection's lanes: "
                f"{'.'.join(map(str, abi.API_VERSION))} or later is needed"
            )
        self.native = load_native(self.call)

    def start(self, settings: Mapping[str, str], *, messages: bool = False) -> c_void_p:
        """Returns a new UCP context, for the caller to clean up. `settings` override `UCX_*`."""
        handle, config = c_void_p(), c_void_p()
        self.check(self.call.ucp_config_read(None, None, byref(config)), "read its settings")
        for name, value in settings.items():
            self.call.ucp_config_modify(config, name.encode(), value.encode())
        features = abi.FEATURE_RMA | abi.FEATURE_WAKEUP | (abi.FEATURE_AM if messages else 0)
        params = abi.context_params(features=features, shared_by_threads=1)
        status = self.call.ucp_init_version(*abi.API_VERSION, byref(params), config, byref(handle))
        self.call.ucp_config_release(config)
        self.check(status, "start")
        return handle

    @contextlib.contextmanager
    def trial_context(self) -> Iterator[c_void_p]:
        handle = self.start({})
        try:
            yield handle
        finally:
            self.call.ucp_cleanup(handle)

    def lanes(self) -> list[str]:
        """The lanes usable on this machine."""
        with self.trial_context() as context:
            return list(self.memory_domains(context))

    def memory_domains(self, context: c_void_p) -> dict[str, int]:
        """Each lane's memory domain, parsed from printed info: UCX has no query for them."""
        libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 20)
        libc.fmemopen.restype = c_void_p
        stream = c_void_p(libc.fmemopen(text, c_size_t(len(text) - 1), b"w"))
        self.call.ucp_context_print_info(context, stream)
        libc.fclose(stream)
        found = re.findall(r"resource +\d+ *: +md (\d+).* (\S+/\S+)$", text.value.decode(), re.M)
        return {lane: int(index) for index, lane in found}

    def has_cuda(self, context: c_void_p) -> bool:
        attributes = abi.context_attributes(memory_types=0)
        self.check(self.call.ucp_context_query(context, byref(attributes)), "list its memory types")
        return bool(attributes.memory_types >> abi.MEMORY_TYPE_CUDA & 1)

    def describe(self, status: int) -> str:
        return str(self.call.ucs_status_string(status).decode().lower())

    def check(self, status: int, doing: str) -> None:
        if status < 0:
            raise TransferError(f"UCX could not {doing}: {self.describe(status)}")
