"""The digest of a model's weights. TP ranks share the hashing, so none reads a whole checkpoint."""

import hashlib
import re
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from common.errors import StartupError
from engine.distributed.sharding import SINGLE_RANK, Shard

SAMPLE_BYTES = 4096
MAX_THREADS = 8  # Each keeps a tensor in memory until it is hashed.
ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class TensorDigests:
    """One rank hashes a tensor. The others that read it compare a CRC of its first bytes."""

    def __init__(
        self, shard: Shard = SINGLE_RANK.shard, *, expert_parallel: bool = False, threads: int = 1
    ) -> None:
        self._by_name: dict[str, str] = {}
        self._hashing: deque[tuple[str, Future[str]]] = deque()
        self._threads = min(threads, MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="hash")
        self._shard, self._expert_parallel = shard, expert_parallel
        self._samples: dict[str, int] = {}

    @property
    def by_name(self) -> dict[str, str]:
        self._wait(until_left=0)
        return self._by_name

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """The tensor is hashed in the background, so the caller must not change it."""
        data = tensor.flatten().view(torch.uint8).numpy().data
        self._samples[name] = zlib.crc32(data[:SAMPLE_BYTES])
        is_only_reader = self._expert_parallel and ONE_EXPERT.search(name)
        if is_only_reader or zlib.crc32(name.encode()) % self._shard.ranks == self._shard.rank:
            self._wait(until_left=self._threads - 1)
            self._hashing.append(
                (name, self._pool.submit(lambda: hashlib.sha256(data).hexdigest()))
            )

    def merge(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Every rank calls it once it has read its weights, and then has every digest."""
        first_seen: dict[str, tuple[int, int]] = {}
        for rank, (digests, samples) in enumerate(all_gather([self.by_name, self._samples])):
            self._by_name |= digests
            for name, sample in samples.items():
                other, expected = first_seen.setdefault(name, (rank, sample))
                if sample != expected:
                    raise StartupError(f"ranks {other} and {rank} differ in weights ({name})")

    def _wait(self, *, until_left: int) -> None:
        while len(self._hashing) > until_left:
            name, hashing = self._hashing.popleft()
            self._by_name[name] = hashing.result()
