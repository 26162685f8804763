"""`/v1/messages` and `/v1/messages/count_tokens`."""

from functools import partial

from aiohttp import web
from pydantic_core import to_json

from common.server.http_body import send_json
from prefill_server.anthropic_api import schemas, to_proto
from prefill_server.anthropic_api.events import MessageEvents
from prefill_server.http_api.blocks import Answer
from prefill_server.http_api.calls import HttpCalls, request_id_of
from prefill_server.http_api.sse import SseStream


class MessagesRoutes:
    def __init__(self, calls: HttpCalls) -> None:
        self._calls, self._inference = calls, calls.inference

    async def create(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.MessagesBody)
        request_id, (adapter,) = request_id_of(request, body), self._calls.adapters(body, count=1)
        message = await offload(partial(to_proto.generate_request, body, request_id))
        message.adapter = adapter
        body.messages, body.system, body.tools = [], [], []  # `message` has them now.
        events = MessageEvents(body, answer := Answer(), request_id)
        generate = partial(
            answer.generate,
            message,
            generation=self._inference.generation,
            request=request,
            events=events,
        )
        if not body.stream:
            await generate(stream=None)
            return await send_json(request, to_json(events.whole()))
        async with (stream := SseStream(request)).ending_errors_with(events.error):
            await generate(stream=stream)
            await stream.write(events.end())
        return stream.response

    async def count_tokens(self, request: web.Request) -> web.Response:
        body, offload = await self._calls.read(request, schemas.CountTokensBody)
        message = await offload(partial(to_proto.tokenize_request, body))
        result = await self._inference.tokenize(message)
        return web.json_response({"input_tokens": len(result.token_ids)})
