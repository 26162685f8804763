"""What a prefill server has only one of, however many API workers serve its clients."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from load_balancer.node import Node
from prefill_server.request_ids import RequestIds
from prefill_server.responses_api.store import ResponseStore
from prefill_server.sessions import Sessions
from serving.adapters import LoadedAdapter


class Adapters(Protocol):
    """As `AdapterRegistry`."""

    @property
    def names(self) -> Collection[str]: ...

    def using(self, name: str) -> contextlib.AbstractAsyncContextManager[LoadedAdapter | None]: ...


@dataclass(frozen=True, kw_only=True)
class SharedState:
    server_name: str
    request_ids: RequestIds
    sessions: Sessions
    responses: ResponseStore
    adapters: Adapters
    is_adapter_pending: Callable[[Node, str], bool]  # as `AdapterSync.is_pending`
