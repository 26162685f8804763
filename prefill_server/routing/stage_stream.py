"""The prefill server's end of a stage stream. It turns protobuf and gRPC errors into plain data."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial

import grpc

from common.latency.load import EngineLoad
from common.latency.wire import parse_load
from common.protocol import HEARTBEAT_INTERVAL_S, SILENCE_LIMIT_BEATS
from engine.messages import BeamStep, BlockTable, Preempted, Rejected, Token
from engine.sampling.params import Logprobs
from kv_transfer.interface import Region
from kvrelay.errors import error_reason
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.request import Request
from prefill_server.routing.connections import Connection
from prefill_server.routing.faults import NodeFault, NodeFull, Queued
from serving import proto_convert

CLOSE_TIMEOUT_S = 5.0
MAX_WAIT_MS = 2**32 - 1


@dataclass(frozen=True)
class Leased:
    regions: list[Region]
    pool_blocks: int
    tables: list[BlockTable]
    load: EngineLoad | None
    draft_digest: str  # empty if the node wants no draft KV
    draft_offset: int


@dataclass(frozen=True)
class TurnGranted:
    """The node has reserved blocks for a request that it had queued."""


@dataclass(frozen=True)
class CacheLoaded:
    pass


@dataclass(frozen=True)
class Stalled:
    """Comes with each heartbeat while the node's engine makes no progress."""


Ending = NodeFull | NodeFault | Rejected
Reply = (
    Leased | Queued | TurnGranted | CacheLoaded | Stalled | Token | BeamStep | Preempted | Ending
)


