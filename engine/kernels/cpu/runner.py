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
from engine.kernels.interface import Attention, LoRAWeights, Model, Runner
from engine.kernels.reference import ReferenceOps, ReferenceRunner
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest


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

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        if model.replayable:
            return Program(self, model, storage, Buffers(max_rows, max_sampled))
        return AttendingRunner(self, model, storage)

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[int]:
        return self.library.sample(logits, requests, self.threads)


class Program:
    """Replays a model's operations for every batch.

    Between two calls into C the engine must win the GIL back from the network thread. Replaying
    makes that once a step instead of several times a layer.
    """

    def __init__(
        self, kernels: CpuKernels, model: Model, storage: KVStorage, buffers: Buffers
    ) -> None:
        # The operations hold bare addresses of the model's weights and of the pool.
        self._kernels, self._model, self._storage, self._buffers = kernels, model, storage, buffers
        self.sample = kernels.sample
        self._adapters: Adapters = {}
        self._plain = self._adapted = Tape(model, storage, buffers, {})
        self.states = self._plain.states

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> Tensor:
        counts = {False: len(batch.tokens), True: len(batch.sampled_rows)}
        if any(counts[kind] > most for kind, most in self._buffers.capacity.items()):
            raise ValueError("the batch is larger than the buffers that were set aside for it")
        tape, step = self._plain, describe_step(self._model.attention, self._storage, batch)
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

    def set_adapter(self, slot: int, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        # Not in the arena, which never gives memory back.
        pack = Packer(
            self._kernels.library.lanes, self._storage.shape.dtype, Tensor.contiguous
        ).pack
        self._adapters[slot] = {
            matrix: (pack(delta.down), pack(delta.up, gated=matrix.gated))
            for matrix, delta in deltas.items()
        }
        self._adapted = Tape(self._model, self._storage, self._buffers, self._adapters)

    def warm_up(self) -> None:
        pass


class AttendingRunner(ReferenceRunner):
    """For a model that torch runs: only attention and sampling are in C."""

    def __init__(self, kernels: CpuKernels, model: Model, storage: KVStorage) -> None:
        super().__init__(model, storage)
        self._kernels = kernels

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[int]:
        return self._kernels.sample(logits, requests)

    def ops(self, batch: Batch, stored: Callable[[int], None] | None) -> ReferenceOps:
        ops = AttendingOps(self.attention, self.storage, batch, stored, self.adapters)
        ops.kernels, ops.step = self._kernels, describe_step(self.attention, self.storage, batch)
        return ops


class AttendingOps(ReferenceOps):
    kernels: CpuKernels
    step: Step

    def attend(self, qkv: Tensor, layer: int, window: int = 0) -> Tensor:
        qkv = qkv.float().contiguous()
        out = qkv.new_empty(len(qkv), self.attention.heads * self.storage.shape.head_dim)
        cache, kinds = self.storage.tensor[layer], (Kind.STORE_KV, Kind.ATTEND)
        ops = (Op * 2)(*(Op.of(kind, qkv, out, weight=cache, count=window) for kind in kinds))
        self.kernels.library.run(ops, 0, 2, self.step, self.kernels.threads)
        if self.stored:
            self.stored(layer)
        return out


def describe_step(attention: Attention, storage: KVStorage, batch: Batch) -> Step:
    shape = storage.shape
    return Step(
        *(DTYPE_CODES[shape.dtype], attention.heads, shape.kv_heads, shape.head_dim),
        *(shape.block_size, attention.rotary.data_ptr()),
        *(len(batch.tokens), batch.sequences, len(batch.sampled_rows)),
        *(getattr(batch, name).buffer_info()[0] for name in ARRAYS),
    )
