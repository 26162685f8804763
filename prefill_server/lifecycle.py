"""A request's life, from its first placement to its last token."""

import asyncio
import contextlib

from prefill_server.request import Request, SendUpdate
from prefill_server.routing.faults import Interrupted
from prefill_server.routing.placement import Placement, Preemption
from prefill_server.routing.router import Router
from prefill_server.routing.stages import Hook, do_nothing, run_stages


async def run_request(
    request: Request, router: Router, emit: SendUpdate, *, before_decode: Hook = do_nothing
) -> None:
    """Preemption, drain and failover all place the request again, with its output so far."""
    output, successor = request.output, None
    try:
        while not output.finished:
            placement = request.placement = successor or await router.place(request)
            successor = await _run_placement(
                request, placement, router=router, emit=emit, before_decode=before_decode
            )
            if not output.finished:
                await emit()  # the tokens that came just before the placement ended
                router.unread_logprobs.clear(request)
        for _ in output.finalize_beams():
            await asyncio.sleep(0)
        request.timeline.enter("done")
        await emit()
    finally:
        if successor:
            successor.close()
        router.unread_logprobs.clear(request)


async def _run_placement(
    request: Request, placement: Placement, *, router: Router, emit: SendUpdate, before_decode: Hook
) -> Placement | None:
    """Runs a placement to its end, and frees it. Returns the new one, if the request moved."""

    async def after_prefill() -> None:
        await placement.send_first_token(emit, hold_s=router.first_token_hold_s(request, placement))

    try:
        with contextlib.closing(placement), router.failover.recovering(request, placement):
            await run_stages(
                request,
                placement,
                after_prefill=after_prefill,
                before_decode=before_decode,
                start_guard=router.failover.start_guard,
            )
            return await _stream(request, placement, router=router, emit=emit)
    except Preemption:
        router.note_preemption(request)
    except Interrupted as cause:
        router.note_preemption(request)
        await router.reconnect(request, placement, cause)
    return None


async def _stream(
    request: Request, placement: Placement, *, router: Router, emit: SendUpdate
) -> Placement | None:
    """Relays tokens until the request finishes or leaves. Returns its new placement, if made."""
    output, node = request.output, placement.node
    while output.unfinished:
        await emit()
        if not node or node.draining:  # A stream stays on a node until that drains.
            if router.should_move(request, placement) and (successor := await router.move(request)):
                return successor
            if router.should_leave(request, placement):
                request.leaves_this_server = True
                break
        await placement.receive_tokens()
    return None
