"""Runs the parts of one call as requests of their own."""

import asyncio
from collections.abc import Awaitable, Callable

AT_ONCE = 32  # so that other requests get their turns between them


async def fan_out(run: Callable[[int], Awaitable[None]], parts: int, most: int = AT_ONCE) -> None:
    """Runs each part by its number. The first failure ends them all."""
    if parts == 1:
        return await run(0)
    left = iter(range(parts))

    async def work() -> None:
        for part in left:
            await run(part)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(parts, most, AT_ONCE)):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
