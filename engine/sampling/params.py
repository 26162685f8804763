"""How a request's tokens are chosen, and what is reported with them. Plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32, and means the same
FLAT_ABOVE = 1e30  # and likewise a higher one


@dataclass(frozen=True, slots=True)
class LogprobsParams:
    """What to report of a position, besides the log probability of its token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    logits: bool = False

    def size_bytes(self, vocabulary: int) -> int:
        """Roughly what one position takes in memory. In a message it takes less."""
        return 64 * (1 + self.top + len(self.token_ids)) + 4 * vocabulary * self.logits


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log probabilities at one position."""

    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()
    named: Sequence[tuple[int, float]] = ()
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

    @property
    def safe_temperature(self) -> float:
        """0 for greedy."""
        return 0.0 if self.temperature < GREEDY_BELOW else min(self.temperature, FLAT_ABOVE)

    @cached_property
    def plain(self) -> bool:
        """Whether the sampler alone picks its tokens, knowing nothing of the earlier ones."""
        return self == SamplingParams(
            *(self.max_tokens, self.temperature, self.top_p, self.top_k),
            *(self.seed, self.stop_token_ids),
        )


class SamplingError(Exception):
    """One request cannot go on. The rest of its batch can."""


class GrammarMatcher(Protocol):
    """A compiled grammar, at some point of one output."""

    def fork(self) -> "GrammarMatcher": ...

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        """The tokens that may follow `output`, which may only grow. May raise `SamplingError`."""
