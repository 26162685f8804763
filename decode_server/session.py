"""One stage stream, from ALLOCATE to its end."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from common.errors import RequestFailure, invalid_field
from common.protocol import mismatch
from decode_server.feed import Feed
from decode_server.leases import Lease, LeaseTable, Revoked, Tick
from engine import messages
from engine.loop import Engine
from kv_transfer.interface import Receiver
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HungUp:
    """The prefill server's side of the stream has ended, or was cancelled."""


@dataclass(frozen=True)
class Checked:
    """The blocks' checksum has been compared with the writer's."""

    intact: bool


Mail = pb.RelayRequest | HungUp | Checked | messages.Event | Revoked | Tick
Send = Callable[[pb.RelayResponse], Awaitable[None]]


@dataclass
class NodeState:
    """What all of a node's sessions share."""

    engine: Engine
    leases: LeaseTable
    receivers: Mapping[str, Receiver]
    fingerprint: Mapping[str, str]
    vocab_size: int
    max_request_tokens: int
    block_bytes: int
    checksum: Callable[[list[int]], Awaitable[int]]
    draining: bool = False
    feeds: dict[int, Feed] = field(default_factory=dict)
    received_bytes: Counter[str] = field(default_factory=Counter)


class Session:
    """All that concerns the stream, tokens aside, comes to one inbox and is handled in order."""

    def __init__(
        self, node: NodeState, request: pb.Allocate, inbox: asyncio.Queue[Mail], send: Send
    ) -> None:
        _check(node, request)
        self._node, self._request, self._inbox, self._send = node, request, inbox, send
        self._clock = asyncio.get_running_loop().time
        self._deadline = self._clock() + (request.timeout_ms / 1000 or math.inf)
        self._expected: str | None = None  # the next stage
        self._filled: list[int] = []  # the blocks that the writer fills
        self._checking: asyncio.Task[None] | None = None
        self._feed, self._tag = Feed(), 0  # until GENERATE names them
        self._quiet = True  # no token came since the last tick

    async def run(self) -> None:
        node, request, post = self._node, self._request, self._inbox.put_nowait
        receiver, epoch = node.receivers[request.transport], request.epochs[0]
        facts = {"request_id": request.request_id, "stage": "allocate"}
        facts["prompt_tokens"] = str(len(request.prompt))
        lease = Lease(node.engine.open(self._hear), receiver, epoch, post, self._clock(), facts)
        node.leases.leases[lease.sequence_id] = lease
        try:
            tokens = [*request.prompt, *request.choices[0].token_ids]
            salt, arrived_at = request.cache_salt, self._clock() - request.age_ms / 1000
            node.engine.send(messages.Receive(lease.sequence_id, tokens, salt, arrived_at))
            while await self._handle(lease, await self._inbox.get()):
                pass
        finally:
            node.leases.end(lease)
            log.debug("request %s: lease ended", request.request_id)

    def _hear(self, event: messages.Event) -> None:
        if isinstance(event, messages.Token):
            self._feed.add(self._tag, event.token_id)
            self._quiet = False
        else:
            self._inbox.put_nowait(event)

    async def _handle(self, lease: Lease, mail: Mail) -> bool:
        """False when the stream is over."""
        match mail:
            case pb.RelayRequest():
                lease.renewed_at = self._clock()
                return await self._obey(lease, mail)
            case Tick():
                await self._tick(lease)
            case messages.Reserved():
                await self._grant(lease, mail)
            case Checked():
                await self._load(lease, mail.intact)
            case messages.Evicted():
                await self._send(pb.RelayResponse(evicted=pb.Evicted()))
                return False
            case messages.NoRoom():
                raise RequestFailure(errors.ERROR_REASON_NODE_FULL, "it is full")
            case messages.Failed():
                raise RequestFailure(errors.ERROR_REASON_INTERNAL, f"engine failed: {mail.cause}")
            case Revoked():
                raise RequestFailure(errors.ERROR_REASON_LEASE_LOST, mail.cause)
            case HungUp():
                return False
        return True

    async def _obey(self, lease: Lease, message: pb.RelayRequest) -> bool:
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
        if kind == "load_cache":
            lease.writable, self._expected = False, None
            if message.load_cache.HasField("checksum"):  # Heartbeats must go on meanwhile.
                self._checking = asyncio.create_task(self._check(message.load_cache.checksum))
            else:
                await self._load(lease, intact=True)
        elif kind == "generate":
            self._generate(lease, message.generate)
            lease.generating, self._expected = True, "stop_choice"
        elif message.stop_choice.index == self._request.choices[0].index:
            self._node.engine.release(lease.sequence_id)
        return True

    async def _check(self, expected: int) -> None:
        self._inbox.put_nowait(Checked(await self._node.checksum(self._filled) == expected))

    async def _load(self, lease: Lease, intact: bool) -> None:
        node, request = self._node, self._request
        if not intact:
            raise RequestFailure(errors.ERROR_REASON_TRANSFER_FAILED, "the KV failed its checksum")
        self._expected = "generate"
        node.engine.send(messages.Load(lease.sequence_id))
        if not request.probe:
            node.received_bytes[request.transport] += len(self._filled) * node.block_bytes
        await self._send(pb.RelayResponse(loaded=pb.Loaded()))

    async def _grant(self, lease: Lease, reserved: messages.Reserved) -> None:
        request, scheduler = self._request, self._node.engine.scheduler
        if not lease.receiver.is_open(lease.epoch):
            raise RequestFailure(errors.ERROR_REASON_LEASE_LOST, "the data connection is closed")
        filled = scheduler.blocks_for(len(request.prompt) + len(request.choices[0].token_ids))
        table = pb.BlockTable(
            index=request.choices[0].index,
            cached_blocks=reserved.cached_blocks,
            blocks=reserved.blocks[reserved.cached_blocks : filled],
        )
        region = pb.Region(address=lease.receiver.region.address, key=lease.receiver.region.key)
        lease.writable, self._expected = bool(table.blocks), "load_cache"
        self._filled = list(table.blocks)
        log.debug(
            "request %s: allocate: %d blocks cached, %d to fill",
            request.request_id,
            table.cached_blocks,
            len(table.blocks),
        )
        granted = pb.Lease(tables=[table], regions=[region], pool_blocks=scheduler.pool.capacity)
        await self._send(pb.RelayResponse(lease=granted))

    def _generate(self, lease: Lease, message: pb.Generate) -> None:
        choice, given = self._request.choices[0], self._request.sampling
        output = list(message.choices[0].token_ids) if len(message.choices) == 1 else []
        if not output or output[:-1] != list(choice.token_ids) or len(output) >= given.max_tokens:
            raise invalid_field("generate.choices must add one token, and stay under max_tokens")
        if not 0 <= output[-1] < self._node.vocab_size:
            raise invalid_field("generate.choices has a token outside the vocabulary")
        if message.feed_id not in self._node.feeds or len(message.tags) != 1:
            raise invalid_field("generate needs an open feed, and a tag for its choice")
        self._feed, self._tag = self._node.feeds[message.feed_id], message.tags[0]
        sampling = messages.Sampling(
            max_tokens=given.max_tokens,
            temperature=given.temperature,
            top_p=given.top_p,
            top_k=given.top_k,
            seed=given.seed,
            stop_token_ids=frozenset(given.stop_token_ids),
        )
        run = messages.Run(
            *(lease.sequence_id, sampling, len(output), choice.index, output[-1]),
            probe=self._request.probe,
        )
        self._node.engine.send(run)

    async def _tick(self, lease: Lease) -> None:
        # A writer has the same deadline and will release. Ending first would need a fence.
        if self._clock() > self._deadline and not lease.writable:
            raise RequestFailure(errors.ERROR_REASON_TIMED_OUT, "the request's deadline passed")
        if self._quiet:
            engine = self._node.engine
            heartbeat = pb.Heartbeat(progress=engine.steps, stalled=bool(engine.stalled_s))
            await self._send(pb.RelayResponse(heartbeat=heartbeat))
        self._quiet = True


def _check(node: NodeState, request: pb.Allocate) -> None:
    if node.draining:
        raise RequestFailure(errors.ERROR_REASON_DRAINING, "it is draining")
    if difference := mismatch(request.fingerprint.parts, node.fingerprint):
        raise RequestFailure(errors.ERROR_REASON_FINGERPRINT_MISMATCH, difference)
    if request.transport not in node.receivers:
        raise invalid_field(f"allocate.transport must be one of {', '.join(node.receivers)}")
    if not request.prompt or len(request.choices) != 1 or len(request.epochs) != 1:
        raise invalid_field("allocate needs a prompt, one choice and one epoch")
    sampling = request.sampling
    if not (0 <= sampling.temperature < math.inf and 0 < sampling.top_p <= 1):
        raise invalid_field("allocate.sampling has a temperature or top_p out of range")
    if len(request.choices[0].token_ids) >= sampling.max_tokens:
        raise invalid_field("allocate.choices has already reached max_tokens")
    if (length := len(request.prompt) + sampling.max_tokens) > node.max_request_tokens:
        raise RequestFailure(
            errors.ERROR_REASON_TOO_LONG,
            f"it takes requests of {node.max_request_tokens} tokens, not {length}",
        )
