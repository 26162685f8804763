"""What is asked, and when: made-up requests, or those of a trace."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cli.lines import json_object, numbered_lines

TRACE_BLOCK_TOKENS = 512  # what one of Mooncake's hash ids stands for
MAX_TOKENS = 10_000_000


@dataclass(frozen=True)
class BenchRequest:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    shared: tuple[tuple[int, int], ...] = ()  # leading pieces that others have too: (id, tokens)


@dataclass(frozen=True)
class Limits:
    first_token_s: float
    gap_s: float

    def met(self, first_token_s: float, gaps_s: Sequence[float]) -> bool:
        return first_token_s <= self.first_token_s and stutter(gaps_s) <= self.gap_s


def stutter(gaps_s: Sequence[float]) -> float:
    """The mean of the longest tenth of the gaps: a mean hides stalls, and a maximum is noise."""
    longest = sorted(gaps_s, reverse=True)[: max(1, len(gaps_s) // 10)]
    return sum(longest) / len(longest) if longest else 0.0


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: Sequence[int]  # each request takes one of these
    output_tokens: Sequence[int]
    shared_prefix_tokens: int = 0
    prefixes: int = 1
    seed: int = 0

    def jobs(self, rate: float = math.inf) -> list[BenchRequest]:
        """Poisson arrivals. Every rate has the same requests and the same pattern in time."""
        source, at_s, jobs = random.Random(self.seed), 0.0, []
        for _ in range(self.requests):
            prompt, output = source.choice(self.prompt_tokens), source.choice(self.output_tokens)
            prefix = (source.randrange(self.prefixes), self.shared_prefix_tokens)
            jobs.append(BenchRequest(at_s, prompt, output, (prefix,)))
            at_s += source.expovariate(1) / rate
        return jobs


class Prompts:
    """Random token ids. Each instance has its own, so no run is answered from another's cache."""

    def __init__(self, token_ids: Sequence[int], ending: Sequence[int] = ()) -> None:
        self._token_ids, self._ending = token_ids, list(ending)
        self._source = random.Random()
        self._salt = self._source.random()

    def of(self, job: BenchRequest) -> list[int]:
        tokens: list[int] = []
        for piece, length in job.shared:
            tokens += random.Random(f"{self._salt} {piece}").choices(self._token_ids, k=length)
        own = job.prompt_tokens - len(tokens) - len(self._ending)
        tokens += self._source.choices(self._token_ids, k=max(0, own)) + self._ending
        return tokens[: job.prompt_tokens]


def read_trace(path: Path, speed: float = 1.0) -> list[BenchRequest]:
    """Mooncake's JSONL: timestamp (ms), input_length, output_length and, if wanted, hash_ids."""
    rows = []
    with path.open("rb") as file:
        for number, line in numbered_lines(file):
            try:
                rows.append(_trace_row(json_object(line)))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no requests")
    first_ms = min(row[0] for row in rows)
    jobs = [BenchRequest((at_ms - first_ms) / 1000 / speed, *rest) for at_ms, *rest in rows]  # type: ignore[arg-type]
    return sorted(jobs, key=lambda job: job.at_s)


def _trace_row(row: dict[str, Any]) -> tuple[float, int, int, tuple[tuple[int, int], ...]]:
    at_ms, ids = row.get("timestamp"), row.get("hash_ids") or []
    if type(at_ms) not in (int, float) or at_ms is None or not math.isfinite(at_ms):
        raise ValueError(f"timestamp must be a number of milliseconds, not {at_ms!r}")
    for name in ("input_length", "output_length"):
        value = row.get(name, math.nan)
        if type(value) not in (int, float) or not 1 <= value <= MAX_TOKENS or value % 1:
            raise ValueError(f"{name} must be a whole number from 1 on, not {row.get(name)!r}")
    if not isinstance(ids, list) or any(type(piece) is not int for piece in ids):
        raise ValueError("hash_ids must be a list of whole numbers")
    shared = tuple((piece, TRACE_BLOCK_TOKENS) for piece in ids)
    return at_ms, int(row["input_length"]), int(row["output_length"]), shared
