"""kvrelay's Python client. The messages and gRPC stubs are in `kvrelay.v1`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrelay.admin import Admin, AsyncAdmin
    from kvrelay.aio import AsyncClient
    from kvrelay.client import Client
    from kvrelay.completion import Completion
    from kvrelay.errors import (
        BusyError,
        Error,
        RequestError,
        ServerError,
        error_details,
        error_reason,
        retry_delay,
    )
    from kvrelay.launch import StartError, serve

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncClient",
    "BusyError",
    "Client",
    "Completion",
    "Error",
    "RequestError",
    "ServerError",
    "StartError",
    "error_details",
    "error_reason",
    "retry_delay",
    "serve",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the messages alone need nothing but protobuf.
    if name in __all__:
        for part in ("errors", "completion", "launch", "client", "aio", "admin"):
            if name in (module := importlib.import_module(f"kvrelay.{part}")).__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
