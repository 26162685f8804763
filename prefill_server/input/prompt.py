"""Turns a request's text, chat or token ids into a validated prompt."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from common.errors import RequestFailure, invalid_field
from engine.messages import CacheKeyExtras, InputEmbeddings
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.chat.messages import TemplateMessage, images_in, template_messages
from prefill_server.chat.template import ChatTemplate
from prefill_server.input.images import ImageProcessor, PromptImage
from serving.adapters import LoadedAdapter
from serving.tokenizer import Tokenizer

T = TypeVar("T")

MAX_BYTES_PER_TOKEN = 128  # longer text cannot fit, so it is refused without being tokenized
MAX_INLINE_BYTES = 2048  # a longer request is tokenized off the event loop


@dataclass(frozen=True, order=True)
class TokenLimit:
    tokens: int
    name: str

    def too_long(self, size: str) -> RequestFailure:
        message = f"{size}, but {self.name} holds {self.tokens} tokens"
        return RequestFailure(errors.ERROR_REASON_TOO_LONG, message)


@dataclass(frozen=True)
class SessionHistory:
    """A session's earlier turns: token ids or chat messages, never both."""

    tokens: Sequence[int] = ()
    turns: Sequence[TemplateMessage] = ()


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # the tokens that the client sees, without an adapter's virtual tokens
    prompt_images: Sequence[PromptImage] = ()
    adapter: LoadedAdapter | None = None

    @property
    def virtual_tokens(self) -> int:
        return len(self.adapter.virtual_tokens) if self.adapter else 0

    def engine_token_ids(self) -> list[int]:
        """The engine's prompt. Virtual tokens repeat the first id, so penalties see no extra id."""
        return self.token_ids[:1] * self.virtual_tokens + self.token_ids

    def cache_extras(self, salt: str) -> CacheKeyExtras:
        images = [(self.virtual_tokens + it.positions[0], it.digest) for it in self.prompt_images]
        return CacheKeyExtras(salt, self.adapter.digest if self.adapter else "", images)


@dataclass(frozen=True)
class PromptProcessor:
    tokenizer: Tokenizer
    vocab_size: int
    limit: TokenLimit
    chat_template: ChatTemplate
    images: ImageProcessor
    # A dedicated pool, so that running streams' work never queues behind huge prompts.
    _threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(thread_name_prefix="tokenize")
    )

    async def offload_if_large(self, size_bytes: float, work: Callable[[], T]) -> T:
        if size_bytes <= MAX_INLINE_BYTES:
            return work()
        return await asyncio.wrap_future(self._threads.submit(work))

    def prompt(
        self,
        message: Any,
        history: SessionHistory | None = None,
        adapter: LoadedAdapter | None = None,
        special: bool = True,
    ) -> Prompt:
        """Builds the prompt of any protobuf message that has an `input` oneof."""
        name, history = message.WhichOneof("input"), history or SessionHistory()
        if name is None:
            raise invalid_field("one of prompt, token_ids and chat is required")
        if history.tokens if name == "chat" else history.turns:
            raise invalid_field("all of a session's turns must be chat, or none")
        if name == "token_ids":
            if (count := len(message.token_ids.ids)) > self.limit.tokens:
                raise self.limit.too_long(f"the prompt has {count} tokens")
            new = Prompt(list(message.token_ids.ids))
        else:
            new = self.encode(
                message, earlier=history.turns, add_special_tokens=special and not history.tokens
            )
        if not (tokens := [*history.tokens, *new.token_ids]) or (
            name == "prompt" and not message.prompt
        ):
            raise invalid_field(f"{name} is empty")
        self.check_ids(name, new.token_ids)
        return Prompt(tokens, prompt_images=new.prompt_images, adapter=adapter)

    def encode(
        self, message: Any, earlier: Sequence[TemplateMessage], add_special_tokens: bool
    ) -> Prompt:
        name, text, images = message.WhichOneof("input"), message.prompt, []
        if name == "chat":
            turns = [*earlier, *template_messages(message.chat)]
            self.images.check_count(len(images := images_in(turns)))
            text = self.chat_template.render(message.chat, turns)
        if (size := len(text.encode())) > MAX_BYTES_PER_TOKEN * self.limit.tokens + (1 << 19):
            raise self.limit.too_long(f"{name} has {size} bytes")
        tokens = self.tokenizer.encode(text, add_special_tokens and name != "chat")
        return Prompt(*self.images.expand(tokens, images)) if images else Prompt(tokens)

    async def embeddings(self, prompt: Prompt) -> list[InputEmbeddings]:
        """The input embeddings that replace token lookups: images and virtual tokens."""
        embeddings = await self.images.embed(prompt.prompt_images, prompt.virtual_tokens)
        if prompt.adapter and prompt.virtual_tokens:
            embeddings.append(InputEmbeddings(0, prompt.adapter.virtual_tokens))
        return embeddings

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise invalid_field(
                    f"{name} has the token {extreme}; ids run from 0 to {self.vocab_size - 1}"
                )


def preprocessing_cost(*messages: Any) -> float:
    """The cost of preprocessing the messages, in bytes of text. Even a tiny image is slow."""
    turns = (turn for message in messages for turn in message.chat.messages)
    has_image = any(part.HasField("image") for turn in turns for part in turn.parts)
    return math.inf if has_image else sum(message.ByteSize() for message in messages)