class StageStream:
    """Sending never blocks. Replies, and the stream's failure, go to `post`."""

    def __init__(
        self, connection: Connection, *, post: Callable[[Reply], None], progress: Callable[[], int]
    ) -> None:
        self.has_turn = False
        self._link_set, self._feed = connection.link_set, connection.feed
        self._post, self._progress = post, progress
        self._outbox: asyncio.Queue[pb.RelayRequest | None] = asyncio.Queue()
        self._call = connection.stub.Relay(self._outgoing())
        self._silent_beats, self._heard, self._leased = 0, False, False
        self._tags: list[int] = []  # on the feed, from GENERATE on
        self._lease_at_risk = True  # The node may hold blocks that it thinks we could write to.
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(HEARTBEAT_INTERVAL_S, self._heartbeat)
        self._reader = asyncio.create_task(self._read())

    @property
    def intact(self) -> bool:
        """Whether the node still answers on this stream, and its data links are still open."""
        answers = not self._reader.done() and self._silent_beats <= SILENCE_LIMIT_BEATS
        return answers and self._link_set.open

    def redirect(self, post: Callable[[Reply], None]) -> None:
        """A queued stream outlives the placement that opened it."""
        self._post = post

    def allocate(
        self,
        request: Request,
        fingerprint: Mapping[str, str],
        *,
        ranks: int,
        max_wait_s: float,
        target_itl_s: float | None,
        prefill_on_node: bool,
    ) -> None:
        self._lease_at_risk = not prefill_on_node
        left_s = request.deadline - self._loop.time()
        allocate = pb.Allocate(
            request_id=request.id,
            fingerprint=pb.Fingerprint(parts=fingerprint),
            prompt=request.prompt,
            choices=_choices(request),
            sampling=proto_convert.sampling_message(request.sampling),
            priority=request.priority,
            cache_retention=[proto_convert.retention_message(wish) for wish in request.retention],
            cache_salt=request.cache_extras.salt,
            adapter=request.cache_extras.adapter,
            images=[pb.ImageMark(start=at, digest=it) for at, it in request.cache_extras.images],
            age_ms=round(1000 * (self._loop.time() - request.timeline.arrived_at)),
            probe=request.probe,
            linger=True,
            traceparent=request.traceparent,
            transport=self._link_set.transport,
            epochs=self._link_set.epochs,
            ranks=ranks,
            target_itl_s=target_itl_s,
            prefill_on_node=prefill_on_node,
            wait_ms=math.ceil(min(1000 * max_wait_s, MAX_WAIT_MS)),
            timeout_ms=max(1, math.ceil(1000 * left_s)) if left_s < 2**31 / 1000 else 0,
        )
        self._outbox.put_nowait(pb.RelayRequest(allocate=allocate))

    def claim(self) -> None:
        self._lease_at_risk = True
        self._outbox.put_nowait(pb.RelayRequest(claim=pb.Claim()))

    def load_cache(self, checksum: int | None, *, has_draft_kv: bool) -> None:
        load_cache = pb.LoadCache(checksum=checksum, has_draft_kv=has_draft_kv)
        self._outbox.put_nowait(pb.RelayRequest(load_cache=load_cache))

    def generate(self, request: Request) -> None:
        choices = _choices(request)
        self._tags = [self._feed.subscribe(partial(self._on_token, it.index)) for it in choices]
        generate = pb.Generate(choices=choices, feed_id=self._feed.id, tags=self._tags)
        self._outbox.put_nowait(pb.RelayRequest(generate=generate))

    def stop_choice(self, index: int) -> None:
        if self._tags:  # GENERATE omits finished choices, so none needs stopping before it.
            self._outbox.put_nowait(pb.RelayRequest(stop_choice=pb.StopChoice(index=index)))

    async def release(self) -> None:
        """Ends the stream. No put of this request may be in flight."""
        self._timer.cancel()
        self._outbox.put_nowait(pb.RelayRequest(release=pb.Release()))
        self._outbox.put_nowait(None)
        await asyncio.wait([self._reader], timeout=CLOSE_TIMEOUT_S)
        self.abandon()

    def abandon(self) -> None:
        """Ends the stream without confirming that our puts have stopped."""
        self._timer.cancel()
        self._call.cancel()
        for tag in self._tags:
            self._feed.unsubscribe(tag)
        if self._lease_at_risk:
            # A node that cannot fence the links, as on shared memory, waits for them to close.
            self._link_set.close("a lease on it ended unconfirmed")

    async def _outgoing(self) -> AsyncIterator[pb.RelayRequest]:
        while (message := await self._outbox.get()) is not None:
            yield message

    def _on_token(self, choice: int, token: int | Logprobs | BeamStep | None) -> None:
        self._silent_beats = 0
        if isinstance(token, int):
            self._post(Token(token, choice))
        elif isinstance(token, Logprobs):
            self._post(Token(token.token_id, choice, token))
        else:
            reason = errors.ERROR_REASON_CONNECTION_RESET
            self._post(token or NodeFault(reason, "its token feed ended"))

    def _heartbeat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats > SILENCE_LIMIT_BEATS:
            silence_s = SILENCE_LIMIT_BEATS * HEARTBEAT_INTERVAL_S
            self._post(
                NodeFault(errors.ERROR_REASON_NODE_SILENT, f"it was silent for {silence_s:g} s")
            )
            return
        if not self._tags:
            heartbeat = pb.Heartbeat(progress=self._progress())
            self._outbox.put_nowait(pb.RelayRequest(heartbeat=heartbeat))
        self._timer = self._loop.call_later(HEARTBEAT_INTERVAL_S, self._heartbeat)

    async def _read(self) -> None:
        ending: Ending = NodeFault(errors.ERROR_REASON_CONNECTION_RESET, "its stream ended early")
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                self._silent_beats, self._heard = 0, True
                if message.HasField("ended"):
                    ending = self._ending(message.ended.reason, message.ended.message)
                    return
                self._translate(message)
            self._lease_at_risk = False
        except grpc.aio.AioRpcError as error:
            ending = self._ending(error_reason(error), f"{error.details()} ({error.code().name})")
        finally:  # also when the channel is closed, which arrives as a cancellation
            self._post(ending)

    def _ending(self, reason_sent: int, message: str) -> Ending:
        if reason_sent not in (errors.ERROR_REASON_UNSPECIFIED, errors.ERROR_REASON_LEASE_LOST):
            self._lease_at_risk = False
        # An adapter that was just unloaded is no fault either: the next status will show it.
        if reason_sent in (errors.ERROR_REASON_NODE_FULL, errors.ERROR_REASON_UNKNOWN_ADAPTER):
            return NodeFull(message)
        if reason_sent == errors.ERROR_REASON_SAMPLING_FAILED:
            return Rejected(message)
        return NodeFault(self._client_reason(reason_sent), message)

    def _client_reason(self, reason_sent: int) -> errors.ErrorReason:
        """The reason to give the client, from the node's own, which is 0 if it sent none."""
        if not reason_sent:
            reset = errors.ERROR_REASON_CONNECTION_RESET
            return reset if self._heard else errors.ERROR_REASON_CONNECT_FAILED
        lost_in_transfer = reason_sent == errors.ERROR_REASON_LEASE_LOST and self._lease_at_risk
        if lost_in_transfer or reason_sent == errors.ERROR_REASON_TRANSFER_FAILED:
            return errors.ERROR_REASON_TRANSFER_FAILED
        if self._leased or reason_sent == errors.ERROR_REASON_INTERNAL:
            return errors.ERROR_REASON_NODE_FAILED
        return errors.ERROR_REASON_ALLOCATION_REFUSED

    def _translate(self, message: pb.RelayResponse) -> None:
        match message.WhichOneof("kind"):
            case "lease":
                self._leased = True
                lease = message.lease
                regions = [Region(it.address, it.key) for it in lease.regions]
                tables = [
                    BlockTable(it.index, it.cached_blocks, [*it.blocks], it.group)
                    for it in lease.tables
                ]
                leased = Leased(
                    regions=regions,
                    pool_blocks=lease.pool_blocks,
                    tables=tables,
                    load=parse_load(lease.load),
                    draft_digest=lease.draft_pool.digest,
                    draft_offset=lease.draft_pool.offset,
                )
                self._post(leased)
            case "queued":
                self._lease_at_risk = False
                self._post(Queued())
            case "turn":
                self.has_turn = True
                self._post(TurnGranted())
            case "loaded":
                self._lease_at_risk = False
                self._post(CacheLoaded())
            case "heartbeat" if message.heartbeat.stalled:
                self._post(Stalled())
            case "evicted":
                self._post(Preempted())


def _choices(request: Request) -> list[pb.ChoiceTokens]:
    totals = request.output.beam_totals
    return [
        pb.ChoiceTokens(index=index, token_ids=output, beam_total=totals[index] if totals else 0)
        for index, output in request.output.unfinished_outputs().items()
    ]
