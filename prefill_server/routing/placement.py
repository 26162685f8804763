"""One placement of a request: its local blocks, its lease, and a method for each stage.

`stages.py` calls them in order.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from common.errors import RequestFailure
from common.latency.costs import Work
from engine import messages
from engine.kv_cache.push import source_blocks
from engine.messages import BeamStep, Destination, Event, Preempted, Reserved, Token
from kv_transfer.interface import TransferError
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.node import Node
from prefill_server.request import Request, SendUpdate
from prefill_server.reuse.loading import load_reserved
from prefill_server.reuse.offer import KVOffer
from prefill_server.routing.connections import Connection
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.faults import Interrupted, NodeFault, Queued
from prefill_server.routing.inbox import Inbox
from prefill_server.routing.stage_stream import CacheLoaded, Leased, Reply, StageStream, Stalled
from prefill_server.routing.tickets import Tickets
from serving.ranks import Push

log = logging.getLogger(__name__)

T = TypeVar("T")

PROGRESS = cast(type[messages.Progress], messages.Progress)
LEASE_OVERDUE_AFTER_S = 0.25  # A node grants leases between two of its steps.
LOAD_PATIENCE_S = 2.0  # how much longer than computing the KV would take a request waits for it
PAUSE_LAG_S = 5.0  # the longest that it takes to replace the connections that a pause has broken


class Preemption(Exception):
    """The request lost its blocks: to older requests, or because its client is not reading."""


@dataclass(frozen=True)
class Flushed:
    """Every put has landed in the node's pool."""


@dataclass(frozen=True)
class Fetched:
    """Loading has ended."""

    is_complete: bool


@dataclass(frozen=True)
class HoldEnded:
    """The first token has waited as long as it may for the second."""

    emit: SendUpdate


InboxItem = Event | Reply | Fetched | Flushed | HoldEnded | Interrupted


