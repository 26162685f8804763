"""`SharedState`, as an API worker reaches it in the main worker."""

import contextlib
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager

from common.errors import RequestFailure
from common.ipc.channel import Channel
from load_balancer.node import Node
from prefill_server.input.prompt import SessionHistory
from prefill_server.request_ids import EndRequest, RequestIdTable
from prefill_server.responses_api.store import StoredResponse
from prefill_server.sessions import Turn
from prefill_server.shared_state import SharedState
from prefill_server.workers.wire import SharedStatus
from serving.adapters import LoadedAdapter


class MainConnection:
    """The channel to the main worker, and the status that it last sent."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.status = channel, SharedStatus()
        channel.serve({"status": self._note})

    def shared_state(self, server_name: str) -> SharedState:
        adapters = RemoteAdapters(self)
        return SharedState(
            server_name=server_name,
            request_ids=RemoteRequestIds(self),
            sessions=RemoteSessions(self.channel),
            responses=RemoteResponses(self.channel),
            adapters=adapters,
            is_adapter_pending=adapters.is_pending,
        )

    def _note(self, status: SharedStatus) -> None:
        self.status = status


class RemoteRequestIds:
    def __init__(self, main: MainConnection) -> None:
        self._main, self._own = main, RequestIdTable(sys.maxsize)  # The main worker has the limit.
        main.channel.serve({"end_request": self._own.end})

    @property
    def room(self) -> int:
        return self._main.status.room

    @contextlib.asynccontextmanager
    async def hold(
        self, request_id: str, end: EndRequest, retry_hint_s: float
    ) -> AsyncIterator[None]:
        async with (
            self._main.channel.hold("hold_id", request_id, retry_hint_s),
            self._own.hold(request_id, end, retry_hint_s),
        ):
            yield

    async def end(self, request_id: str, failure: RequestFailure) -> bool:
        return bool(await self._main.channel.call("end_request", request_id, failure))


class RemoteSessions:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def open(self, salt: str, ttl_s: float) -> str:
        return str(await self._channel.call("open_session", salt, ttl_s))

    async def close(self, session_id: str) -> bool:
        return bool(await self._channel.call("close_session", session_id))

    def turn(self, session_id: str, request_id: str) -> AbstractAsyncContextManager[Turn]:
        return self._channel.hold("turn", session_id, request_id)

    def record(self, session_id: str, request_id: str, history: SessionHistory) -> None:
        self._channel.notify("record_turn", session_id, request_id, history)


class RemoteResponses:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def put(self, response_id: str, stored: StoredResponse) -> bool:
        return bool(await self._channel.call("put_response", response_id, stored))

    async def get(self, response_id: str) -> StoredResponse | None:
        stored: StoredResponse | None = await self._channel.call("get_response", response_id)
        return stored

    async def delete(self, response_id: str) -> bool:
        return bool(await self._channel.call("delete_response", response_id))


class RemoteAdapters:
    def __init__(self, main: MainConnection) -> None:
        self._main = main

    @property
    def names(self) -> Sequence[str]:
        return self._main.status.adapters

    def using(self, name: str) -> AbstractAsyncContextManager[LoadedAdapter | None]:
        return self._main.channel.hold("use_adapter", name) if name else contextlib.nullcontext()

    def is_pending(self, node: Node, digest: str) -> bool:
        """Also true of a node that has the adapter, until this worker next polls it."""
        is_expected = str(node.address) in self._main.status.adapter_nodes.get(digest, ())
        return is_expected and not (node.why_unusable or digest in node.adapters)
