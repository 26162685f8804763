"""Runs the prompts of one chat or completion, and sends their answers, streamed or whole."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from pydantic_core import to_json

from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.fan_out import fan_out
from prefill_server.generation import Generation
from prefill_server.openai_api import schemas
from prefill_server.openai_api.responses import Json, ResponseFormatter
from prefill_server.openai_api.sse import EventStream


@dataclass
class CompletionHandler:
    generation: Generation
    body: schemas.Generating
    formatter: ResponseFormatter
    requests: list[pb.GenerateRequest]
    request_id: str
    model: str
    traceparent: str
    created: int = field(default_factory=lambda: int(time.time()))
    usages: dict[int, pb.Usage] = field(default_factory=dict)

    async def whole(self, extras: Callable[[Completion], Json]) -> web.Response:
        received: list[list[pb.GenerateResponse]] = [[] for _ in self.requests]

        async def keep(prompt: int, message: pb.GenerateResponse) -> None:
            received[prompt].append(message)

        def word() -> bytes:
            answers = [Completion.of(messages) for messages in received]
            choices = [
                self.formatter.whole(prompt, index, choice, answer.prompt_logprobs)
                for prompt, answer in enumerate(answers)
                for index, choice in enumerate(answer.choices)
            ]
            whole = self._envelope(self.formatter.whole_object, choices)
            return to_json(whole | {"usage": _usage(*self.usages.values())} | extras(answers[0]))

        await self._run(keep)
        size = sum(message.ByteSize() for messages in received for message in messages)
        data = await self.generation.admission.inputs.offload_if_large(size, word)
        return web.Response(body=data, content_type="application/json")

    async def streamed(self, events: EventStream) -> web.StreamResponse:
        options, kind = self.body.stream_options, self.formatter.chunk_object
        running = options.include_usage and options.continuous_usage_stats

        async def send(prompt: int, message: pb.GenerateResponse) -> None:
            usage = {"usage": _usage(message.usage) if running else None}
            await events.send(
                self._envelope(kind, [choice]) | (usage if options.include_usage else {})
                for choice in self.formatter.chunks(prompt, message)
            )

        for request in self.requests:
            request.running_usage = running
        async with events.until_done():
            await self._run(send)
            if options.include_usage:
                usage = _usage(*self.usages.values())
                await events.send([self._envelope(kind, []) | {"usage": usage}])
        return events.response

    async def _run(self, take: Callable[[int, pb.GenerateResponse], Awaitable[None]]) -> None:
        async def write(prompt: int, message: pb.GenerateResponse) -> None:
            if message.HasField("route"):
                self.usages[prompt] = message.usage
            await take(prompt, message)

        async def run(prompt: int) -> None:
            request, writer = self.requests[prompt], partial(write, prompt)
            await self.generation.run(
                request, None, self.traceparent, writer, singly=self.body.stream
            )

        room = self.generation.registry.room
        await fan_out(run, len(self.requests), max(1, room // 2))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.formatter.id_prefix + self.request_id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


def _usage(*parts: pb.Usage) -> Json:
    read, written = sum(it.prompt_tokens for it in parts), sum(it.completion_tokens for it in parts)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in parts)},
    }