class Placement:
    """The engine and the node report to one inbox, so a failure of either ends any wait."""

    def __init__(self, context: RoutingContext, request: Request) -> None:
        self.node: Node | None = None  # None if the request runs locally
        self.prefills_on_node = False
        self.cached_tokens = 0
        self.awaits_first_token = False  # GENERATE has been sent, and no token has come back
        self._context, self._engine, self._request = context, context.engine, request
        self._inbox = Inbox[InboxItem]()
        self._post: Callable[[InboxItem], None] = self._inbox.put
        self._clock = asyncio.get_running_loop().time
        self._opened_at = self._clock()
        self._logprob_bytes = 0  # of one token
        if params := request.sampling.logprobs_params:
            self._logprob_bytes = params.size_bytes(context.vocab_size)
            self._post = self._post_or_preempt
        self._job_id = self._engine.open_job(self._post)
        self._samples = 0  # tokens or beam steps received
        self._holds_tokens = False  # Its prefill has made tokens that the client has yet to get.
        self._hold_timer: asyncio.TimerHandle | None = None
        self._counted_bytes = 0
        self._checksum: int | None = None
        self._closed = False
        self._loading: asyncio.Future[None] | None = None
        self._stream: StageStream | None = None
        self._push: Push | None = None
        self._destination: Destination | None = None

    async def reserve(self, *, front_of_queue: bool = False, prefill: Work | None = None) -> bool:
        """Waits until this server's scheduler has given the request blocks, and loads its offer.

        False if the load fell short. The offer is then smaller, and this placement is of no use.
        The engine's load includes `prefill` from now on.
        """
        request, output = self._request, self._request.output
        job_input = messages.JobInput(
            prompt=request.prompt,
            cache_extras=request.cache_extras,
            block_keys=request.block_keys(self._context.block_size),
            outputs=output.unfinished_outputs(),
            arrived_at=request.effective_arrival,
            beam_width=request.sampling.beam_width,
            retention=request.retention,
            input_embeddings=request.input_embeddings,
            target_itl_s=self._context.target_itl_s,
        )
        reserve = messages.Reserve(
            self._job_id,
            job_input,
            front_of_queue=front_of_queue or output.has_output or request.probe,
            priority=request.priority,
            readout=output.readout,
            pin_id=request.pin_id,
            loadable=set(request.offer.sources),
        )
        self._engine.send(reserve, prefill)
        reserved = await self._expect(Reserved)
        self._note_cached(reserved.cached_blocks)
        return not reserved.to_load or await self._fetch(reserved)

    async def allocate(
        self,
        node: Node,
        connection: Connection,
        *,
        can_leave: Callable[[], bool],
        tickets: Tickets | None = None,
        prefill: Work | None = None,
    ) -> None:
        """ALLOCATE. With `tickets`, it joins a full node's wait queue, or claims its turn there.

        With `prefill`, the node computes that too, and no blocks are needed here.

        If the node stalls later, the request leaves it only when `can_leave`. With nowhere else to
        go, waiting is better than failing.
        """

        def on_reply(reply: Reply) -> None:
            if type(reply) is Token:
                self._post(reply)
            elif isinstance(reply, NodeFault):
                self._post_fault(reply, since=self._clock())
            elif not isinstance(reply, Stalled):
                self._post(reply)
            elif can_leave():
                why = "its engine makes no progress"
                self._post(NodeFault(errors.ERROR_REASON_NODE_STALLED, why))

        context, self.prefills_on_node = self._context, prefill is not None
        if stream := tickets.take(node) if tickets else None:
            stream.redirect(on_reply)
            stream.claim()
        else:
            stream = StageStream(connection, post=on_reply, progress=lambda: context.engine.steps)
            stream.allocate(
                self._request,
                context.fingerprint,
                ranks=context.ranks.info.count,
                max_wait_s=tickets.max_wait_s if tickets else 0,
                target_itl_s=context.target_itl_s,
                prefill_on_node=self.prefills_on_node,
            )
        self.node, self._stream = node, stream
        node.own_requests += 1
        work = self._request.streams.plus(prefill or Work())
        node.unreported = node.unreported.plus(work)
        try:
            lease = await self._await_lease(node)
        except Queued:
            if tickets:
                tickets.add(node, stream)
                self._stream = None
                node.own_requests -= 1
            raise
        finally:
            node.unreported = node.unreported.minus(work)
        node.note_load(lease.load)
        if self.prefills_on_node:
            return self._note_cached(lease.tables[0].cached_blocks)
        takes_draft_kv = lease.draft_digest == self._engine.config.draft_digest != ""
        self._push = context.ranks.open_push(
            self._job_id,
            connection.link_set,
            regions=lease.regions,
            pool_blocks=lease.pool_blocks,
            draft_offset=lease.draft_offset if takes_draft_kv else None,
        )
        self._destination = Destination(self._push.id, lease.tables, takes_draft_kv)

    async def prefill(self) -> None:
        """Computes each choice's next token, pushing each layer to the node if there is one."""
        request, output = self._request, self._request.output
        self._note_start()
        if self.prefills_on_node:
            assert self._stream
            # Not counted as a fatal start: a node may well die by chance during a long prefill.
            self._stream.generate(request)
            return await self.receive_tokens()
        run = messages.Run(
            self._job_id,
            request.sampling,
            destination=self._destination,
            grammar_id=request.grammar_id,
            beam_totals=output.beam_totals,
            probe=request.probe,
        )
        self._engine.send(run, None if self.node else request.streams)
        expected = output.unfinished if self._push and not request.sampling.beam_width else 1
        while self._samples < expected and not output.finished:
            await self.receive_tokens(holds=bool(self._push))

    async def send_first_token(self, emit: SendUpdate, *, hold_s: float = 0.0) -> None:
        """With `hold_s`, the token goes with the next one, or after that long."""
        if hold_s:
            loop = asyncio.get_running_loop()
            self._hold_timer = loop.call_later(hold_s, self._inbox.put, HoldEnded(emit))
            return
        if self._holds_tokens:
            self._holds_tokens = False
            self._context.metrics.note_delivery(self._request, has_tokens=True)
        await emit()

    async def flush(self) -> None:
        """Waits until the KV has landed on the node, and then frees the blocks here."""
        assert self._push and self._destination
        self._context.cleanup.spawn(self._report_flush(self._push))
        await self._expect(Flushed)
        self._count_bytes(self._push)
        self._context.metrics.note_transfer(self._request, self._push)
        if self._context.checksums:
            tables = self._destination.tables
            sent = source_blocks(self._push.runs, (block for it in tables for block in it.blocks))
            parts = [(it.source, it.source_heads) for it in self._push.link_set.head_routes]
            self._checksum = await self._context.ranks.checksum(sent, parts)
        self._engine.release(self._job_id)  # The blocks stay in the prefix cache.

    async def load_cache(self) -> None:
        assert self._stream and self._push
        self._stream.load_cache(self._checksum, has_draft_kv=self._push.draft_offset is not None)
        await self._expect(CacheLoaded)

    def generate(self) -> None:
        assert self._stream
        self._stream.generate(self._request)
        # If a fault is already queued, the node died before GENERATE: do not blame this request.
        self.awaits_first_token = not self._inbox.items

    async def receive_tokens(self, *, holds: bool = False) -> None:
        """Waits for a token, and takes all that are ready with it."""
        request, output = self._request, self._request.output
        if self._logprob_bytes:  # The tokens that were taken before have been written.
            self._context.unread_logprobs.clear(request)
            self._context.unread_logprobs.add(request, len(self._inbox.items) * self._logprob_bytes)
        if not (items := self._inbox.items):
            await self._inbox.filled()
        while True:
            is_token = type(items[0]) is Token
            progress: Any = items.popleft() if is_token else await self._expect(PROGRESS)
            self._samples += is_token or isinstance(progress, (Token, BeamStep))
            if (ended := output.apply(progress)) is not None and not output.finished:
                self._stop_choice(ended)
            if self.awaits_first_token:
                self.awaits_first_token, request.faults.fatal_starts = False, 0
            if not (items and output.unfinished):
                break
        if self._hold_timer:
            self._hold_timer.cancel()
        self._holds_tokens = holds and output.unfinished > 0
        has_tokens = self._samples > 0 and not self._holds_tokens
        self._context.metrics.note_delivery(request, has_tokens=has_tokens)

    def preempt(self) -> None:
        """Frees everything, from outside the request. Its next wait raises `Preemption`."""
        self._inbox.put(Preempted())
        self.close()

    def close(self) -> None:
        """The only way to free a placement. It never waits, so cancellation cannot interrupt it."""
        if self._closed:
            return
        self._closed = True
        if self._push:
            self._context.ranks.close_push(self._push)
            self._count_bytes(self._push)
        elif self._loading and not self._loading.done():
            self._loading.add_done_callback(lambda _: self._engine.release(self._job_id))
        else:
            self._engine.release(self._job_id)
        if self._stream and self.node:
            self.node.own_requests -= 1
            self._context.cleanup.spawn(self._wind_down(self._stream))

    async def _fetch(self, reserved: Reserved) -> bool:
        request, context = self._request, self._context

        async def load(offer: KVOffer) -> None:
            self._post(
                Fetched(await load_reserved(context, offer, job_id=self._job_id, reserved=reserved))
            )

        request.timeline.enter("fetch")
        self._loading = context.cleanup.spawn(load(request.offer))
        end = reserved.cached_blocks * context.block_size
        work = Work.of_prompt(end - reserved.loaded_blocks * context.block_size, end)
        for wait_s in (
            LEASE_OVERDUE_AFTER_S,
            self._engine.load.costs.step_s(work) + LOAD_PATIENCE_S,
        ):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    return (await self._expect(Fetched)).is_complete
            self._engine.send(messages.Park(self._job_id))  # Other prompts must not wait for it.
        log.info("request %s: its KV is slow to load, so it is computed", request.id)
        request.offer = KVOffer(held=request.offer.held)
        return False

    def _note_cached(self, blocks: int) -> None:
        cached = blocks * self._context.block_size
        self.cached_tokens = min(cached, len(self._request.prompt))

    def _note_start(self) -> None:
        request, route, metrics = self._request, self._request.route, self._context.metrics
        if request.cached_tokens is None:
            request.cached_tokens = self.cached_tokens
            metrics.note_prompt(request, self.cached_tokens)
        route.decode_node = str(self.node.address) if self.node else ""
        route.transport = self._push.link_set.transport if self._push else ""
        route.placement = "split" if self._push else "node" if self.node else "local"
        metrics.note_placement(request)

    def _post_or_preempt(self, item: InboxItem) -> None:
        """Logprobs are large, so a client that lets too many pile up is preempted."""
        if self._closed:
            return
        self._inbox.put(item)
        if isinstance(item, (Token, BeamStep)):
            unread = self._context.unread_logprobs
            unread.add(self._request, self._logprob_bytes)
            if unread.is_over_limit(self._request):
                self.preempt()

    def _post_fault(self, fault: NodeFault, *, since: float) -> None:
        """Posts `Interrupted` instead, if this process's own pause may have caused the fault."""
        paused = self._context.pauses.explains(since=since, max_lag_s=PAUSE_LAG_S)
        # A pause cannot cause NODE_SILENT, which is counted in heartbeats.
        excused = paused and fault.reason != errors.ERROR_REASON_NODE_SILENT
        self._post(Interrupted(str(fault)) if excused else fault)

    def _stop_choice(self, choice: int) -> None:
        """Engines know nothing of stop strings, so they have to be told."""
        if self._stream:
            self._stream.stop_choice(choice)
        else:
            self._engine.send(messages.Stop(self._job_id, choice))

    async def _await_lease(self, node: Node) -> Leased:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEASE_OVERDUE_AFTER_S):
                return await self._expect(Leased)
        if not self.prefills_on_node:  # Requests for other nodes must not wait behind this one.
            self._engine.send(messages.Park(self._job_id))
        node.overdue += 1
        try:
            return await self._expect(Leased)
        finally:
            node.overdue -= 1

    def _count_bytes(self, push: Push) -> None:
        counted, self._counted_bytes = self._counted_bytes, push.size_bytes
        self._context.metrics.note_sent(self._request, push, self._counted_bytes - counted)

    async def _report_flush(self, push: Push) -> bool:
        try:
            await push.finish()
        except TransferError as error:
            message = f"the KV transfer failed: {error}"
            fault = NodeFault(errors.ERROR_REASON_TRANSFER_FAILED, message)
            self._post_fault(fault, since=self._opened_at)
            return False
        self._post(Flushed())
        return True

    async def _wind_down(self, stream: StageStream) -> None:
        """Waits for the puts in flight, and only then frees the local blocks and the lease."""
        landed = not self._push or await self._report_flush(self._push)
        self._engine.release(self._job_id)
        if self._push:
            self._count_bytes(self._push)
        if landed:
            await stream.release()
        else:
            stream.abandon()  # Bytes may still be on their way, so the node must fence them.
        if self._push:
            self._context.wait_queue.note_room()

    async def _expect(self, kind: type[T]) -> T:
        while True:
            if not self._inbox.items:
                await self._inbox.filled()
            if not isinstance(item := self._inbox.items.popleft(), HoldEnded):
                break
            await self.send_first_token(item.emit)
        if isinstance(item, kind):
            return item
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Preempted):
            raise Preemption
        if isinstance(item, messages.Rejected):
            raise RequestFailure(errors.ERROR_REASON_SAMPLING_FAILED, item.cause)
        if isinstance(item, messages.Failed):
            raise RequestFailure(errors.ERROR_REASON_INTERNAL, f"the engine failed: {item.cause}")
        message = f"it sent {type(item).__name__} out of turn"
        raise NodeFault(errors.ERROR_REASON_NODE_FAILED, message)
