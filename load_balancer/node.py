"""A prefill server's view of one decode node."""

from dataclasses import dataclass, field

from common.addresses import Address
from common.latency.costs import Work
from common.latency.load import EngineLoad


@dataclass(frozen=True)
class Occupancy:
    other_requests: int = 0  # requests from other prefill servers
    free_blocks: int = 0
    total_blocks: int = 1


@dataclass(frozen=True, kw_only=True)
class NodeWeights:
    digest: str
    asleep: bool
    changed_at_ms: int


@dataclass(eq=False)
class Node:
    address: Address
    why_unusable: str = "it has not answered yet"  # empty while requests may go to it
    load: Occupancy = Occupancy()  # as last reported
    weights: NodeWeights | None = None  # None while it does not answer
    reported_load: EngineLoad | None = None  # None from an older release
    unreported: Work = field(default_factory=Work)  # sent to the node, and not yet answered
    own_requests: int = 0  # this server's requests on the node; counted here, so never stale
    max_request_tokens: int = 0  # 0 until the node has been usable once
    max_choices: int = 0  # 0 from a node that takes only plain requests of one choice
    skips_expired_blocks: bool = False  # those behind a sliding window
    restricts_tokens: bool = False  # by `allowed_token_ids` and `bad_words`
    returns_cache: bool = False
    processors: frozenset[str] = frozenset()  # the names of its logits processors
    adapters: frozenset[str] = frozenset()  # the digests of its LoRA adapters
    adapter_refusals: dict[str, str] = field(default_factory=dict)  # why, by digest
    lanes: str = ""  # the transport and lanes that carry KV to the node
    why_suspect: str = ""  # set when the node fails a request, until it passes a probe or restarts
    stalled: bool = False
    draining: bool = False
    paused: bool = False
    overdue: int = 0  # lease requests that the node is late in answering
    credit: float = 0.0  # weighted round-robin state, owned by `policy.Rotation`

    def note_load(self, load: EngineLoad | None) -> None:
        self.reported_load = load

    def note_full(self) -> None:
        """It refused a lease, so it counts as full until its next report."""
        if self.reported_load:
            self.reported_load = self.reported_load._replace(free_sequences=0)

    @property
    def engine_load(self) -> EngineLoad | None:
        return self.reported_load and self.reported_load.plus(self.unreported)

    @property
    def requests(self) -> int:
        return self.load.other_requests + self.own_requests
