"""kvrelay's Python client. The messages and gRPC stubs are in `kvrelay.v1`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrelay.client import Client, error_details, error_reason, retry_delay

__all__ = ["Client", "error_details", "error_reason", "retry_delay"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the messages alone need nothing but protobuf.
    if name in __all__:
        return getattr(importlib.import_module("kvrelay.client"), name)
    raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
