"""What a model keeps in the KV cache, whatever the server's settings."""

from dataclasses import dataclass

import torch

from engine.distributed.sharding import Shard
from engine.kv_cache.groups import CacheGroups
from engine.kv_cache.storage import QUANTIZED_DTYPES, KVShape


@dataclass(frozen=True, kw_only=True)
class KVSpec:
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    kv_heads: int  # of all ranks
    head_dim: int
    latent: int = 0  # as in `KVShape`

    def shape(
        self, shard: Shard, *, block_size: int, dtype: torch.dtype, kv_cache_dtype: str = "auto"
    ) -> KVShape:
        groups = CacheGroups.of(self.windows)
        return KVShape(
            layers=groups.depth(len(self.windows)),
            kv_heads=len(shard.kv_heads(self.kv_heads)),
            head_dim=self.head_dim,
            block_size=block_size,
            dtype=dtype,
            quantized=QUANTIZED_DTYPES.get(kv_cache_dtype),
            groups=groups,
            latent=self.latent,
        )
