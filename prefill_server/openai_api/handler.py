"""Runs the prompts of one chat or completion request, and responds with or without streaming."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from common.errors import invalid_field
from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.fan_out import fan_out
from prefill_server.generation import GenerateHandler
from prefill_server.http_api import sse
from prefill_server.http_api.timings import timings_of
from prefill_server.openai_api import schemas
from prefill_server.openai_api.batch import Batch
from prefill_server.openai_api.responses import Json, ResponseFormatter
from prefill_server.output.responses import Sink, WriteTexts

T = TypeVar("T")

DONE = b"data: [DONE]\n\n"
MAX_RESPONSE_BYTES = 256 << 20  # without streaming
BYTES_PER_LOGPROB = 16  # on the wire; it only decides whether a thread does the work


@dataclass
class CompletionHandler:
    generation: GenerateHandler
    body: schemas.GenerationBody
    formatter: ResponseFormatter
    batch: Batch
    request_id: str
    traceparent: str
    created: int = field(default_factory=lambda: int(time.time()))
    usages: dict[int, pb.Usage] = field(default_factory=dict)
    timings: dict[int, Json] = field(default_factory=dict)
    weights_version: str = ""  # from the first message on

    async def respond(self, extras: Callable[[Completion], Json]) -> list[bytes]:
        """The response's JSON, in pieces. Each prompt's choices are serialized as it finishes."""
        received: list[list[pb.GenerateResponse]] = [[] for _ in range(self.batch.size)]
        choices: list[list[bytes]] = [[] for _ in range(self.batch.size)]
        extra_fields, size = b"{}", 0

        def serialize(prompt_index: int) -> None:
            nonlocal extra_fields, size
            completion, received[prompt_index] = Completion.of(received[prompt_index]), []
            for index, choice in enumerate(completion.choices):
                fields = self.formatter.full_choice(
                    choice,
                    prompt_index=prompt_index,
                    index=index,
                    prompt_logprobs=completion.prompt_logprobs,
                )
                choices[prompt_index].append(data := to_json(fields))
                size += len(data)
                if size > MAX_RESPONSE_BYTES:
                    raise invalid_field(
                        f"the response would be over {MAX_RESPONSE_BYTES:,} bytes: stream it, or "
                        "ask for fewer prompts, choices or logprobs"
                    )
            if prompt_index == 0:
                extra_fields = to_json(extras(completion))

        async def collect(prompt_index: int, message: pb.GenerateResponse) -> None:
            received[prompt_index].append(message)
            if not message.HasField("route"):
                return await asyncio.sleep(0)  # The next message is ready, and may be large.
            cost = self._echo_cost(prompt_index)
            cost += sum(it.ByteSize() for it in received[prompt_index])
            await self._offload_if_large(cost, partial(serialize, prompt_index))

        await self._run(collect)
        envelope = self._timings() | self._envelope(self.formatter.full_object, [])
        return [
            to_json(envelope).removesuffix(b"]}"),
            *separated(choice for of_prompt in choices for choice in of_prompt),
            b'],"usage":' + to_json(_usage(*self.usages.values())),
            b"," if extra_fields != b"{}" else b"",
            extra_fields[1:],
        ]

    async def stream(self, events: sse.SseStream) -> web.StreamResponse:
        options, kind = self.body.stream_options, self.formatter.chunk_object
        running_usage = options.include_usage and options.continuous_usage_stats
        started: set[tuple[int, int]] = set()  # A choice's first chunk may repeat its prompt.

        def encode(prompt_index: int, message: pb.GenerateResponse) -> bytes:
            usage = {"usage": _usage(message.usage) if running_usage else None}
            return sse.encode(
                self._envelope(kind, [choice]) | (usage if options.include_usage else {})
                for choice in self.formatter.chunks(prompt_index, message)
            )

        async def send(prompt_index: int, message: pb.GenerateResponse) -> None:
            cost = 0 if (prompt_index, message.index) in started else self._echo_cost(prompt_index)
            if message.token_ids:
                started.add((prompt_index, message.index))
            await events.write(
                await self._offload_if_large(cost, partial(encode, prompt_index, message))
            )

        def texts_writer(prompt_index: int) -> WriteTexts | None:
            if self.body.return_token_ids:
                return None
            return sse.TextEvents(events, partial(encode, prompt_index)).write

        self.batch.shared.running_usage = running_usage
        async with events.ending_errors_with(lambda error: sse.encode([error.body()]) + DONE):
            await self._run(send, texts_writer)
            last = {"usage": _usage(*self.usages.values())} if options.include_usage else {}
            if last := last | self._timings():
                await events.write(sse.encode([self._envelope(kind, []) | last]))
            await events.write(DONE)
        return events.response

    async def _run(
        self,
        on_message: Callable[[int, pb.GenerateResponse], Awaitable[None]],
        texts_writer: Callable[[int], WriteTexts | None] = lambda prompt_index: None,
    ) -> None:
        async def write(prompt_index: int, message: pb.GenerateResponse) -> None:
            self.weights_version = self.weights_version or message.weights_version
            if message.HasField("route"):
                self.usages[prompt_index] = usage = pb.Usage()
                usage.CopyFrom(message.usage)  # A reference would keep the whole message alive.
                if self.body.return_timings:
                    self.timings[prompt_index] = timings_of(message)
            await on_message(prompt_index, message)

        async def run(prompt_index: int) -> None:
            await self.generation.run(
                self.batch.request(prompt_index),
                time_remaining_s=None,
                traceparent=self.traceparent,
                sink=Sink(
                    partial(write, prompt_index),
                    one_token_per_message=self.body.stream,
                    write_texts=texts_writer(prompt_index),
                ),
                adapter=adapters[self.batch.adapters[prompt_index]],
                weights=weights,
            )

        at_once = min(self.generation.request_table.ids.room // 2, self.batch.max_concurrency)
        # Held once for all prompts, so that no update or replacement comes between two of them.
        async with self.generation.gate.hold() as weights, contextlib.AsyncExitStack() as held:
            adapters = {
                name: await held.enter_async_context(self.generation.adapters.using(name))
                for name in set(self.batch.adapters)
            }
            await fan_out(run, count=self.batch.size, max_concurrency=max(1, at_once))

    def _timings(self) -> Json:
        return {"timings": [it for _, it in sorted(self.timings.items())]} if self.timings else {}

    def _echo_cost(self, prompt_index: int) -> int:
        """The cost of what a choice repeats of its prompt: its text, ids or logprobs."""
        tokens = len(self.batch.token_ids[prompt_index]) if self.batch.token_ids else 0
        top = self.batch.shared.sampling.prompt_logprobs.top
        return tokens * (1 + top) * BYTES_PER_LOGPROB * self.body.n

    async def _offload_if_large(self, size_bytes: int, work: Callable[[], T]) -> T:
        return await self.generation.request_builder.inputs.offload_if_large(size_bytes, work)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.formatter.id_prefix + self.request_id,
            "object": kind,
            "created": self.created,
            "model": self.body.model,
            "system_fingerprint": self.weights_version,
            "choices": choices,
        }


def separated(items: Iterable[bytes]) -> Iterator[bytes]:
    """The items of a JSON array, with commas between them."""
    for index, item in enumerate(items):
        yield from (b",", item) if index else (item,)


def _usage(*parts: pb.Usage) -> Json:
    prompt_tokens = sum(it.prompt_tokens for it in parts)
    completion_tokens = sum(it.completion_tokens for it in parts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in parts)},
    }
