"""The standard workloads of the serving benchmarks. They run against any server."""

import asyncio
import sys
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from cli.bench import load
from cli.bench.targets import Ask, Reply
from cli.bench.workload import BenchRequest, Limits, Prompts, Workload, tail_itl

REQUESTS, CONCURRENCY, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16, 256, 64  # of `batch`
GOODPUT_WINDOW_S = 50
GOODPUT_STEP = 1.25
GOODPUT_MAX_RUNS = 6


@dataclass
class Workloads:
    ask: Ask
    prompts: Prompts
    scale: float
    limits: Limits
    first_rate: float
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
            "quiet gap ms": 1e3 * quiet_s,
            "loaded gap ms": 1e3 * loaded.result(),
            "long prompt s": median(ttfts_s),
        }

    async def goodput(self) -> dict[str, float]:
        """Steps the rate up or down until it crosses the highest sustained rate."""
        lengths = [round(self.scale * tokens) for tokens in (128, 256, 512, 1024)]
        rate, sustained = self.first_rate, dict[float, bool]()
        while len(set(sustained.values())) < 2 and len(sustained) < GOODPUT_MAX_RUNS:
            workload = Workload(
                requests=max(20, round(GOODPUT_WINDOW_S * rate)),
                prompt_tokens=lengths,
                output_tokens=range(32, 97),
            )
            replies = await load.send(self.ask, workload.jobs(rate), self.prompts)
            run = {"load": "rate", "level": rate, **load.summarise(replies, self.limits)}
            self.goodput_runs.append(run)
            print(f"  {rate:.3g} requests/s: {run['share_in_time']:.0%} in time", file=sys.stderr)
            sustained[rate] = run["share_in_time"] >= load.SLO_ATTAINMENT
            rate *= GOODPUT_STEP if sustained[rate] else 1 / GOODPUT_STEP
        return {"goodput requests/s": max((r for r in sustained if sustained[r]), default=0.0)}

    async def handoff(self) -> dict[str, float]:
        """The cost of the KV hand-off: how much longer the first ITL is than the later ones."""
        replies = [await self.one(prompt_tokens=2048, output_tokens=8) for _ in range(5)]
        return {"hand-off ms": 1e3 * median(r.itls_s[0] - median(r.itls_s[1:]) for r in replies)}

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
