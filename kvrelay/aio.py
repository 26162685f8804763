"""The client for asyncio. `Client` documents the methods."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import Any, Literal, Self, Unpack, cast, overload

import grpc

from kvrelay._attempts import MAX_CONCURRENCY, READY_POLL_S, Resumable, Servers
from kvrelay.completion import Completion
from kvrelay.errors import Error, typed
from kvrelay.fields import (
    Input,
    Pooling,
    RequestFields,
    embed_request,
    generate_request,
    input_fields,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import info_pb2 as info

__all__ = ["AsyncClient"]


class AsyncClient:
    """`Client`, with coroutines. Create it on the event loop that uses it."""

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        resume_within: float | None = None,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._servers = Servers(
            address,
            resume_within=resume_within,
            api_key=api_key,
            credentials=credentials,
            grpc_module=grpc.aio,
        )

    async def wait_until_ready(self, timeout: float = 300.0) -> None:
        deadline = time.monotonic() + timeout
        while True:
            for stub in self._servers.stubs:
                try:
                    reply = await stub.GetServerInfo(info.GetServerInfoRequest(), timeout=1)
                    why = reply.why_not_ready
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                        raise typed(error) from None
                    why = error.details() or error.code().name
                if not why:
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"no server was ready within {timeout:g} s: {why}")
            await asyncio.sleep(READY_POLL_S)

    def generate(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._stream(generate_request(fields), timeout)

    async def complete(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> Completion:
        return await self._complete(generate_request(fields), timeout)

    def submit(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> asyncio.Task[Completion]:
        return asyncio.create_task(self._complete(generate_request(fields), timeout))

    @overload
    async def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: Literal[False] = False,
        **shared: Unpack[RequestFields],
    ) -> list[Completion]: ...

    @overload
    async def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: bool,
        **shared: Unpack[RequestFields],
    ) -> list[Completion | Error]: ...

    async def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: bool = False,
        **shared: Unpack[RequestFields],
    ) -> list[Completion] | list[Completion | Error]:
        slots = asyncio.Semaphore(MAX_CONCURRENCY)

        async def complete(message: pb.GenerateRequest) -> Completion | Error:
            try:
                async with slots:
                    return await self._complete(message, timeout)
            except Error as error:
                if not return_errors:
                    raise
                return error

        messages = [generate_request(shared, fields) for fields in requests]
        tasks = [asyncio.create_task(complete(message)) for message in messages]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    @contextlib.asynccontextmanager
    async def session(self, *, ttl: float = 300.0, cache_salt: str = "") -> AsyncIterator[str]:
        request = pb.OpenSessionRequest(ttl_ms=round(1000 * ttl), cache_salt=cache_salt)
        opened, stub = await self._call("OpenSession", request, timeout=10.0)
        self._servers.note_session(opened.session_id, stub)
        try:
            yield opened.session_id
        finally:
            self._servers.forget_session(opened.session_id)
            with contextlib.suppress(grpc.RpcError):  # The session will expire, or already has.
                closing = pb.CloseSessionRequest(session_id=opened.session_id)
                await stub.CloseSession(closing, timeout=10)

    async def embed(
        self,
        inputs: Sequence[Input],
        *,
        pooling: Pooling = "mean",
        normalize: bool = True,
        cache_salt: str = "",
        adapter: str = "",
        timeout: float | None = None,
    ) -> list[list[float]]:
        request = embed_request(
            inputs, pooling=pooling, normalize=normalize, cache_salt=cache_salt, adapter=adapter
        )
        response, _ = await self._call("Embed", request, timeout)
        return [list(it.values) for it in response.embeddings]

    async def tokenize(
        self, given: Input, *, add_special_tokens: bool = True, timeout: float | None = None
    ) -> list[int]:
        request = pb.TokenizeRequest(**input_fields(given), add_special_tokens=add_special_tokens)
        return list((await self._call("Tokenize", request, timeout))[0].token_ids)

    async def detokenize(
        self, ids: Sequence[int], *, keep_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=ids, keep_special_tokens=keep_special_tokens)
        return str((await self._call("Detokenize", request, timeout))[0].text)

    async def model_info(self, *, timeout: float | None = 10.0) -> info.GetModelInfoResponse:
        response, _ = await self._call("GetModelInfo", info.GetModelInfoRequest(), timeout)
        return cast(info.GetModelInfoResponse, response)

    async def server_info(self, *, timeout: float | None = 10.0) -> info.GetServerInfoResponse:
        response, _ = await self._call("GetServerInfo", info.GetServerInfoRequest(), timeout)
        return cast(info.GetServerInfoResponse, response)

    async def abort(self, request_id: str, *, timeout: float | None = 10.0) -> bool:
        request, failure = pb.AbortRequest(request_id=request_id), None
        for stub in self._servers.stubs:
            try:
                if (await stub.Abort(request, timeout=timeout)).found:
                    return True
            except grpc.RpcError as error:
                failure = error
        if failure:
            raise typed(failure)
        return False

    async def close(self) -> None:
        self._servers.is_closed = True
        for channel in self._servers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: Any, timeout: float | None) -> tuple[Any, Any]:
        attempts = self._servers.attempts(timeout)
        while True:
            try:
                stub = attempts.stub
                return await getattr(stub, method)(request, timeout=attempts.timeout), stub
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _complete(self, request: pb.GenerateRequest, timeout: float | None) -> Completion:
        return Completion.of([message async for message in self._stream(request, timeout)])

    async def _stream(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        attempts = self._servers.attempts(timeout, request.session_id)
        answer = Resumable(request, attempts)
        while True:
            call = attempts.stub.Generate(request, timeout=attempts.timeout)
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    if answer.take(message):
                        yield message
                return
            except grpc.RpcError as error:
                if answer.finished:  # Every message arrived; only the final status was lost.
                    return
                await asyncio.sleep(attempts.pause_after(error))
            finally:
                call.cancel()
