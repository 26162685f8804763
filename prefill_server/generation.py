"""One `GenerateRequest`, from its arrival to its last message, whether by gRPC or HTTP."""

import contextlib
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from common.errors import RequestFailure
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_OTHER_WEIGHTS
from prefill_server import lifecycle
from prefill_server.input.request_builder import RequestBuilder
from prefill_server.input.validation import check_weights_version
from prefill_server.output.responses import ResponseWriter, Sink
from prefill_server.request import Request, SendUpdate
from prefill_server.request_table import RequestTable
from prefill_server.routing.router import Router
from prefill_server.sessions import Sessions
from prefill_server.shared_state import Adapters
from prefill_server.weights.gate import RequestGate, WeightsHold
from serving.adapters import LoadedAdapter

log = logging.getLogger(__name__)

MAX_UPSTREAM_S = 3600


@dataclass(frozen=True, kw_only=True)
class GenerateHandler:
    request_table: RequestTable
    gate: RequestGate
    sessions: Sessions
    request_builder: RequestBuilder
    router: Router
    adapters: Adapters
    log_prompts: bool

    async def run(
        self,
        message: pb.GenerateRequest,
        *,
        time_remaining_s: float | None,
        traceparent: str,
        sink: Sink,
        run_request: Callable[
            [Request, Router, SendUpdate], Awaitable[None]
        ] = lifecycle.run_request,
        adapter: LoadedAdapter | None = None,
        weights: WeightsHold | None = None,
    ) -> None:
        """A caller that holds the message's `adapter` or the `weights` passes them."""
        request_id, upstream_s = message.request_id or uuid.uuid4().hex, None
        timeout_s = message.timeout_ms / 1000 or math.inf
        if time_remaining_s is not None:
            timeout_s = min(timeout_s, time_remaining_s)
        if message.HasField("arrival_unix_ms"):  # Another machine's clock may be ahead.
            upstream_s = min(max(0, time.time() - message.arrival_unix_ms / 1000), MAX_UPSTREAM_S)
        session_id = message.session_id
        async with (
            self.request_table.hold(
                request_id, timeout_s=timeout_s, traceparent=traceparent
            ) as entry,
            self.sessions.turn(session_id, request_id)
            if session_id
            else contextlib.nullcontext() as turn,
            contextlib.AsyncExitStack() as held,
        ):
            weights = weights or await held.enter_async_context(self.gate.hold())
            version = await weights.acquire(entry.timeline)
            if (wanted := message.weights_version) not in ("", version):
                check_weights_version(wanted)
                why = f"this server has the weights {version}, not {wanted}"
                raise RequestFailure(ERROR_REASON_OTHER_WEIGHTS, why)
            adapter = adapter or await held.enter_async_context(
                self.adapters.using(message.adapter)
            )
            request = await self.request_builder.build(
                message,
                timeline=entry.timeline,
                request_id=request_id,
                history=turn.history if turn else None,
                adapter=adapter,
                held=held,
            )
            request.deadline, entry.request = entry.timeline.arrived_at + timeout_s, request
            request.upstream_s, request.traceparent = upstream_s, entry.span.traceparent
            request.weights_version, inputs = version, self.request_builder.inputs
            new_writer = partial(
                ResponseWriter, request, message, sink=sink, vocab_size=inputs.vocab_size
            )
            # The writer of a resumed request first parses the text that was already sent.
            replays = message.resume and request.parser_config
            writer = await inputs.offload_if_large(math.inf if replays else 0, new_writer)

            async def emit_turn() -> None:
                # Record the turn before its last message, after which the client may hang up.
                if turn and request.output.finished:
                    self.sessions.record(
                        session_id, request_id, turn.history_after(message, request)
                    )
                await writer.emit()

            if turn:
                turn.join(request)
            try:
                await run_request(request, self.router, emit_turn if turn else writer.emit)
            finally:
                if self.log_prompts:
                    self._log_texts(request)

    def _log_texts(self, request: Request) -> None:
        decode = self.request_builder.inputs.tokenizer.decode
        answers = [decode(choice.output, keep_special=True) for choice in request.output.choices]
        log.info(
            "request %s: prompt %r, answers %r",
            request.id,
            decode(request.prompt, keep_special=True),
            answers,
        )
