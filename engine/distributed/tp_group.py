"""The ranks that share one model, and the sums and gathers between them."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from common.errors import RankLost
from engine.distributed.sharding import Shard
from engine.kernels.interface import Ops, Rows

NOTE_BYTES = 4096


class TPGroup:
    """By default, one rank alone."""

    def __init__(
        self, shard: Shard | None = None, rendezvous: str = "", cuda: bool = False
    ) -> None:
        self.shard = shard = shard or Shard()
        if shard.ranks > 1:
            backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
            with _minding_ranks():
                distributed.init_process_group(
                    backend, rendezvous, rank=shard.rank, world_size=shard.ranks
                )

    def all_gather_json(self, note: Any) -> list[Any]:
        """Every rank's, in order. As JSON, since torch's own way is pickle."""
        if self.shard.ranks == 1:
            return [note]
        text = bytearray(json.dumps(note).encode().ljust(NOTE_BYTES))
        notes = self._gather(torch.frombuffer(text, dtype=torch.uint8))
        return [json.loads(each.numpy().tobytes()) for each in notes]

    @contextlib.contextmanager
    def all_reduce(self, ops: Ops, total: Rows) -> Iterator[None]:
        """What each rank adds to `total` within, all have afterwards."""
        if self.shard.rank:
            ops.call(Tensor.zero_, total)
        yield
        if self.shard.ranks > 1:
            ops.call(self._add_up, total)

    def all_gather(self, ops: Ops, part: Rows, width: int) -> Rows:
        """The ranks' columns side by side, without the last one's padding."""
        if self.shard.ranks == 1:
            return part
        return ops.call(
            lambda x: self._gather(x).transpose(0, 1).flatten(1)[:, :width].contiguous(),
            part,
            width,
        )

    def _add_up(self, x: Tensor) -> None:
        if x.is_cuda and len(x):
            with _minding_ranks():
                distributed.all_reduce(x)
            return
        # In rank order. A ring's order depends on a row's place, and so on its batch.
        first, *others = self._gather(x)
        x.copy_(first)
        for other in others:
            x.add_(other)

    def _gather(self, x: Tensor) -> Tensor:
        every = x.new_empty(self.shard.ranks, *x.shape)
        if len(x):
            with _minding_ranks():
                distributed.all_gather(list(every), x)
        return every


@contextlib.contextmanager
def _minding_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"a rank is gone: {str(error).splitlines()[0]}") from None
