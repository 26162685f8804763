"""The reference back end's recurrent operations, and their reads and writes of a state."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kv_cache.storage import KVStorage


class LayerStates:
    """One recurrent layer's states, in one step."""

    def __init__(self, storage: KVStorage, batch: Batch, layer: int) -> None:
        assert storage.shape.state
        self._shape, self._batch = storage.shape.state, batch
        self._group, pool_layer, _ = storage.shape.groups.place(layer)
        self._pool, self._head_bytes = storage.state_pages(pool_layer), storage.shape.head_bytes

    def causal_conv(self, x: Tensor, weights: Tensor) -> Tensor:
        shape, out = self._shape, torch.empty_like(x)
        floats = range(shape.matrix_floats, shape.floats)
        for state, writes in self._sequences(floats):
            inputs = state.unflatten(1, (-1, shape.channels)).transpose(0, 1).flatten(1)
            for rows, table in writes:
                inputs = torch.cat([inputs, x[rows.start : rows.stop]])
                sums = sum(it * inputs[n : n + len(rows)] for n, it in enumerate(weights))
                out[rows.start : rows.stop], inputs = sums, inputs[len(rows) :]
                by_share = inputs.unflatten(1, (-1, shape.channels)).transpose(0, 1)
                self._pool[self._places(table, floats)] = by_share.flatten(1)
        return functional.silu(out)

    def delta_rule(self, qkv: Tensor, gates: Tensor, rates: Tensor) -> Tensor:
        shape, floats = self._shape, range(self._shape.matrix_floats)
        key_width, repeats = shape.key_heads * shape.key_dim, shape.value_heads // shape.key_heads
        parts = qkv.unflatten(1, (-1, shape.channels)).tensor_split([key_width, 2 * key_width], 2)
        queries, keys = (
            _unit(it.reshape(len(qkv), -1, 1, shape.key_dim)).repeat_interleave(repeats, 1)
            for it in parts[:2]
        )
        values = parts[2].reshape(len(qkv), -1, 1, shape.value_dim)
        betas, steps = gates.chunk(2, dim=1)
        betas = betas.sigmoid()[..., None, None]
        decays = (rates[0] * functional.softplus(steps + rates[1])).exp()[..., None, None]
        out = torch.empty_like(values)
        for flat, writes in self._sequences(floats):
            state = flat.view(-1, shape.key_dim, shape.value_dim)
            for rows, table in writes:
                for row in rows:
                    state = state * decays[row]
                    state += keys[row].mT * (betas[row] * (values[row] - keys[row] @ state))
                    out[row] = queries[row] @ state
                self._pool[self._places(table, floats)] = state.view_as(flat)
        return out.flatten(1).mul_(shape.key_dim**-0.5)

    def _sequences(self, floats: range) -> Iterator[tuple[Tensor, list[tuple[range, int]]]]:
        """Each one's state, and each run of its rows with the table that it then writes to."""
        batch = self._batch
        for first, end in itertools.pairwise(batch.state_starts):
            rows, tables = (batch.states[2 * first + it : 2 * end : 2] for it in (0, 1))
            state = self._pool[self._places(tables[0], floats)].contiguous()
            runs = itertools.starmap(range, itertools.pairwise(rows))
            writes = list(zip(runs, tables[1:], strict=True))
            yield state if batch.positions[rows[0]] else torch.zeros_like(state), writes

    def _places(self, table: int, floats: range) -> tuple[Tensor, Tensor, Tensor]:
        """Indexes the pool for these floats of each KV head's share."""
        count, size = self._shape.pages(self._head_bytes), self._shape.page_floats(self._head_bytes)
        first, device = table + self._group * count, self._pool.device
        pages = torch.tensor(self._batch.tables[first : first + count], device=device)
        index = torch.arange(floats.start, floats.stop, device=device)
        heads = torch.arange(self._pool.shape[1], device=device)[:, None]
        return pages[index // size], heads, index % size


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
