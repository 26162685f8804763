"""Chat, completions, embeddings and tokenization: each parses a body, runs it and responds."""

import base64
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from aiohttp import web
from pydantic_core import to_json

from common.errors import invalid_field
from common.server.host import REQUEST_ID
from common.server.http_body import send_json
from kvrelay.completion import Completion
from kvrelay.fields import input_fields
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.grpc_api.embed import embed
from prefill_server.http_api.calls import HttpCalls, request_id_of, traceparent_of
from prefill_server.http_api.sse import SseStream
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


class OpenAiRoutes:
    def __init__(self, calls: HttpCalls) -> None:
        self._calls, self._created = calls, int(time.time())
        self._inference, self._inputs = calls.inference, calls.inference.inputs

    async def models(self, request: web.Request, model_name: str = "") -> web.Response:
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
        content = cards[self._calls.adapter(model_name) or model.model] if model_name else listing
        return web.Response(body=to_json(content), content_type="application/json")

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.ChatBody)
        adapters = self._calls.adapters(body, count=1)
        message = await offload(partial(to_proto.chat_request, body, request_id_of(request, body)))
        body.messages, body.tools = [], []  # `message` has them now, in a tenth of the memory.
        if body.stream and body.prompt_logprobs is not None:
            raise invalid_field("a chat that streams cannot have prompt_logprobs")

        prompt_fields: Json = {}
        if body.return_token_ids and not body.stream:
            generation = self._inference.generation
            async with generation.adapters.using(adapters[0]) as adapter:
                tokenize = partial(generation.request_builder.prompt, message, adapter=adapter)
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

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.CompletionBody)
        batch = await offload(
            partial(
                completion_batch,
                body,
                request_id=request_id_of(request, body),
                adapters=self._calls.adapters(body, count=len(body.prompt)),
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
            traceparent=traceparent_of(request),
        )
        if body.stream:
            return await handler.stream(SseStream(request))
        return await send_json(request, *await handler.respond(extras))

    async def embed(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.EmbeddingBody)
        if body.dimensions not in (None, size := self._inference.model_info().hidden_size):
            raise invalid_field(f"dimensions must be {size}, this model's own")
        adapter, *others = set(self._calls.adapters(body, count=len(body.input)))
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
                truncate_prompt_tokens=body.truncate_prompt_tokens,
            )
        )
        body.input = []  # `message` has it now.
        result = await embed(message, self._inference.generation, traceparent_of(request))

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
        fields = {"model": body.model, "system_fingerprint": result.weights_version, "usage": usage}
        envelope = to_json({"object": "list", **fields, "data": []})
        return await send_json(request, envelope.removesuffix(b"]}"), *data, b"]}")

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.TokenizeBody)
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

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        body, offload = await self._calls.read(request, schemas.DetokenizeBody)
        text = await self._inference.detokenize(body.tokens, keep_special=True)
        return await send_json(request, await offload(partial(to_json, {"prompt": text})))
