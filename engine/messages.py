"""What servers tell the engine, and what it tells them. A sequence is one choice of a request."""

from dataclasses import dataclass

from kv_transfer.push import Push


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Destination:
    """Another pool, which gets a sequence's KV as it is computed."""

    push: Push
    pool_blocks: int
    cached_blocks: int  # leading blocks that it already has
    blocks: list[int]  # where each later block goes


@dataclass(frozen=True, slots=True)
class Reserve:
    """Takes blocks to compute `tokens` in. Waits for a turn and for room."""

    sequence_id: int
    tokens: list[int]
    salt: str
    arrived_at: float = 0.0  # A full pool evicts the request that arrived last.
    resumed: bool = False  # Its answer has begun, so it goes before prompts that wait.


@dataclass(frozen=True, slots=True)
class Receive:
    """Takes blocks that another server will fill with the KV of `tokens`, now or not at all."""

    sequence_id: int
    tokens: list[int]
    salt: str
    arrived_at: float = 0.0


@dataclass(frozen=True, slots=True)
class Load:
    """Declares a receiving sequence's blocks filled."""

    sequence_id: int


@dataclass(frozen=True, slots=True)
class Run:
    """Generates until a stop token or `max_tokens`, or just one token if KV goes elsewhere."""

    sequence_id: int
    sampling: Sampling
    generated: int  # tokens in the choice's output so far
    choice: int = 0
    next_token: int | None = None  # sampled elsewhere, after the loaded tokens
    destination: Destination | None = None
    probe: bool = False  # a health check, which the counters leave out


@dataclass(frozen=True, slots=True)
class Park:
    """Says that a reserved prompt is kept waiting, so that later ones need not wait for it."""

    sequence_id: int


@dataclass(frozen=True, slots=True)
class Release:
    """Ends a sequence in any state, and frees its blocks."""

    sequence_id: int


Command = Reserve | Receive | Load | Run | Park | Release


@dataclass(frozen=True, slots=True)
class Reserved:
    blocks: list[int]
    cached_blocks: int


@dataclass(frozen=True, slots=True)
class NoRoom:
    """Refuses a `Receive`."""


@dataclass(frozen=True, slots=True)
class Token:
    token_id: int


@dataclass(frozen=True, slots=True)
class Evicted:
    """The sequence lost its blocks to older ones. Its request must be placed again."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine has died."""

    cause: str


Event = Reserved | NoRoom | Token | Evicted | Failed
