"""What all of a node's sessions share, and which leases it will give."""

import itertools
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field

from common.errors import RequestFailure, invalid_field
from common.observability.telemetry import Telemetry
from common.protocol import mismatch
from common.settings import MAX_RANKS
from decode_server.leases import LeaseTable
from decode_server.receivers import Receivers
from decode_server.token_feed import TokenFeedWriter
from engine.distributed.sharding import HeadRoute
from engine.engine import Engine
from engine.kv_cache.block_pool import room_for_each
from engine.sampling.params import GrammarMatcher
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from serving.adapters import AdapterRegistry
from serving.tensor_parallel.leader import TPLeader


@dataclass
class NodeState:
    engine: Engine
    leases: LeaseTable
    receivers: Mapping[str, Receivers]
    fingerprint: Mapping[str, str]
    vocab_size: int
    max_request_tokens: int
    block_bytes: int
    ranks: TPLeader
    adapters: AdapterRegistry
    processors: Collection[str]
    compile: Callable[[str], Awaitable[GrammarMatcher]]
    telemetry: Telemetry
    draining: bool = False
    feeds: dict[int, TokenFeedWriter] = field(default_factory=dict)
    received_bytes: Counter[str] = field(default_factory=Counter)

    def check(self, request: pb.Allocate) -> None:
        """Refuses whatever could fail the engine, and with it other requests."""
        if self.draining:
            raise RequestFailure(errors.ERROR_REASON_DRAINING, "it is draining")
        if difference := mismatch(request.fingerprint.parts, self.fingerprint):
            raise RequestFailure(errors.ERROR_REASON_FINGERPRINT_MISMATCH, difference)
        if request.transport not in self.receivers:
            raise invalid_field(f"allocate.transport must be one of {', '.join(self.receivers)}")
        numbers = {choice.index for choice in request.choices}
        if request.ranks > MAX_RANKS or len(request.images) > len(request.prompt):
            raise invalid_field("allocate has too many ranks or images")
        links = len(self._head_routes(request))
        if not (request.prompt and numbers) or len(request.epochs) != links:
            raise invalid_field(f"allocate needs a prompt, a choice and {links} epochs")
        if len(numbers) < len(request.choices):
            raise invalid_field("allocate.choices has an index twice")
        self._check_sampling(request)
        self._check_size(request)

    async def checksum(self, request: pb.Allocate, blocks: list[int]) -> int:
        parts = [(it.target, it.target_heads) for it in self._head_routes(request)]
        return await self.ranks.checksum(blocks, parts)

    def _head_routes(self, request: pb.Allocate) -> list[HeadRoute]:
        return self.ranks.head_routes(request.ranks or 1, self.ranks.count)

    def _check_sampling(self, request: pb.Allocate) -> None:
        given = request.sampling
        shares_in_range = 0 < given.top_p <= 1 and 0 <= given.min_p <= 1
        if not (0 <= given.temperature < math.inf and shares_in_range):
            raise invalid_field("allocate.sampling has a temperature, top_p or min_p out of range")
        if any(len(choice.token_ids) >= given.max_tokens for choice in request.choices):
            raise invalid_field("allocate.choices has already reached max_tokens")
        if unknown := [call.name for call in given.processors if call.name not in self.processors]:
            raise invalid_field(f"it has no logits processor {unknown[0]!r}")
        named = (given.logit_bias, given.scoring.token_ids, given.stop_token_ids)
        ids = list(itertools.chain(request.prompt, *named, *(c.token_ids for c in request.choices)))
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            raise invalid_field("allocate has a token outside the vocabulary")

    def _check_size(self, request: pb.Allocate) -> None:
        scheduler, prompt = self.engine.scheduler, len(request.prompt)
        num_sequences = max(len(request.choices), request.sampling.beam_width)
        if num_sequences > scheduler.max_num_seqs:
            message = f"it takes {scheduler.max_num_seqs} choices, not {num_sequences}"
            raise RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
        room = room_for_each(scheduler.pool.capacity, scheduler.block_size, prompt, num_sequences)
        most, length = min(room, self.max_request_tokens), prompt + request.sampling.max_tokens
        if length > most:
            message = f"it takes requests of {most} tokens, not {length}"
            raise RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
