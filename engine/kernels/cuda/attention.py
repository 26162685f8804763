"""Launches one layer's attention: split-K for the decoding sequences, and tiles for the prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.shared_memory import MIN_TILE
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.cuda.triton import attention as triton_attention
from engine.kernels.cuda.triton import latent as triton_latent
from engine.kernels.interface import AttentionSpec
from engine.kv_cache.storage import SCALE_DTYPE, KVStorage

MAX_SPLITS = 32  # of one sequence's keys, in split-K decode attention
TARGET_PROGRAMS = 512  # that split-K aims to launch: a few for each SM of a large GPU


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
        # The programs that one row, or one tile, takes for each split of its keys.
        width = shape.kv_heads
        if shape.latent:
            width = triton.cdiv(heads, self.tiling.latent["QUERY_TILE"])
        split_k = {"PROGRAMS": TARGET_PROGRAMS, "MAX_SPLITS": MAX_SPLITS}
        splits = max(1, min(TARGET_PROGRAMS // width, rows * MAX_SPLITS))  # of all rows
        partials = {
            "partial_outputs": qkv.new_empty(splits, heads, shape.value_dim, dtype=torch.float32),
            "partial_lse": qkv.new_empty(splits, heads, dtype=torch.float32),
        }
        if rows:
            self._launch(qkv, max(rows, splits) * width, tiles=None, out=out, **partials, **split_k)
            triton_attention.merge_splits[(max(1, min(rows, splits // 2)) * heads,)](
                **partials,
                out=out,
                counts=self.arrays["counts"],
                HEADS=heads,
                KV_HEADS=width,
                HEAD_DIM=shape.value_dim,
                DIM_TILE=max(MIN_TILE, triton.next_power_of_2(shape.value_dim)),
                **split_k,
            )
        if self.counts.tiles:
            more = partials | split_k if shape.latent else {}
            self._launch(qkv, self.counts.tiles * width, self.arrays["tiles"], out=out, **more)
        return out

    def _launch(self, qkv: Tensor, programs: int, tiles: Tensor | None, **more: Any) -> None:
        shape, spec, tiling = self.storage.shape, self.spec, self.tiling
        more |= {it: self.arrays[it] for it in ("positions", "table_starts", "tables", "counts")}
        more["SCALE"] = math.log2(math.e) * (spec.scale or shape.head_dim**-0.5)
        if shape.latent or tiles is None:
            more["row_sequences"] = self.arrays["row_sequences"]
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
