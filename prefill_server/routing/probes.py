"""Synthetic requests: for the deep health check, and to readmit a node that has failed."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence

from common.errors import RequestFailure
from engine.messages import CacheKeyExtras
from engine.sampling.params import SamplingParams
from load_balancer.node import Node
from prefill_server.output.state import ChoiceState, OutputState
from prefill_server.request import Request
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.faults import Interrupted, NodeFault, NodeFull
from prefill_server.routing.placement import Placement, Preemption
from prefill_server.routing.stages import run_stages
from prefill_server.timeline import Timeline
from prefill_server.weights.gate import RequestGate

log = logging.getLogger(__name__)

PROBE_TIMEOUT_S = 10.0
MIN_BACKOFF_S, MAX_BACKOFF_S = 0.25, 2.0
SAMPLING = SamplingParams(max_tokens=2)  # one token here, and one on the node


class Probes:
    def __init__(
        self, context: RoutingContext, connections: Connections, gate: RequestGate
    ) -> None:
        self.running, self._gate = 0, gate
        self._context, self._connections = context, connections
        self._clearing: dict[Node, asyncio.Task[None]] = {}
        self._check: asyncio.Task[tuple[bool, str]] | None = None

    def suspect(self, node: Node, why: str) -> None:
        """Makes a node a last resort until a probe has gone through it."""
        node.why_suspect = node.why_unusable = why
        if node not in self._clearing:
            self._clearing[node] = asyncio.create_task(self._probe_until_cleared(node))

    async def check(
        self, nodes: Sequence[Node], *, local_too: bool, deliveries: Callable[[], int]
    ) -> tuple[bool, str]:
        """Whether a token can be generated, and why. Concurrent checks share one probe."""
        if not self._check or self._check.done():
            self._check = asyncio.create_task(self._check_any(nodes, local_too, deliveries))
        return await asyncio.shield(self._check)

    async def _check_any(
        self, nodes: Sequence[Node], local_too: bool, deliveries: Callable[[], int]
    ) -> tuple[bool, str]:
        if not self._gate.is_open:
            return True, "its weights are being changed, so no token was asked for"
        usable = [node for node in nodes if not node.why_unusable]
        best = min(
            usable, key=lambda it: (it.paused, bool(it.why_suspect), it.requests), default=None
        )
        if not (best or local_too):
            return False, "no decode node is usable"
        if self._context.engine.paused or (best and best.paused):
            return True, "paused, so no token was asked for"
        where = best.address if best else "this server alone"
        served = deliveries()
        if not (why_not := await self._probe(best)):
            return True, f"generated a token through {where}"
        healthy = not (self._context.engine.stalled_s or (best and best.why_suspect))
        if healthy and deliveries() > served:
            return True, "too busy for a probe, but requests are getting tokens"
        return False, f"no token came through {where}: {why_not}"

    async def _probe_until_cleared(self, node: Node) -> None:
        pause_s = MIN_BACKOFF_S
        while node.why_suspect:  # A restart clears it too.
            await asyncio.sleep(pause_s)
            if not node.why_unusable:
                if not await self._probe(node):
                    log.info("decode node %s: passed a probe", node.address)
                    node.why_suspect = ""
                pause_s = min(2 * pause_s, MAX_BACKOFF_S)
        del self._clearing[node]

    async def _probe(self, node: Node | None) -> str:
        """Returns what went wrong, or ""."""
        placement = Placement(self._context, request := _request())
        self.running += 1
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S), self._gate.hold() as weights:
                await weights.acquire(request.timeline)
                await placement.reserve()
                if node and node.why_unusable:
                    return node.why_unusable
                if node:
                    await placement.allocate(
                        node, self._connections.of(node), can_leave=lambda: True
                    )
                await run_stages(request, placement)
            return ""
        except TimeoutError:
            return f"it took over {PROBE_TIMEOUT_S:g} s"
        except Interrupted:
            return "this server was paused"
        except (NodeFull, Preemption):
            return "it is full"
        except (NodeFault, RequestFailure) as failure:
            if node and isinstance(failure, NodeFault):
                self.suspect(node, str(failure))
            return str(failure)
        finally:
            self.running -= 1
            placement.close()


def _request() -> Request:
    name, salt = "probe", secrets.token_hex(8)  # A new salt defeats the cache, so KV has to move.
    output = OutputState([ChoiceState(0, SAMPLING)])
    timeline = Timeline(name, asyncio.get_running_loop().time)
    return Request(
        id=name,
        prompt=[0],
        cache_extras=CacheKeyExtras(salt),
        sampling=SAMPLING,
        output=output,
        local_only=False,
        timeline=timeline,
        probe=True,
    )
