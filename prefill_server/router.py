"""Finds a request a place: blocks here and, unless it runs locally, a lease on a decode node."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from common.errors import RequestFailure
from common.settings import PrefillSettings
from kvrelay.v1 import errors_pb2 as errors
from load_balancer import policy
from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from prefill_server.links import Links
from prefill_server.placement import Placement, Site
from prefill_server.request import Request
from prefill_server.stage_stream import NodeFault, NodeFull

log = logging.getLogger(__name__)


class AllFull(Exception):
    """Every node that could take the request is full for now."""


class NoNode(Exception):
    """No node will take the request."""


class Router:
    def __init__(self, settings: PrefillSettings, site: Site, fleet: Fleet, links: Links) -> None:
        self._settings, self._site, self._fleet, self._links = settings, site, fleet, links
        self._weight = policy.WEIGHTS[settings.balancer]
        self._line = (
            asyncio.Lock()
        )  # Requests wait for room in order, so a large one gets its turn.

    async def place(self, request: Request) -> Placement:
        request.timeline.enter("queue")
        try:
            async with asyncio.timeout(self._settings.max_wait):
                if not (request.local_only or self._settings.local_only):
                    try:
                        return await self._place_split(request)
                    except NoNode as failure:
                        if not self._settings.fallback:
                            reason = errors.ERROR_REASON_NO_DECODE_NODE
                            raise RequestFailure(reason, str(failure)) from None
                        log.debug("request %s: falls back: %s", request.id, failure)
                return await self._reserve(request)
        except TimeoutError:
            raise RequestFailure(
                errors.ERROR_REASON_WAITED_TOO_LONG,
                f"no turn or KV room came within {self._settings.max_wait:g} s (--max-wait)",
            ) from None

    def note_fault(self, request: Request, node: Node, fault: NodeFault) -> None:
        log.warning("request %s: decode node %s failed: %s", request.id, node.address, fault)
        request.faults += 1
        request.failed_nodes[node.address] = str(fault)
        self._fleet.set_aside(node, str(fault))

    async def _place_split(self, request: Request) -> Placement:
        if not self._line.locked():
            with contextlib.suppress(AllFull):
                return await self._try_nodes(request)
        async with self._line:
            while True:
                self._site.room_freed.clear()
                with contextlib.suppress(AllFull):
                    return await self._try_nodes(request)
                # Other prefill servers free room too, and nothing announces that.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._site.room_freed.wait(), REFRESH_INTERVAL_S)

    async def _try_nodes(self, request: Request) -> Placement:
        """Gives its own blocks back after each refusal, so the pools never wait on each other."""
        full: set[Node] = set()
        clock, spent_s = asyncio.get_running_loop().time, 0.0
        while request.faults < self._settings.max_attempts:
            if not self._candidates(request, full):
                if not full:
                    await self._fleet.recheck()
                if not self._candidates(request, full):
                    break
            placement = await self._reserve(request)
            if not (candidates := self._candidates(request, full)):
                placement.close()  # They went while it waited for its turn.
                continue
            node, began_at = policy.pick(candidates, self._weight), clock()
            request.timeline.enter("allocate")
            try:
                with _closed_on_error(placement):
                    await placement.allocate(node, self._fleet.stub(node), self._links.of(node))
                return placement
            except NodeFull:
                full.add(node)
            except NodeFault as fault:
                self.note_fault(request, node, fault)
                spent_s += clock() - began_at
            request.timeline.resume_queue()
            if spent_s > self._settings.retry_budget:
                break
        if full and not self._settings.fallback:
            raise AllFull
        raise NoNode(self._explain(request, full))

    async def _reserve(self, request: Request) -> Placement:
        placement = Placement(self._site, request)
        with _closed_on_error(placement):
            await placement.reserve()
        return placement

    def _candidates(self, request: Request, full: set[Node]) -> list[Node]:
        """A node that has failed this request is tried again only if there is no other."""
        nodes = [
            node
            for node in self._fleet.nodes
            if not node.why_unusable
            and node not in full
            and node.max_request_tokens >= request.most_tokens
        ]
        return [node for node in nodes if node.address not in request.failed_nodes] or nodes

    def _explain(self, request: Request, full: set[Node]) -> str:
        def why(node: Node) -> str:
            if node.why_unusable or node in full:
                return node.why_unusable or "it is full"
            if node.max_request_tokens < request.most_tokens:
                return f"it holds {node.max_request_tokens} tokens, not {request.most_tokens}"
            return request.failed_nodes.get(
                node.address, "--max-attempts or --retry-budget ran out"
            )

        reasons = "; ".join(f"{node.address}: {why(node)}" for node in self._fleet.nodes)
        return f"no decode node took the request. {reasons}"


@contextlib.contextmanager
def _closed_on_error(placement: Placement) -> Iterator[None]:
    try:
        yield
    except BaseException:
        placement.close()
        raise
