"""One answer as a sequence of blocks, the form that Responses and Messages both give it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, Literal, Protocol

from aiohttp import web

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.generation import GenerateHandler
from prefill_server.http_api.calls import traceparent_of
from prefill_server.http_api.sse import SseStream
from prefill_server.http_api.timings import timings_of
from prefill_server.openai_api.schemas import SingleAnswerBody
from prefill_server.output.responses import Sink

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]
NO_CALL = pb.ToolCall()


@dataclass
class Block:
    """Reasoning, text, or a tool call, whose text is its arguments."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvents(Protocol):
    """One API's stream events, encoded."""

    def start(self, first: pb.GenerateResponse) -> bytes: ...

    def open(self, block: Block) -> bytes: ...

    def delta(self, block: Block, text: str) -> bytes: ...

    def close(self, block: Block) -> bytes: ...


class Answer:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.last = pb.GenerateResponse()  # the latest message

    @property
    def is_cut_short(self) -> bool:
        return self.last.finish_reason == pb.FINISH_REASON_LENGTH

    async def generate(
        self,
        message: pb.GenerateRequest,
        *,
        generation: GenerateHandler,
        request: web.Request,
        stream: SseStream | None,
        events: BlockEvents,
    ) -> None:
        """Writes `stream` up to the end of the last block."""

        async def write(response: pb.GenerateResponse) -> None:
            new = self._add(response, events)
            if stream:
                await stream.write(b"".join(encode() for encode in new))

        # Token by token, to get the blocks' order and the count of reasoning tokens.
        message.whole = False
        await generation.run(
            message,
            time_remaining_s=None,
            traceparent=traceparent_of(request),
            sink=Sink(write, one_token_per_message=True),
        )

    def extensions(self, body: SingleAnswerBody) -> Json:
        fields: Json = {"system_fingerprint": self.last.weights_version}
        fields |= {"token_ids": self.token_ids} if body.return_token_ids else {}
        return fields | ({"timings": [timings_of(self.last)]} if body.return_timings else {})

    def _add(self, response: pb.GenerateResponse, events: BlockEvents) -> list[Callable[[], bytes]]:
        """Returns what encodes each new event, which only a stream needs."""
        blocks, new = self.blocks, list[Callable[[], bytes]]()
        if not (self.token_ids or blocks):
            new.append(partial(events.start, response))
        for kind, text, call in _parts(response):
            if not blocks or blocks[-1].kind != kind or call.id:
                new += [partial(events.close, block) for block in blocks[-1:]]
                blocks.append(Block(len(blocks), kind, call_id=call.id, name=call.name))
                new.append(partial(events.open, blocks[-1]))
            if text:
                blocks[-1].pieces.append(text)
                new.append(partial(events.delta, blocks[-1], text))
        self.last = response
        self.token_ids += response.token_ids
        if blocks and blocks[-1].kind == "reasoning":
            self.reasoning_tokens = len(self.token_ids)
        if blocks and response.finish_reason:
            new.append(partial(events.close, blocks[-1]))
        return new


def _parts(response: pb.GenerateResponse) -> Iterator[tuple[Kind, str, pb.ToolCall]]:
    """The rest of a call's arguments comes before any text that follows that call."""
    rest = list(takewhile(lambda call: not call.id, response.tool_calls))
    yield from (("call", it.arguments, it) for it in rest)
    if response.reasoning:
        yield "reasoning", response.reasoning, NO_CALL
    if response.text:
        yield "text", response.text, NO_CALL
    yield from (("call", it.arguments, it) for it in response.tool_calls[len(rest) :])
