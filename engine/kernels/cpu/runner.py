"""The tuned path without a GPU: runs a whole step in one call into C."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.batch import ARRAYS, Batch
from engine.kernels.cpu.native import DTYPE_CODES, Kind, Library, Op, Step
from engine.kernels.cpu.packing import Matrix, Packer, Stack
from engine.kernels.cpu.tape import Adapters, Buffers, Tape
from engine.kernels.host_memory import Arena
from engine.kernels.interface import Attention, LowRank, Model, Runner
from engine.kernels.reference import ReferenceOps, ReferenceRunner
from engine.kv_cache.storage import KvPool
from engine.plan import Draw


class CpuKernels:
    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        self.name, self.library, self.threads = library.name, library, threads
        self._packer = Packer(library.lanes, dtype, Arena().copy)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias)

    def gated_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias, gated=True)

    def stack(self, weights: Iterable[Tensor], count: int, gated: bool) -> Stack:
        return Stack([self._packer.pack(weight, gated=gated) for weight in weights])

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def runner(self, model: Model, pool: KvPool, most_rows: int, most_sampled: int) -> Runner:
        if model.replayable:
            return Program(self, model, pool, Buffers(most_rows, most_sampled))
        return AttendingRunner(self, model, pool)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self.library.sample(logits, draws, self.threads)


class Program:
    """Replays a model's operations for every batch.

    Between two calls into C the engine must win the GIL back from the network thread. Replaying
    makes that once a step instead of several times a layer.
    """

    def __init__(self, kernels: CpuKernels, model: Model, pool: KvPool, buffers: Buffers) -> None:
        # The operations hold bare addresses of the model's weights and of the pool.
        self._kernels, self._model, self._pool, self._buffers = kernels, model, pool, buffers
        self.sample = kernels.sample
        self._adapters: Adapters = {}
        self._plain = self._adapted = Tape(model, pool, buffers, {})
        self.states = self._plain.states

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> Tensor:
        counts = {False: len(batch.tokens), True: len(batch.sampled_rows)}
        if any(counts[kind] > most for kind, most in self._buffers.capacity.items()):
            raise ValueError("the batch is larger than the buffers that were set aside for it")
        tape, step = self._plain, describe_step(self._model.attention, self._pool, batch)
        if batch.adapters:
            tape, slots = self._adapted, np.asarray(batch.adapters)
            self._buffers.slots[False][: counts[False]] = slots
            self._buffers.slots[True][: counts[True]] = slots[batch.sampled_rows]
        library, threads, done = self._kernels.library, self._kernels.threads, 0
        for end, act in tape.pauses(batch, counts, stored):
            library.run(tape.ops, done, end, step, threads)
            act()
            done = end
        library.run(tape.ops, done, len(tape.ops), step, threads)
        self.states = tape.states
        return tape.logits[: counts[True]]

    def set_adapter(self, slot: int, changes: Mapping[Matrix, LowRank]) -> None:
        # Not in the arena, which never gives memory back.
        pack = Packer(self._kernels.library.lanes, self._pool.shape.dtype, Tensor.contiguous).pack
        self._adapters[slot] = {
            matrix: (pack(change.down), pack(change.up, gated=matrix.gated))
            for matrix, change in changes.items()
        }
        self._adapted = Tape(self._model, self._pool, self._buffers, self._adapters)

    def warm_up(self) -> None:
        pass


class AttendingRunner(ReferenceRunner):
    """For a model that torch runs: only attention and sampling are in C."""

    def __init__(self, kernels: CpuKernels, model: Model, pool: KvPool) -> None:
        super().__init__(model, pool)
        self._kernels = kernels

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(logits, draws)

    def ops(self, batch: Batch, stored: Callable[[int], None] | None) -> ReferenceOps:
        ops = AttendingOps(self.attention, self.pool, batch, stored, self.adapters)
        ops.kernels, ops.step = self._kernels, describe_step(self.attention, self.pool, batch)
        return ops


class AttendingOps(ReferenceOps):
    kernels: CpuKernels
    step: Step

    def attend(self, qkv: Tensor, layer: int, window: int = 0) -> Tensor:
        qkv = qkv.float().contiguous()
        out = qkv.new_empty(len(qkv), self.attention.heads * self.pool.shape.head_dim)
        cache, kinds = self.pool.tensor[layer], (Kind.STORE_KV, Kind.ATTEND)
        ops = (Op * 2)(*(Op.of(kind, qkv, out, weight=cache, count=window) for kind in kinds))
        self.kernels.library.run(ops, 0, 2, self.step, self.kernels.threads)
        if self.stored:
            self.stored(layer)
        return out


def describe_step(attention: Attention, pool: KvPool, batch: Batch) -> Step:
    shape = pool.shape
    return Step(
        *(DTYPE_CODES[shape.dtype], attention.heads, shape.kv_heads, shape.head_dim),
        *(shape.block_size, attention.rotary.data_ptr()),
        *(len(batch.tokens), batch.sequences, len(batch.sampled_rows)),
        *(getattr(batch, name).buffer_info()[0] for name in ARRAYS),
    )
