"""Sends a run's requests, and reduces their replies to figures."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cli.bench.targets import Ask, Reply
from cli.bench.workload import BenchRequest, Limits, Prompts

SLO_ATTAINMENT = 0.9  # a load is sustained if this share of its requests meets both limits


async def send(
    ask: Ask,
    jobs: Sequence[BenchRequest],
    prompts: Prompts,
    concurrency: int | None = None,
    on_finished: Callable[[], None] = lambda: None,
) -> list[Reply]:
    """Sends each job at its arrival time, or as soon after as `concurrency` allows."""
    slots, began_at = asyncio.Semaphore(concurrency or len(jobs)), time.perf_counter()

    async def send_one(job: BenchRequest) -> Reply:
        try:
            return await ask(prompts.of(job), job.output_tokens)
        finally:
            slots.release()
            on_finished()

    tasks = []
    async with asyncio.TaskGroup() as group:
        for job in jobs:
            await asyncio.sleep(began_at + job.at_s - time.perf_counter())
            await slots.acquire()
            tasks.append(group.create_task(send_one(job)))
    return [task.result() for task in tasks]


def summarise(replies: Sequence[Reply], limits: Limits) -> dict[str, Any]:
    served = [reply for reply in replies if not reply.error]
    began_at = min(reply.sent_at for reply in replies)
    ended_at = max((reply.arrivals[-1] for reply in served), default=time.perf_counter())
    duration_s = ended_at - began_at
    in_time = sum(limits.met(reply.ttft_s, reply.itls_s) for reply in served)
    stages = dict.fromkeys(name for reply in served for name in reply.stages_ms)
    return {
        "requests": len(replies),
        "errors": dict(Counter(reply.error for reply in replies if reply.error)),
        "duration_s": duration_s,
        "prompt_tokens": sum(reply.prompt_tokens for reply in served),
        "cached_tokens": sum(reply.cached_tokens for reply in served),
        "output_tokens_per_s": sum(reply.output_tokens for reply in served) / duration_s,
        "share_in_time": in_time / len(replies),
        "goodput_per_s": in_time / duration_s,
        "first_token_ms": percentiles([1e3 * reply.ttft_s for reply in served]),
        "gap_ms": percentiles([1e3 * itl_s for reply in served for itl_s in reply.itls_s]),
        "stages_ms": {name: percentiles([r.stages_ms[name] for r in served]) for name in stages},
    }


def percentiles(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    ranks = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **ranks}
