"""What a model keeps in the KV cache, whatever the server's settings."""

from dataclasses import dataclass, replace

import torch

from common.errors import StartupError
from engine.distributed.sharding import Shard
from engine.kv_cache.groups import CacheGroups
from engine.kv_cache.state_shape import StateShape
from engine.kv_cache.storage import QUANTIZED_DTYPES, KVShape


@dataclass(frozen=True, kw_only=True)
class KVSpec:
    windows: tuple[int, ...]  # each layer's sliding window, 0 or `RECURRENT`
    kv_heads: int  # of all ranks
    head_dim: int
    latent: int = 0  # as in `KVShape`
    state: StateShape | None = None

    def shape(
        self, shard: Shard, *, block_size: int, dtype: torch.dtype, kv_cache_dtype: str = "auto"
    ) -> KVShape:
        shape = KVShape(
            layers=len(self.windows),
            kv_heads=len(shard.kv_heads(self.kv_heads)),
            head_dim=self.head_dim,
            block_size=block_size,
            dtype=dtype,
            quantized=QUANTIZED_DTYPES.get(kv_cache_dtype),
            latent=self.latent,
            state=self.state,
        )
        if self.state and not self.state.page_floats(shape.head_bytes):
            raise StartupError("a block is too small for the recurrent state: raise --block-size")
        groups = CacheGroups.of(
            self.windows, self.state.pages(shape.head_bytes) if self.state else 0
        )
        return replace(shape, layers=groups.depth(len(self.windows)), groups=groups)
