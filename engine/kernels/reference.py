"""Plain torch: the truth for the other kernels, and the path that runs anywhere."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.interface import Attention, Experts, LoRAWeights, Model, Runner
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest
from engine.sampling.reference import sample


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: Tensor
    bias: Tensor | None


Adapters = Mapping[int, Mapping[Any, LoRAWeights]]  # by slot


class ReferenceOps:
    """Activations are float32, and are rounded to the weights' type only to enter a matmul."""

    def __init__(
        self,
        attention: Attention,
        storage: KVStorage,
        batch: Batch,
        stored: Callable[[int], None] | None,
        adapters: Adapters,
    ) -> None:
        self.attention, self.storage, self.batch, self.stored = attention, storage, batch, stored
        self._adapters, self._row_slots = adapters, batch.adapters
        self.insert_embeddings = batch.insert_embeddings
        arrays = (batch.tokens, batch.positions, batch.slots, batch.tables, batch.sampled_rows)
        joined = torch.frombuffer(sum(arrays[1:], arrays[0]), dtype=torch.int32)
        parts = joined.to(storage.tensor.device).split([len(part) for part in arrays])
        self.tokens, self.positions, self.slots, self.tables, self.sampled_rows = parts

    def embed(self, table: Matrix) -> Tensor:
        self.insert_embeddings(embedded := functional.embedding(self.tokens, table.weight).float())
        return embedded

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, eps)

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        heads = qkv[:, : scales.numel()].unflatten(1, scales.shape)
        heads.copy_(functional.rms_norm(heads, scales.shape[1:], None, eps) * scales)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()
        self.add_lora(out, x, matrix)
        return out

    def add_lora(self, out: Tensor, x: Tensor, matrix: object) -> None:
        for slot in set(self._row_slots) - {-1}:
            if delta := self._adapters[slot].get(matrix):
                rows = [row for row, named in enumerate(self._row_slots) if named == slot]
                out[rows] += (x[rows].to(delta.up.dtype) @ delta.down.T @ delta.up.T).to(out)

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        total.add_(self.linear(x, matrix))

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def add_experts(self, total: Tensor, x: Tensor, experts: Experts) -> None:
        weights, chosen = route(self.linear(x, experts.router), experts)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            hidden = self.gated(x[rows], Matrix(experts.gate_up[expert], None))
            out = self.linear(hidden, Matrix(experts.down[expert], None))
            total[rows] += weights[rows, places, None] * out

    def select(self, x: Tensor) -> Tensor:
        if slots := self.batch.adapters:
            self._row_slots = array("i", (slots[row] for row in self.batch.sampled_rows))
        return x.index_select(0, self.sampled_rows)

    def call(self, function: Callable[[Tensor], Any], x: Tensor, width: int = 0) -> Any:
        return function(x)

    def attend(self, qkv: Tensor, layer: int, window: int = 0) -> Tensor:
        queries = self.store_kv(qkv.float(), layer)
        if self.stored:
            self.stored(layer)
        return self.attend_stored(queries, layer, window).flatten(1)

    def store_kv(self, qkv: Tensor, layer: int) -> Tensor:
        """Returns the rotated queries."""
        shape = self.storage.shape
        heads = [self.attention.heads, shape.kv_heads, shape.kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, shape.head_dim)).split(heads, dim=1)
        cos, sin = self.attention.rotary.index_select(0, self.positions).unsqueeze(1).chunk(2, -1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        where = (self.slots // shape.block_size, self.slots % shape.block_size)
        self.storage.keys[layer].permute(0, 3, 1, 2).index_put_(where, rotate(keys).to(shape.dtype))
        self.storage.values[layer].transpose(1, 2).index_put_(where, values.to(shape.dtype))
        return rotate(queries)

    def attend_stored(self, queries: Tensor, layer: int, window: int) -> Tensor:
        batch, outputs = self.batch, []
        for i in range(batch.sequences):
            rows = slice(batch.row_starts[i], batch.row_starts[i + 1])
            length = batch.positions[rows.stop - 1] + 1
            blocks = -(-length // self.storage.shape.block_size)
            table = self.tables.narrow(0, batch.table_starts[i], blocks)
            keys = self.storage.keys[layer].index_select(0, table).permute(1, 0, 3, 2)
            values = self.storage.values[layer].index_select(0, table).transpose(0, 1)
            age = self.positions[rows, None] - torch.arange(length, device=queries.device)
            output = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2),
                keys.flatten(1, 2)[None, :, :length].float(),
                values.flatten(1, 2)[None, :, :length].float(),
                attn_mask=(age >= 0) & (age < (window or length)),
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's weights, and the experts that they are for."""
    weights, chosen = scores.softmax(-1, dtype=torch.float32).topk(experts.chosen)
    return weights / weights.sum(-1, keepdim=True) if experts.normalized else weights, chosen


class ReferenceRunner:
    def __init__(self, model: Model, storage: KVStorage) -> None:
        self.states = torch.empty(0)
        self._model, self.storage = model, storage
        rotary = model.attention.rotary.to(storage.tensor.device)
        self.attention = Attention(model.attention.heads, rotary)
        self.adapters: dict[int, Mapping[Any, LoRAWeights]] = {}

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> Tensor:
        results: tuple[Tensor, Tensor] = self._model.forward(self.ops(batch, stored))
        self.states, logits = results
        return logits.float()

    def ops(self, batch: Batch, stored: Callable[[int], None] | None) -> ReferenceOps:
        return ReferenceOps(self.attention, self.storage, batch, stored, self.adapters)

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[int]:
        return sample(logits, requests)

    def set_adapter(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> None:
        like = self.storage.tensor
        self.adapters[slot] = {
            matrix: LoRAWeights(it.down.to(like), it.up.to(like)) for matrix, it in deltas.items()
        }

    def warm_up(self) -> None:
        pass


class ReferenceKernels:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtype, copy=True)

        return Matrix(place(weight), None if bias is None else place(bias))

    gated_matrix = matrix

    def stack(self, weights: Iterable[Tensor], count: int, gated: bool) -> Tensor:
        for index, weight in enumerate(weights):
            if not index:
                stacked = torch.empty(count, *weight.shape, dtype=self._dtype, device=self._device)
            stacked[index] = weight
        return stacked

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, torch.float32, copy=True)

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        return ReferenceRunner(model, storage)
