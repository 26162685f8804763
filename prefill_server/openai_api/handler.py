"""Runs the prompts of one chat or completion request, and responds with or without streaming."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from pydantic_core import to_json

from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.fan_out import fan_out
from prefill_server.generation import GenerateHandler
from prefill_server.openai_api import schemas
from prefill_server.openai_api.responses import Json, ResponseFormatter
from prefill_server.openai_api.sse import SseStream


@dataclass
class CompletionHandler:
    generation: GenerateHandler
    body: schemas.GenerationBody
    formatter: ResponseFormatter
    requests: list[pb.GenerateRequest]
    request_id: str
    model: str
    traceparent: str
    created: int = field(default_factory=lambda: int(time.time()))
    usages: dict[int, pb.Usage] = field(default_factory=dict)

    async def respond(self, extras: Callable[[Completion], Json]) -> web.Response:
        received: list[list[pb.GenerateResponse]] = [[] for _ in self.requests]

        async def collect(prompt_index: int, message: pb.GenerateResponse) -> None:
            received[prompt_index].append(message)

        def serialize() -> bytes:
            completions = [Completion.of(messages) for messages in received]
            choices = [
                self.formatter.full_choice(
                    choice,
                    prompt_index=prompt_index,
                    index=index,
                    prompt_logprobs=completion.prompt_logprobs,
                )
                for prompt_index, completion in enumerate(completions)
                for index, choice in enumerate(completion.choices)
            ]
            envelope = self._envelope(self.formatter.full_object, choices)
            return to_json(
                envelope | {"usage": _usage(*self.usages.values())} | extras(completions[0])
            )

        await self._run(collect)
        size = sum(message.ByteSize() for messages in received for message in messages)
        data = await self.generation.request_builder.inputs.offload_if_large(size, serialize)
        return web.Response(body=data, content_type="application/json")

    async def stream(self, events: SseStream) -> web.StreamResponse:
        options, kind = self.body.stream_options, self.formatter.chunk_object
        running_usage = options.include_usage and options.continuous_usage_stats

        async def send(prompt_index: int, message: pb.GenerateResponse) -> None:
            usage = {"usage": _usage(message.usage) if running_usage else None}
            await events.send(
                self._envelope(kind, [choice]) | (usage if options.include_usage else {})
                for choice in self.formatter.chunks(prompt_index, message)
            )

        for request in self.requests:
            request.running_usage = running_usage
        async with events.until_done():
            await self._run(send)
            if options.include_usage:
                usage = _usage(*self.usages.values())
                await events.send([self._envelope(kind, []) | {"usage": usage}])
        return events.response

    async def _run(self, on_message: Callable[[int, pb.GenerateResponse], Awaitable[None]]) -> None:
        async def write(prompt_index: int, message: pb.GenerateResponse) -> None:
            if message.HasField("route"):
                self.usages[prompt_index] = message.usage
            await on_message(prompt_index, message)

        async def run(prompt_index: int) -> None:
            request, writer = self.requests[prompt_index], partial(write, prompt_index)
            await self.generation.run(
                request,
                time_remaining_s=None,
                traceparent=self.traceparent,
                write=writer,
                one_token_per_message=self.body.stream,
                adapter=adapter,
            )

        room = self.generation.request_table.room
        # Held once for all prompts, so that a replacement cannot come between two of them.
        with self.generation.adapters.using(self.requests[0].adapter) as adapter:
            await fan_out(run, count=len(self.requests), max_concurrency=max(1, room // 2))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.formatter.id_prefix + self.request_id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


def _usage(*parts: pb.Usage) -> Json:
    prompt_tokens = sum(it.prompt_tokens for it in parts)
    completion_tokens = sum(it.completion_tokens for it in parts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in parts)},
    }
