"""What a model may ask of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from engine.batch import Batch
from engine.kv_pool import KvPool
from engine.plan import Draw, Sampled

# Each implementation has its own forms of these. A model only passes them on.
Rows = Any  # activations: a row for each token
Matrix = Any
Scale = Any


@dataclass(frozen=True)
class Attention:
    """The part of a model that attention needs, besides the pool's shape."""

    heads: int
    rotary: torch.Tensor  # float32, for each position: head_dim / 2 cosines, then as many sines


class Ops(Protocol):
    """One step's operations. Except for `select`, a call may overwrite its own last result."""

    def embed(self, table: Matrix) -> Rows: ...

    def norm(self, x: Rows, scale: Scale, eps: float) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        """total += linear(x)"""

    def gated(self, x: Rows, matrix: Matrix) -> Rows:
        """silu(gate(x)) * up(x)"""

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Rotates queries and keys, writes keys and values to the pool, and attends."""

    def select(self, x: Rows) -> Rows:
        """The rows that sample."""


class Model(Protocol):
    attention: Attention

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        """The sampled rows' last states and their logits. All steps make the same calls."""


class Runner(Protocol):
    states: torch.Tensor  # beside the last step's logits, if its batch needed them

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> torch.Tensor:
        """Float32 logits, valid until the next step. `stored` hears of each layer's KV write."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> Sampled: ...

    def warm_up(self) -> None:
        """Does ahead of time whatever would make the first step of some size slow."""


class Kernels(Protocol):
    name: str

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """The first half of the rows is the gate, and the second half is up."""

    def scale(self, weight: torch.Tensor) -> Scale: ...

    def runner(self, model: Model, pool: KvPool, most_rows: int, most_sampled: int) -> Runner: ...
