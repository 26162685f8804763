"""What servers tell the engine, and what it tells them. A job is one placement of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.kv_cache.push import Shipping
from engine.sampling.params import Guide, Sampling, Scores, Scoring

Outputs = Mapping[int, list[int]]  # by choice, or by beam


@dataclass(frozen=True, slots=True)
class Retention:
    """Gives the prompt's tokens from `start` to `end` a priority in the prefix cache."""

    start: int
    end: int
    priority: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class Reading:
    """Asks for the prompt's rows from `first` on: the next tokens' scores, or else their states."""

    first: int
    scoring: Scoring | None


@dataclass(frozen=True, slots=True)
class Given:
    """Embeddings that stand in for the prompt's tokens from `start` on."""

    start: int
    rows: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Origin:
    """All that a prompt's KV depends on besides its tokens, and so the rest of its cache keys."""

    salt: str = ""
    adapter: str = ""  # its digest
    images: Sequence[tuple[int, bytes]] = ()  # each one's first token and its digest


@dataclass(frozen=True, slots=True)
class Work:
    """The tokens whose KV a job needs: a prompt, and each choice's output so far."""

    prompt: list[int]
    origin: Origin = Origin()
    outputs: Outputs = field(default_factory=lambda: {0: []})
    arrived_at: float = 0.0  # less any head start. A full pool evicts the job that arrived last.
    beam_width: int = 0
    retention: Sequence[Retention] = ()
    given: Sequence[Given] = ()


@dataclass(frozen=True, slots=True)
class Table:
    """The blocks of a choice, and of every later one with the same output."""

    choice: int
    cached_blocks: int  # leading ones that need no writing for this table
    blocks: list[int]  # the later ones that its tokens fill


@dataclass(frozen=True, slots=True)
class Destination:
    """Another pool, which gets a job's KV as it is computed."""

    shipping: Shipping
    tables: Mapping[int, Table]  # by choice


@dataclass(frozen=True, slots=True)
class Reserve:
    """Takes blocks to compute in. Waits for a turn and for room."""

    job_id: int
    work: Work
    resumed: bool = False  # Its answer has begun, so it goes before prompts that wait.
    priority: int = 0
    reading: Reading | None = None
    keeper: int | None = None  # the id of a `Keep`, which gets its cached blocks when it ends


@dataclass(frozen=True, slots=True)
class Receive:
    """Takes blocks that another server will fill, now or not at all."""

    job_id: int
    work: Work


@dataclass(frozen=True, slots=True)
class Keep:
    """Opens a holder for a session's blocks. It gives them up if the pool has no other room."""

    job_id: int


@dataclass(frozen=True, slots=True)
class Load:
    """Declares a receiving job's blocks filled."""

    job_id: int


@dataclass(frozen=True, slots=True)
class Run:
    """Generates until a stop token or `max_tokens`, or just one token each if KV goes elsewhere."""

    job_id: int
    sampling: Sampling
    outputs: Outputs | None = None  # for a loaded job: each has one more token, sampled elsewhere
    destination: Destination | None = None
    guide: Guide | None = None  # at the start of the output, and never advanced
    beam_totals: Sequence[float] = (0.0,)
    probe: bool = False  # a health check, which the counters leave out


@dataclass(frozen=True, slots=True)
class Park:
    """Says that a reserved prompt is kept waiting, so that later ones need not wait for it."""

    job_id: int


@dataclass(frozen=True, slots=True)
class Stop:
    """Ends one generating choice."""

    job_id: int
    choice: int


@dataclass(frozen=True, slots=True)
class Release:
    """Ends a job in any state, or a `Keep`, and frees its blocks."""

    job_id: int


Command = Reserve | Receive | Keep | Load | Run | Park | Stop | Release


@dataclass(frozen=True, slots=True)
class Reserved:
    tables: list[Table]
    blocks: Mapping[int, list[int]]  # all of each table's, by its choice


@dataclass(frozen=True, slots=True)
class NoRoom:
    """Refuses a `Receive`."""


@dataclass(frozen=True, slots=True)
class Token:
    token_id: int
    choice: int = 0
    scores: Scores | None = None


@dataclass(frozen=True, slots=True)
class Pick:
    """A beam and a token that goes on from it."""

    parent: int
    token_id: int
    total: float  # the log probability of the two
    ends: bool
    scores: Scores | None = None


@dataclass(frozen=True, slots=True)
class Branched:
    """One step of a beam search. The picks that do not end are the new beams, in this order."""

    picks: list[Pick]


@dataclass(frozen=True, slots=True)
class Scored:
    """The next of the prompt's tokens that a `Reading` asked for."""

    scores: list[Scores]


@dataclass(frozen=True, slots=True)
class Pooled:
    """The sum of the next of the states that a `Reading` asked for."""

    total: NDArray[np.float64]
    rows: int


@dataclass(frozen=True, slots=True)
class Computed:
    """Ends a job whose `max_tokens` is 0."""


@dataclass(frozen=True, slots=True)
class Rejected:
    """The job cannot go on, by its own fault. It keeps its blocks until it is released."""

    cause: str


@dataclass(frozen=True, slots=True)
class Evicted:
    """The job lost its blocks to older ones. Its request must be placed again."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine has died."""

    cause: str


Progress = Token | Branched | Scored | Pooled | Computed
Event = Reserved | NoRoom | Progress | Rejected | Evicted | Failed
