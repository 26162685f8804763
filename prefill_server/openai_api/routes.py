"""The HTTP routes: each parses its body, runs the request and builds the response."""

import base64
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from aiohttp import web
from pydantic_core import to_json

from common.errors import RequestFailure, invalid_field
from common.rpc import MAX_TRACEPARENT, MESSAGE_LIMIT_BYTES
from common.server.host import REQUEST_ID
from common.server.http_errors import HttpError
from kvrelay.completion import Completion
from kvrelay.fields import input_fields
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.grpc_api.embed import embed
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.input.prompt import preprocessing_cost
from prefill_server.openai_api import schemas, to_proto
from prefill_server.openai_api.handler import CompletionHandler
from prefill_server.openai_api.responses import (
    ChatFormatter,
    CompletionFormatter,
    Json,
    ResponseFormatter,
    TokenText,
)
from prefill_server.openai_api.sse import SseStream
from prefill_server.request_table import MAX_ID_CHARACTERS

B = TypeVar("B", bound=schemas.Body)

MODELS = "/v1/models"


class OpenAiRoutes:
    def __init__(self, inference: InferenceService) -> None:
        self._inference, self._inputs = inference, inference.inputs
        self._created = int(time.time())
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
        self._adapter(model_name)
        return _json(
            cards[model_name] if model_name else {"object": "list", "data": [*cards.values()]}
        )

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, schemas.ChatBody)
        message = to_proto.chat_request(body, _request_id(request, body))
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
            request, body=body, formatter=formatter, messages=[message], extras=extras
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, schemas.CompletionBody)
        request_id, batch = _request_id(request, body), len(body.prompt) > 1

        def prepare() -> tuple[list[pb.GenerateRequest], ResponseFormatter]:
            # A batch is tokenized up front, so that a bad prompt fails before any other streams.
            tokenize_now = (
                batch or body.echo or body.return_token_ids or not body.add_special_tokens
            )
            tokenized = (
                [self._prompt(body, index) for index in range(len(body.prompt))]
                if tokenize_now
                else []
            )
            id_prefix = request_id[: MAX_ID_CHARACTERS - 5]
            messages = [
                to_proto.completion_request(
                    body,
                    request_id=f"{id_prefix}-{index}" if batch else request_id,
                    prompt=tokenized[index][1] if tokenize_now else prompt,
                )
                for index, prompt in enumerate(body.prompt)
            ]
            return messages, CompletionFormatter(body, self._inputs.tokenizer, prompts=tokenized)

        messages, formatter = await self._inputs.offload_if_large(
            len(await request.read()), prepare
        )
        return await self._generate(
            request, body=body, formatter=formatter, messages=messages, extras=lambda _: {}
        )

    def _prompt(self, body: schemas.CompletionBody, index: int) -> tuple[str, list[int]]:
        prompt, inputs = body.prompt[index], self._inputs
        try:
            fields = input_fields(prompt)
            tokens = inputs.prompt(
                pb.EmbedInput(**fields), special=body.add_special_tokens
            ).token_ids
            if len(tokens) + (max_tokens := max(0, body.max_tokens or 0)) > inputs.limit.tokens:
                raise inputs.limit.too_long(
                    f"it has {len(tokens)} tokens and max_tokens is {max_tokens}"
                )
        except RequestFailure as failure:
            raise RequestFailure(failure.reason, f"prompt[{index}]: {failure}") from None
        if isinstance(prompt, str):
            return prompt, tokens
        return inputs.tokenizer.decode_without_gil(
            tokens, keep_special=True
        ) if body.echo else "", tokens

    async def _generate(
        self,
        request: web.Request,
        body: schemas.GenerationBody,
        formatter: ResponseFormatter,
        messages: list[pb.GenerateRequest],
        extras: Callable[[Completion], Json],
    ) -> web.StreamResponse:
        adapter = self._adapter(body.model)
        for message in messages:
            message.adapter = adapter
        handler = CompletionHandler(
            generation=self._inference.generation,
            body=body,
            formatter=formatter,
            requests=messages,
            request_id=request[REQUEST_ID],
            model=body.model,
            traceparent=_traceparent(request),
        )
        if body.stream:
            return await handler.stream(SseStream(request))
        return await handler.respond(extras)

    async def _embed(self, request: web.Request) -> web.Response:
        body = await self._read(request, schemas.EmbeddingBody)
        if body.dimensions not in (None, size := self._inference.model_info().hidden_size):
            raise invalid_field(f"dimensions must be {size}, this model's own")
        message = pb.EmbedRequest(
            inputs=map(input_fields, body.input),
            pooling=f"POOLING_{body.pooling.upper()}",
            normalize=body.normalize,
            request_id=request[REQUEST_ID],
            cache_salt=body.cache_salt,
            adapter=self._adapter(body.model),
        )
        result = await embed(message, self._inference.generation, _traceparent(request))

        def serialize() -> web.Response:
            data = []
            for index, embedding in enumerate(result.embeddings):
                values: object = list(embedding.values)
                if body.encoding_format == "base64":
                    values = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
                data.append({"object": "embedding", "index": index, "embedding": values})
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.prompt_tokens)
            return _json({"object": "list", "model": body.model, "data": data, "usage": usage})

        return await self._inputs.offload_if_large(result.ByteSize(), serialize)

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, schemas.TokenizeBody)
        if (body.prompt is None) != bool(body.messages):
            raise invalid_field("exactly one of prompt and messages is required")
        message = pb.TokenizeRequest(
            prompt=body.prompt,
            chat=to_proto.chat(body) if body.messages else None,
            add_special_tokens=body.add_special_tokens,
        )
        tokens = list((await self._inference.tokenize(message)).token_ids)
        names = self._inputs.tokenizer.names(tokens) if body.return_token_strs else None
        limit = self._inputs.limit.tokens
        return _json(
            {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, schemas.DetokenizeBody)
        message = pb.DetokenizeRequest(token_ids=body.tokens, keep_special_tokens=True)
        return _json({"prompt": (await self._inference.detokenize(message)).text})

    async def _read(self, request: web.Request, body_type: type[B]) -> B:
        try:
            if (request.content_length or 0) > MESSAGE_LIMIT_BYTES:
                raise web.HTTPRequestEntityTooLarge(MESSAGE_LIMIT_BYTES, 0)
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"the body is over the limit of {MESSAGE_LIMIT_BYTES:,} bytes"
            raise HttpError(413, "body_too_large", message) from None
        except (web.RequestPayloadError, ConnectionError):
            raise HttpError(
                400, "invalid_body", "the body is cut short or wrongly encoded"
            ) from None
        body = await self._inputs.offload_if_large(len(data), lambda: body_type.parse(data))
        self._adapter(body.model)
        body.model = body.model or self._inference.model_info().model
        return body

    def _adapter(self, name: str) -> str:
        """The adapter that a `model` name selects, or "" for the base model. Others are a 404."""
        model = self._inference.model_info()
        if name in ("", model.model):
            return ""
        if name in model.adapters:
            return name
        known = ", ".join([model.model, *model.adapters])
        quoted = name[: schemas.MAX_QUOTED_CHARACTERS]
        message = f"the model {quoted!r} is not served here. There is: {known}"
        raise HttpError(404, "model_not_found", message, param="model")


def _request_id(request: web.Request, body: schemas.GenerationBody) -> str:
    if body.request_id and "X-Request-Id" not in request.headers:
        request[REQUEST_ID] = body.request_id
    return request[REQUEST_ID]


def _traceparent(request: web.Request) -> str:
    return request.headers.get("traceparent", "")[:MAX_TRACEPARENT]


def _json(content: object) -> web.Response:
    return web.Response(body=to_json(content), content_type="application/json")
