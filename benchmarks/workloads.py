"""The standard workloads of the serving benchmarks. They run against any server."""

import asyncio
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from cli.bench import load
from cli.bench.targets import Ask, Reply
from cli.bench.workload import BenchRequest, Limits, Prompts, Workload, at_unit_rate, tail_itl

REQUESTS, CONCURRENCY, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16, 256, 64  # of `batch`
GOODPUT_WINDOW_S = 50
GOODPUT_STEP = 1.25
GOODPUT_MAX_RUNS = 7

Jobs = Callable[[int, float], list[BenchRequest]]  # for a count of requests, and their rate


@dataclass
class Workloads:
    ask: Ask
    prompts: Prompts
    scale: float
    limits: Limits
    first_rate: float
    trace_jobs: Sequence[BenchRequest] = ()
    goodput_runs: list[dict[str, Any]] = field(default_factory=list)

    async def one(self, prompt_tokens: int, output_tokens: int) -> Reply:
        return (await self._many(1, prompt_tokens, output_tokens))[0]

    async def solo(self) -> dict[str, float]:
        replies = [await self.one(prompt_tokens=128, output_tokens=128) for _ in range(3)]
        return {"solo tokens/s": median(127 / sum(reply.itls_s) for reply in replies)}

    async def prefill(self) -> dict[str, float]:
        replies = [await self.one(prompt_tokens=2048, output_tokens=2) for _ in range(3)]
        return {"prefill tokens/s": median(r.prompt_tokens / r.ttft_s for r in replies)}

    async def batch(self) -> dict[str, float]:
        replies = await self._many(REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS, concurrency=CONCURRENCY)
        return {"batch tokens/s": load.summarise(replies, self.limits)["output_tokens_per_s"]}

    async def stall(self) -> dict[str, float]:
        """The tail ITL of four streams: alone, and while long prompts arrive one after another."""

        async def tail_itl_s() -> float:
            replies = await self._many(4, prompt_tokens=32, output_tokens=96)
            return tail_itl([itl_s for reply in replies for itl_s in reply.itls_s[4:]])

        quiet_s, ttfts_s = await tail_itl_s(), list[float]()
        loaded = asyncio.create_task(tail_itl_s())
        await asyncio.sleep(min(0.5, 20 * quiet_s))
        while not (ttfts_s and loaded.done()):
            ttfts_s.append((await self.one(prompt_tokens=1024, output_tokens=2)).ttft_s)
        return {
            "quiet ITL ms": 1e3 * quiet_s,
            "loaded ITL ms": 1e3 * loaded.result(),
            "long prompt s": median(ttfts_s),
        }

    async def goodput(self) -> dict[str, float]:
        mix = self._mix(prompt_tokens=(128, 256, 512, 1024), output_tokens=range(32, 97))
        return {"goodput requests/s": await self._search(mix, self.goodput_runs)}

    async def answers(self) -> dict[str, float]:
        """Goodput where decoding is most of the work."""
        mix = self._mix(prompt_tokens=(32, 64), output_tokens=range(96, 161))
        return {"answer-heavy goodput requests/s": await self._search(mix, [])}

    async def trace(self) -> dict[str, float]:
        def jobs(count: int, rate: float) -> list[BenchRequest]:
            first = at_unit_rate(self.trace_jobs[:count])
            return [replace(job, at_s=job.at_s / rate) for job in first]

        return {"trace goodput requests/s": await self._search(jobs, [])}

    async def handoff(self) -> dict[str, float]:
        """The cost of the KV hand-off: how much longer the first ITL is than the later ones."""
        replies = [await self.one(prompt_tokens=2048, output_tokens=8) for _ in range(5)]
        return {"hand-off ms": 1e3 * median(r.itls_s[0] - median(r.itls_s[1:]) for r in replies)}

    def _mix(self, *, prompt_tokens: Sequence[int], output_tokens: Sequence[int]) -> Jobs:
        lengths = [round(self.scale * tokens) for tokens in prompt_tokens]
        return lambda count, rate: Workload(
            count, prompt_tokens=lengths, output_tokens=output_tokens
        ).jobs(rate)

    async def _search(self, jobs: Jobs, runs: list[dict[str, Any]]) -> float:
        """Steps the rate until it crosses the highest sustained one, then halves the last step."""
        low, high, rate = 0.0, math.inf, self.first_rate
        for _ in range(GOODPUT_MAX_RUNS):
            count, is_last = max(20, round(GOODPUT_WINDOW_S * rate)), 0 < low < high < math.inf
            replies = await load.send(self.ask, jobs(count, rate), self.prompts)
            runs.append({"load": "rate", "level": rate, **load.summarise(replies, self.limits)})
            share = runs[-1]["share_in_time"]
            print(f"  {rate:.3g} requests/s: {share:.0%} in time", file=sys.stderr)
            low, high = (rate, high) if share >= load.SLO_ATTAINMENT else (low, rate)
            if is_last:
                break
            rate = min(low * GOODPUT_STEP, math.sqrt(low * high)) if low else high / GOODPUT_STEP
        return low

    async def _many(
        self, count: int, prompt_tokens: int, output_tokens: int, concurrency: int | None = None
    ) -> list[Reply]:
        job = BenchRequest(
            at_s=0, prompt_tokens=round(self.scale * prompt_tokens), output_tokens=output_tokens
        )
        replies = await load.send(self.ask, [job] * count, self.prompts, concurrency=concurrency)
        for reply in replies:
            if reply.error or reply.output_tokens != output_tokens:
                raise RuntimeError(
                    reply.error or f"{reply.output_tokens} of {output_tokens} tokens"
                )
        return replies
