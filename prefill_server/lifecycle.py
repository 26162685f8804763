"""A request's life, from its first placement to its last token."""

import asyncio

from prefill_server.request import Request, SendUpdate
from prefill_server.routing.placement import Placement, Preemption
from prefill_server.routing.router import Router
from prefill_server.routing.stages import Hook, do_nothing, run_stages


async def run_request(
    request: Request, router: Router, emit: SendUpdate, *, before_decode: Hook = do_nothing
) -> None:
    """Preemption, drain and failover all place the request again, with its output so far."""
    output, successor = request.output, None
    while not output.finished:
        placement, successor = successor or await router.place(request), None
        request.placement = placement
        try:
            with router.failover.recovering(request, placement):
                await run_stages(
                    request,
                    placement,
                    after_prefill=emit,
                    before_decode=before_decode,
                    start_guard=router.failover.start_guard,
                )
                successor = await _stream(request, placement, router=router, emit=emit)
        except Preemption:
            router.note_preemption(request)
        finally:
            placement.close()
        if not output.finished:
            await emit()  # the tokens that came just before the placement ended
    for _ in output.finalize_beams():
        await asyncio.sleep(0)
    request.timeline.enter("done")
    await emit()


async def _stream(
    request: Request, placement: Placement, *, router: Router, emit: SendUpdate
) -> Placement | None:
    """Relays tokens until the request finishes, or moves. Then it returns the new placement."""
    while not request.output.finished:
        await emit()
        if router.should_move(request, placement) and (successor := await router.move(request)):
            return successor
        await placement.receive_tokens()
    return None
