"""The workloads in which the speed goals are stated. They work on any server."""

import asyncio
import sys
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from cli.bench import load
from cli.bench.targets import Ask, Reply
from cli.bench.workload import BenchRequest, Limits, Prompts, Workload, stutter

REQUESTS, AT_ONCE, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16, 256, 64  # of `batch`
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
        replies = [await self.one(128, 128) for _ in range(3)]
        return {"solo tokens/s": median(127 / sum(reply.gaps_s) for reply in replies)}

    async def prefill(self) -> dict[str, float]:
        replies = [await self.one(2048, 2) for _ in range(3)]
        return {"prefill tokens/s": median(r.prompt_tokens / r.first_token_s for r in replies)}

    async def batch(self) -> dict[str, float]:
        replies = await self._many(REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS, concurrency=AT_ONCE)
        return {"batch tokens/s": load.summarise(replies, self.limits)["output_tokens_per_s"]}

    async def stall(self) -> dict[str, float]:
        """Four streams alone, and again while long prompts arrive one after another."""

        async def gap_s() -> float:
            return stutter([gap for r in await self._many(4, 32, 96) for gap in r.gaps_s[4:]])

        quiet_s, waits_s = await gap_s(), list[float]()
        loaded = asyncio.create_task(gap_s())
        await asyncio.sleep(min(0.5, 20 * quiet_s))
        while not (waits_s and loaded.done()):
            waits_s.append((await self.one(1024, 2)).first_token_s)
        return {
            "quiet gap ms": 1e3 * quiet_s,
            "loaded gap ms": 1e3 * loaded.result(),
            "long prompt s": median(waits_s),
        }

    async def goodput(self) -> dict[str, float]:
        """Steps the rate up or down until it crosses the highest one that is sustained."""
        lengths = [round(self.scale * tokens) for tokens in (128, 256, 512, 1024)]
        rate, sustained = self.first_rate, dict[float, bool]()
        while len(set(sustained.values())) < 2 and len(sustained) < GOODPUT_MAX_RUNS:
            workload = Workload(max(20, round(GOODPUT_WINDOW_S * rate)), lengths, range(32, 97))
            replies = await load.send(self.ask, workload.jobs(rate), self.prompts)
            run = {"load": "rate", "level": rate, **load.summarise(replies, self.limits)}
            self.goodput_runs.append(run)
            print(f"  {rate:.3g} requests/s: {run['share_in_time']:.0%} in time", file=sys.stderr)
            sustained[rate] = run["share_in_time"] >= load.IN_TIME_SHARE
            rate *= GOODPUT_STEP if sustained[rate] else 1 / GOODPUT_STEP
        return {"goodput requests/s": max((r for r in sustained if sustained[r]), default=0.0)}

    async def handoff(self) -> dict[str, float]:
        """How much longer the first gap is than the ones that follow it."""
        replies = [await self.one(2048, 8) for _ in range(5)]
        return {"hand-off ms": 1e3 * median(r.gaps_s[0] - median(r.gaps_s[1:]) for r in replies)}

    async def _many(
        self, count: int, prompt_tokens: int, output_tokens: int, concurrency: int | None = None
    ) -> list[Reply]:
        jobs = [BenchRequest(0, round(self.scale * prompt_tokens), output_tokens)] * count
        replies = await load.send(self.ask, jobs, self.prompts, concurrency)
        for reply in replies:
            if reply.error or reply.output_tokens != output_tokens:
                raise RuntimeError(
                    reply.error or f"{reply.output_tokens} of {output_tokens} tokens"
                )
        return replies
