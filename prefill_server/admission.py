"""Checks a `GenerateRequest`, fills in its defaults, and makes the request's state of it."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from common.errors import RequestFailure, invalid_field
from engine.messages import Sampling
from engine.text_stream import Detokenizer, StopStrings
from engine.tokenizer import ChatError, Tokenizer
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from load_balancer.node import Node
from prefill_server.request import Choice, Request, Timeline

MOST_ID_CHARACTERS = 256
MOST_SALT_CHARACTERS = 1024
MOST_STOP_STRINGS = 64
MOST_STOP_CHARACTERS = 1024
MOST_STOP_TOKENS = 1024
MOST_BYTES_A_TOKEN = 128  # longer text cannot fit, so it is refused without being tokenized
INLINE_BYTES = 2048  # a longer request is tokenized off the event loop


@dataclass(frozen=True, order=True)
class Limit:
    tokens: int
    name: str


@dataclass(frozen=True)
class Admission:
    tokenizer: Tokenizer
    vocab_size: int
    eos_token_ids: frozenset[int]
    local_limit: Limit
    nodes: Sequence[Node]
    fallback: bool
    threads: Executor  # its own, so that no stream's work queues behind huge prompts

    async def admit(self, message: pb.GenerateRequest, request_id: str, line: Timeline) -> Request:
        _check_fields(message)
        self._check_ids("sampling.stop_token_ids", message.sampling.stop_token_ids)
        if message.ByteSize() <= INLINE_BYTES and not message.resume:
            return self._request(message, request_id, line)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.threads, self._request, message, request_id, line)

    def _request(self, message: pb.GenerateRequest, request_id: str, line: Timeline) -> Request:
        given, prompt = message.sampling, self._prompt(message)
        nodes = () if message.local_only or given.max_tokens == 1 else self.nodes
        stop_token_ids = frozenset(given.stop_token_ids)
        sampling = Sampling(
            max_tokens=self._max_tokens(len(prompt), given.max_tokens, nodes),
            temperature=given.temperature if given.HasField("temperature") else 1.0,
            top_p=given.top_p if given.HasField("top_p") else 1.0,
            top_k=max(0, given.top_k),
            seed=given.seed if given.HasField("seed") else secrets.randbits(63),
            stop_token_ids=stop_token_ids
            | (frozenset() if given.ignore_eos else self.eos_token_ids),
        )
        detokenizer = Detokenizer(self.tokenizer.decode, prompt)
        choice = Choice(0, sampling, detokenizer, StopStrings(tuple(given.stop)))
        if message.resume:
            self._replay(message.resume[0].token_ids, choice)
        return Request(
            id=request_id,
            prompt=prompt,
            salt=message.cache_salt,
            sampling=sampling,
            choice=choice,
            local_only=message.local_only,
            timeline=line,
            routing_key=message.routing_key,
        )

    def _replay(self, received: Sequence[int], choice: Choice) -> None:
        """The text that has been sent depends only on the tokens, so the rest joins on to it."""
        self._check_ids("resume", received)
        for count, token in enumerate(received):
            if choice.finish_reason:
                raise invalid_field(
                    f"resume has {len(received)} tokens, but the answer ends after {count} "
                    f"({choice.finish_reason})"
                )
            choice.add(token)
        choice.take_new()

    def _prompt(self, message: pb.GenerateRequest) -> list[int]:
        field, limit = message.WhichOneof("input"), self.local_limit
        if field is None:
            raise invalid_field("one of prompt, token_ids and chat is required")
        if (size := message.ByteSize()) > MOST_BYTES_A_TOKEN * limit.tokens + (1 << 19):
            raise _too_long(f"{field} has {size} bytes", limit)
        if field == "token_ids":
            if (count := len(message.token_ids.ids)) > limit.tokens:
                raise _too_long(f"the prompt has {count} tokens", limit)
            prompt = list(message.token_ids.ids)
        elif field == "prompt":
            prompt = self.tokenizer.encode(message.prompt) if message.prompt else []
        else:
            prompt = self._chat(message.chat)
        if not prompt:
            raise invalid_field(f"{field} is empty")
        self._check_ids(field, prompt)
        return prompt

    def _chat(self, chat: pb.Chat) -> list[int]:
        if not chat.messages or not all(turn.role for turn in chat.messages):
            raise invalid_field("chat.messages needs at least one message, each with a role")
        try:
            turns = [{"role": turn.role, "content": turn.content} for turn in chat.messages]
            return self.tokenizer.encode_chat(turns)
        except ChatError as error:
            raise invalid_field(f"chat: {error}") from None

    def _max_tokens(self, prompt_tokens: int, asked: int, nodes: Sequence[Node]) -> int:
        limit, largest = self.local_limit, max((n.max_request_tokens for n in nodes), default=0)
        if 0 < largest < limit.tokens and not self.fallback:
            limit = Limit(largest, "the largest decode node")
        if prompt_tokens + max(1, asked) > limit.tokens:
            wanted = f"sampling.max_tokens is {asked}" if asked else "an answer needs 1 more"
            raise _too_long(f"the prompt has {prompt_tokens} tokens and {wanted}", limit)
        if asked:
            return asked
        # A refusal is for what can never fit, but the default must fit a node that is up now.
        usable = max((n.max_request_tokens for n in nodes if not n.why_unusable), default=0)
        most = min(limit.tokens, usable) if usable > prompt_tokens else limit.tokens
        return most - prompt_tokens

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise invalid_field(
                    f"{field} has the token {extreme}; ids run from 0 to {self.vocab_size - 1}"
                )


def _check_fields(message: pb.GenerateRequest) -> None:
    given, has = message.sampling, message.sampling.HasField
    stops = [len(stop) for stop in given.stop]
    for field, bad, allowed in (
        ("request_id", len(message.request_id) > MOST_ID_CHARACTERS,
         f"at most {MOST_ID_CHARACTERS} characters"),
        ("routing_key", len(message.routing_key) > MOST_ID_CHARACTERS,
         f"at most {MOST_ID_CHARACTERS} characters"),
        ("cache_salt", len(message.cache_salt) > MOST_SALT_CHARACTERS,
         f"at most {MOST_SALT_CHARACTERS} characters"),
        ("resume", len(message.resume) > 1 or any(choice.index for choice in message.resume),
         "at most one entry for each choice, numbered from 0"),
        ("sampling.max_tokens", has("max_tokens") and given.max_tokens < 1, "1 or more"),
        ("sampling.temperature", not 0 <= given.temperature < math.inf, "finite, and 0 or more"),
        ("sampling.top_p", has("top_p") and not 0 < given.top_p <= 1, "above 0 and at most 1"),
        ("sampling.top_k", given.top_k < -1, "1 or more, or 0 or -1 for no limit"),
        ("sampling.n", has("n") and given.n < 1, "1 or more"),
        ("sampling.stop", len(stops) > MOST_STOP_STRINGS, f"at most {MOST_STOP_STRINGS} strings"),
        ("sampling.stop", not all(0 < length <= MOST_STOP_CHARACTERS for length in stops),
         f"strings of 1 to {MOST_STOP_CHARACTERS} characters"),
        ("sampling.stop_token_ids", len(given.stop_token_ids) > MOST_STOP_TOKENS,
         f"at most {MOST_STOP_TOKENS} ids"),
    ):  # fmt: skip
        if bad:
            raise invalid_field(f"{field} must be {allowed}")
    for field, used in (
        ("sampling.n above 1", given.n > 1),
        ("sampling.logprobs", has("logprobs")),
        ("sampling.json_schema", has("json_schema")),
    ):
        if used:
            raise RequestFailure(
                errors.ERROR_REASON_UNSUPPORTED_FIELD, f"{field} is not supported in this release"
            )
    if message.adapter:
        raise RequestFailure(
            errors.ERROR_REASON_UNKNOWN_ADAPTER,
            f"adapter {message.adapter[:100]!r} is not loaded: this release supports no adapters",
        )


def _too_long(size: str, limit: Limit) -> RequestFailure:
    message = f"{size}, but {limit.name} holds {limit.tokens} tokens"
    return RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
