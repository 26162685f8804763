"""The clients of `AdminService`. The protos document each call."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.message import Message

from kvrelay._attempts import Servers
from kvrelay.errors import typed
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub

__all__ = ["Admin", "AsyncAdmin"]

Address = str | Sequence[str]
Path = str | os.PathLike[str]
Response = TypeVar("Response", bound=Message)


class Admin:
    """Makes each call on all of its servers at once, and returns when all have answered.

    If any fails, it raises that server's `Error`, and the call can be repeated. Give it
    every prefill server of a fleet, so that
    they change together. A result joins the servers' own: it lists the nodes of all of them.
    """

    def __init__(
        self,
        address: Address = "127.0.0.1:50051",
        *,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._servers = _connect(address, admin_key, credentials=credentials, grpc_module=grpc)

    def update_weights(
        self, path: Path, *, drain_timeout: float = 60.0, timeout: float | None = None
    ) -> pb.UpdateWeightsResponse:
        """`path` is a folder as the servers see it, or a hub name."""
        request = pb.UpdateWeightsRequest(path=os.fspath(path), drain_timeout_ms=_ms(drain_timeout))
        return self._call(request, pb.UpdateWeightsResponse(), timeout)

    def sleep(
        self, *, drain_timeout: float = 60.0, timeout: float | None = None
    ) -> pb.SleepResponse:
        request = pb.SleepRequest(drain_timeout_ms=_ms(drain_timeout))
        return self._call(request, pb.SleepResponse(), timeout)

    def wake(self, *, timeout: float | None = None) -> pb.WakeResponse:
        return self._call(pb.WakeRequest(), pb.WakeResponse(), timeout)

    def load_adapter(
        self, name: str, path: Path, *, replace: bool = False, timeout: float | None = None
    ) -> pb.LoadAdapterResponse:
        request = pb.LoadAdapterRequest(name=name, path=os.fspath(path), replace=replace)
        return self._call(request, pb.LoadAdapterResponse(), timeout)

    def unload_adapter(
        self, name: str, *, timeout: float | None = None
    ) -> pb.UnloadAdapterResponse:
        return self._call(pb.UnloadAdapterRequest(name=name), pb.UnloadAdapterResponse(), timeout)

    def pause(self, *, timeout: float | None = None) -> None:
        self._call(pb.PauseRequest(), pb.PauseResponse(), timeout)

    def resume(self, *, timeout: float | None = None) -> None:
        self._call(pb.ResumeRequest(), pb.ResumeResponse(), timeout)

    def flush_cache(self, *, timeout: float | None = None) -> None:
        self._call(pb.FlushCacheRequest(), pb.FlushCacheResponse(), timeout)

    def drain(self, *, timeout: float | None = None) -> None:
        self._call(pb.DrainRequest(), pb.DrainResponse(), timeout)

    def close(self) -> None:
        for channel in self._servers.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, request: Message, joined: Response, timeout: float | None) -> Response:
        methods = _methods(self._servers, request)
        with ThreadPoolExecutor(len(methods)) as threads:
            calls = [threads.submit(method, request, timeout=timeout) for method in methods]
        return _join([call.exception() or call.result() for call in calls], into=joined)


class AsyncAdmin:
    """`Admin`, with coroutines. Create it on the event loop that uses it."""

    def __init__(
        self,
        address: Address = "127.0.0.1:50051",
        *,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._servers = _connect(address, admin_key, credentials=credentials, grpc_module=grpc.aio)

    async def update_weights(
        self, path: Path, *, drain_timeout: float = 60.0, timeout: float | None = None
    ) -> pb.UpdateWeightsResponse:
        request = pb.UpdateWeightsRequest(path=os.fspath(path), drain_timeout_ms=_ms(drain_timeout))
        return await self._call(request, pb.UpdateWeightsResponse(), timeout)

    async def sleep(
        self, *, drain_timeout: float = 60.0, timeout: float | None = None
    ) -> pb.SleepResponse:
        request = pb.SleepRequest(drain_timeout_ms=_ms(drain_timeout))
        return await self._call(request, pb.SleepResponse(), timeout)

    async def wake(self, *, timeout: float | None = None) -> pb.WakeResponse:
        return await self._call(pb.WakeRequest(), pb.WakeResponse(), timeout)

    async def load_adapter(
        self, name: str, path: Path, *, replace: bool = False, timeout: float | None = None
    ) -> pb.LoadAdapterResponse:
        request = pb.LoadAdapterRequest(name=name, path=os.fspath(path), replace=replace)
        return await self._call(request, pb.LoadAdapterResponse(), timeout)

    async def unload_adapter(
        self, name: str, *, timeout: float | None = None
    ) -> pb.UnloadAdapterResponse:
        request = pb.UnloadAdapterRequest(name=name)
        return await self._call(request, pb.UnloadAdapterResponse(), timeout)

    async def pause(self, *, timeout: float | None = None) -> None:
        await self._call(pb.PauseRequest(), pb.PauseResponse(), timeout)

    async def resume(self, *, timeout: float | None = None) -> None:
        await self._call(pb.ResumeRequest(), pb.ResumeResponse(), timeout)

    async def flush_cache(self, *, timeout: float | None = None) -> None:
        await self._call(pb.FlushCacheRequest(), pb.FlushCacheResponse(), timeout)

    async def drain(self, *, timeout: float | None = None) -> None:
        await self._call(pb.DrainRequest(), pb.DrainResponse(), timeout)

    async def close(self) -> None:
        for channel in self._servers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, request: Message, joined: Response, timeout: float | None) -> Response:
        calls = (method(request, timeout=timeout) for method in _methods(self._servers, request))
        return _join(await asyncio.gather(*calls, return_exceptions=True), into=joined)


def _connect(address: Address, key: str | None, *, credentials: Any, grpc_module: Any) -> Servers:
    return Servers(
        address,
        resume_within=0,
        api_key=key,
        credentials=credentials,
        grpc_module=grpc_module,
        stub_class=AdminServiceStub,
    )


def _methods(servers: Servers, request: Message) -> list[Any]:
    return [getattr(it, type(request).__name__.removesuffix("Request")) for it in servers.stubs]


def _join(outcomes: Sequence[Any], *, into: Response) -> Response:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            error = typed(outcome) if isinstance(outcome, grpc.RpcError) else outcome
            if done := sum(isinstance(it, Message) for it in outcomes):
                error.add_note(f"The call succeeded on {done} of the {len(outcomes)} servers.")
            raise error
        into.MergeFrom(outcome)
    return into


def _ms(seconds: float) -> int:
    return max(1, round(1000 * seconds))
