"""The commands and events of a job, which is one placement of a request in one engine.

All are plain data: they name pushes, grammars and sessions by id.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.sampling.params import Logprobs, LogprobsParams, SamplingParams

Outputs = Mapping[int, list[int]]  # the tokens generated so far, by choice or by beam


@dataclass(frozen=True, slots=True)
class Retention:
    """Gives the prompt's tokens from `start` to `end` a priority in the prefix cache."""

    start: int
    end: int
    priority: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class Retained:
    """The cached blocks that a `Retention` applied to, for the cache tiers to follow."""

    keys: list[bytes]
    priority: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class PromptReadout:
    """Asks for prompt logprobs from position `first` on or, without params, for hidden states."""

    first: int
    logprobs_params: LogprobsParams | None


@dataclass(frozen=True, slots=True)
class InputEmbeddings:
    """Embeddings that stand in for the prompt's tokens from `start` on."""

    start: int
    rows: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class CacheKeyExtras:
    """What a prompt's KV depends on besides its tokens. It goes into the prefix cache's keys."""

    salt: str = ""
    adapter: str = ""  # the adapter's digest
    images: Sequence[tuple[int, bytes]] = ()  # (position of the first token, digest)


@dataclass(frozen=True, slots=True)
class JobInput:
    """The tokens whose KV a job needs: a prompt, and each choice's output so far."""

    prompt: list[int]
    cache_extras: CacheKeyExtras = CacheKeyExtras()
    outputs: Outputs = field(default_factory=lambda: {0: []})
    arrived_at: float = 0.0  # adjusted for priority. A full pool preempts the latest job.
    beam_width: int = 0
    retention: Sequence[Retention] = ()
    input_embeddings: Sequence[InputEmbeddings] = ()
    target_itl_s: float | None = None  # The lowest among an engine's jobs sizes its prompt chunks.
    block_keys: Sequence[bytes] = ()  # the prompt's hashes, which the engine then skips computing


@dataclass(frozen=True, slots=True)
class BlockTable:
    """A choice's blocks in one cache group. Later choices with the same output share them.

    The recurrent layers' state is one more table, whose `group` is the number of the others.
    """

    choice: int
    cached_blocks: int  # leading blocks that are cached, behind the window, or in an earlier table
    blocks: list[int]  # the blocks after those, which have to be written
    group: int = 0


@dataclass(frozen=True, slots=True)
class Destination:
    """The decode node's blocks, to which a job's KV is pushed as it is computed."""

    push_id: int  # in the worker's `PushTable`
    tables: Sequence[BlockTable]
    takes_draft_kv: bool = False


@dataclass(frozen=True, slots=True)
class Reserve:
    """Queues a job for prefill. `Reserved` comes when the scheduler has admitted it."""

    job_id: int
    input: JobInput
    front_of_queue: bool = False  # for a request whose output has begun, and for a probe
    priority: int = 0
    readout: PromptReadout | None = None
    pin_id: int | None = None  # the `PinSession` that keeps its blocks when it ends
    loadable: Collection[bytes] = ()  # keys of blocks that the server can load from elsewhere


@dataclass(frozen=True, slots=True)
class Hold:
    """Keeps cached blocks until `Release`. It never waits: `Held` or `NoRoom`."""

    job_id: int
    keys: Sequence[bytes]
    loadable: Collection[bytes] = ()  # Each of these keys that is not cached gets an empty block.


@dataclass(frozen=True, slots=True)
class Commit:
    """Adds to the prefix cache those of a job's `to_load` blocks that the server has filled."""

    job_id: int
    keys: Collection[bytes]


@dataclass(frozen=True, slots=True)
class Saved:
    """Gives back blocks that an `EngineOutput` offered for saving."""

    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Receive:
    """Allocates blocks for another server to fill. It never waits: `Reserved` or `NoRoom`."""

    job_id: int
    input: JobInput


@dataclass(frozen=True, slots=True)
class Adopt:
    """Admits a prompt that another server has no time for. It never waits, like `Receive`."""

    job_id: int
    input: JobInput
    priority: int = 0


@dataclass(frozen=True, slots=True)
class PinSession:
    """Opens a pin for a session's blocks. They are unpinned if the pool has no other room."""

    pin_id: int


@dataclass(frozen=True, slots=True)
class UnpinSession:
    pin_id: int


@dataclass(frozen=True, slots=True)
class Load:
    """Declares a receiving job's blocks filled."""

    job_id: int
    has_draft_kv: bool = False  # whether those of the draft pool are too


@dataclass(frozen=True, slots=True)
class Run:
    """Generates until a stop token or `max_tokens`. With a destination, only the next token."""

    job_id: int
    sampling: SamplingParams
    outputs: Outputs | None = None  # after `Load`: each with the token that prefill sampled
    destination: Destination | None = None
    grammar_id: int | None = None  # from `CompileGrammar`
    beam_totals: Sequence[float] = (0.0,)  # each beam's cumulative logprob
    probe: bool = False  # a health check, which the counters leave out


@dataclass(frozen=True, slots=True)
class Park:
    """Says that a reserved job's `Run` is delayed, so that later prompts are admitted past it."""

    job_id: int


@dataclass(frozen=True, slots=True)
class Stop:
    """Ends one generating choice."""

    job_id: int
    choice: int


@dataclass(frozen=True, slots=True)
class Release:
    """Ends a job in any state, and frees its blocks."""

    job_id: int


PrefillCommand = Reserve | Adopt | Park | Commit
CacheCommand = PinSession | UnpinSession | Hold | Saved
JobCommand = PrefillCommand | CacheCommand | Receive | Load | Run | Stop | Release


@dataclass(frozen=True, slots=True)
class Reserved:
    tables: list[BlockTable]
    cached_blocks: int = 0  # of the first choice's tokens, that need no computing
    loaded_blocks: int = 0  # of those, that the prefix cache alone would not have served
    to_load: Mapping[bytes, int] = field(default_factory=dict)  # to fill before `Run`, by key


@dataclass(frozen=True, slots=True)
class Held:
    """Blocks by their keys."""

    cached: Mapping[bytes, int]
    to_load: Mapping[bytes, int]


@dataclass(frozen=True, slots=True)
class NoRoom:
    """Refuses a `Receive`, an `Adopt` or a `Hold`."""


@dataclass(slots=True)  # A frozen one takes three times as long to make.
class Token:
    token_id: int
    choice: int = 0
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class BeamCandidate:
    """A beam, extended by one token."""

    parent: int
    token_id: int
    total: float  # the cumulative logprob, this token included
    ends: bool
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class BeamStep:
    """One step of a beam search. The candidates that do not end are the new beams, in order."""

    candidates: list[BeamCandidate]


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The next part of the prompt logprobs that a `PromptReadout` asked for."""

    logprobs: list[Logprobs]


@dataclass(frozen=True, slots=True)
class PooledStates:
    """The sum of the next part of the hidden states that a `PromptReadout` asked for."""

    total: NDArray[np.float64]
    rows: int


@dataclass(frozen=True, slots=True)
class Computed:
    """Ends a job whose `max_tokens` is 0."""


@dataclass(frozen=True, slots=True)
class Rejected:
    """This job alone cannot go on. It keeps its blocks until it is released."""

    cause: str


@dataclass(frozen=True, slots=True)
class Preempted:
    """The job lost its blocks to older ones. Its request must be placed again."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine has died."""

    cause: str


Progress = Token | BeamStep | PromptLogprobs | PooledStates | Computed
Event = Reserved | Held | NoRoom | Progress | Rejected | Preempted | Failed
