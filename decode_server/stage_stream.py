"""The decode node's end of one stage stream: ALLOCATE, LOAD_CACHE, GENERATE and release."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from common.errors import RequestFailure, invalid_field
from common.latency.wire import load_message
from common.observability.tracing import Span
from decode_server.admission import Admission, node_full
from decode_server.cached_kv import CachedKV
from decode_server.leases import Lease, Revoked, Tick
from decode_server.state import NodeState
from decode_server.token_feed import MAX_OVERFLOW_BYTES, TokenFeedWriter
from decode_server.validation import check_allocate, check_generate
from decode_server.wait_queue import AskAgain, Dismissed
from engine import messages
from engine.client import CallRejected
from engine.kv_cache.capacity import shared_blocks
from engine.sampling.params import LogprobsParams
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from serving import proto_convert

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HungUp:
    """The prefill server's side of the stream has ended, or was cancelled."""


@dataclass(frozen=True)
class Checked:
    """The blocks' checksum has been compared with the writer's."""

    intact: bool


@dataclass(frozen=True)
class Prepared:
    pass


@dataclass(frozen=True)
class CaughtUp:
    """The prefill server has read the last token of a request that overflowed its feed."""


InboxItem = (
    pb.RelayRequest
    | HungUp
    | Checked
    | Prepared
    | CaughtUp
    | messages.Event
    | Revoked
    | Tick
    | AskAgain
    | Dismissed
    | RequestFailure  # a message that could not be decoded
)
Send = Callable[[pb.RelayResponse], Awaitable[None]]


