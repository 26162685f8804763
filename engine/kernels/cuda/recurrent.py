"""Launches one recurrent layer's convolution and delta rule."""

from collections.abc import Mapping

import triton
from torch import Tensor

from engine.kernels.cuda.tiling import Counts
from engine.kernels.cuda.triton import recurrent as triton_recurrent
from engine.kv_cache.storage import KVStorage

ROW_TILE, CHANNEL_TILE, VALUE_TILE = 8, 64, 16  # These spill nothing, and have not been timed.


class LayerRecurrence:
    def __init__(
        self, storage: KVStorage, *, layer: int, arrays: Mapping[str, Tensor], counts: Counts
    ) -> None:
        shape = storage.shape
        assert shape.state
        self._state, self._kv_heads = shape.state, shape.kv_heads
        self._sequences = min(counts.rows, counts.decoding + counts.tiles)  # at most
        group, layer, _ = shape.groups.place(layer)
        names = ("positions", "tables", "states", "state_starts", "counts")
        self._arguments = {name: arrays[name] for name in names} | {
            "pool": storage.state_pages(layer),
            "first_page": group * shape.state.pages(shape.head_bytes),
            "KV_HEADS": shape.kv_heads,
            "HEAD_FLOATS": shape.head_bytes // 4,
            "PAGE_FLOATS": shape.state.page_floats(shape.head_bytes),
        }

    def causal_conv(self, x: Tensor, weights: Tensor) -> Tensor:
        state, out = self._state, x.new_empty(x.shape)
        grid = (self._sequences, self._kv_heads, triton.cdiv(state.channels, CHANNEL_TILE))
        triton_recurrent.causal_conv[grid](
            x,
            weights,
            out,
            **self._arguments,
            MATRIX_FLOATS=state.matrix_floats,
            CHANNELS=state.channels,
            KEPT=state.conv_width - 1,
            ROW_TILE=max(ROW_TILE, triton.next_power_of_2(state.conv_width - 1)),
            CHANNEL_TILE=CHANNEL_TILE,
        )
        return out

    def delta_rule(self, qkv: Tensor, gates: Tensor, rates: Tensor) -> Tensor:
        state, heads = self._state, self._kv_heads * self._state.value_heads
        out = qkv.new_empty(len(qkv), heads * state.value_dim)
        grid = (self._sequences, heads, triton.cdiv(state.value_dim, VALUE_TILE))
        triton_recurrent.delta_rule[grid](
            qkv,
            gates,
            rates,
            out,
            **self._arguments,
            KEY_HEADS=state.key_heads,
            VALUE_HEADS=state.value_heads,
            KEY_DIM=state.key_dim,
            VALUE_DIM=state.value_dim,
            DIM_TILE=triton.next_power_of_2(state.key_dim),
            VALUE_TILE=VALUE_TILE,
            num_warps=1,  # so that its sums need no shared memory, and no barrier
        )
        return out
