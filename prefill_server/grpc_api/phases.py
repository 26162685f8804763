"""`PhaseService`: a request that is held between LOAD_CACHE and GENERATE until `Decode`."""

import asyncio
import secrets
from typing import Any

import grpc

from common.errors import RequestFailure
from common.rpc import failures_as_status, traceparent_of
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import phases_pb2 as pb
from kvrelay.v1.inference_pb2 import GenerateResponse
from kvrelay.v1.phases_pb2_grpc import add_PhaseServiceServicer_to_server
from prefill_server import lifecycle
from prefill_server.generation import GenerateHandler
from prefill_server.input import validation
from prefill_server.output.responses import Sink, write_usage
from prefill_server.request import Request, SendUpdate
from prefill_server.routing.router import Router

DEFAULT_TTL_MS, MAX_TTL_MS = 30_000, 600_000


class Handle:
    """A held request. It runs in a task of its own, which outlives the `Prefill` call."""

    def __init__(
        self, generation: GenerateHandler, message: pb.PrefillRequest, traceparent: str
    ) -> None:
        self.held: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
        self._wanted_node = message.decode_node
        self._context: Any = None
        self._claimed = asyncio.Event()
        self.task = asyncio.create_task(
            generation.run(
                message.request,
                time_remaining_s=None,
                traceparent=traceparent,
                sink=Sink(self._write),
                run_request=self._run_request,
            )
        )
        self.task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def claim(self, context: Any) -> None:
        self._context = context
        self._claimed.set()

    async def _write(self, response: GenerateResponse) -> None:
        await self._context.write(pb.DecodeResponse(response=response))

    async def _run_request(self, request: Request, router: Router, emit: SendUpdate) -> None:
        async def hold_until_claimed() -> None:
            if not request.awaits_decode_call:
                return
            request.awaits_decode_call, stage = False, request.timeline.current
            request.timeline.enter("held")
            self.held.set_result(request)
            await self._claimed.wait()
            request.last_token_s = request.timeline.elapsed_s  # The hold does not count as ITL.
            request.timeline.enter(stage if request.output.finished else "decode")
            await emit()

        async def emit_once_claimed() -> None:
            if not request.awaits_decode_call:
                await emit()
            elif request.output.finished:
                await hold_until_claimed()

        request.awaits_decode_call, request.wanted_node = True, self._wanted_node
        await lifecycle.run_request(
            request, router, emit_once_claimed, before_decode=hold_until_claimed
        )


class PhaseService:
    def __init__(self, generation: GenerateHandler, *, server_name: str, enabled: bool) -> None:
        self._generation, self._server_name, self._enabled = generation, server_name, enabled
        self._handles: dict[str, tuple[Handle, asyncio.TimerHandle]] = {}

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_PhaseServiceServicer_to_server(self, server)
        return ["kvrelay.v1.PhaseService"]

    async def Prefill(self, message: pb.PrefillRequest, context: Any) -> pb.PrefillResponse:
        async with failures_as_status(context):
            self._check_enabled()
            validation.enforce([validation.in_range("ttl_ms", message.ttl_ms, 0, MAX_TTL_MS)])
            handle = Handle(self._generation, message, traceparent_of(context))
            try:
                either: list[asyncio.Future[Any]] = [handle.held, handle.task]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                handle.task.cancel()
                raise
            if handle.task.done():
                handle.task.result()
        name, request = secrets.token_hex(16), handle.held.result()
        ttl_s = (message.ttl_ms or DEFAULT_TTL_MS) / 1000
        self._handles[name] = handle, asyncio.get_running_loop().call_later(ttl_s, self._end, name)
        response = pb.PrefillResponse(handle=name, server=self._server_name)
        response.decode_node = "" if request.output.finished else request.route.decode_node
        write_usage(request, response.usage)
        return response

    async def Decode(self, message: pb.DecodeRequest, context: Any) -> None:
        async with failures_as_status(context):
            self._check_enabled()
            if not (handle := self._take(message.handle)):
                why = "this server has no such handle: it has expired, was used, or is another's"
                raise RequestFailure(errors.ERROR_REASON_UNKNOWN_HANDLE, why)
            handle.claim(context)
            await handle.task  # Cancelling this call cancels the request.

    async def Finish(self, message: pb.FinishRequest, context: Any) -> pb.FinishResponse:
        async with failures_as_status(context):
            self._check_enabled()
        return pb.FinishResponse(found=self._end(message.handle))

    def _check_enabled(self) -> None:
        if not self._enabled:
            message = "this server offers PhaseService only when it is started with --phases"
            raise RequestFailure(errors.ERROR_REASON_DISABLED, message)

    def _take(self, name: str) -> Handle | None:
        if name not in self._handles:
            return None
        handle, expiry = self._handles.pop(name)
        expiry.cancel()
        return handle

    def _end(self, name: str) -> bool:
        if handle := self._take(name):
            handle.task.cancel()
        return handle is not None
