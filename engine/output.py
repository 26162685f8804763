"""The one kind of message that leaves the engine. Plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from common.latency.load import EngineLoad
from engine.control import Reply
from engine.kv_cache.block_pool import CacheChange
from engine.messages import Event, Retained


@dataclass(frozen=True, slots=True)
class EngineStats:
    blocks_used: int = 0
    prompt_tokens_computed: int = 0  # since the start
    tokens_generated: int = 0  # since the start
    draft_tokens_proposed: int = 0  # since the start
    draft_tokens_accepted: int = 0  # since the start
    job_commands: int = 0  # handled since the start


@dataclass(frozen=True, slots=True)
class StepStats:
    duration_s: float
    prompt_tokens: int
    generated_tokens: int
    running: int
    waiting: int
    blocks_used: int


@dataclass(frozen=True, slots=True)
class CacheEvent:
    change: CacheChange
    keys: list[bytes]


@dataclass(frozen=True, slots=True)
class EngineOutput:
    """Sent once after each step, and before a step if commands were handled since the last."""

    events: Sequence[tuple[int, Event]] = ()  # by job id
    replies: Sequence[tuple[int, Reply]] = ()  # by call id
    cache_events: Sequence[CacheEvent] = ()
    to_save: Mapping[bytes, int] = field(default_factory=dict)  # by key, held until `Saved`
    retained: Sequence[Retained] = ()
    stats: EngineStats | None = None
    load: EngineLoad | None = None  # comes with `stats`
    wants_draft_kv: bool = False  # for the next request that it receives; comes with `stats`
    other_jobs: int = 0  # that the engine's other clients have open; comes with `stats`
    step: StepStats | None = None  # of the step that has just completed
    died: str = ""  # the cause, if the engine has stopped for good


Emit = Callable[[EngineOutput], object]
