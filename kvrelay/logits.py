"""The interface of a function that `--logits-processor` loads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__all__ = ["LogitsProcessor", "LogitsRow"]


@dataclass(frozen=True)
class LogitsRow:
    """The sequence that one row of the logits belongs to."""

    prompt: list[int]
    output: list[int]
    argument: str


# Takes a float32 torch tensor of [rows, vocabulary] and the rows. It changes the tensor in place
# and returns None, or returns a new one. A row's result must depend on that row alone: the request
# may be on another server at its next token.
LogitsProcessor = Callable[[Any, list[LogitsRow]], Any]
