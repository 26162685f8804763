"""A request's life, from its first placement to its last token."""

from prefill_server.faults import NodeFault
from prefill_server.placement import Displaced, Placement
from prefill_server.request import Emit, Request
from prefill_server.router import Router


async def live(request: Request, router: Router, emit: Emit) -> None:
    """Eviction, drain and failover are the normal path run again, over the output so far too."""
    choice, successor = request.choice, None
    while not choice.finish_reason:
        placement, successor = successor or await router.place(request), None
        request.pause = placement.displace
        try:
            successor = await _run(request, placement, router, emit)
        except Displaced:
            request.route.evictions += 1
        except NodeFault as fault:
            request.route.failovers += 1
            router.note_fault(request, placement, fault)
        finally:
            placement.close()
        if choice.sent < len(choice.output) and not choice.finish_reason:
            await emit()  # what came just before the placement ended
    request.timeline.enter("done")
    await emit()


async def _run(
    request: Request, placement: Placement, router: Router, emit: Emit
) -> Placement | None:
    """Runs until the request has finished, or has been given a better place, which it returns."""
    timeline, choice = request.timeline, request.choice
    timeline.enter("prefill")
    await placement.prefill()
    if choice.finish_reason:
        return None
    timeline.enter("transfer" if placement.node else "decode")
    await emit()
    if placement.node:
        await placement.flush()
        timeline.enter("load")
        await placement.load_cache()
        timeline.enter("decode")
        async with router.turn_to_start(request):
            placement.generate()
            await placement.receive_tokens()
    else:
        await placement.receive_tokens()
    while not choice.finish_reason:
        await emit()
        if router.should_move(request, placement) and (successor := await router.move(request)):
            return successor
        await placement.receive_tokens()
    return None
