"""The reference back end, in plain torch. It runs anywhere, and the others are tested by it."""

import copy
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.interface import (
    SILU,
    Activation,
    AnyWeight,
    AttentionSpec,
    Experts,
    LoRAWeights,
    Model,
    OnKVWritten,
    RouterSpec,
    Runner,
)
from engine.kernels.reference_states import LayerStates
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest
from engine.quantization.rounding import round_vectors
from engine.quantization.weight import Weight
from engine.sampling.reference import sample


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: AnyWeight
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Stack:
    weights: Any  # one tensor, or the back end's form of quantised weights
    biases: Tensor | None

    def matrix(self, index: int) -> Matrix:
        return Matrix(self.weights[index], None if self.biases is None else self.biases[index])


Adapters = Mapping[int, Mapping[Any, LoRAWeights]]  # by slot


class ReferenceOps:
    """Activations are float32, and are rounded to the weights' type only to enter a matmul.

    A quantised weight is dequantised for each matmul, which is then in float32.
    """

    def __init__(
        self,
        heads: int,
        storage: KVStorage,
        batch: Batch,
        on_kv_written: OnKVWritten | None,
        adapters: Adapters,
    ) -> None:
        self.heads, self.storage, self.batch = heads, storage, batch
        self.on_kv_written = on_kv_written
        self._adapters, self._row_slots = adapters, batch.adapters
        self.insert_embeddings = batch.insert_embeddings
        arrays = (batch.tokens, batch.positions, batch.slots, batch.tables, batch.sampled_rows)
        joined = torch.frombuffer(sum(arrays[1:], arrays[0]), dtype=torch.int32)
        parts = joined.to(storage.tensor.device).split([len(part) for part in arrays])
        self.tokens, self.positions, self.slots, self.tables, self.sampled_rows = parts

    def embed(self, table: Matrix, factor: float = 1.0) -> Tensor:
        if isinstance(table.weight, Weight):
            embedded = table.weight.rows(self.tokens).dequantize()
        else:
            embedded = functional.embedding(self.tokens, table.weight).float()
        self.insert_embeddings(embedded.mul_(factor))
        return embedded

    def multiply(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, eps)

    def add_norm(self, total: Tensor, x: Tensor, scale: Tensor, eps: float) -> None:
        total.add_(self.norm(x, scale, eps))

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float, first: int = 0) -> None:
        heads = qkv.narrow(1, first, scales.numel()).unflatten(1, scales.shape)
        heads.copy_(functional.rms_norm(heads, scales.shape[1:], None, eps) * scales)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight, bias = matrix.weight, matrix.bias
        if isinstance(weight, Weight):
            weight, bias = weight.dequantize(), None if bias is None else bias.float()
        out = functional.linear(x.to(weight.dtype), weight, bias).float()
        self.add_lora(out, x, matrix)
        return out

    def add_lora(self, out: Tensor, x: Tensor, matrix: object) -> None:
        for slot in set(self._row_slots) - {-1}:
            if delta := self._adapters[slot].get(matrix):
                rows = [row for row, row_slot in enumerate(self._row_slots) if row_slot == slot]
                out[rows] += (x[rows].to(delta.up.dtype) @ delta.down.T @ delta.up.T).to(out)

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        total.add_(self.linear(x, matrix))

    def linear_heads(self, x: Tensor, stack: Stack) -> Tensor:
        return linear_heads(x.to(stack.weights.dtype), stack.weights).float()

    def gated(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        if activation == SILU:
            return functional.silu(gate) * up
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        opening = (activation.slope * gate + activation.cubic * gate**3).sigmoid()
        return gate * opening * (up + activation.shift)

    def add_experts(self, total: Tensor, x: Tensor, experts: Experts) -> None:
        weights, chosen = _route(self.linear(x, experts.router), experts)
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, places = torch.where(chosen == expert)
            hidden = self.gated(x[rows], experts.gate_up.matrix(expert), experts.activation)
            out = self.linear(hidden, experts.down.matrix(expert))
            total[rows] += weights[rows, places, None] * out

    def causal_conv(self, x: Tensor, layer: int, weights: Tensor) -> Tensor:
        return LayerStates(self.storage, self.batch, layer).causal_conv(x, weights)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: int, rates: Tensor) -> Tensor:
        out = LayerStates(self.storage, self.batch, layer).delta_rule(qkv, gates, rates)
        _, layer, is_last = self.storage.shape.groups.place(layer)
        if self.on_kv_written and is_last:
            self.on_kv_written(layer)
        return out

    def gate(
        self, x: Tensor, gates: Tensor, columns: range | None = None, silu: bool = False
    ) -> Tensor:
        x = x.narrow(1, columns.start, len(columns)) if columns else x
        return x * (functional.silu(gates) if silu else gates.sigmoid())

    def select(self, x: Tensor) -> Tensor:
        if slots := self.batch.adapters:
            self._row_slots = array("i", (slots[row] for row in self.batch.sampled_rows))
        return x.index_select(0, self.sampled_rows)

    def call(self, function: Callable[[Tensor], Any], x: Tensor, width: int = 0) -> Any:
        return function(x)

    def rope(self, qkv: Tensor, table: Tensor) -> None:
        shape = self.storage.shape
        heads = qkv.unflatten(1, (-1, shape.head_dim))[:, : self.heads + shape.kv_heads]
        cos, sin = table.index_select(0, self.positions).unsqueeze(1).chunk(2, -1)
        first, second = (x := heads[..., : table.shape[1]]).chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def write_kv(self, qkv: Tensor, layer: int) -> None:
        shape = self.storage.shape
        stored_heads = qkv.unflatten(1, (-1, shape.head_dim))[:, -shape.vectors * shape.kv_heads :]
        keys, values = stored_heads[:, : shape.kv_heads], stored_heads[:, shape.kv_heads :]
        group, layer, is_last = shape.groups.place(layer)
        slots = self.slots.narrow(0, group * len(qkv), len(qkv))
        where = (slots // shape.block_size, slots % shape.block_size)
        if shape.quantized and self.storage.scales is not None:
            keys, key_scales = round_vectors(keys, shape.quantized)
            values, value_scales = round_vectors(values, shape.quantized)
            scales = torch.stack([key_scales, value_scales], dim=-1)
            self.storage.scales[layer].permute(0, 3, 1, 2).index_put_(where, scales)
        stored = self.storage.keys.dtype
        self.storage.keys[layer].permute(0, 3, 1, 2).index_put_(where, keys.to(stored))
        if not shape.latent:
            self.storage.values[layer].transpose(1, 2).index_put_(where, values.to(stored))
        if self.on_kv_written and is_last:
            self.on_kv_written(layer)

    def attention(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        queries = qkv.unflatten(1, (-1, self.storage.shape.head_dim))[:, : self.heads].float()
        batch, outputs = self.batch, []
        group, layer, _ = self.storage.shape.groups.place(layer)
        table_starts = batch.table_starts[group * (batch.sequences + 1) :]
        for i in range(batch.sequences):
            rows = slice(batch.row_starts[i], batch.row_starts[i + 1])
            length = batch.positions[rows.stop - 1] + 1
            blocks = -(-length // self.storage.shape.block_size)
            table = self.tables.narrow(0, table_starts[i], blocks)
            keys = self.storage.keys[layer].index_select(0, table).permute(1, 0, 3, 2)
            values = self.storage.values[layer].index_select(0, table).transpose(0, 1)
            if self.storage.scales is not None:
                scales = self.storage.scales[layer].index_select(0, table).permute(2, 1, 0, 3)
                keys = keys.float() * scales[0].unsqueeze(-1)
                values = values.float() * scales[1].unsqueeze(-1)
            age = self.positions[rows, None] - torch.arange(length, device=queries.device)
            output = _attend(
                queries[rows].transpose(0, 1),
                keys.flatten(1, 2)[:, :length].float(),
                values.flatten(1, 2)[:, :length].float(),
                mask=(age >= 0) & (age < (spec.window or length)),
                spec=spec,
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs).flatten(1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, *, mask: Tensor, spec: AttentionSpec
) -> Tensor:
    """Each of the three is [head, token, item]."""
    if spec.sinks is not None:
        keys, values = (functional.pad(it, (0, 0, 0, 1)) for it in (keys, values))
        biases = torch.where(mask, 0.0, -torch.inf).expand(len(queries), -1, -1)
        mask = torch.cat([biases, spec.sinks[:, None, None].expand(-1, len(mask), 1)], dim=-1)[None]
    return functional.scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, scale=spec.scale or None, enable_gqa=True
    )[0]


def linear_heads(x: Tensor, weights: Tensor) -> Tensor:
    heads = x.unflatten(1, (len(weights), -1)).transpose(0, 1)
    return torch.bmm(heads, weights.mT).transpose(0, 1).flatten(1).contiguous()


def _route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's top-k routing weights, and their experts' places in the stacks, or else -1."""
    spec = experts.routing
    if spec.bias is None:
        weights, chosen = logits.softmax(-1).topk(spec.top_k)
    else:
        scores = logits.sigmoid()
        chosen = _in_top_groups(scores + spec.bias, spec).topk(spec.top_k).indices
        weights = scores.gather(1, chosen)
    if spec.normalized:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if (held := len(experts.down.weights)) < logits.shape[1]:
        chosen = chosen - experts.first
        chosen = torch.where((chosen >= 0) & (chosen < held), chosen, -1)
    return weights if spec.factor == 1 else weights * spec.factor, chosen


def _in_top_groups(scores: Tensor, spec: RouterSpec) -> Tensor:
    if spec.top_groups == spec.groups:
        return scores
    by_group = scores.unflatten(1, (spec.groups, -1))
    best = by_group.topk(2).values.sum(-1).topk(spec.top_groups).indices
    penalties = scores.new_full(by_group.shape[:2], -torch.inf).scatter_(1, best, 0.0)
    return torch.flatten(by_group + penalties.unsqueeze(2), 1)


class ReferenceRunner:
    def __init__(self, model: Model, storage: KVStorage) -> None:
        self.states = torch.empty(0)
        self.sampled_tokens: Tensor | None = None
        self._model, self.storage = model, storage
        self.adapters: dict[int, Mapping[Any, LoRAWeights]] = {}

    def __call__(self, batch: Batch, on_kv_written: OnKVWritten | None = None) -> Tensor:
        results: tuple[Tensor, Tensor] = self._model.forward(self.ops(batch, on_kv_written))
        self.states, logits = results
        return logits.float()

    def ops(self, batch: Batch, on_kv_written: OnKVWritten | None) -> ReferenceOps:
        return ReferenceOps(self._model.heads, self.storage, batch, on_kv_written, self.adapters)

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        return logits.new_tensor(sample(logits, requests), dtype=torch.int32)

    def set_adapter(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> None:
        like = self.storage.tensor.new_empty(0, dtype=self.storage.shape.dtype)
        self.adapters[slot] = {
            matrix: LoRAWeights(it.down.to(like), it.up.to(like)) for matrix, it in deltas.items()
        }

    def warm_up(self) -> None:
        pass

    def drop_graphs(self) -> None:
        pass


class ReferenceKernels:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def on_host(self) -> Self:
        kernels = copy.copy(self)
        kernels._device = torch.device("cpu")
        return kernels

    def matrix(self, weight: AnyWeight, bias: Tensor | None = None) -> Matrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtype, copy=True)

        placed = weight.to(self._device) if isinstance(weight, Weight) else place(weight)
        return Matrix(placed, None if bias is None else place(bias))

    gated_matrix = matrix

    def exact_matrix(self, weight: AnyWeight) -> Matrix:
        matrix = self.matrix(weight)
        if isinstance(weight, Weight):
            return matrix
        return replace(
            matrix, weight=weight.to(self._device, self._dtype).to(torch.float32, copy=True)
        )

    def stack(
        self, weights: Iterable[AnyWeight], count: int, gated: bool, biases: Tensor | None = None
    ) -> Stack:
        biases = None if biases is None else biases.to(self._device, self._dtype, copy=True)
        return Stack(self._stacked(weights, count), biases)

    def _stacked(self, weights: Iterable[AnyWeight], count: int) -> Any:
        quantized = []
        for index, weight in enumerate(weights):
            if isinstance(weight, Weight):
                quantized.append(weight.to(self._device))
                continue
            if not index:
                stacked = torch.empty(count, *weight.shape, dtype=self._dtype, device=self._device)
            stacked[index] = weight
        return quantized or stacked

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, torch.float32, copy=True)

    rotary_table = scale

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        return ReferenceRunner(model, storage)
