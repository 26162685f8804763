"""The tensor-parallel (TP) process group, and its all-reduce and all-gather."""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from common.errors import RankLost, StartupError
from engine.distributed.sharding import Shard
from engine.kernels.interface import Ops, Rows


class _PeerFailed(StartupError):
    """Another rank has left a `failing_together` block with this error."""


class TPGroup:
    """The ranks that share one model. By default a single rank, whose collectives do nothing."""

    def __init__(
        self, shard: Shard | None = None, rendezvous: str = "", cuda: bool = False
    ) -> None:
        self.shard = shard = shard or Shard()
        self._group: Any = None  # torch's default one
        if shard.ranks > 1:
            backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
            with _raising_rank_lost():
                distributed.init_process_group(
                    backend, rendezvous, rank=shard.rank, world_size=shard.ranks
                )

    def weights(self) -> None:
        """A layer may hold its group, which is no part of a checkpoint."""

    def for_other_thread(self) -> "TPGroup":
        """The same ranks, for collectives in host memory beside the steps'. Every rank calls it."""
        other = copy.copy(self)
        if self.shard.ranks > 1:
            with _raising_rank_lost():
                other._group = distributed.new_group(backend="gloo")
        return other

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        return self._exchange(value, error="")

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, the others raise `StartupError`, and none hangs.

        The block's only collective must be `all_gather_json`.
        """
        try:
            yield
        except (_PeerFailed, RankLost):
            raise
        except Exception as error:
            with contextlib.suppress(_PeerFailed):
                self._exchange(None, error=str(error) or repr(error))
            raise
        self._exchange(None, error="")

    @contextlib.contextmanager
    def all_reduce(self, ops: Ops, total: Rows) -> Iterator[None]:
        """All-reduces what the block adds to `total`."""
        if self.shard.rank:  # Only rank 0 keeps the old value, so that the sum counts it once.
            ops.call(Tensor.zero_, total)
        yield
        if self.shard.ranks > 1:
            ops.call(self.sum_in_place, total)

    def all_gather(self, ops: Ops, part: Rows, width: int) -> Rows:
        """All-gathers the ranks' columns side by side, and cuts off the padding beyond `width`."""
        if self.shard.ranks == 1:
            return part
        return ops.call(
            lambda x: self._gather(x).transpose(0, 1).flatten(1)[:, :width].contiguous(),
            part,
            width,
        )

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with rank 0's."""
        with _raising_rank_lost():
            distributed.broadcast(x, src=0)

    def sum_in_place(self, x: Tensor) -> None:
        if x.is_cuda and len(x):
            with _raising_rank_lost():
                distributed.all_reduce(x)
            return
        # Sum in rank order, to stay batch-invariant: in a ring all-reduce, the order of a row's
        # additions depends on where the row lies in the batch.
        first, *others = self._gather(x)
        x.copy_(first)
        for other in others:
            x.add_(other)

    def _exchange(self, value: Any, *, error: str) -> list[Any]:
        """Uses JSON, because `all_gather_object` unpickles."""
        if self.shard.ranks == 1:
            return [value]
        text = json.dumps([value, error]).encode()
        padded = bytearray(text.ljust(int(self._gather(torch.tensor([len(text)])).max())))
        texts = self._gather(torch.frombuffer(padded, dtype=torch.uint8))
        pairs = [json.loads(each.numpy().tobytes()) for each in texts]
        for rank, (_, cause) in enumerate(pairs):
            if cause:
                raise _PeerFailed(f"rank {rank}: {cause}")
        return [value for value, _ in pairs]

    def _gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.shard.ranks, *x.shape)
        if len(x):
            with _raising_rank_lost():
                distributed.all_gather(list(gathered), x, group=self._group)
        return gathered


@contextlib.contextmanager
def _raising_rank_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"a rank is gone: {str(error).splitlines()[0]}") from None
