"""Runs the prompts of one batched call as separate requests, with bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable

MAX_CONCURRENCY = 32  # per call, so that a large batch does not starve other clients


async def fan_out(
    run: Callable[[int], Awaitable[None]], parts: int, most: int = MAX_CONCURRENCY
) -> None:
    """Calls `run` with each index below `parts`. The first failure cancels the rest."""
    if parts == 1:
        return await run(0)
    remaining = iter(range(parts))

    async def work() -> None:
        for part in remaining:
            await run(part)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(parts, most, MAX_CONCURRENCY)):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
