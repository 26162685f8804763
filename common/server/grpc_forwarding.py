"""Passes a gRPC service's calls on to the process of this server that has the service's state."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from common.addresses import Address
from common.rpc import CALLER_GONE, SERVER_OPTIONS, open_channel, send_status
from common.server.grpc_messages import MessageDecoder

TOKEN_KEY, CALLER_KEY = "kvrelay-forwarding-token", "kvrelay-forwarded-for"
FORWARDED_METADATA = ("traceparent",)


@dataclass(frozen=True)
class ForwardingTarget:
    port: int  # on loopback
    token: str  # Only the server's own processes know it.


class PrivateServer(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Takes forwarded calls, whose callers have been authenticated already."""

    def __init__(self) -> None:
        self.server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[self, MessageDecoder()])
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.target = ForwardingTarget(port, secrets.token_hex(16))

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        token = str(dict(details.invocation_metadata or ()).get(TOKEN_KEY, ""))
        if hmac.compare_digest(token.encode(errors="replace"), self.target.token.encode()):
            return await continuation(details)
        return None


class Forwarder:
    """Stands in for services, given by their descriptors. It never decodes their messages."""

    def __init__(self, target: ForwardingTarget, services: Sequence[Any]) -> None:
        self._target, self._services = target, services
        self._channel = open_channel(Address("127.0.0.1", target.port))

    def register(self, server: grpc.aio.Server) -> list[str]:
        for service in self._services:
            handlers = {method.name: self._handler(method) for method in service.methods}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )
        return [service.full_name for service in self._services]

    def _handler(self, method: Any) -> Any:
        path = f"/{method.containing_service.full_name}/{method.name}"
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(partial(self._forward_stream, path))
        return grpc.unary_stream_rpc_method_handler(partial(self._forward_message, path))

    async def _forward_message(self, path: str, request: bytes, context: Any) -> None:
        await _relay(self._channel.unary_stream(path)(request, **self._options(context)), context)

    async def _forward_stream(
        self, path: str, requests: AsyncIterator[bytes], context: Any
    ) -> None:
        call = self._channel.stream_stream(path)(**self._options(context))

        async def send() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                async for request in requests:
                    await call.write(request)
                await call.done_writing()

        sending = asyncio.create_task(send())
        try:
            await _relay(call, context)
        finally:
            sending.cancel()

    def _options(self, context: Any) -> dict[str, Any]:
        metadata = [it for it in context.invocation_metadata() if it[0] in FORWARDED_METADATA]
        return {
            "timeout": context.time_remaining(),
            "metadata": [*metadata, (TOKEN_KEY, self._target.token), (CALLER_KEY, context.peer())],
        }


def caller_of(context: Any) -> str:
    """For the log. It always has the peer, because any client can claim to be forwarding."""
    origin = dict(tuple(it) for it in context.invocation_metadata()).get(CALLER_KEY)
    return f"{context.peer()}, for {origin:.100}" if origin else str(context.peer())


async def _relay(call: Any, context: Any) -> None:
    try:
        await call.initial_metadata()
        if not call.done():  # A subscriber waits for it.
            await context.send_initial_metadata(())
        async for response in call:
            await context.write(response)
    except grpc.aio.AioRpcError as error:
        trailers = tuple(error.trailing_metadata() or ())
        await send_status(context, error.code(), error.details() or "", trailers)
    except CALLER_GONE:
        raise asyncio.CancelledError from None
    finally:
        call.cancel()
