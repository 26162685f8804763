"""A request's life, from its first placement to its last token."""

import asyncio

from prefill_server.request import Emit, Request
from prefill_server.routing.faults import NodeFault
from prefill_server.routing.placement import Placement, Preemption
from prefill_server.routing.router import Router


async def run_request(request: Request, router: Router, emit: Emit) -> None:
    """Eviction, drain and failover are the normal path run again, over the output so far too."""
    output, successor = request.output, None
    while not output.finished:
        placement, successor = successor or await router.place(request), None
        request.pause = placement.preempt
        try:
            successor = await _run(request, placement, router, emit)
        except Preemption:
            router.note_preemption(request)
        except NodeFault as fault:
            router.note_failover(request, placement, fault)
        finally:
            placement.close()
        if not output.finished:
            await emit()  # what came just before the placement ended
    for _ in output.spell_out():
        await asyncio.sleep(0)
    request.timeline.enter("done")
    await emit()


async def _run(
    request: Request, placement: Placement, router: Router, emit: Emit
) -> Placement | None:
    """Runs until the request has finished, or has been given a better place, which it returns."""
    timeline, output = request.timeline, request.output
    timeline.enter("prefill")
    await placement.prefill()
    if output.finished:
        return None
    timeline.enter("transfer" if placement.node else "decode")
    await emit()
    if placement.node:
        await placement.flush()
        timeline.enter("load")
        await placement.load_cache()
    if request.gate:
        await request.gate()
    timeline.enter("decode")
    if placement.node:
        async with router.turn_to_start(request):
            placement.generate()
            await placement.receive_tokens()
    else:
        await placement.receive_tokens()
    while not output.finished:
        await emit()
        if router.should_move(request, placement) and (successor := await router.move(request)):
            return successor
        await placement.receive_tokens()
    return None
