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
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.messages import TemplateMessage, images_in, template_messages
from prefill_server.chat.template import ChatTemplate
from prefill_server.input import validation
from prefill_server.input.images import ImageProcessor, PromptImage
from serving.adapters import LoadedAdapter
from serving.tokenizer import Tokenizer

T = TypeVar("T")

# The tokenizer takes over 100 bytes of memory for each byte of text. So text that is too long for
# the context is refused by its size, or else by counting its tokens a slice at a time.
MAX_BYTES_PER_TOKEN = 8
MAX_BYTES_PER_TOKEN_PAST_CONTEXT = 3  # for `Tokenize`, which takes more tokens than the context
TEXT_ALLOWANCE_BYTES = 1 << 20
UNRENDERED_ALLOWANCE_BYTES = 3 << 20  # for what a template leaves out, such as earlier reasoning
MAX_UNCOUNTED_BYTES = 256 << 10
SLICE_CHARACTERS = 32 << 10
MAX_EXTRA_TOKENS_PER_SLICE = 64  # that cutting a word in two can add

MAX_INLINE_BYTES = 2048  # a longer request is tokenized off the event loop
MIN_HEAVY_BYTES = 256 << 10
CONTEXT_PER_ANSWER = 8  # Without `max_tokens`, truncation leaves an eighth of the context free.


@dataclass(frozen=True, order=True)
class TokenLimit:
    tokens: int
    name: str

    def too_long(self, size: str) -> RequestFailure:
        message = f"{size}, but {self.name} holds {self.tokens} tokens"
        return RequestFailure(errors.ERROR_REASON_TOO_LONG, message)


MAX_TOKENIZED = TokenLimit(1 << 19, "the tokenizer's buffer")  # unless the context is longer


@dataclass(frozen=True)
class Truncation:
    tokens: int
    keep_start: bool = False

    def apply(self, ids: list[int], added: tuple[int, int] = (0, 0)) -> list[int]:
        """`added` counts the special tokens at each end, such as BOS, which stay if they fit."""
        before, after = added if sum(added) < self.tokens else (0, 0)
        head = self.tokens - after if self.keep_start else before
        return ids[:head] + ids[max(head, len(ids) - (self.tokens - head)) :]


