"""The HTTP routes: each parses its body, runs the request and builds the response."""

import base64
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
from aiohttp import web
from pydantic_core import to_json

from common.errors import invalid_field
from common.rpc import checked_traceparent
from common.server.host import REQUEST_ID
from common.server.http_body import BodyReader, send_json
from common.server.http_errors import HttpError
from kvrelay.completion import Completion
from kvrelay.fields import input_fields
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.grpc_api.embed import embed
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.input.prompt import preprocessing_cost
from prefill_server.openai_api import schemas, to_proto
from prefill_server.openai_api.batch import Batch, completion_batch
from prefill_server.openai_api.handler import CompletionHandler, separated
from prefill_server.openai_api.responses import (
    ChatFormatter,
    CompletionFormatter,
    Json,
    ResponseFormatter,
    TokenText,
)
from prefill_server.openai_api.sse import SseStream

T = TypeVar("T")
B = TypeVar("B", bound=schemas.Body)

MODELS = "/v1/models"


class Offload(Protocol):
    async def __call__(self, work: Callable[[], T], /) -> T: ...


class OpenAiRoutes:
    def __init__(self, inference: InferenceService) -> None:
        self._inference, self._inputs = inference, inference.inputs
        self._created, self._bodies = int(time.time()), BodyReader()
        self._post_routes = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._complete,
            "/v1/embeddings": self._embed,
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
        }

    async def answer(self, request: web.Request) -> web.StreamResponse:
        path = request.path.removesuffix("/")
        is_models_route = f"{path}/".startswith(f"{MODELS}/")
        if not (is_models_route or path in self._post_routes):
            known = ", ".join([*self._post_routes, MODELS])
            raise HttpError(404, "unknown_url", f"there is no such route. There are: {known}")
        if request.method != (method := "GET" if is_models_route else "POST"):
            raise HttpError(405, "method_not_allowed", f"this route takes {method}")
        if is_models_route:
            return self._models(path.removeprefix(MODELS).removeprefix("/"))
        return await self._post_routes[path](request)

    def _models(self, model_name: str) -> web.Response:
        model = self._inference.model_info()
        cards = {
            name: {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "kvrelay",
                "parent": None if name == model.model else model.model,
                "max_model_len": model.max_request_tokens,
            }
            for name in (model.model, *model.adapters)
        }
        listing = {"object": "list", "data": [*cards.values()]}
        content = cards[self._adapter(model_name) or model.model] if model_name else listing
        return web.Response(body=to_json(content), content_type="application/json")

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._read(request, schemas.ChatBody)
        adapters = self._adapters(body, count=1)
        message = await offload(partial(to_proto.chat_request, body, _request_id(request, body)))
        body.messages, body.tools = [], []  # `message` has them now, in a tenth of the memory.
        if body.stream and body.prompt_logprobs is not None:
            raise invalid_field("a chat that streams cannot have prompt_logprobs")

        prompt_fields: Json = {}
        if body.return_token_ids and not body.stream:
            tokenize = partial(self._inputs.prompt, message)
            prompt = await self._inputs.offload_if_large(preprocessing_cost(message), tokenize)
            prompt_fields["prompt_token_ids"] = prompt.token_ids

        def extras(answer: Completion) -> Json:
            fields = prompt_fields.copy()
            if body.prompt_logprobs is not None:
                token_text = TokenText(self._inputs.tokenizer, body)
                fields["prompt_logprobs"] = token_text.by_token_id(answer.prompt_logprobs)
            return fields

        formatter = ChatFormatter(body, self._inputs.tokenizer)
        return await self._generate(
            request, body=body, formatter=formatter, batch=Batch(message, adapters), extras=extras
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._read(request, schemas.CompletionBody)
        batch = await offload(
            partial(
                completion_batch,
                body,
                request_id=_request_id(request, body),
                adapters=self._adapters(body, count=len(body.prompt)),
                builder=self._inference.generation.request_builder,
            )
        )
        formatter = CompletionFormatter(body, self._inputs.tokenizer, prompts=batch.token_ids)
        return await self._generate(
            request, body=body, formatter=formatter, batch=batch, extras=lambda _: {}
        )

    async def _generate(
        self,
        request: web.Request,
        *,
        body: schemas.GenerationBody,
        formatter: ResponseFormatter,
        batch: Batch,
        extras: Callable[[Completion], Json],
    ) -> web.StreamResponse:
        handler = CompletionHandler(
            generation=self._inference.generation,
            body=body,
            formatter=formatter,
            batch=batch,
            request_id=request[REQUEST_ID],
            traceparent=_traceparent(request),
        )
        if body.stream:
            return await handler.stream(SseStream(request))
        return await send_json(request, *await handler.respond(extras))

    async def _embed(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._read(request, schemas.EmbeddingBody)
        if body.dimensions not in (None, size := self._inference.model_info().hidden_size):
            raise invalid_field(f"dimensions must be {size}, this model's own")
        adapter, *others = set(self._adapters(body, count=len(body.input)))
        if others:
            raise invalid_field("lora_path must name the same adapter for all inputs")
        message = await offload(
            lambda: pb.EmbedRequest(
                inputs=map(input_fields, body.input),
                pooling=f"POOLING_{body.pooling.upper()}",
                normalize=body.normalize,
                request_id=request[REQUEST_ID],
                cache_salt=body.cache_salt,
                adapter=adapter,
            )
        )
        body.input = []  # `message` has it now.
        result = await embed(message, self._inference.generation, _traceparent(request))

        def serialize(index: int) -> bytes:
            values: object = list(result.embeddings[index].values)
            if body.encoding_format == "base64":
                values = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
            return to_json({"object": "embedding", "index": index, "embedding": values})

        count = len(result.embeddings)
        data = await self._inputs.offload_if_large(
            4 * size * count, lambda: list(separated(map(serialize, range(count))))
        )
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.prompt_tokens)
        envelope = to_json({"object": "list", "model": body.model, "usage": usage, "data": []})
        return await send_json(request, envelope.removesuffix(b"]}"), *data, b"]}")

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._read(request, schemas.TokenizeBody)
        if (body.prompt is None) != bool(body.messages):
            raise invalid_field("exactly one of prompt and messages is required")
        result = await self._inference.tokenize(
            await offload(partial(to_proto.tokenize_request, body))
        )

        def serialize() -> bytes:
            tokens, limit = list(result.token_ids), self._inputs.limit.tokens
            names = self._inputs.tokenizer.names(tokens) if body.return_token_strs else None
            return to_json(
                {
                    "count": len(tokens),
                    "max_model_len": limit,
                    "tokens": tokens,
                    "token_strs": names,
                }
            )

        data = await self._inputs.offload_if_large(len(result.token_ids), serialize)
        return await send_json(request, data)

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._read(request, schemas.DetokenizeBody)
        text = await self._inference.detokenize(body.tokens, keep_special=True)
        return await send_json(request, await offload(partial(to_json, {"prompt": text})))

    async def _read(self, request: web.Request, body_type: type[B]) -> tuple[B, Offload]:
        """Returns the body, and what runs further work on it: a thread, if the body is large."""
        async with self._bodies.read(request) as data:
            offload = partial(self._inputs.offload_if_large, len(data))
            body = await offload(partial(body_type.parse, data))
        self._adapter(body.model)
        body.model = body.model or self._inference.model_info().model
        return body, offload

    def _adapters(self, body: schemas.Body, count: int) -> list[str]:
        """The adapter of each of `count` prompts, from `model` or `lora_path`."""
        from_model, names = self._adapter(body.model), body.lora_path or [None]
        if len(names) not in (1, count):
            raise invalid_field(f"lora_path must be one name, or one for each of {count} prompts")
        adapters = {name: self._adapter(name or "", field="lora_path") for name in set(names)}
        if from_model and any(name and it != from_model for name, it in adapters.items()):
            raise invalid_field("model and lora_path name different adapters")
        return [adapters[name] or from_model for name in names] * (count // len(names))

    def _adapter(self, name: str, field: str = "model") -> str:
        """The adapter that a name selects, or "" for the base model. Others are a 404."""
        model = self._inference.model_info()
        if name in ("", model.model):
            return ""
        for adapter in (name, name.removeprefix(f"{model.model}:")):  # SGLang writes model:adapter.
            if adapter in model.adapters:
                return adapter
        known = ", ".join([model.model, *model.adapters])
        quoted = name[: schemas.MAX_QUOTED_CHARACTERS]
        message = f"the model {quoted!r} is not served here. There is: {known}"
        raise HttpError(404, "model_not_found", message, param=field)


def _request_id(request: web.Request, body: schemas.GenerationBody) -> str:
    if body.request_id and "X-Request-Id" not in request.headers:
        request[REQUEST_ID] = body.request_id
    return request[REQUEST_ID]


def _traceparent(request: web.Request) -> str:
    return checked_traceparent(request.headers.get("traceparent", ""))
