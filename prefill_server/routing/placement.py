"""One placement of a request: what it holds here and on a decode node, and how it lets go."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from common.errors import RequestFailure
from engine import messages
from engine.kv_cache.push import KVPush
from engine.messages import BeamStep, Destination, Event, Preempted, Reserved, Token
from kv_transfer.interface import TransferError
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.node import Node
from prefill_server.output.state import MAX_HELD_LOGPROB_BYTES
from prefill_server.request import Request
from prefill_server.routing.connections import Connection
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.faults import NodeFault
from prefill_server.routing.stage_stream import CacheLoaded, Leased, Reply, StageStream, Stalled

T = TypeVar("T")

PROGRESS = cast(type[messages.Progress], messages.Progress)
OVERDUE_AFTER_S = 0.25  # for a lease, which a node gives between two of its steps


class Preemption(Exception):
    """The request lost its blocks: to older requests, or because its client is not reading."""


@dataclass(frozen=True)
class Flushed:
    pass


class Placement:
    """The engine and the node report to one inbox, so any wait also hears of any failure."""

    def __init__(self, context: RoutingContext, request: Request) -> None:
        self.node: Node | None = None
        self._context, self._request = context, request
        self._inbox: asyncio.Queue[Event | Reply | Flushed] = asyncio.Queue()
        self._post: Callable[[Event | Reply | Flushed], None] = self._inbox.put_nowait
        if logprobs_params := request.sampling.logprobs_params:
            self._max_mail = MAX_HELD_LOGPROB_BYTES // logprobs_params.size_bytes(
                context.vocab_size
            )
            self._post = self._post_within_bounds
        self._job_id = context.engine.open(self._post)
        self.cached_tokens = self._counted_bytes = 0
        self.starting = False  # GENERATE has gone, and no token has come of it
        self._reserved = Reserved([], {})
        self._samples = 0  # tokens, and steps of a beam search, that have come
        self._checksum: int | None = None
        self._closed = False
        self._stream: StageStream | None = None
        self._destination: Destination | None = None

    async def reserve(self) -> None:
        request, output = self._request, self._request.output
        work = messages.JobInput(
            *(request.prompt, request.cache_extras, output.outputs(), request.rank),
            beam_width=request.sampling.beam_width,
            retention=request.retention,
            input_embeddings=request.input_embeddings,
        )
        reserve = messages.Reserve(
            *(self._job_id, work, output.begun or request.probe, request.priority),
            readout=output.readout,
            pin_id=request.pin_id,
        )
        self._context.engine.send(reserve)
        self._reserved = await self._expect(Reserved)
        cached = self._reserved.tables[0].cached_blocks * self._context.block_size
        self.cached_tokens = min(cached, len(request.prompt))

    async def allocate(
        self, node: Node, connection: Connection, can_leave: Callable[[], bool]
    ) -> None:
        """A node that stalls is left only if `can_leave`. Waiting is better than failing."""

        def hear(reply: Reply) -> None:
            if not isinstance(reply, Stalled):
                self._post(reply)
            elif can_leave():
                why = "its engine makes no progress"
                self._post(NodeFault(errors.ERROR_REASON_NODE_STALLED, why))

        self._stream = StageStream(connection, hear, lambda: self._context.engine.steps)
        self._stream.allocate(self._request, self._context.fingerprint, self._context.ranks.count)
        self.node = node
        node.own_requests += 1
        lease = await self._await_lease(node)
        push = KVPush(connection.link, lease.regions, lease.pool_blocks)
        self._destination = Destination(push, lease.tables)

    async def prefill(self) -> None:
        """Computes each choice's next token, pushing each layer to the node if there is one."""
        request, output, destination = self._request, self._request.output, self._destination
        if request.cached_tokens is None:
            request.cached_tokens = self.cached_tokens
            if not request.probe:
                self._context.telemetry.prompt_tokens.inc(len(request.prompt))
                self._context.telemetry.cached_tokens.inc(self.cached_tokens)
        request.route.decode_node = str(self.node.address) if self.node else ""
        request.route.transport = destination.push.link_set.transport if destination else ""
        run = messages.Run(
            *(self._job_id, request.sampling),
            destination=destination,
            matcher=request.matcher,
            beam_totals=output.beam_totals,
            probe=request.probe,
        )
        self._context.engine.send(run)
        due = output.unfinished if destination and not request.sampling.beam_width else 1
        while self._samples < due and not output.finished:
            await self.receive_tokens()

    async def flush(self) -> None:
        self._context.spawn(self._report_flush())
        await self._expect(Flushed)
        self._count_bytes()
        self._measure_transfer()
        if self._context.checksums and self._destination:
            held, tables = self._reserved.blocks, self._destination.tables.values()
            sent = [block for it in tables for block in held[it.choice][it.cached_blocks :]]
            parts = [
                (it.source, it.source_heads) for it in self._destination.push.link_set.head_routes
            ]
            self._checksum = await self._context.ranks.checksum(sent, parts)
        self._context.engine.release(self._job_id)  # The blocks stay as prefix cache.

    async def load_cache(self) -> None:
        assert self._stream
        self._stream.load_cache(self._checksum)
        await self._expect(CacheLoaded)

    def generate(self) -> None:
        assert self._stream
        self._stream.generate(self._request)
        self.starting = self._inbox.empty()  # or the node had already failed

    async def receive_tokens(self) -> None:
        """Waits for a token, and takes all that are ready with it."""
        output = self._request.output
        while True:
            progress = await self._expect(PROGRESS)
            self._samples += isinstance(progress, (Token, BeamStep))
            if (ended := output.take(progress)) is not None and not output.finished:
                self._stop(ended)
            if self.starting:
                self.starting, self._request.faults.fatal_starts = False, 0
            self._context.deliveries += not self._request.probe
            if self._inbox.empty() or output.finished:
                return self._measure_tokens()

    def preempt(self) -> None:
        """Lets go of everything, from outside. The request learns of it at its next wait."""
        self._post(Preempted())
        self.close()

    def close(self) -> None:
        """The one way out for all that it holds. It never waits, so it cannot be cut short."""
        if self._closed:
            return
        self._closed = True
        if self._destination:
            self._destination.push.stop()
            self._count_bytes()
        else:
            self._context.engine.release(self._job_id)
        if self._stream and self.node:
            self.node.own_requests -= 1
            self._context.spawn(self._wind_down(self._stream))

    def _post_within_bounds(self, mail: Event | Reply | Flushed) -> None:
        """Scores are large, and must not pile up for a client that reads them slowly."""
        self._inbox.put_nowait(mail)
        if self._inbox.qsize() == self._max_mail:
            asyncio.get_running_loop().call_soon(self.preempt)

    def _stop(self, choice: int) -> None:
        """An engine does not know of stop strings, and would run on."""
        if self._stream:
            self._stream.stop_choice(choice)
        else:
            self._context.engine.send(messages.Stop(self._job_id, choice))

    async def _await_lease(self, node: Node) -> Leased:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OVERDUE_AFTER_S):
                return await self._expect(Leased)
        # Requests that are bound for other nodes must not wait behind this one.
        self._context.engine.send(messages.Park(self._job_id))
        node.overdue += 1
        try:
            return await self._expect(Leased)
        finally:
            node.overdue -= 1

    def _measure_tokens(self) -> None:
        request, telemetry = self._request, self._context.telemetry
        if self._samples and not request.probe:
            last_s, request.last_token_s = request.last_token_s, request.timeline.elapsed_s
            if last_s is None:
                telemetry.ttft_s.observe(request.last_token_s + (request.upstream_s or 0))
            else:
                telemetry.itl_s.observe(request.last_token_s - last_s)

    def _measure_transfer(self) -> None:
        assert self._destination
        if (push := self._destination.push).in_flight_s and not self._request.probe:
            self._context.telemetry.transfer_bytes.observe(push.size_bytes)
            self._context.telemetry.transfer_rate.observe(push.size_bytes / push.in_flight_s)

    def _count_bytes(self) -> None:
        assert self._destination
        push = self._destination.push
        new_bytes, self._counted_bytes = (
            push.size_bytes - self._counted_bytes,
            push.size_bytes,
        )
        self._request.route.transferred_bytes += new_bytes
        if not self._request.probe:
            self._context.sent_bytes[push.link_set.transport] += new_bytes

    async def _report_flush(self) -> bool:
        assert self._destination
        try:
            await self._destination.push.finish()
        except TransferError as error:
            message = f"the KV transfer failed: {error}"
            self._post(NodeFault(errors.ERROR_REASON_TRANSFER_FAILED, message))
            return False
        self._post(Flushed())
        return True

    async def _wind_down(self, stream: StageStream) -> None:
        """Neither pool may reuse a block under a put in flight."""
        landed = not self._destination or await self._report_flush()
        self._context.engine.release(self._job_id)
        if landed:
            await stream.release()
        else:
            stream.abandon()  # Bytes may still be on their way, so the node must fence them.
        if self._destination:
            self._context.wait_queue.note_room()

    async def _expect(self, kind: type[T]) -> T:
        mail = await self._inbox.get()
        if isinstance(mail, kind):
            return mail
        if isinstance(mail, Exception):
            raise mail
        if isinstance(mail, Preempted):
            raise Preemption
        if isinstance(mail, messages.Rejected):
            raise RequestFailure(errors.ERROR_REASON_SAMPLING_FAILED, mail.cause)
        if isinstance(mail, messages.Failed):
            raise RequestFailure(errors.ERROR_REASON_INTERNAL, f"the engine failed: {mail.cause}")
        message = f"it sent {type(mail).__name__} out of turn"
        raise NodeFault(errors.ERROR_REASON_NODE_FAILED, message)
