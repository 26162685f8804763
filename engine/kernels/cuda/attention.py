"""Launches one layer's attention: split-K for the decoding sequences, and tiles for the prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from engine.kernels.cuda import split_k
from engine.kernels.cuda.shared_memory import MIN_TILE
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.cuda.triton import attention as triton_attention
from engine.kernels.cuda.triton import latent as triton_latent
from engine.kernels.interface import AttentionSpec
from engine.kv_cache.storage import SCALE_DTYPE, KVStorage


def cache_arguments(storage: KVStorage, layer: int, tiling: Tiling) -> dict[str, Tensor | None]:
    """A kernel's view of one layer of the pool. An 8-bit layer is viewed as codes and as scales."""
    tensor = storage.tensor[layer]
    if not storage.shape.quantized:
        return {"storage": tensor, "scales": None}
    return {"storage": tensor.view(tiling.kv_dtype), "scales": tensor.view(SCALE_DTYPE)}


@dataclass(frozen=True, kw_only=True)
class LayerAttention:
    storage: KVStorage
    layer: int  # of the pool
    spec: AttentionSpec
    tiling: Tiling
    arrays: Mapping[str, Tensor]  # with the `table_starts` of the layer's cache group
    counts: Counts

    def __call__(self, qkv: Tensor) -> Tensor:
        shape, heads, rows = self.storage.shape, self.tiling.model["HEADS"], self.counts.decoding
        out = qkv.new_empty(len(qkv), heads * shape.value_dim)
        width = self.tiling.split_width
        pieces = split_k.max_pieces(rows, width)
        partials = {
            "partial_outputs": qkv.new_empty(pieces, heads, shape.value_dim, dtype=torch.float32),
            "partial_lse": qkv.new_empty(pieces, heads, dtype=torch.float32),
        }
        if rows:
            self._launch(qkv, pieces * width, tiles=None, out=out, **partials)
            triton_attention.merge_splits[(split_k.max_merges(rows, width) * heads,)](
                **partials,
                out=out,
                merges=self.arrays["merges"],
                counts=self.arrays["counts"],
                HEADS=heads,
                HEAD_DIM=shape.value_dim,
                DIM_TILE=max(MIN_TILE, triton.next_power_of_2(shape.value_dim)),
                MAX_SPLITS=split_k.MAX_SPLITS,
            )
        if self.counts.tiles:
            more = dict.fromkeys(partials) if shape.latent else {}
            self._launch(qkv, self.counts.tiles * width, self.arrays["tiles"], out=out, **more)
        return out

    def _launch(self, qkv: Tensor, programs: int, tiles: Tensor | None, **more: Any) -> None:
        shape, spec, tiling = self.storage.shape, self.spec, self.tiling
        more |= {it: self.arrays[it] for it in ("positions", "table_starts", "tables", "counts")}
        more["SCALE"] = math.log2(math.e) * (spec.scale or shape.head_dim**-0.5)
        if shape.latent or tiles is None:
            more |= {it: self.arrays[it] for it in ("row_sequences", "pieces")}
        if shape.latent:
            more |= {"storage": self.storage.tensor[self.layer], "tiles": tiles}
            triton_latent.latent_attention[(programs,)](qkv, **more, **tiling.latent)
            return
        more |= cache_arguments(self.storage, self.layer, tiling)
        more |= {
            "sinks": spec.sinks,
            "WINDOW": spec.window,
            "row_starts": self.arrays["row_starts"],
        }
        if tiles is None:
            triton_attention.decode_attention[(programs,)](qkv, **more, **tiling.decode)
        else:
            triton_attention.prefill_attention[(programs,)](
                qkv, tiles=tiles, **more, **tiling.prefill
            )
