"""Wraps a gRPC stub so that every call carries a bearer key."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def with_key(stub: Any, key: Callable[[], str]) -> Any:
    """Unlike call credentials, this works without TLS too."""

    def wrap(method: Any) -> Callable[..., Any]:
        def call(*request: Any, **options: Any) -> Any:
            return method(*request, metadata=(("authorization", f"Bearer {key()}"),), **options)

        return call

    return SimpleNamespace(**{name: wrap(method) for name, method in vars(stub).items()})
