"""The parts of a decoder layer, as one TP rank holds them. `weights/` builds them."""

from dataclasses import dataclass

from torch import Tensor

from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import (
    Activation,
    AttentionSpec,
    Experts,
    Matrix,
    Ops,
    RotaryTable,
    Rows,
    Scale,
    Stack,
)


@dataclass(frozen=True)
class Norm:
    scale: Scale
    eps: float

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.norm(x, self.scale, self.eps)


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm in place for each row of `scales`, on consecutive columns from `first` on."""

    scales: Scale
    eps: float
    first: int = 0

    def __call__(self, ops: Ops, x: Rows) -> None:
        ops.norm_heads(x, self.scales, self.eps, self.first)


@dataclass(frozen=True)
class NormAcrossRanks:
    """A `HeadNorm` of one vector, of which each TP rank holds a part."""

    part: HeadNorm
    weight: float  # of this part's squares in their mean: less if other ranks hold it too
    tp_group: TPGroup

    def __call__(self, ops: Ops, x: Rows) -> None:
        ops.call(self._normalize, x)

    def _normalize(self, rows: Tensor) -> Tensor:
        part = rows.narrow(1, self.part.first, self.part.scales.numel())
        mean = part.float().square().sum(1, keepdim=True) * self.weight
        self.tp_group.sum_in_place(mean)
        return part.copy_(part * (mean + self.part.eps).rsqrt() * self.part.scales)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention, up to its output projection."""

    qkv: Matrix
    qk_norms: list[HeadNorm | NormAcrossRanks]
    rotary: RotaryTable
    spec: AttentionSpec
    gate: Matrix | None
    output: Matrix

    def __call__(self, ops: Ops, x: Rows, layer: int) -> Rows:
        qkv = ops.linear(x, self.qkv)
        for norm in self.qk_norms:
            norm(ops, qkv)
        ops.rope(qkv, self.rotary)
        ops.write_kv(qkv, layer)
        attended = ops.attention(qkv, layer, self.spec)
        return ops.gate(attended, ops.linear(x, self.gate)) if self.gate else attended


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA), absorbed: no head's keys or values are ever computed.

    A token's one key is its rotary part and its latent. Each head's key projection is applied to
    its query instead, and its value projection to the mix of latents that it attends to.
    """

    key: Matrix
    latent_norm: HeadNorm
    query_down: tuple[Matrix, Norm] | None
    query: Matrix
    absorb_keys: Stack
    values: Stack
    rotary: RotaryTable
    spec: AttentionSpec
    output: Matrix

    def __call__(self, ops: Ops, x: Rows, layer: int) -> Rows:
        key = ops.linear(x, self.key)
        self.latent_norm(ops, key)
        ops.rope(key, self.rotary)
        ops.write_kv(key, layer)
        if self.query_down:
            down, norm = self.query_down
            x = norm(ops, ops.linear(x, down))
        queries = ops.linear_heads(ops.linear(x, self.query), self.absorb_keys)
        ops.rope(queries, self.rotary)
        return ops.linear_heads(ops.attention(queries, layer, self.spec), self.values)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet, a linear attention whose heads each keep a matrix in place of a KV cache."""

    qkv: Matrix
    conv: Scale
    gates: Matrix
    rates: Scale
    norm: HeadNorm
    columns: range  # of the heads that this rank gates and projects
    z: Matrix
    output: Matrix

    def __call__(self, ops: Ops, x: Rows, layer: int) -> Rows:
        qkv = ops.causal_conv(ops.linear(x, self.qkv), layer, self.conv)
        read = ops.delta_rule(qkv, ops.linear(x, self.gates), layer, self.rates)
        self.norm(ops, read)
        return ops.gate(read, ops.linear(x, self.z), self.columns, silu=True)


@dataclass(frozen=True)
class MLP:
    """A gated MLP, up to its down projection."""

    gate_up: Matrix
    down: Matrix
    activation: Activation

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.gated(x, self.gate_up, self.activation)


@dataclass(frozen=True)
class MoE:
    routed: Experts
    shared: MLP | None
    shared_gate: Matrix | None

    def add_to(self, ops: Ops, total: Rows, x: Rows) -> None:
        ops.add_experts(total, x, self.routed)
        if self.shared:
            hidden = self.shared(ops, x)
            if self.shared_gate:
                hidden = ops.gate(hidden, ops.linear(x, self.shared_gate))
            ops.add_linear(total, hidden, self.shared.down)


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    attention: Attention | LatentAttention | DeltaNet
    mlp_norm: Norm
    mlp: MLP | MoE
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
