"""The kernel interface: the operations that models are written against, and what runs them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from engine.batch import Batch
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest
from engine.quantization.weight import Weight

AnyWeight = torch.Tensor | Weight

# Each back end has its own types for these. A model only passes them on.
Rows = Any  # activations: a row for each token
Matrix = Any  # a weight matrix and its bias, hashed by identity
Stack = Any  # matrices of one shape and their biases, one for each expert or head
Scale = Any  # a float32 vector, such as a norm's weight
RotaryTable = Any

MAX_PADDING_ROWS = 128  # A runner may pad a step beyond its `max_rows` by so many.

# Called with a layer of the KV pool, once the last write to it has been launched.
OnKVWritten = Callable[[int], None]


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """What may differ between the attention layers of one model."""

    window: int = 0  # how many keys a query sees, its own included; 0 is full attention
    scale: float = 0.0  # of the scores; 0 stands for head_dim ** -0.5
    sinks: Scale | None = None  # for each query head, the score of an extra key whose value is 0


@dataclass(frozen=True)
class Activation:
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift). The default is SwiGLU.

    First, gate is clamped to `limit` from above, and up from both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=(8 / math.pi) ** 0.5, cubic=0.044715 * (8 / math.pi) ** 0.5)


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """How a router's logits pick `top_k` experts for a row, and weigh them."""

    top_k: int
    normalized: bool  # whether a row's `top_k` weights are rescaled to add up to 1
    factor: float = 1.0  # multiplies the weights last
    # Without it, the weights are a softmax. With it they are sigmoids, and it is added to them
    # only to choose.
    bias: Scale | None = None
    # The choice is among `top_groups` of `groups` equal runs of experts, ranked by their best two.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, kw_only=True)
class Experts:
    """An MoE layer's gated MLPs. The stacks may hold only some, and the others then add nothing."""

    router: Matrix
    routing: RouterSpec
    gate_up: Stack
    down: Stack
    activation: Activation = SILU
    first: int = 0  # the expert with which the stacks begin


@dataclass(frozen=True)
class LoRAWeights:
    """One adapter's delta to one matrix: `up @ down`, which PEFT calls lora_B and lora_A."""

    down: torch.Tensor
    up: torch.Tensor


class Ops(Protocol):
    """One step's operations. Except for `select`, a call may overwrite its own last result.

    A row of `qkv` holds its query heads, then its key heads, then its value heads. With a latent
    KV cache (MLA), the queries and the one key are rows apart, and the key's end is its value.
    """

    def embed(self, table: Matrix, factor: float = 1.0) -> Rows:
        """Looks up the step's tokens, times `factor`. Then input embeddings replace their rows."""

    def multiply(self, x: Rows, factor: float) -> None:
        """x *= factor"""

    def norm(self, x: Rows, scale: Scale, eps: float) -> Rows:
        """RMSNorm."""

    def add_norm(self, total: Rows, x: Rows, scale: Scale, eps: float) -> None:
        """total += norm(x)"""

    def norm_heads(self, qkv: Rows, scales: Scale, eps: float, first: int = 0) -> None:
        """Normalises heads in place from column `first` on, one for each row of `scales`."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        """total += linear(x)"""

    def linear_heads(self, x: Rows, stack: Stack) -> Rows:
        """Multiplies each of a row's heads by a matrix of its own, which is not quantised."""

    def gated(self, x: Rows, matrix: Matrix, activation: Activation = SILU) -> Rows:
        """activation(gate(x), up(x))"""

    def add_experts(self, total: Rows, x: Rows, experts: Experts) -> None: ...

    def rope(self, qkv: Rows, table: RotaryTable) -> None:
        """Rotates the queries and keys in place: as many of a head's first items as `table` has.

        A back end may defer this until the next operation, to fuse it with `write_kv`.
        """

    def write_kv(self, qkv: Rows, layer: int) -> None:
        """Writes the keys and values to the KV cache. Only the queries of `qkv` stay valid."""

    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec) -> Rows:
        """Causal attention of the queries over the layer's KV cache."""

    def causal_conv(self, x: Rows, layer: int, weights: Scale) -> Rows:
        """SiLU of each column's convolution over the sequence. `weights` is [width, column].

        It and `delta_rule` read and write the layer's state, as the batch says.
        """

    def delta_rule(self, qkv: Rows, gates: Rows, layer: int, rates: Scale) -> Rows:
        """Each value head's matrix S takes in a token, whose output is q S / sqrt(key_dim).

        S becomes d S + k' beta (v - d k S), with q and k scaled to length 1. A row of `gates` is
        every head's b and then its a: beta = sigmoid(b), d = exp(rates[0] softplus(a + rates[1])).
        A row of `qkv` has the channels of each KV head's `StateShape` in turn.
        """

    def gate(self, x: Rows, gates: Rows, columns: range | None = None, silu: bool = False) -> Rows:
        """x[columns] * sigmoid(gates), or silu(gates). A single gate applies to the whole row."""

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
    states: (
        torch.Tensor
    )  # the last step's final hidden states, if its batch set `needs_hidden_states`
    # Where `sample` leaves its tokens for the next step's placeholders. None if it resolves no
    # placeholders, which turns overlap scheduling off.
    sampled_tokens: torch.Tensor | None

    def __call__(self, batch: Batch, on_kv_written: OnKVWritten | None = None) -> torch.Tensor:
        """Runs one step. Returns float32 logits, which are valid until the next step."""

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> torch.Tensor:
        """Temperature, top-k and top-p. Returns the tokens, on the device of `logits`."""

    def set_adapter(self, slot: int, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        """Loads a LoRA adapter into a slot, which rows then name. Empty `deltas` free the slot."""

    def warm_up(self) -> None:
        """Does ahead of time whatever would make the first step of some size slow.

        It may run between any two steps, and all TP ranks run it together.
        """

    def drop_graphs(self) -> None:
        """Forgets what holds device addresses, which are about to change, until `warm_up`."""


class Kernels(Protocol):
    """A back end: converts weights to its own layout and device, and makes a model's runner."""

    name: str

    def on_host(self) -> "Kernels":
        """Makes weights in the same layout, but in host memory of their own."""

    def matrix(self, weight: AnyWeight, bias: torch.Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, weight: AnyWeight, bias: torch.Tensor | None = None) -> Matrix:
        """The first half of the rows is the gate projection, and the second half is up."""

    def exact_matrix(self, weight: AnyWeight) -> Matrix:
        """For a router whose logits are not rounded to 16 bits, unless it is quantised."""

    def stack(
        self,
        weights: Iterable[AnyWeight],
        count: int,
        gated: bool,
        biases: torch.Tensor | None = None,
    ) -> Stack:
        """The weights are all tensors, or all of one format. Their groups and orders may differ."""

    def scale(self, weight: torch.Tensor) -> Scale: ...

    def rotary_table(self, table: torch.Tensor, /) -> RotaryTable:
        """`table` has a row for each position: a cosine for each pair, then as many sines."""

    def runner(
        self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int
    ) -> Runner: ...
