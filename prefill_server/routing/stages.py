"""The order of a placement's stages, for requests and probes alike."""

import contextlib
from collections.abc import Awaitable, Callable

from prefill_server.request import Request
from prefill_server.routing.placement import Placement

Hook = Callable[[], Awaitable[None]]
StartGuard = Callable[[Request], contextlib.AbstractAsyncContextManager[object]]


async def do_nothing() -> None:
    pass


async def run_stages(
    request: Request,
    placement: Placement,
    *,
    after_prefill: Hook = do_nothing,
    before_decode: Hook = do_nothing,
    start_guard: StartGuard = contextlib.nullcontext,
) -> None:
    """Takes an allocated placement through prefill, LOAD_CACHE and GENERATE.

    Returns at the first token of the decode stage, or sooner if the request has finished or its
    node computes its prompt.
    `start_guard` is held from GENERATE until that token.
    """
    timeline = request.timeline
    timeline.enter("prefill")
    await placement.prefill()
    if request.output.finished:
        return
    if placement.prefills_on_node:
        return timeline.enter("decode")
    timeline.enter("transfer" if placement.node else "decode")
    await after_prefill()
    if placement.node:
        await placement.flush()
        timeline.enter("load")
        await placement.load_cache()
    await before_decode()
    timeline.enter("decode")
    if placement.node:
        async with start_guard(request):
            placement.generate()
            await placement.receive_tokens()
    else:
        await placement.receive_tokens()
