"""What a model may ask of kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from engine.batch import Batch
from engine.kv_cache.storage import KVStorage
from engine.plan import SampledTokens, SampleRequest

# Each implementation has its own forms of these. A model only passes them on.
Rows = Any  # activations: a row for each token
Matrix = Any  # hashed by its identity
Stack = Any  # of matrices of one shape
Scale = Any


@dataclass(frozen=True)
class Attention:
    """The part of a model that attention needs, besides the pool's shape."""

    heads: int
    rotary: torch.Tensor  # float32, for each position: head_dim / 2 cosines, then as many sines


@dataclass(frozen=True)
class Experts:
    """Gated networks, of which a router picks a few for each row."""

    router: Matrix
    gate_up: Stack
    down: Stack
    chosen: int
    normalized: bool  # The chosen ones' weights are scaled to add up to 1.


@dataclass(frozen=True)
class LoRAWeights:
    """Adds `up @ down` to a matrix, for the rows of one adapter."""

    down: torch.Tensor
    up: torch.Tensor


class Ops(Protocol):
    """One step's operations. Except for `select`, a call may overwrite its own last result."""

    def embed(self, table: Matrix) -> Rows:
        """The rows that the batch gives take the place of their tokens'."""

    def norm(self, x: Rows, scale: Scale, eps: float) -> Rows: ...

    def norm_heads(self, qkv: Rows, scales: Scale, eps: float) -> None:
        """Normalises a row's leading heads in place, one for each row of `scales`."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        """total += linear(x)"""

    def gated(self, x: Rows, matrix: Matrix) -> Rows:
        """silu(gate(x)) * up(x)"""

    def add_experts(self, total: Rows, x: Rows, experts: Experts) -> None: ...

    def attend(self, qkv: Rows, layer: int, window: int = 0) -> Rows:
        """Rotates queries and keys, writes keys and values to the pool, and attends.

        With a window, a query sees only so many keys, its own included.
        """

    def select(self, x: Rows) -> Rows:
        """The rows that sample. From the first call on, every operation is on those."""

    def call(self, function: Callable[[torch.Tensor], Any], x: Rows, width: int = 0) -> Rows:
        """Gives torch the rows, to change in place or else to return rows of `width`."""


class Model(Protocol):
    attention: Attention
    # If so, all steps make the same calls and touch rows only through them. If not, rows are
    # tensors, and `ops` is a `TensorOps`.
    replayable: bool
    # Whether it is replayable, and every rank would pad a step to the same size.
    paddable: bool

    def forward(self, ops: Any) -> tuple[Rows, Rows]:
        """The sampled rows' last states and their logits."""


class TensorOps(Ops, Protocol):
    tokens: torch.Tensor
    positions: torch.Tensor

    def insert_embeddings(self, embedded: torch.Tensor) -> None:
        """Overwrites those that the batch gives."""

    def add_lora(self, out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> None: ...


class Runner(Protocol):
    states: torch.Tensor  # beside the last step's logits, if its batch needed them

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> torch.Tensor:
        """Float32 logits, valid until the next step. `stored` hears of each layer's KV write."""

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> SampledTokens: ...

    def set_adapter(self, slot: int, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        """For the rows that name this slot. No changes free it."""

    def warm_up(self) -> None:
        """Does ahead of time whatever would make the first step of some size slow."""


class Kernels(Protocol):
    name: str

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """The first half of the rows is the gate, and the second half is up."""

    def stack(self, weights: Iterable[torch.Tensor], count: int, gated: bool) -> Stack: ...

    def scale(self, weight: torch.Tensor) -> Scale: ...

    def runner(
        self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int
    ) -> Runner: ...
