"""Places a request: blocks here and, unless it runs locally, a lease on a decode node."""

import asyncio
import contextlib
import logging
import operator
from collections.abc import Callable, Iterator
from functools import partial

from common.errors import RequestFailure
from common.latency.costs import Work
from common.settings import PrefillSettings
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.elastic.decision import is_as_cached
from load_balancer.elastic.placer import MAX_REFUSALS
from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from load_balancer.policy import Balancer, Hints
from prefill_server.request import Request
from prefill_server.reuse.finder import KVFinder
from prefill_server.routing.candidates import Candidates
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.elastic import ElasticRouting, prompt_may_leave
from prefill_server.routing.failover import Failover
from prefill_server.routing.faults import Interrupted, NodeFault, NodeFull
from prefill_server.routing.placement import Placement
from prefill_server.routing.probes import Probes
from prefill_server.routing.tickets import Tickets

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

    def __init__(self, message: str, *, some_are_full: bool) -> None:
        super().__init__(message)
        self.some_are_full = some_are_full


class Router:
    def __init__(
        self,
        settings: PrefillSettings,
        context: RoutingContext,
        *,
        fleet: Fleet,
        connections: Connections,
        probes: Probes,
        is_adapter_pending: Callable[[Node, str], bool],
        finder: KVFinder,
        elastic: ElasticRouting | None,
    ) -> None:
        self._finder, self._elastic = finder, elastic
        self._settings, self._context, self._fleet = settings, context, fleet
        self._connections, self._probes = connections, probes
        self._is_adapter_pending = is_adapter_pending
        self._balancer = Balancer(fleet.nodes, weighted=settings.balancer == "weighted")
        self._candidates = Candidates(settings, fleet.nodes, context.engine.config)
        self._clock = asyncio.get_running_loop().time
        self._moving = 0
        self.failover = Failover(probes, context.telemetry)
        self.unread_logprobs = context.unread_logprobs

    async def place(self, request: Request) -> Placement:
        """A running request that finds no decode node waits for one, for up to --node-wait."""
        is_running = request.output.has_output or request.route.failovers
        gives_up_at = self._clock() + (self._settings.node_wait if is_running else 0)
        while True:
            try:
                return await self._place_in_time(request)
            except NoNode as failure:
                has_attempts = request.faults.count < self._settings.max_attempts
                if not (has_attempts and self._clock() < gives_up_at):
                    raise self._candidates.unplaced(request, str(failure)) from None
            log.debug("request %s: waits for a decode node", request.id)
            while self._clock() < gives_up_at:
                await asyncio.sleep(REFRESH_INTERVAL_S)
                if self._candidates.acceptable(request, set()):
                    break

    async def _place_in_time(self, request: Request) -> Placement:
        request.timeline.enter("queue")
        try:
            async with asyncio.timeout(self._settings.max_wait):
                placement = await self._place(request)
            if request.leaves_this_server and placement.node:
                request.route.moves += 1
            elif request.leaves_this_server:  # No node took it: back off until its output doubles.
                request.move_checked_at = 2 * request.output.length
            return placement
        except TimeoutError:
            raise RequestFailure(
                errors.ERROR_REASON_WAITED_TOO_LONG,
                f"it waited {self._settings.max_wait:g} s to run or for KV blocks (--max-wait)",
            ) from None
        finally:
            request.leaves_this_server = False

    def first_token_hold_s(self, request: Request, placement: Placement) -> float:
        node = placement.node
        return self._elastic.first_token_hold_s(request, node) if self._elastic and node else 0.0

    def should_leave(self, request: Request, placement: Placement) -> bool:
        """True if a stream that elastic placement kept here should now be placed on a node.

        Unlike a move, this placement ends first, because its blocks may be what prompts wait for.
        """
        is_kept = not placement.node and request.route.reason in ("decode_busy", "fallback")
        if not (self._elastic and is_kept):
            return False
        return self._elastic.should_leave(request, partial(self._candidates.is_healthy, request))

    def should_move(self, request: Request, placement: Placement) -> bool:
        """True if its node drains, or if `--split auto` kept it here and it is not alone now."""
        if placement.node:
            wanted = placement.node.draining
        else:
            stayed = request.route.reason in ("short_prompt", "cached_prompt")
            wanted = stayed and not self._is_alone()
        if not wanted or self._moving >= MAX_MOVING or self._clock() < request.stay_until:
            return False
        if placement.node and self._settings.falls_back:
            return True
        awaited = self._context.wait_queue.awaited(self._fleet.nodes)
        return self._candidates.acceptable(request, awaited) is not None

    async def move(self, request: Request) -> Placement | None:
        """Makes a new placement while the old one still stands. None if there is no room now."""
        reason, faults = request.route.reason, request.faults.count
        request.timeline.enter("queue")
        self._moving += 1
        try:
            async with asyncio.timeout(MOVE_TIMEOUT_S):
                await self._look_up(request, self._nodes_to_ask(request))
                try:
                    placement = await self._try_nodes(request)
                except NoNode as failure:
                    if not (self._settings.falls_back and request.route.decode_node):
                        raise
                    placement = await self._fall_back(request, failure)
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

    async def reconnect(self, request: Request, placement: Placement, cause: Interrupted) -> None:
        """Waits until whatever a pause of this server broke has been opened again."""
        assert placement.node
        log.info("request %s: is placed again, as this server was paused: %s", request.id, cause)
        await self._fleet.refresh(placement.node)

    async def _place(self, request: Request) -> Placement:
        is_local = request.local_only or self._settings.local_only
        await self._look_up(request, [] if is_local else self._nodes_to_ask(request))
        if not is_local and (placement := await self._try_whole_on_node(request)):
            return placement
        if self._elastic:
            self._elastic.note_prompt(request)
        if is_local:
            request.route.reason = "local_only"
        elif request.sampling.max_tokens <= 1:
            request.route.reason = "one_token"
        else:
            try:
                return await self._place_split(request)
            except NoNode as failure:
                if not self._settings.falls_back:
                    raise
                log.debug("request %s: falls back: %s", request.id, failure)
                return await self._fall_back(request, failure)
        return await self._reserve(request)

    async def _fall_back(self, request: Request, cause: NoNode) -> Placement:
        placement = await self._reserve(request)
        if self._elastic and cause.some_are_full:
            request.route.reason = "decode_busy"
        else:
            request.route.reason = "fallback"
            self._context.telemetry.fallbacks.inc()
        return placement

    async def _try_whole_on_node(self, request: Request) -> Placement | None:
        """Under `--split elastic`, asks at most one node to compute the prompt as well."""
        if not (self._elastic and prompt_may_leave(request)):
            return None
        accept, hints = partial(self._candidates.is_healthy, request), self._hints(request)
        holder = self._balancer.holder(accept, hints)
        if not (found := self._elastic.node_for_prompt(request, accept, holder=holder)):
            return None
        (node, prefill), placement = found, Placement(self._context, request)
        try:
            if not await self._allocate(request, placement, node, prefill=prefill):
                return None
        except NodeFull:
            return None
        if request.route.reason == "node_cached" and not is_as_cached(
            expected_tokens=len(request.prompt) - prefill.prompt_tokens,
            found_tokens=placement.cached_tokens,
        ):
            placement.close()
            request.timeline.resume_queue()
            return None
        self._balancer.remember(node, hints)
        return placement

    async def _place_split(self, request: Request) -> Placement:
        while True:
            with contextlib.suppress(AdapterPending):
                return await self._place_in_order(request)
            await asyncio.sleep(REFRESH_INTERVAL_S)  # outside the wait queue, so as to block nobody

    async def _place_in_order(self, request: Request) -> Placement:
        with contextlib.suppress(AllFull):
            return await self._try_nodes(request)
        wait_queue = self._context.wait_queue
        with wait_queue.join(request, partial(self._candidates.is_eligible, request)) as waiter:
            tickets = Tickets(
                max_wait_s=self._settings.max_wait,
                on_turn=waiter.woken.set,
                cleanup=self._context.cleanup,
            )
            with contextlib.closing(tickets):
                while True:
                    with contextlib.suppress(AllFull):
                        return await self._try_nodes(request, tickets)
                    if placement := await self._try_here(request):
                        return placement
                    # Poll as well, for nodes that are new, or too old to have a wait queue.
                    await wait_queue.wait(waiter, poll_s=REFRESH_INTERVAL_S)

    async def _try_nodes(self, request: Request, tickets: Tickets | None = None) -> Placement:
        """Frees the local blocks after each refusal, so the two pools cannot deadlock."""
        full: set[Node] = set()
        clock, spent_s = self._clock, 0.0
        acceptable = partial(self._acceptable, request, full=full, tickets=tickets)
        while request.faults.count < self._settings.max_attempts:
            if not (acceptable() or full):
                # Under --fallback the request can run here, so it does not wait for a silent node.
                await self._fleet.recheck(include_slow=not self._settings.falls_back)
            if not acceptable():
                break
            # If a node already holds blocks for this request, it skips the local queue.
            placement = await self._reserve(request, first=bool(tickets and tickets.turn_on))
            if self._stays_local(request, placement):
                return placement
            accept, hints = acceptable(), self._hints(request)
            if not (accept and (picked := self._balancer.pick(accept, hints))):
                placement.close()  # The nodes became unusable while it waited for its blocks.
                continue
            (preferred, request.route.reason), began_at = picked, clock()
            elastic = self._elastic
            node = (
                elastic.node_for_stream(request, accept, preferred=preferred)
                if elastic
                else preferred
            )
            if node is not preferred:
                request.route.reason = "balanced" if node else "decode_busy"
            if not node:
                return placement
            self._balancer.remember(node, hints)
            faults = request.faults.count
            try:
                if await self._allocate(request, placement, node, tickets=tickets):
                    return placement
            except NodeFull:
                full.add(node)
                if elastic and len(full) >= MAX_REFUSALS:
                    raise NoNode("the nodes that were asked are full", some_are_full=True) from None
            if request.faults.count > faults:
                spent_s += clock() - began_at
            if spent_s > self._settings.retry_budget:
                break
        nodes, adapter = self._fleet.nodes, request.cache_extras.adapter
        if not self._settings.falls_back:
            if full or any(node.stalled and not node.draining for node in nodes):
                raise AllFull
            if any(self._is_adapter_pending(node, adapter) for node in nodes):
                raise AdapterPending
        raise NoNode(self._candidates.explain(request, full), some_are_full=bool(full))

    async def _allocate(
        self,
        request: Request,
        placement: Placement,
        node: Node,
        *,
        tickets: Tickets | None = None,
        prefill: Work | None = None,
    ) -> bool:
        """False after a fault or a pause. Raises `NodeFull`. Either way the placement is closed."""
        request.timeline.enter("allocate")
        try:
            with _closed_on_error(placement):
                await placement.allocate(
                    node,
                    self._connections.of(node),
                    can_leave=partial(self._candidates.can_leave, request, node),
                    tickets=tickets,
                    prefill=prefill,
                )
            return True
        except NodeFull:
            node.note_full()
            request.timeline.resume_queue()
            raise
        except Interrupted as cause:
            await self.reconnect(request, placement, cause)
        except NodeFault as fault:
            self.failover.note_retry(request, placement, fault)
        request.timeline.resume_queue()
        return False

    def _acceptable(
        self, request: Request, *, full: set[Node], tickets: Tickets | None
    ) -> Callable[[Node], bool] | None:
        """Filters for the nodes to ask next. Adds those that it has to wait for to `full`."""
        candidates, nodes = self._candidates, self._fleet.nodes
        usable = partial(candidates.is_usable, request)
        barred = self._context.wait_queue.awaited_by_older(nodes, request)
        full.update(filter(usable, barred))
        if tickets:
            tickets.keep_only(lambda node: usable(node) and node not in barred)
            while turn_on := tickets.turn_on:
                if accept := candidates.acceptable(request, set(nodes) - {turn_on}):
                    return accept
                tickets.keep_only(partial(operator.is_not, turn_on))
            full.update(tickets.queued_on)
        return candidates.acceptable(request, full)

    async def _try_here(self, request: Request) -> Placement | None:
        """Under `--split auto`, a waiting request may find that it has this server to itself."""
        if self._may_stay_local(request):
            placement = await self._reserve(request)
            if self._stays_local(request, placement):
                return placement
            placement.close()
        return None

    async def _reserve(self, request: Request, *, first: bool = False) -> Placement:
        while True:
            placement = Placement(self._context, request)
            with _closed_on_error(placement):
                prefill = self._elastic.prefill_here(request) if self._elastic else None
                if await placement.reserve(front_of_queue=first, prefill=prefill):
                    return placement
            placement.close()
            request.timeline.enter("queue")

    async def _look_up(self, request: Request, nodes: list[Node]) -> None:
        to_route = self._balancer.takes_hints or bool(self._elastic)
        request.offer = await self._finder.look_up(request, nodes, to_route=to_route)

    def _nodes_to_ask(self, request: Request) -> list[Node]:
        """The likely holders, and the node that the request is leaving."""
        nodes = self._balancer.likely_holders(self._hints(request))
        last = request.placement and request.placement.node
        return [*nodes, last] if last and last not in nodes and last in self._fleet.nodes else nodes

    def _may_stay_local(self, request: Request) -> bool:
        must_split = request.output.has_output or request.awaits_decode_call
        return self._settings.split == "auto" and not must_split and self._is_alone()

    def _stays_local(self, request: Request, placement: Placement) -> bool:
        """Under `--split auto`, keeps a request here when splitting it would gain nothing."""
        if not self._may_stay_local(request):
            return False
        short = self._settings.split_min_tokens
        if len(request.prompt) - placement.cached_tokens >= short:
            return False
        request.route.reason = "short_prompt" if len(request.prompt) < short else "cached_prompt"
        return True

    def _is_alone(self) -> bool:
        return self._context.engine.open_jobs - self._probes.running <= 1

    def _hints(self, request: Request) -> Hints:
        if len(self._fleet.nodes) < 2 and not self._elastic:
            return Hints()
        keys = request.block_keys(self._context.block_size)
        return Hints(request.routing_key, keys, held=request.offer.held)


@contextlib.contextmanager
def _closed_on_error(placement: Placement) -> Iterator[None]:
    try:
        yield
    except BaseException:
        placement.close()
        raise
