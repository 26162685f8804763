"""What a function given to `--logits-processor` is called with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__all__ = ["LogitsProcessor", "LogitsRow"]


@dataclass(frozen=True)
class LogitsRow:
    """One choice of one request, about to get its next token."""

    prompt: list[int]
    output: list[int]
    argument: str


# Takes a float32 torch tensor of [rows, vocabulary] and the rows. It changes the tensor in place
# and returns None, or returns a new one. A row's result must depend on that row alone: the request
# may be on another server at its next token.
LogitsProcessor = Callable[[Any, list[LogitsRow]], Any]
