"""Failover: what happens when a decode node fails a request.

Until it passes a probe the node is a last resort, and the fault counts against the request. The
request is then placed again, and prefills its prompt and its output so far.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from common.observability.telemetry import Telemetry
from prefill_server.request import Request
from prefill_server.routing.faults import NodeFault
from prefill_server.routing.placement import Placement
from prefill_server.routing.probes import Probes

log = logging.getLogger(__name__)


class Failover:
    def __init__(self, probes: Probes, telemetry: Telemetry) -> None:
        self._probes, self._telemetry = probes, telemetry
        self._suspect_starting = asyncio.Lock()

    @contextlib.contextmanager
    def recovering(self, request: Request, placement: Placement) -> Iterator[None]:
        """Absorbs a node's fault, so that the caller's loop places the request again.

        Raises instead if the request seems to be what kills the nodes.
        """
        try:
            yield
        except NodeFault as fault:
            request.route.failovers += 1
            self._telemetry.failovers.inc()
            self._note_fault(request, placement, fault)

    def note_retry(self, request: Request, placement: Placement, fault: NodeFault) -> None:
        """The node failed before it granted a lease."""
        self._telemetry.retries.inc()
        self._note_fault(request, placement, fault)

    def start_guard(self, request: Request) -> contextlib.AbstractAsyncContextManager[None]:
        """Requests that started just as a node died restart one at a time.

        If one of them kills nodes, only that one is then blamed for the next death.
        """
        return self._suspect_starting if request.faults.fatal_starts else contextlib.nullcontext()

    def _note_fault(self, request: Request, placement: Placement, fault: NodeFault) -> None:
        node = placement.node
        assert node
        log.warning("request %s: decode node %s failed: %s", request.id, node.address, fault)
        self._probes.suspect(node, str(fault))
        request.faults.add(
            node.address,
            fault,
            stage=request.timeline.current,
            at_start=placement.awaits_first_token and not node.draining,
        )
