"""Places a request: blocks here and, unless it runs locally, a lease on a decode node."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from functools import partial

from common.errors import RequestFailure
from common.settings import PrefillSettings
from engine.kv_cache.block_pool import BlockHashes
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from load_balancer.policy import Balancer, Hints
from prefill_server.adapter_sync import AdapterSync
from prefill_server.request import Request
from prefill_server.routing.candidates import Candidates
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.failover import Failover
from prefill_server.routing.faults import NodeFault, NodeFull
from prefill_server.routing.placement import Placement
from prefill_server.routing.probes import Probes

log = logging.getLogger(__name__)

# A stream pauses while it moves to another node, so only a few move at once, with a short timeout.
MAX_MOVING = 16
MOVE_TIMEOUT_S = 2.0


class AllFull(Exception):
    """Every node that could take the request is full or stalled for now."""


class AdapterPending(Exception):
    """No node has the request's adapter yet, but it is on its way."""


class NoNode(Exception):
    """No node will take the request."""


class Router:
    def __init__(
        self,
        settings: PrefillSettings,
        context: RoutingContext,
        *,
        fleet: Fleet,
        connections: Connections,
        probes: Probes,
        adapter_sync: AdapterSync,
    ) -> None:
        self._settings, self._context, self._fleet = settings, context, fleet
        self._connections, self._probes, self._adapter_sync = connections, probes, adapter_sync
        self._balancer = Balancer(fleet.nodes, weighted=settings.balancer == "weighted")
        self._candidates = Candidates(settings, fleet.nodes, context.block_size)
        self._clock = asyncio.get_running_loop().time
        self._moving = 0
        self.failover = Failover(probes, context.telemetry)

    async def place(self, request: Request) -> Placement:
        request.timeline.enter("queue")
        try:
            async with asyncio.timeout(self._settings.max_wait):
                return await self._place(request)
        except TimeoutError:
            raise RequestFailure(
                errors.ERROR_REASON_WAITED_TOO_LONG,
                f"no turn or KV room came within {self._settings.max_wait:g} s (--max-wait)",
            ) from None

    def should_move(self, request: Request, placement: Placement) -> bool:
        """True if its node drains, or if `--split auto` kept it here and it is not alone now."""
        if placement.node:
            wanted = placement.node.draining
        else:
            stayed = request.route.reason in ("short_prompt", "cached_prompt")
            wanted = stayed and not self._is_alone()
        if not wanted or self._moving >= MAX_MOVING or self._clock() < request.stay_until:
            return False
        if placement.node and self._settings.fallback:
            return True
        return (
            not self._context.wait_queue and self._candidates.acceptable(request, set()) is not None
        )

    async def move(self, request: Request) -> Placement | None:
        """Makes a new placement while the old one still stands. None if there is no room now."""
        reason, faults = request.route.reason, request.faults.count
        request.timeline.enter("queue")
        self._moving += 1
        try:
            async with asyncio.timeout(MOVE_TIMEOUT_S):
                try:
                    placement = await self._try_nodes(request)
                except NoNode:
                    if not (self._settings.fallback and request.route.decode_node):
                        raise
                    placement = await self._fall_back(request)
        except (TimeoutError, AllFull, AdapterPending, NoNode):
            request.route.reason, request.stay_until = reason, self._clock() + MOVE_TIMEOUT_S
            request.timeline.enter("decode")
            return None
        finally:
            self._moving -= 1
            request.faults.count = faults  # A move does not use up --max-attempts.
        request.route.moves += 1
        return placement

    def note_preemption(self, request: Request) -> None:
        request.route.evictions += 1
        self._context.telemetry.preemptions.inc()

    async def _place(self, request: Request) -> Placement:
        if request.local_only or self._settings.local_only:
            request.route.reason = "local_only"
        elif request.sampling.max_tokens <= 1:
            request.route.reason = "one_token"
        else:
            try:
                return await self._place_split(request)
            except NoNode as failure:
                if not self._settings.fallback:
                    raise self._candidates.unplaced(request, str(failure)) from None
                log.debug("request %s: falls back: %s", request.id, failure)
                return await self._fall_back(request)
        return await self._reserve(request)

    async def _fall_back(self, request: Request) -> Placement:
        placement, request.route.reason = await self._reserve(request), "fallback"
        self._context.telemetry.fallbacks.inc()
        return placement

    async def _place_split(self, request: Request) -> Placement:
        while True:
            with contextlib.suppress(AdapterPending):
                return await self._place_in_order(request)
            await asyncio.sleep(REFRESH_INTERVAL_S)  # outside the wait queue, so as to block nobody

    async def _place_in_order(self, request: Request) -> Placement:
        wait_queue = self._context.wait_queue
        if not wait_queue:
            with contextlib.suppress(AllFull):
                return await self._try_nodes(request)
        async with wait_queue.join(request.effective_arrival) as first:
            while True:
                await first.wait()
                with contextlib.suppress(AllFull):
                    return await self._try_nodes(request)
                # Poll as well: nothing announces the room that other prefill servers free.
                await wait_queue.wait_for_room(max_s=REFRESH_INTERVAL_S)

    async def _try_nodes(self, request: Request) -> Placement:
        """Frees the local blocks after each refusal, so the two pools cannot deadlock."""
        full: set[Node] = set()
        clock, spent_s = self._clock, 0.0
        while request.faults.count < self._settings.max_attempts:
            if not (full or self._candidates.acceptable(request, full)):
                # Under --fallback the request can run here, so it does not wait for a silent node.
                await self._fleet.recheck(include_slow=not self._settings.fallback)
            if not self._candidates.acceptable(request, full):
                break
            placement = await self._reserve(request)
            if self._stays_local(request, placement):
                return placement
            accept, hints = self._candidates.acceptable(request, full), self._hints(request)
            if not (picked := accept and self._balancer.pick(accept, hints)):
                placement.close()  # The nodes became unusable while it waited for its blocks.
                continue
            (node, request.route.reason), began_at = picked, clock()
            self._balancer.remember(node, hints)
            request.timeline.enter("allocate")
            try:
                with _closed_on_error(placement):
                    can_leave = partial(self._candidates.can_leave, request, node)
                    await placement.allocate(node, self._connections.of(node), can_leave=can_leave)
                return placement
            except NodeFull:
                full.add(node)
            except NodeFault as fault:
                self.failover.note_retry(request, placement, fault)
                spent_s += clock() - began_at
            request.timeline.resume_queue()
            if spent_s > self._settings.retry_budget:
                break
        nodes, adapter = self._fleet.nodes, request.cache_extras.adapter
        if not self._settings.fallback:
            if full or any(node.stalled and not node.draining for node in nodes):
                raise AllFull
            if any(self._adapter_sync.is_pending(node, adapter) for node in nodes):
                raise AdapterPending
        raise NoNode(self._candidates.explain(request, full))

    async def _reserve(self, request: Request) -> Placement:
        placement = Placement(self._context, request)
        with _closed_on_error(placement):
            await placement.reserve()
        return placement

    def _stays_local(self, request: Request, placement: Placement) -> bool:
        """Under `--split auto`, keeps a request here when splitting it would gain nothing."""
        if (
            self._settings.split == "always"
            or request.output.has_output
            or request.awaits_decode_call
        ):
            return False
        if not self._is_alone():
            return False
        short = self._settings.split_min_tokens
        if len(request.prompt) - placement.cached_tokens >= short:
            return False
        request.route.reason = "short_prompt" if len(request.prompt) < short else "cached_prompt"
        return True

    def _is_alone(self) -> bool:
        return self._context.engine.open_jobs - self._probes.running <= 1

    def _hints(self, request: Request) -> Hints:
        if not self._balancer.takes_hints:
            return Hints()
        keys = BlockHashes(request.cache_extras, self._context.block_size).of(request.prompt)
        return Hints(request.routing_key, keys)


@contextlib.contextmanager
def _closed_on_error(placement: Placement) -> Iterator[None]:
    try:
        yield
    except BaseException:
        placement.close()
        raise
