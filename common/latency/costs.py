"""The cost model: how long a step takes, from its tokens and their context."""

from dataclasses import dataclass
from typing import NamedTuple

# A small step is bound by reading the weights, and a large one by arithmetic. So a token costs more
# from some size on: about 8 tokens on a CPU, and several hundred on a GPU.
KNEES = (0, 8, 512)


class Work(NamedTuple):
    """The work of one step, or all that an engine has yet to do."""

    prompt_tokens: int = 0
    prompt_pairs: int = 0  # for each of those tokens, the tokens that it attends to
    streams: int = 0  # decoding sequences
    context_tokens: int = 0  # the sum of their lengths

    @classmethod
    def of_prompt(cls, start: int, end: int) -> "Work":
        """The prefill of the positions from `start` up to `end`."""
        return cls(end - start, (end - start) * (start + end) // 2)

    @classmethod
    def of_streams(cls, count: int, length: int) -> "Work":
        return cls(0, 0, count, count * length)

    @property
    def decode_only(self) -> "Work":
        return Work(0, 0, self.streams, self.context_tokens)

    def plus(self, other: "Work") -> "Work":
        return Work(self[0] + other[0], self[1] + other[1], self[2] + other[2], self[3] + other[3])

    def minus(self, other: "Work") -> "Work":
        return Work(self[0] - other[0], self[1] - other[1], self[2] - other[2], self[3] - other[3])

    def features(self) -> tuple[int, ...]:
        """What each of `StepCosts.from_weights`' weights multiplies."""
        tokens = self.prompt_tokens + self.streams
        past_knees = (max(0, tokens - knee) for knee in KNEES)
        return (1, *past_knees, self.streams, self.prompt_pairs, self.context_tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class StepCosts:
    base_s: float = 0.0  # of any step
    token_s: tuple[float, ...] = (0.0, 0.0, 0.0)  # what each token past each of `KNEES` adds
    stream_s: float = 0.0  # what a decoded token costs on top of that: logits and sampling
    prompt_pair_s: float = 0.0  # attention of one prompt token to one earlier token
    context_token_s: float = 0.0  # attention of one decoded token to one earlier token
    jitter: float = 0.0  # The slowest tenth of steps take 1 + this times their prediction.

    @classmethod
    def from_weights(cls, weights: list[float], jitter: float) -> "StepCosts":
        base_s, *token_s, stream_s, prompt_pair_s, context_token_s = weights
        return cls(
            base_s=base_s,
            token_s=tuple(token_s),
            stream_s=stream_s,
            prompt_pair_s=prompt_pair_s,
            context_token_s=context_token_s,
            jitter=jitter,
        )

    def step_s(self, work: Work) -> float:
        prompt_tokens, prompt_pairs, streams, context_tokens = work
        seconds = self.base_s + self.stream_s * streams
        seconds += self.prompt_pair_s * prompt_pairs + self.context_token_s * context_tokens
        for knee, token_s in zip(KNEES, self.token_s, strict=True):
            if prompt_tokens + streams > knee:
                seconds += token_s * (prompt_tokens + streams - knee)
        return seconds

    def tokens_within(self, seconds: float, *, step: Work, depth: int, limit: int) -> int:
        """How many prompt tokens can join `step` for `seconds` more, up to `limit`.

        Each of them attends to `depth` tokens.
        """
        first = tokens = step.prompt_tokens + step.streams
        slope_s = self.prompt_pair_s * depth
        for token_s, end in zip(self.token_s, (*KNEES[1:], first + limit), strict=True):
            slope_s += token_s
            if (span := min(end, first + limit) - tokens) > 0:
                if slope_s * span > max(0, seconds):
                    return tokens - first + int(max(0, seconds) / slope_s)
                tokens, seconds = tokens + span, seconds - slope_s * span
        return limit
