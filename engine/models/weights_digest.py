"""The digest of a model's weights. TP ranks share the hashing, so none reads a whole checkpoint."""

import hashlib
import re
import zlib
from collections.abc import Callable
from typing import Any

import torch

from common.errors import StartupError
from engine.distributed.sharding import SINGLE_RANK, Shard

SAMPLE_BYTES = 4096
ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class TensorDigests:
    """One rank hashes a tensor. The others that read it compare their first bytes with its."""

    def __init__(self, shard: Shard = SINGLE_RANK.shard, expert_parallel: bool = False) -> None:
        self.by_name: dict[str, str] = {}
        self._shard, self._expert_parallel = shard, expert_parallel
        self._samples: dict[str, int] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.flatten().view(torch.uint8).numpy().data
        self._samples[name] = zlib.crc32(data[:SAMPLE_BYTES])
        is_only_reader = self._expert_parallel and ONE_EXPERT.search(name)
        if is_only_reader or zlib.crc32(name.encode()) % self._shard.ranks == self._shard.rank:
            self.by_name[name] = hashlib.sha256(data).hexdigest()

    def merge(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Every rank calls it once it has read its weights, and then has every digest."""
        first_seen: dict[str, tuple[int, int]] = {}
        for rank, (digests, samples) in enumerate(all_gather([self.by_name, self._samples])):
            self.by_name |= digests
            for name, sample in samples.items():
                other, expected = first_seen.setdefault(name, (rank, sample))
                if sample != expected:
                    raise StartupError(f"ranks {other} and {rank} differ in weights ({name})")
