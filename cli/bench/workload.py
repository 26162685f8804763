"""The requests of a run and their arrival times: synthetic, or from a Mooncake trace."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cli.lines import json_object, numbered_lines

TRACE_BLOCK_TOKENS = 512  # tokens for each of a Mooncake trace's hash ids
MAX_TOKENS = 10_000_000


@dataclass(frozen=True)
class BenchRequest:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    shared: tuple[tuple[int, int], ...] = ()  # the shared prefix, as (piece id, length) pairs


@dataclass(frozen=True)
class Limits:
    """The latency SLO that a request must meet to count towards goodput."""

    ttft_s: float
    itl_s: float

    def met(self, ttft_s: float, itls_s: Sequence[float]) -> bool:
        return ttft_s <= self.ttft_s and tail_itl(itls_s) <= self.itl_s

    def to_json(self) -> dict[str, float]:
        return {"first_token_s": self.ttft_s, "gap_s": self.itl_s}


def tail_itl(itls_s: Sequence[float]) -> float:
    """The mean of the worst 10% of the ITLs. A plain mean hides stalls, and a maximum is noisy."""
    longest = sorted(itls_s, reverse=True)[: max(1, len(itls_s) // 10)]
    return sum(longest) / len(longest) if longest else 0.0


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: Sequence[int]  # each request samples its length from these
    output_tokens: Sequence[int]
    shared_prefix_tokens: int = 0
    prefixes: int = 1
    seed: int = 0

    def jobs(self, rate: float = math.inf) -> list[BenchRequest]:
        """Poisson arrivals. Every rate gives the same requests, with the arrival times scaled."""
        rng, at_s, jobs = random.Random(self.seed), 0.0, []
        for _ in range(self.requests):
            prompt, output = rng.choice(self.prompt_tokens), rng.choice(self.output_tokens)
            prefix = (rng.randrange(self.prefixes), self.shared_prefix_tokens)
            jobs.append(
                BenchRequest(at_s, prompt_tokens=prompt, output_tokens=output, shared=(prefix,))
            )
            at_s += rng.expovariate(1) / rate
        return jobs


class Prompts:
    """Random prompts. They differ between instances, so no run hits another's prefix cache."""

    def __init__(self, token_ids: Sequence[int], ending: Sequence[int] = ()) -> None:
        self._token_ids, self._ending = token_ids, list(ending)
        self._rng = random.Random()
        self._salt = self._rng.random()

    def of(self, job: BenchRequest) -> list[int]:
        tokens: list[int] = []
        for piece, length in job.shared:
            tokens += random.Random(f"{self._salt} {piece}").choices(self._token_ids, k=length)
        own = job.prompt_tokens - len(tokens) - len(self._ending)
        tokens += self._rng.choices(self._token_ids, k=max(0, own)) + self._ending
        return tokens[: job.prompt_tokens]


def read_trace(path: Path, speed: float = 1.0) -> list[BenchRequest]:
    """Mooncake's JSONL: timestamp (ms), input_length, output_length and optional hash_ids."""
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
    jobs = [
        BenchRequest(
            at_s=(at_ms - first_ms) / 1000 / speed,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            shared=shared,
        )
        for at_ms, prompt_tokens, output_tokens, shared in rows
    ]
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
