"""A request's life, from its first placement to its last token."""

from prefill_server.placement import Displaced, Placement
from prefill_server.request import Emit, Request
from prefill_server.router import Router
from prefill_server.stage_stream import NodeFault


async def live(request: Request, router: Router, emit: Emit) -> None:
    """Eviction and failover are the normal path run again, over the prompt and output so far."""
    while not request.choice.finish_reason:
        placement = await router.place(request)
        try:
            await _run(request, placement, router, emit)
        except Displaced:
            request.route.evictions += 1
        except NodeFault as fault:
            assert placement.node
            request.route.failovers += 1
            router.note_fault(request, placement.node, fault)
        finally:
            placement.close()
        if request.choice.sent < len(request.choice.output) and not request.choice.finish_reason:
            await emit()  # what came just before the placement ended
    request.timeline.enter("done")
    await emit()


async def _run(request: Request, placement: Placement, router: Router, emit: Emit) -> None:
    timeline, choice = request.timeline, request.choice
    timeline.enter("prefill")
    await placement.prefill()
    if choice.finish_reason:
        return
    timeline.enter("transfer" if placement.node else "decode")
    await emit()
    if placement.node:
        await placement.flush()
        timeline.enter("load")
        await placement.load_cache()
        timeline.enter("decode")
        placement.generate()
    while not router.should_move(request):
        await placement.receive_tokens()
        if choice.finish_reason:
            return
        await emit()
