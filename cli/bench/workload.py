"""The requests of a run, their arrival times and their latency limits."""

import copy
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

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

    def fork(self) -> "Prompts":
        """For another process: it has the same shared prefixes, and other prompts besides."""
        forked = copy.copy(self)
        forked._rng = random.Random()
        return forked

    def of(self, job: BenchRequest) -> list[int]:
        tokens: list[int] = []
        for piece, length in job.shared:
            tokens += random.Random(f"{self._salt} {piece}").choices(self._token_ids, k=length)
        own = job.prompt_tokens - len(tokens) - len(self._ending)
        tokens += self._rng.choices(self._token_ids, k=max(0, own)) + self._ending
        return tokens[: job.prompt_tokens]


def sped_up(jobs: Sequence[BenchRequest], speed: float) -> list[BenchRequest]:
    return [replace(job, at_s=job.at_s / speed) for job in jobs]


def at_unit_rate(jobs: Sequence[BenchRequest]) -> list[BenchRequest]:
    """The same requests, with their arrival times stretched to one a second on average."""
    if not jobs[-1].at_s:
        raise ValueError("all of the trace's requests arrive at once, so it has no rate")
    return sped_up(jobs, jobs[-1].at_s / (len(jobs) - 1))
