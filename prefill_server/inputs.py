"""Turns a request's text, conversation or ids into checked tokens."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from common.errors import RequestFailure, invalid_field
from engine.tokenizer import Tokenizer
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.chat.formats import ToolFormat
from prefill_server.chat.turns import Turn, render

T = TypeVar("T")

MOST_BYTES_A_TOKEN = 128  # longer text cannot fit, so it is refused without being tokenized
INLINE_BYTES = 2048  # a longer request is tokenized off the event loop


@dataclass(frozen=True, order=True)
class Limit:
    tokens: int
    name: str

    def refusal(self, size: str) -> RequestFailure:
        message = f"{size}, but {self.name} holds {self.tokens} tokens"
        return RequestFailure(errors.ERROR_REASON_TOO_LONG, message)


@dataclass(frozen=True)
class History:
    """What a session has had: tokens or a conversation, never both."""

    tokens: Sequence[int] = ()
    turns: Sequence[Turn] = ()


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    vocab_size: int
    limit: Limit
    tool_format: ToolFormat
    # Its own, so that no stream's work queues behind huge prompts.
    _threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(thread_name_prefix="tokenize")
    )

    async def without_stalling(self, size_bytes: float, work: Callable[[], T]) -> T:
        if size_bytes <= INLINE_BYTES:
            return work()
        return await asyncio.wrap_future(self._threads.submit(work))

    def prompt(
        self, message: Any, history: History | None = None, special: bool = True
    ) -> list[int]:
        """Of any message with an `input`."""
        name, history = message.WhichOneof("input"), history or History()
        if name is None:
            raise invalid_field("one of prompt, token_ids and chat is required")
        if history.tokens if name == "chat" else history.turns:
            raise invalid_field("all of a session's turns must be chat, or none")
        if name == "token_ids":
            if (count := len(message.token_ids.ids)) > self.limit.tokens:
                raise self.limit.refusal(f"the prompt has {count} tokens")
            new = list(message.token_ids.ids)
        else:
            new = self.encode(
                message, history.turns, add_special_tokens=special and not history.tokens
            )
        if not (prompt := [*history.tokens, *new]) or (name == "prompt" and not message.prompt):
            raise invalid_field(f"{name} is empty")
        self.check_ids(name, new)
        return prompt

    def encode(self, message: Any, earlier: Sequence[Turn], add_special_tokens: bool) -> list[int]:
        name = message.WhichOneof("input")
        size = message.chat.ByteSize() if name == "chat" else len(message.prompt.encode())
        if size > MOST_BYTES_A_TOKEN * self.limit.tokens + (1 << 19):
            raise self.limit.refusal(f"{name} has {size} bytes")
        if name != "chat":
            return self.tokenizer.encode(message.prompt, add_special_tokens)
        text = render(message.chat, earlier, self.tokenizer, self.tool_format)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise invalid_field(
                    f"{name} has the token {extreme}; ids run from 0 to {self.vocab_size - 1}"
                )
