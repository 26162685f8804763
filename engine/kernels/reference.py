"""Plain torch: the truth for the other kernels, and the path that runs anywhere."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.interface import Attention, Model, Runner
from engine.kv_pool import KvPool
from engine.sampler import sample


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None


class ReferenceOps:
    """Activations are float32, and are rounded to the weights' type only to enter a matmul."""

    def __init__(
        self, attention: Attention, pool: KvPool, batch: Batch, stored: Callable[[int], None] | None
    ) -> None:
        self.attention, self.pool, self.batch, self.stored = attention, pool, batch, stored
        arrays = (batch.tokens, batch.positions, batch.slots, batch.tables, batch.sampled_rows)
        joined = torch.frombuffer(sum(arrays[1:], arrays[0]), dtype=torch.int32)
        parts = joined.to(pool.tensor.device).split([len(part) for part in arrays])
        self.tokens, self.positions, self.slots, self.tables, self.sampled_rows = parts

    def embed(self, table: Matrix) -> Tensor:
        return functional.embedding(self.tokens, table.weight).float()

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, eps)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        total.add_(self.linear(x, matrix))

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sampled_rows)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        queries = self.store_kv(qkv, layer)
        if self.stored:
            self.stored(layer)
        return self.attend_stored(queries, layer).flatten(1)

    def store_kv(self, qkv: Tensor, layer: int) -> Tensor:
        """Returns the rotated queries."""
        shape = self.pool.shape
        heads = [self.attention.heads, shape.kv_heads, shape.kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, shape.head_dim)).split(heads, dim=1)
        cos, sin = self.attention.rotary.index_select(0, self.positions).unsqueeze(1).chunk(2, -1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        where = (self.slots // shape.block_size, self.slots % shape.block_size)
        self.pool.keys[layer].permute(0, 3, 1, 2).index_put_(where, rotate(keys).to(shape.dtype))
        self.pool.values[layer].transpose(1, 2).index_put_(where, values.to(shape.dtype))
        return rotate(queries)

    def attend_stored(self, queries: Tensor, layer: int) -> Tensor:
        batch, outputs = self.batch, []
        for i in range(batch.sequences):
            rows = slice(batch.row_starts[i], batch.row_starts[i + 1])
            length = batch.positions[rows.stop - 1] + 1
            blocks = -(-length // self.pool.shape.block_size)
            table = self.tables.narrow(0, batch.table_starts[i], blocks)
            keys = self.pool.keys[layer].index_select(0, table).permute(1, 0, 3, 2)
            values = self.pool.values[layer].index_select(0, table).transpose(0, 1)
            visible = torch.arange(length, device=queries.device) <= self.positions[rows, None]
            output = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2),
                keys.flatten(1, 2)[None, :, :length].float(),
                values.flatten(1, 2)[None, :, :length].float(),
                attn_mask=visible,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


class ReferenceRunner:
    sample = staticmethod(sample)

    def __init__(self, model: Model, pool: KvPool) -> None:
        self.states = torch.empty(0)
        self._model, self._pool = model, pool
        rotary = model.attention.rotary.to(pool.tensor.device)
        self._attention = Attention(model.attention.heads, rotary)

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> Tensor:
        ops = ReferenceOps(self._attention, self._pool, batch, stored)
        results: tuple[Tensor, Tensor] = self._model.forward(ops)
        self.states, logits = results
        return logits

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

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, torch.float32, copy=True)

    def runner(self, model: Model, pool: KvPool, most_rows: int, most_sampled: int) -> Runner:
        return ReferenceRunner(model, pool)
