"""The kernel interface: the operations that models are written against, and what runs them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from engine.batch import Batch
from engine.kv_cache.storage import KVStorage
from engine.plan import SampledTokens, SampleRequest
from engine.quantization.weight import Weight

AnyWeight = torch.Tensor | Weight

# Each back end has its own types for these. A model only passes them on.
Rows = Any  # activations: a row for each token
Matrix = Any  # a weight matrix and its bias, hashed by identity
Stack = Any  # matrices of one shape, one for each expert
Scale = Any  # a norm's weight
RotaryTable = Any

# Called with a layer's index once that layer's KV write has been launched.
OnKVWritten = Callable[[int], None]


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """What may differ between the attention layers of one model."""

    window: int = 0  # how many keys a query sees, its own included; 0 is full attention
    rotary: RotaryTable | None = None  # None if the layer does not call `Ops.rope`


@dataclass(frozen=True)
class Experts:
    """An MoE layer: gated MLPs, of which a router picks `top_k` for each row."""

    router: Matrix
    gate_up: Stack
    down: Stack
    top_k: int
    normalized: bool  # whether a row's `top_k` routing weights are rescaled to add up to 1


@dataclass(frozen=True)
class LoRAWeights:
    """One adapter's delta to one matrix: `up @ down`, which PEFT calls lora_B and lora_A."""

    down: torch.Tensor
    up: torch.Tensor


class Ops(Protocol):
    """One step's operations. Except for `select`, a call may overwrite its own last result.

    A row of `qkv` holds its query heads, then its key heads, then its value heads.
    """

    def embed(self, table: Matrix) -> Rows:
        """Looks up the step's tokens. The batch's input embeddings replace their tokens' rows."""

    def norm(self, x: Rows, scale: Scale, eps: float) -> Rows:
        """RMSNorm."""

    def norm_heads(self, qkv: Rows, scales: Scale, eps: float) -> None:
        """QK norm: normalises a row's leading heads in place, one for each row of `scales`."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        """total += linear(x)"""

    def gated(self, x: Rows, matrix: Matrix) -> Rows:
        """silu(gate(x)) * up(x)"""

    def add_experts(self, total: Rows, x: Rows, experts: Experts) -> None: ...

    def rope(self, qkv: Rows, table: RotaryTable) -> None:
        """Rotates the queries and keys in place.

        A back end may defer this until the next operation, to fuse it with `write_kv`.
        """

    def write_kv(self, qkv: Rows, layer: int) -> None:
        """Writes the keys and values to the KV cache. Only the queries of `qkv` stay valid."""

    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec) -> Rows:
        """Causal attention of the queries over the layer's KV cache, scaled by head_dim ** -0.5."""

    def select(self, x: Rows) -> Rows:
        """Keeps only the batch's `sampled_rows`. All later operations work on those rows."""

    def call(self, function: Callable[[torch.Tensor], Any], x: Rows, width: int = 0) -> Rows:
        """Runs torch code that changes `x` in place or, given a `width`, returns rows that wide."""


class Model(Protocol):
    heads: int  # query heads on this rank
    context_length: int
    # Whether every step makes the same calls and touches rows only through `Ops`, so that a back
    # end can record the calls once. Otherwise rows are tensors, and `ops` is a `TensorOps`.
    replayable: bool
    # Whether CUDA graphs can run it: it is replayable, and all TP ranks pad a step to one size.
    paddable: bool

    def forward(self, ops: Any) -> tuple[Rows, Rows]:
        """The final hidden states and the logits of the sampled rows."""


class TensorOps(Ops, Protocol):
    """What a model that computes in torch needs besides `Ops`."""

    tokens: torch.Tensor
    positions: torch.Tensor

    def insert_embeddings(self, embedded: torch.Tensor) -> None:
        """Overwrites the rows for which the batch has input embeddings."""

    def add_lora(self, out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> None: ...


class Runner(Protocol):
    states: torch.Tensor  # the last step's final hidden states, if its batch set `needs_states`

    def __call__(self, batch: Batch, on_kv_written: OnKVWritten | None = None) -> torch.Tensor:
        """Runs one step. Returns float32 logits, which are valid until the next step."""

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> SampledTokens: ...

    def set_adapter(self, slot: int, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        """Loads a LoRA adapter into a slot, which rows then name. Empty `deltas` free the slot."""

    def warm_up(self) -> None:
        """Does ahead of time whatever would make the first step of some size slow."""


class Kernels(Protocol):
    """A back end: converts weights to its own layout and device, and makes a model's runner."""

    name: str

    def matrix(self, weight: AnyWeight, bias: torch.Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, weight: AnyWeight, bias: torch.Tensor | None = None) -> Matrix:
        """The first half of the rows is the gate projection, and the second half is up."""

    def stack(self, weights: Iterable[AnyWeight], count: int, gated: bool) -> Stack:
        """The weights are all tensors, or all of one format. Their groups and orders may differ."""

    def scale(self, weight: torch.Tensor) -> Scale: ...

    def rotary_table(self, table: torch.Tensor, /) -> RotaryTable:
        """`table` has a row for each position: head_dim / 2 cosines, then as many sines."""

    def runner(
        self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int
    ) -> Runner: ...
