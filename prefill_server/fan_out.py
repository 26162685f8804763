"""Runs the prompts of one batched call as separate requests, with bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable

MAX_CONCURRENCY = 32  # per call, so that a large batch does not starve other clients


async def fan_out(
    run: Callable[[int], Awaitable[None]], count: int, max_concurrency: int = MAX_CONCURRENCY
) -> None:
    """Calls `run` with each index below `count`. The first failure cancels the rest."""
    if count == 1:
        return await run(0)
    remaining = iter(range(count))

    async def work() -> None:
        for part in remaining:
            await run(part)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(count, max_concurrency, MAX_CONCURRENCY)):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
