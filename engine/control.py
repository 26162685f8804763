"""Commands that belong to no job, and their replies. Plain data.

A call is answered under its `call_id`: with `Done`, with `Rejected` if its input is bad, or with
`Failed`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.messages import Failed, Rejected


@dataclass(frozen=True, slots=True)
class CompileGrammar:
    """Compiles a grammar, and keeps it under `call_id` for `Run` commands to name."""

    call_id: int
    grammar: str  # in llguidance's own format


@dataclass(frozen=True, slots=True)
class ParseAdapter:
    """Parses a PEFT adapter, and keeps it under `call_id`. Returns an `AdapterInfo`."""

    call_id: int
    config: bytes
    weights: bytes


@dataclass(frozen=True, slots=True)
class Discard:
    """Frees a compiled grammar or a parsed adapter. It has no reply."""

    resource_id: int


@dataclass(frozen=True, slots=True)
class InstallAdapter:
    """Loads a parsed adapter on every rank. Returns False if the GPU has no room for it."""

    call_id: int
    resource_id: int


@dataclass(frozen=True, slots=True)
class RemoveAdapter:
    """Unloads an adapter from every rank. Returns False, and keeps it, while a job uses it."""

    call_id: int
    digest: str


@dataclass(frozen=True, slots=True)
class SetPaused:
    """A paused engine still handles commands, but runs no step."""

    call_id: int
    paused: bool


@dataclass(frozen=True, slots=True)
class FlushCache:
    """Empties the prefix cache. Returns how many blocks it had."""

    call_id: int


@dataclass(frozen=True, slots=True)
class ListCache:
    """Returns the number of the last `CacheEvent`, and the keys that are cached after it."""

    call_id: int


@dataclass(frozen=True, slots=True)
class StageWeights:
    """Every rank reads a checkpoint while the steps go on. Returns its `WeightsInfo`."""

    call_id: int
    path: str


@dataclass(frozen=True, slots=True)
class DiscardWeights:
    """Frees the staged weights."""

    call_id: int


@dataclass(frozen=True, slots=True)
class SwitchWeights:
    """Empties the prefix cache, puts the staged weights in place, and ends a sleep.

    Returns False, and does nothing, while there is a job, or a block that is not saved yet.
    """

    call_id: int


@dataclass(frozen=True, slots=True)
class Sleep:
    """Frees the memory of the weights and the KV pool. Returns False as `SwitchWeights` does."""

    call_id: int


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    digest: str
    virtual_tokens: NDArray[np.float32]  # prompt tuning's embeddings, which go before the prompt


@dataclass(frozen=True, slots=True)
class Done:
    result: Any = None


Prepare = CompileGrammar | ParseAdapter  # These can take seconds, and run beside the step loop.
WeightsCall = StageWeights | DiscardWeights | SwitchWeights | Sleep
BetweenSteps = InstallAdapter | RemoveAdapter | SetPaused | FlushCache | ListCache | WeightsCall
ControlCommand = Prepare | BetweenSteps | Discard
Reply = Done | Rejected | Failed
