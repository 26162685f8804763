"""A request's whole state. With it, the request can be placed again anywhere at any token."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from common.latency.costs import Work
from common.protocol import head_start_s
from engine.kv_cache.block_pool import BlockHashes
from engine.messages import CacheKeyExtras, InputEmbeddings, Retention
from engine.sampling.params import SamplingParams
from prefill_server.chat.tool_parser import ParserConfig
from prefill_server.output.state import OutputState
from prefill_server.reuse.offer import KVOffer
from prefill_server.routing.faults import FaultHistory
from prefill_server.timeline import Timeline

if TYPE_CHECKING:
    from prefill_server.routing.placement import Placement


@dataclass
class Route:
    """The fields of the proto's `Route`, whose `evictions` counts preemptions."""

    decode_node: str = ""
    transport: str = ""
    transferred_bytes: int = 0
    failovers: int = 0
    evictions: int = 0
    moves: int = 0
    reason: str = "unspecified"  # a `RouteReason`, in lower case and without its prefix
    placement: str = "unspecified"  # a `RoutePlacement`, likewise


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class Request:
    id: str
    prompt: list[int]
    cache_extras: CacheKeyExtras
    sampling: SamplingParams
    output: OutputState
    local_only: bool
    timeline: Timeline
    input_embeddings: Sequence[InputEmbeddings] = ()
    virtual_tokens: int = 0  # a prompt-tuning adapter's, which start `prompt`; hidden from clients
    grammar_id: int | None = None  # in this server's engine
    parser_config: ParserConfig | None = None
    priority: int = 0
    retention: Sequence[Retention] = ()
    pin_id: int | None = None  # the pin that keeps its session's blocks
    traceparent: str = ""
    weights_version: str = ""
    upstream_s: float | None = None  # time spent before this server, by `arrival_unix_ms`
    ttft_s: float | None = None
    last_token_s: float | None = None  # when its latest token came, counted from its arrival
    wanted_node: str = ""
    awaits_decode_call: bool = False  # of `PhaseService`
    routing_key: str = ""
    deadline: float = math.inf
    cached_tokens: int | None = None  # found in the cache by the first placement that ran
    probe: bool = False
    faults: FaultHistory = field(default_factory=FaultHistory)
    stay_until: float = 0.0  # After a failed move, it does not try again before this time.
    move_checked_at: int = 0  # its output's length when a kept stream last asked whether to move
    leaves_this_server: bool = False  # It is being placed again, to give its engine to prompts.
    unread_s: int | None = None  # how long the message being written has waited for its client
    placement: "Placement | None" = None  # the latest
    offer: KVOffer = field(default_factory=KVOffer)  # of its latest look-up
    route: Route = field(default_factory=Route)
    _block_keys: Sequence[bytes] | None = None

    def block_keys(self, block_size: int) -> Sequence[bytes]:
        """The prefix cache's keys for the prompt."""
        if self._block_keys is None:
            self._block_keys = BlockHashes(self.cache_extras, block_size).of(self.prompt)
        return self._block_keys

    @property
    def length(self) -> int:
        return len(self.prompt) + self.output.length

    @property
    def streams(self) -> Work:
        """What it adds to each step of the engine that decodes it."""
        return Work.of_streams(self.num_sequences, self.length)

    @property
    def num_sequences(self) -> int:
        """The most sequences that it runs at once."""
        return max(len(self.output.choices), self.sampling.beam_width)

    @property
    def effective_arrival(self) -> float:
        """Arrival time, adjusted for priority. The lowest is placed first and preempted last."""
        return self.timeline.arrived_at - head_start_s(self.priority)

    @property
    def max_total_tokens(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens


# Sends the client what is new in its request.
SendUpdate = Callable[[], Awaitable[None]]
