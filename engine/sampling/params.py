"""Sampling parameters and logprobs, as plain data."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Temperatures beyond these bounds would overflow float32, and would sample no differently.
GREEDY_BELOW = 1e-5
FLAT_ABOVE = 1e30
GRAMMAR_START = -1  # a grammar's state before any output
# What the sampler reads of a request at every step. `min_p_gap` is from the highest logit to the
# lowest that min_p keeps.
PACKED = np.dtype(
    [
        *((name, "f8") for name in ("temperature", "top_k", "top_p", "min_p_gap", "min_tokens")),
        *((f"{kind}_penalty", "f8") for kind in ("repetition", "presence", "frequency")),
        *((f"has_{name}", "?") for name in ("penalties", "bias", "min_p", "processors")),
        *((name, "?") for name in ("has_allowed", "has_bad_words", "needs_logprobs")),
    ],
    align=True,
)


@dataclass(frozen=True, slots=True)
class LogprobsParams:
    """What to report for each position, besides the logprob of its token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    logits: bool = False

    def size_bytes(self, vocabulary: int) -> int:
        """Roughly what one position takes in memory. In a message it takes less."""
        return 64 * (1 + self.top + len(self.token_ids)) + 4 * vocabulary * self.logits


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The raw logprobs at one position: before penalties and temperature."""

    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()
    named: Sequence[tuple[int, float]] = ()  # for `LogprobsParams.token_ids`
    logits: bytes = b""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    processors: tuple[tuple[str, str], ...] = ()  # (name, argument)
    grammar: str = ""  # in llguidance's own format
    logprobs_params: LogprobsParams | None = None
    beam_width: int = 0
    allowed_token_ids: tuple[int, ...] = ()  # Empty allows all.
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences

    @property
    def safe_temperature(self) -> float:
        """The temperature, clamped to what float32 can take. 0 means greedy."""
        return 0.0 if self.temperature < GREEDY_BELOW else min(self.temperature, FLAT_ABOVE)

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The ids and the values of `logit_bias`, converted once for all choices and steps."""
        ids, values = zip(*self.logit_bias, strict=True)
        return np.array(ids, np.int64), np.array(values, np.float32)

    @cached_property
    def stop_array(self) -> NDArray[np.int64]:
        return np.fromiter(self.stop_token_ids, np.int64)

    @cached_property
    def allowed_array(self) -> NDArray[np.int64]:
        return np.array(self.allowed_token_ids, np.int64)

    @cached_property
    def banned_after(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last tokens of `bad_words`, by how many tokens come before them, and by those."""
        banned: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *start, last in self.bad_words:
            banned.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        return banned

    @cached_property
    def packed(self) -> bytes:
        """One item of `PACKED`."""
        temperature = self.safe_temperature
        penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty)
        fields = {
            "temperature": temperature,
            "min_p_gap": temperature * math.log(self.min_p or 1),
            "has_penalties": penalties != (1, 0, 0),
            "has_bias": bool(self.logit_bias),
            "has_allowed": bool(self.allowed_token_ids),
            "has_bad_words": bool(self.bad_words),
            "has_min_p": bool(self.min_p and temperature),
            "has_processors": bool(self.processors),
            "needs_logprobs": bool(self.logprobs_params or self.beam_width),
        }
        values = vars(self) | fields
        return np.array(tuple(values[name] for name in PACKED.names or ()), PACKED).tobytes()

    @cached_property
    def plain(self) -> bool:
        """Whether the sampling kernel is enough: no penalties, grammar, logprobs or beams."""
        return self == SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop_token_ids=self.stop_token_ids,
        )


class SamplingError(Exception):
    """One request cannot go on. The rest of its batch can."""


@dataclass(slots=True)
class GrammarMatcher:
    """How far one sequence has advanced through its grammar. `GrammarMasks.update` sets it."""

    state: int = GRAMMAR_START  # names a state in the grammar's process, until the next update
    length: int = 0  # how many tokens the sequence had then, its prompt included
    mask: bytes = b""  # a bit for each token that may follow them
    # For speculation: the next tokens, for as long as only one is allowed, and the mask after each.
    forced: Sequence[tuple[int, bytes]] = ()

    def fork(self) -> "GrammarMatcher":
        return replace(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskRequest:
    """Asks for the mask after `tokens[prompt_length:length]`."""

    matcher: GrammarMatcher
    tokens: list[int]
    prompt_length: int
    length: int
    max_forced: int = 0


class GrammarMasks(Protocol):
    """Computes one job's token masks, beside the step loop."""

    def update(self, requests: Sequence[MaskRequest]) -> Future[None]:
        """Takes a request for each of the job's sequences. The future may hold `SamplingError`."""

    def close(self) -> None: ...


Grammar = Callable[[], GrammarMasks]  # A compiled grammar, which each job calls once.
