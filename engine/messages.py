"""What servers tell the engine, and what it tells them. A job is one placement of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.kv_cache.push import KVPush
from engine.sampling.params import GrammarMatcher, Logprobs, LogprobsParams, SamplingParams

Outputs = Mapping[int, list[int]]  # by choice, or by beam


@dataclass(frozen=True, slots=True)
class Retention:
    """Gives the prompt's tokens from `start` to `end` a priority in the prefix cache."""

    start: int
    end: int
    priority: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class PromptReadout:
    """Asks for the prompt's rows from `first` on: the next tokens' scores, or else their states."""

    first: int
    logprobs_params: LogprobsParams | None


@dataclass(frozen=True, slots=True)
class InputEmbeddings:
    """Embeddings that stand in for the prompt's tokens from `start` on."""

    start: int
    rows: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class CacheKeyExtras:
    """All that a prompt's KV depends on besides its tokens, and so the rest of its cache keys."""

    salt: str = ""
    adapter: str = ""  # its digest
    images: Sequence[tuple[int, bytes]] = ()  # each one's first token and its digest


@dataclass(frozen=True, slots=True)
class JobInput:
    """The tokens whose KV a job needs: a prompt, and each choice's output so far."""

    prompt: list[int]
    cache_extras: CacheKeyExtras = CacheKeyExtras()
    outputs: Outputs = field(default_factory=lambda: {0: []})
    arrived_at: float = 0.0  # less any head start. A full pool evicts the job that arrived last.
    beam_width: int = 0
    retention: Sequence[Retention] = ()
    input_embeddings: Sequence[InputEmbeddings] = ()


@dataclass(frozen=True, slots=True)
class BlockTable:
    """The blocks of a choice, and of every later one with the same output."""

    choice: int
    cached_blocks: int  # leading ones that need no writing for this table
    blocks: list[int]  # the later ones that its tokens fill


@dataclass(frozen=True, slots=True)
class Destination:
    """Another pool, which gets a job's KV as it is computed."""

    push: KVPush
    tables: Mapping[int, BlockTable]  # by choice


@dataclass(frozen=True, slots=True)
class Reserve:
    """Takes blocks to compute in. Waits for a turn and for room."""

    job_id: int
    input: JobInput
    resumed: bool = False  # Its answer has begun, so it goes before prompts that wait.
    priority: int = 0
    readout: PromptReadout | None = None
    pin_id: int | None = None  # the id of a `PinSession`, which gets its cached blocks when it ends


@dataclass(frozen=True, slots=True)
class Receive:
    """Takes blocks that another server will fill, now or not at all."""

    job_id: int
    input: JobInput


@dataclass(frozen=True, slots=True)
class PinSession:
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
    sampling: SamplingParams
    outputs: Outputs | None = None  # for a loaded job: each has one more token, sampled elsewhere
    destination: Destination | None = None
    matcher: GrammarMatcher | None = None  # at the start of the output, and never advanced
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
    """Ends a job in any state, or a `PinSession`, and frees its blocks."""

    job_id: int


Command = Reserve | Receive | PinSession | Load | Run | Park | Stop | Release


@dataclass(frozen=True, slots=True)
class Reserved:
    tables: list[BlockTable]
    blocks: Mapping[int, list[int]]  # all of each table's, by its choice


@dataclass(frozen=True, slots=True)
class NoRoom:
    """Refuses a `Receive`."""


@dataclass(frozen=True, slots=True)
class Token:
    token_id: int
    choice: int = 0
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class BeamCandidate:
    """A beam and a token that goes on from it."""

    parent: int
    token_id: int
    total: float  # the log probability of the two
    ends: bool
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class BeamStep:
    """One step of a beam search. The picks that do not end are the new beams, in this order."""

    candidates: list[BeamCandidate]


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The next of the prompt's tokens that a `PromptReadout` asked for."""

    logprobs: list[Logprobs]


@dataclass(frozen=True, slots=True)
class PooledStates:
    """The sum of the next of the states that a `PromptReadout` asked for."""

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
class Preempted:
    """The job lost its blocks to older ones. Its request must be placed again."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine has died."""

    cause: str


Progress = Token | BeamStep | PromptLogprobs | PooledStates | Computed
Event = Reserved | NoRoom | Progress | Rejected | Preempted | Failed
