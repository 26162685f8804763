"""The interface of a proposer."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.plan import Chunk
from engine.scheduler.sequence import Sequence


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1. It need only rank guesses: `Acceptance` calibrates it.


class DraftCost(NamedTuple):
    """What one more guess for a sequence costs the proposer, in seconds."""

    round_s: float = 0.0  # shared by all the sequences that get one
    token_s: float = 0.0
    catch_up_s: float = 0.0  # paid once, for the earlier tokens that it has not seen


@dataclass(slots=True, eq=False)
class Draft:
    """One sequence's speculation in one step. `chunk` has the tokens that will be verified."""

    sequence: Sequence
    chunk: Chunk
    max_tokens: int
    guesses: list[Guess] = field(default_factory=list)  # those tokens, and maybe one too unlikely
    chance: float = 1.0  # that all of those tokens are accepted


class Outcome(NamedTuple):
    """A chunk that has run, before the scheduler has applied it to its sequence."""

    sequence: Sequence
    chunk: Chunk
    first_row: int  # in the step
    sampled: list[int]


class Proposer(Protocol):
    needs_every_step: bool  # whether it must observe a step before the next one runs

    def cost(self, draft: Draft) -> DraftCost: ...

    def guess(self, drafts: list[Draft], *, max_catch_up_s: float) -> list[Guess | None]:
        """The token that follows each draft, if it has a guess."""

    def observe(self, outcomes: list[Outcome]) -> None:
        """Comes after every step. It is empty for one that was too busy to speculate in."""