@dataclass(frozen=True)
class SessionHistory:
    """A session's earlier turns: token ids or chat messages, never both."""

    tokens: Sequence[int] = ()
    turns: Sequence[TemplateMessage] = ()
    text_bytes: int = 0  # in `turns`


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
    # A dedicated pool, so that running streams' work never queues behind prompts.
    _threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(thread_name_prefix="tokenize")
    )
    # The largest inputs take turns, which bounds their memory and their share of the GIL.
    _heavy_thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "tokenize-heavy")
    )

    async def offload_if_large(self, size_bytes: float, work: Callable[[], T]) -> T:
        """An infinite size stands for work that is slow whatever its size."""
        if size_bytes <= MAX_INLINE_BYTES:
            return work()
        threads = self._heavy_thread if MIN_HEAVY_BYTES <= size_bytes < math.inf else self._threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def prompt(
        self,
        message: Any,
        history: SessionHistory | None = None,
        adapter: LoadedAdapter | None = None,
        special: bool = True,
        truncation: Truncation | None = None,
    ) -> Prompt:
        """Builds the prompt of any protobuf message that has an `input` oneof."""
        name, history = message.WhichOneof("input"), history or SessionHistory()
        if name is None:
            raise invalid_field("one of prompt, token_ids and chat is required")
        if history.tokens if name == "chat" else history.turns:
            raise invalid_field("all of a session's turns must be chat, or none")
        limit = max(self.limit, MAX_TOKENIZED) if truncation else self.limit
        if name == "token_ids":
            if (count := len(message.token_ids.ids)) > limit.tokens:
                raise limit.too_long(f"the prompt has {count} tokens")
            new = Prompt(list(message.token_ids.ids))
        else:
            new = self.encode(
                message,
                history=history,
                add_special_tokens=special and not history.tokens,
                limit=limit,
            )
        if truncation and len(new.token_ids) > truncation.tokens:
            if new.prompt_images:
                raise invalid_field("truncate_prompt_tokens cannot cut a prompt that has images")
            added = self.tokenizer.count_added() if special and name == "prompt" else (0, 0)
            new = Prompt(truncation.apply(new.token_ids, added))
        if not (tokens := [*history.tokens, *new.token_ids]) or (
            name == "prompt" and not message.prompt
        ):
            raise invalid_field(f"{name} is empty")
        if name == "token_ids":
            self.check_ids(name, new.token_ids)
        elif (highest := max(new.token_ids, default=0)) >= self.vocab_size:
            raise invalid_field(
                f"{name} has {self.tokenizer.names([highest])[0]!r}, which the tokenizer knows as "
                f"token {highest}, but the model has no embedding for it"
            )
        return Prompt(tokens, prompt_images=new.prompt_images, adapter=adapter)

    def room_for(self, sampling: pb.Sampling) -> int:
        """The tokens that a truncated prompt leaves for its answer."""
        if sampling.HasField("max_tokens"):
            return max(0, sampling.max_tokens)
        return max(1, sampling.min_tokens, self.limit.tokens // CONTEXT_PER_ANSWER)

    def truncation(
        self,
        asked: int,
        *,
        room: int,
        adapter: LoadedAdapter | None = None,
        keep_start: bool = False,
    ) -> Truncation | None:
        """Reads `truncate_prompt_tokens`. -1 leaves `room` tokens free."""
        validation.enforce([validation.truncation_rule(asked)])
        if asked == -1:
            asked = max(1, self.limit.tokens - room - Prompt([], adapter=adapter).virtual_tokens)
        return Truncation(asked, keep_start) if asked else None

    def encode(
        self,
        message: Any,
        *,
        history: SessionHistory,
        add_special_tokens: bool,
        limit: TokenLimit,
    ) -> Prompt:
        """Refuses a long text that is over `limit`. The caller checks the exact count."""
        name, text, images = message.WhichOneof("input"), message.prompt, []
        max_bytes = TEXT_ALLOWANCE_BYTES + max(
            MAX_BYTES_PER_TOKEN * self.limit.tokens, MAX_BYTES_PER_TOKEN_PAST_CONTEXT * limit.tokens
        )
        if name == "chat":
            validation.check_chat(message.chat, earlier_messages=len(history.turns))
            size = history.text_bytes + text_bytes(message.chat)
            if size > max_bytes + UNRENDERED_ALLOWANCE_BYTES:
                raise limit.too_long(f"chat has {size} bytes")
            turns = [*history.turns, *template_messages(message.chat)]
            self.images.check_count(len(images := images_in(turns)))
            text = self.chat_template.render(message.chat, turns)
        if len(text) > max_bytes:
            raise limit.too_long(f"{name} has {len(text)} characters")
        if (size := len(text.encode())) > max_bytes:
            raise limit.too_long(f"{name} has {size} bytes")
        if size > MAX_UNCOUNTED_BYTES and self._has_more_tokens(text, than=limit.tokens):
            raise limit.too_long(f"{name} has {size} bytes and over {limit.tokens} tokens")
        tokens = self.tokenizer.encode(text, add_special_tokens and name != "chat")
        return Prompt(*self.images.expand(tokens, images)) if images else Prompt(tokens)

    def _has_more_tokens(self, text: str, than: int) -> bool:
        at_least = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            tokens = self.tokenizer.encode(
                text[start : start + SLICE_CHARACTERS], add_special_tokens=False
            )
            if (at_least := at_least + len(tokens) - MAX_EXTRA_TOKENS_PER_SLICE) > than:
                return True
        return False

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
    """The cost of preprocessing the messages, in bytes of text.

    Even a tiny image is slow, and so can be a tiny schema or variable that the template walks.
    """
    if (size := sum(message.ByteSize() for message in messages)) > MAX_INLINE_BYTES:
        return float(size)
    turns = (turn for message in messages for turn in message.chat.messages)
    has_image = any(part.HasField("image") for turn in turns for part in turn.parts)
    has_json = any(it.chat.tools or it.chat.template_kwargs not in ("", "{}") for it in messages)
    return math.inf if has_image or has_json else size


def text_bytes(chat: pb.Chat) -> int:
    return chat.ByteSize() - sum(len(part.image) for turn in chat.messages for part in turn.parts)