class StageHandler:
    """Everything but tokens comes to one inbox, and is handled in order. Tokens go to the feed."""

    def __init__(
        self,
        node: NodeState,
        request: pb.Allocate,
        *,
        cached_kv: CachedKV,
        inbox: asyncio.Queue[InboxItem],
        send: Send,
    ) -> None:
        check_allocate(node, request)
        self._node, self._request, self._inbox, self._send = node, request, inbox, send
        self._cached_kv, self._clock = cached_kv, asyncio.get_running_loop().time
        self._deadline = self._clock() + (request.timeout_ms / 1000 or math.inf)
        self._expected: str | None = None  # the next stage
        self._sampling = proto_convert.parse_sampling(request.sampling)
        self._grammar_id: int | None = None
        self._has_draft_kv = False
        self._background: asyncio.Task[None] | None = None  # slow work, so heartbeats go on
        self._feed, self._tags = TokenFeedWriter(), dict[int, int]()  # GENERATE sets both.
        token_bytes = (self._sampling.logprobs_params or LogprobsParams()).size_bytes(
            node.model.vocab_size
        )
        self._event_bytes = token_bytes * max(1, 2 * self._sampling.beam_width)
        self._quiet = True  # No token has gone out since the last tick, so a heartbeat is due.
        self._overflow_bytes = 0  # added to the feed since it went over its limit
        self._job_id = node.engine.open_job(self._on_event)
        self._admission = Admission(node, request, job_id=self._job_id, post=inbox.put_nowait)

    async def run(self) -> None:
        node, request, post = self._node, self._request, self._inbox.put_nowait
        receivers, epochs = node.receivers[request.transport], tuple(request.epochs)
        facts = {"request_id": request.request_id, "stage": "allocate"}
        facts["prompt_tokens"] = str(len(request.prompt))
        lease = Lease(
            job_id=self._job_id,
            receivers=receivers,
            epochs=epochs,
            notify=post,
            facts=facts,
        )
        node.leases.add(lease)
        tracer, reason = node.telemetry.tracer, 0
        span = Span() if request.probe else tracer.begin("kvrelay.lease", request.traceparent)
        try:
            if self._sampling.grammar or (request.prefill_on_node and node.tiers.sources):
                self._background = asyncio.create_task(self._prepare())
            else:
                self._admission.ask()
            while await self._handle(lease, await self._inbox.get()):
                pass
        except RequestFailure as failure:
            reason = failure.reason
            raise
        finally:
            if self._background:
                self._background.cancel()
            facts["ending"] = errors.ErrorReason.Name(reason) if reason else "released"
            node.leases.end(lease)
            self._admission.close()
            if self._grammar_id is not None:
                node.engine.discard(self._grammar_id)
            if not request.probe:
                node.telemetry.note_end(facts, reason, span)

    async def _prepare(self) -> None:
        """Compiles the grammar, and loads what the tiers have of a prompt that is computed here."""
        try:
            if grammar := self._sampling.grammar:
                self._grammar_id = await self._node.engine.compile_grammar(grammar)
            if self._request.prefill_on_node:
                count = shared_blocks(
                    len(self._request.prompt), self._node.engine.config.block_size
                )
                await self._cached_kv.restore(self._admission.block_keys[:count])
        except CallRejected as error:
            self._inbox.put_nowait(messages.Rejected(str(error)))
        except RequestFailure as failure:
            if self._node.engine.live:  # A dead engine has already failed the job.
                self._inbox.put_nowait(messages.Failed(str(failure)))
        else:
            self._inbox.put_nowait(Prepared())

    def _on_event(self, event: messages.Event) -> None:
        if isinstance(event, (messages.Token, messages.BeamStep)):
            choice = event.choice if isinstance(event, messages.Token) else 0
            self._feed.add(self._tags[choice], event, self._event_bytes)
            # Tokens stand in for heartbeats, unless the feed is backed up.
            self._quiet &= self._feed.backed_up
            overflow_bytes = self._overflow_bytes + self._event_bytes
            self._overflow_bytes = overflow_bytes if self._feed.over_limit else 0
            if self._overflow_bytes > MAX_OVERFLOW_BYTES:
                self._preempt_until_read()
        else:
            self._inbox.put_nowait(event)

    def _preempt_until_read(self) -> None:
        """Stops the job now, but says so only after its tokens, so that none is generated twice."""
        self._node.engine.release(self._job_id)
        self._node.wait_queue.note_room()
        self._node.telemetry.preemptions.inc()
        self._feed.when_delivered(lambda: self._inbox.put_nowait(CaughtUp()))

    async def _handle(self, lease: Lease, item: InboxItem) -> bool:
        """Returns False when the stream is over."""
        match item:
            case pb.RelayRequest():
                lease.silent_beats = 0
                return await self._handle_message(lease, item)
            case Tick():
                await self._tick(lease)
            case Prepared():
                self._admission.ask()
            case AskAgain():
                self._admission.ask_again()
            case messages.NoRoom():
                if self._admission.note_no_room():
                    await self._send(pb.RelayResponse(queued=pb.Queued()))
            case Dismissed():
                raise node_full("its wait queue is full")
            case messages.Reserved():
                await self._offer(lease, item)
            case Checked():
                await self._load(lease, item.intact)
            case messages.Preempted() | CaughtUp():
                if isinstance(item, messages.Preempted):
                    self._node.telemetry.preemptions.inc()
                await self._send(pb.RelayResponse(evicted=pb.Evicted()))
                return False
            case messages.Rejected():
                raise RequestFailure(errors.ERROR_REASON_SAMPLING_FAILED, item.cause)
            case messages.Failed():
                raise RequestFailure(errors.ERROR_REASON_INTERNAL, f"engine failed: {item.cause}")
            case Revoked():
                raise RequestFailure(errors.ERROR_REASON_LEASE_LOST, item.cause)
            case RequestFailure():
                raise item
            case HungUp():
                return False
        return True

    async def _handle_message(self, lease: Lease, message: pb.RelayRequest) -> bool:
        kind = message.WhichOneof("kind")
        if kind in ("heartbeat", None):  # None: a kind from a later release
            return True
        log.debug("request %s: %s", self._request.request_id, kind)
        if kind == "release":
            lease.writable = False
            return False
        if kind != self._expected:
            raise invalid_field(f"{kind} came out of order")
        lease.facts["stage"] = kind
        if kind == "claim":
            await self._grant(lease, self._admission.claim())
        elif kind == "load_cache":
            lease.writable, self._expected = False, None
            self._has_draft_kv = message.load_cache.has_draft_kv
            if message.load_cache.HasField("checksum"):
                self._background = asyncio.create_task(
                    self._check(lease, message.load_cache.checksum)
                )
            else:
                await self._load(lease, intact=True)
        elif kind == "generate":
            self._generate(lease, message.generate)
            lease.generating, self._expected = True, "stop_choice"
        else:
            self._node.engine.send(messages.Stop(lease.job_id, message.stop_choice.index))
        return True

    async def _check(self, lease: Lease, expected: int) -> None:
        found = await self._node.checksum(self._request, lease.blocks)
        self._inbox.put_nowait(Checked(found == expected))

    async def _load(self, lease: Lease, intact: bool) -> None:
        node, request = self._node, self._request
        if not intact:
            raise RequestFailure(errors.ERROR_REASON_TRANSFER_FAILED, "the KV failed its checksum")
        self._expected = "generate"
        node.engine.send(messages.Load(lease.job_id, self._has_draft_kv))
        if not request.probe:
            node.transferred_bytes[request.transport] += len(lease.blocks) * node.block_bytes
        await self._send(pb.RelayResponse(loaded=pb.Loaded()))

    async def _offer(self, lease: Lease, reserved: messages.Reserved) -> None:
        self._admission.note_reserved(reserved)
        if self._admission.waiting:
            self._expected = "claim"
            await self._send(pb.RelayResponse(turn=pb.Turn()))
        else:
            await self._grant(lease, reserved)

    async def _grant(self, lease: Lease, reserved: messages.Reserved) -> None:
        request, config = self._request, self._node.engine.config
        if not await lease.receivers.is_open(lease.epochs):
            raise RequestFailure(errors.ERROR_REASON_LEASE_LOST, "the data connection is closed")
        is_split = not request.prefill_on_node
        tables = [
            pb.BlockTable(
                index=it.choice,
                cached_blocks=it.cached_blocks,
                blocks=it.blocks if is_split else (),
                group=it.group,
            )
            for it in reserved.tables
        ]
        self._node.leases.grant(lease, [block for it in tables for block in it.blocks])
        self._expected = "load_cache" if is_split else "generate"
        if not request.probe:
            cached = min(len(request.prompt), reserved.cached_blocks * config.block_size)
            self._node.telemetry.prompt_tokens.inc(len(request.prompt))
            self._node.telemetry.cached_tokens.inc(cached)
        log.debug(
            "request %s: allocate: %d blocks cached, %d to fill",
            request.request_id,
            reserved.cached_blocks,
            len(lease.blocks),
        )
        granted = pb.Lease(
            tables=tables,
            regions=lease.receivers.regions,
            pool_blocks=config.num_blocks,
            load=load_message(self._node.engine.load),
        )
        # Neither beams nor a grammar's tokens are drafted by a model.
        is_drafted = not (self._sampling.beam_width or self._sampling.grammar)
        if config.draft_digest and is_drafted and self._node.engine.wants_draft_kv:
            granted.draft_pool.digest = config.draft_digest
            granted.draft_pool.offset = self._node.model.kv_layout.draft_offset
        await self._send(pb.RelayResponse(lease=granted))

    def _generate(self, lease: Lease, message: pb.Generate) -> None:
        check_generate(self._node, self._request, message)
        outputs = {choice.index: list(choice.token_ids) for choice in message.choices}
        self._feed = self._node.feeds[message.feed_id]
        # Beam steps go under key 0, whichever choices remain.
        self._tags = {0: message.tags[0]} | dict(zip(outputs, message.tags, strict=True))
        run = messages.Run(
            lease.job_id,
            self._sampling,
            outputs=None if self._request.prefill_on_node else outputs,
            grammar_id=self._grammar_id,
            beam_totals=[choice.beam_total for choice in message.choices],
            probe=self._request.probe,
        )
        self._node.engine.send(run)

    async def _tick(self, lease: Lease) -> None:
        # While puts may come, let the writer's own deadline end the lease, which needs no fence.
        if self._clock() > self._deadline and not lease.writable:
            raise RequestFailure(errors.ERROR_REASON_TIMED_OUT, "the request's deadline passed")
        self._admission.check_wait(lease.silent_beats)
        if self._quiet:
            engine = self._node.engine
            heartbeat = pb.Heartbeat(progress=engine.steps, stalled=bool(engine.stalled_s))
            await self._send(pb.RelayResponse(heartbeat=heartbeat))
        self._quiet = True
