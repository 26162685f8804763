"""`/v1/responses`: creates, retrieves and deletes responses."""

from functools import partial

from aiohttp import web
from pydantic_core import from_json, to_json

from common.errors import RequestFailure
from common.rpc import MESSAGE_LIMIT_BYTES
from common.server.http_body import send_json
from common.server.http_errors import HttpError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_TOO_LONG
from prefill_server.http_api.blocks import Answer
from prefill_server.http_api.calls import HttpCalls, request_id_of
from prefill_server.http_api.sse import SseStream
from prefill_server.input.prompt import preprocessing_cost
from prefill_server.openai_api.schemas import MAX_QUOTED_CHARACTERS
from prefill_server.responses_api import schemas, to_proto
from prefill_server.responses_api.events import ResponseEvents
from prefill_server.responses_api.store import ResponseStore, StoredResponse
from prefill_server.responses_api.truncation import drop_oldest_turns


class ResponsesRoutes:
    def __init__(self, calls: HttpCalls, store: ResponseStore) -> None:
        self._calls, self._inference, self._store = calls, calls.inference, store

    async def create(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.ResponsesBody)
        request_id, (adapter,) = request_id_of(request, body), self._calls.adapters(body, count=1)
        earlier = b"[]"
        if body.previous_response_id:
            earlier = (await self._find(body.previous_response_id, "previous_response_id")).messages
        events = await offload(partial(ResponseEvents, body, answer := Answer()))
        message, messages = await offload(
            partial(_translate, body, earlier, request_id), len(earlier)
        )
        message.adapter, earlier, generation = adapter, b"", self._inference.generation
        if body.truncation == "auto":
            async with generation.adapters.using(adapter) as loaded:
                builder = generation.request_builder
                truncate = partial(drop_oldest_turns, message, builder, adapter=loaded)
                await builder.inputs.offload_if_large(preprocessing_cost(message), truncate)

        async def generate(stream: SseStream | None) -> bytes:
            await answer.generate(
                message, generation=generation, request=request, stream=stream, events=events
            )
            if body.store:  # before the client has the response, so that it can go on at once
                turn = to_proto.chat_messages(map(schemas.Item.checked, events.output()))
                stored = StoredResponse(
                    events.whole(is_stored=True),
                    _joined(messages, to_json(turn or [{"role": "assistant"}])),
                )
                if await self._store.put(events.id, stored):
                    return stored.response
            return events.whole(is_stored=False)

        if not body.stream:
            return await send_json(request, await generate(None))
        async with (stream := SseStream(request)).ending_errors_with(events.error):
            await stream.write(events.end(await generate(stream)))
        return stream.response

    async def retrieve(self, request: web.Request, response_id: str) -> web.StreamResponse:
        if request.query.get("stream") == "true":
            message = "a stored response cannot be streamed again"
            raise HttpError(400, "unsupported_field", message, param="stream")
        return await send_json(request, (await self._find(response_id, "response_id")).response)

    async def delete(self, request: web.Request, response_id: str) -> web.Response:
        if not await self._store.delete(response_id):
            raise _not_found(response_id, "response_id")
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    async def _find(self, response_id: str, field: str) -> StoredResponse:
        if not (stored := await self._store.get(response_id[:MAX_QUOTED_CHARACTERS])):
            raise _not_found(response_id, field)
        return stored


def _translate(
    body: schemas.ResponsesBody, earlier: bytes, request_id: str
) -> tuple[pb.GenerateRequest, bytes]:
    """Returns the request, and its messages as JSON if they are to be stored."""
    new = to_proto.chat_messages(body.input)
    as_json = _joined(earlier, to_json(new))
    if body.previous_response_id and len(as_json) > MESSAGE_LIMIT_BYTES:
        text = (
            f"the conversation has {len(as_json):,} bytes, and the limit is {MESSAGE_LIMIT_BYTES:,}"
        )
        raise RequestFailure(ERROR_REASON_TOO_LONG, text)
    request = to_proto.generate_request(body, from_json(earlier) + new, request_id)
    body.input, body.tools = [], []  # `request` has them now.
    return request, as_json if body.store else b""


def _joined(*arrays: bytes) -> bytes:
    """Concatenates JSON arrays."""
    return b"[%b]" % b",".join(filter(None, (array[1:-1] for array in arrays)))


def _not_found(response_id: str, field: str) -> HttpError:
    message = (
        f"there is no response {response_id[:MAX_QUOTED_CHARACTERS]!r} here: it was not stored, "
        "has been evicted or deleted, or is on another prefill server"
    )
    code = "previous_response_not_found" if field.startswith("previous") else "response_not_found"
    return HttpError(404, code, message, param=field)
