"""Writes what is new in a request to its client."""

import asyncio
from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.request import Request

FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class Replies:
    def __init__(self, request: Request, context: Any) -> None:
        self._request, self._context = request, context
        self._begun = False

    async def emit(self) -> None:
        self._request.unread_s = 0
        if self._begun:
            await self._context.write(self._response())
        else:
            await self._write_first()
        self._request.unread_s = None

    async def _write_first(self) -> None:
        """It carries the headers. If it were cut short, no status could follow."""
        response, self._begun = self._response(), True
        response.request_id, response.seed = self._request.id, self._request.sampling.seed
        first = asyncio.ensure_future(self._context.write(response))
        first.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.shield(first)
        except asyncio.CancelledError:
            await asyncio.wait([first], timeout=1)
            raise

    def _response(self) -> pb.GenerateResponse:
        request, choice, route = self._request, self._request.choice, self._request.route
        tokens, text = choice.take_new()
        response = pb.GenerateResponse(index=choice.index, token_ids=tokens, text=text)
        if choice.finish_reason:
            response.request_id = request.id
            response.finish_reason = FINISH_REASONS[choice.finish_reason]
            response.usage.prompt_tokens = len(request.prompt)
            response.usage.completion_tokens = len(choice.output)
            response.usage.cached_tokens = request.cached_tokens or 0
            reason = f"ROUTE_REASON_{route.reason.upper()}"
            fields: dict[str, Any] = vars(route) | {"reason": reason}
            response.route.CopyFrom(pb.Route(disaggregated=bool(route.decode_node), **fields))
            for stage in request.timeline.stages:
                start_ms, duration_ms = 1e3 * stage.start_s, 1e3 * stage.duration_s
                response.stages.add(name=stage.name, start_ms=start_ms, duration_ms=duration_ms)
        return response
