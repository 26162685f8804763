"""The CPU back end and its runners. A tuned model's whole step is one call into C."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.batch import ARRAYS, Batch
from engine.kernels.cpu.native import DTYPE_CODES, Kind, Library, Op, Step
from engine.kernels.cpu.packing import Matrix, Packer, Stack
from engine.kernels.cpu.tape import Buffers, PackedAdapters, Tape, attention_fields
from engine.kernels.host_memory import Arena
from engine.kernels.interface import (
    AnyWeight,
    AttentionSpec,
    LoRAWeights,
    Model,
    OnKVWritten,
    Runner,
)
from engine.kernels.reference import Adapters, ReferenceOps, ReferenceRunner
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest


class CpuKernels:
    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        self.name, self.library, self.threads = library.name, library, threads
        self._packer = Packer(library.lanes, dtype, Arena().empty)

    def on_host(self) -> "CpuKernels":
        return CpuKernels(self.library, self._packer.dtype, self.threads)

    def matrix(self, weight: AnyWeight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias)

    exact_matrix = matrix

    def gated_matrix(self, weight: AnyWeight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias, gated=True)

    def stack(
        self, weights: Iterable[AnyWeight], count: int, gated: bool, biases: Tensor | None = None
    ) -> Stack:
        pairs = zip(weights, [None] * count if biases is None else biases, strict=True)
        return Stack([self._packer.pack(weight, bias, gated=gated) for weight, bias in pairs])

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    rotary_table = scale

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        if model.replayable:
            return TapeRunner(self, model, storage, Buffers(max_rows, max_sampled))
        return EagerRunner(self, model, storage)

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        return torch.tensor(self.library.sample(logits, requests, self.threads), dtype=torch.int32)


class TapeRunner:
    """Replays a model's recorded operations for every batch.

    Between two calls into C the engine must win the GIL back from the network thread. Replaying
    makes that once a step instead of several times a layer.
    """

    def __init__(
        self, kernels: CpuKernels, model: Model, storage: KVStorage, buffers: Buffers
    ) -> None:
        # The tapes hold bare addresses, so the model and the KV cache must be kept alive here.
        self._kernels, self._model, self._storage, self._buffers = kernels, model, storage, buffers
        self.sample = kernels.sample
        self.sampled_tokens: Tensor | None = None
        self._adapters: PackedAdapters = {}
        self._base_tape = self._lora_tape = Tape(model, storage, buffers, adapters={})
        self.states = self._base_tape.states

    def __call__(self, batch: Batch, on_kv_written: OnKVWritten | None = None) -> Tensor:
        counts = {False: len(batch.tokens), True: len(batch.sampled_rows)}
        if any(counts[key] > capacity for key, capacity in self._buffers.capacity.items()):
            raise ValueError("the batch is larger than the buffers that were set aside for it")
        tape, step = self._base_tape, describe_step(self._model.heads, self._storage, batch)
        if batch.adapters:
            tape, slots = self._lora_tape, np.asarray(batch.adapters)
            self._buffers.lora_slots[False][: counts[False]] = slots
            self._buffers.lora_slots[True][: counts[True]] = slots[batch.sampled_rows]
        library, threads, done = self._kernels.library, self._kernels.threads, 0
        for end, callback in tape.pauses(batch, counts, on_kv_written):
            library.run(tape.ops, first=done, end=end, step=step, threads=threads)
            callback()
            done = end
        library.run(tape.ops, first=done, end=len(tape.ops), step=step, threads=threads)
        self.states = tape.states
        return tape.logits[: counts[True]]

    def set_adapter(self, slot: int, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        # Adapters can be unloaded, so they stay out of the arena, which never frees memory.
        lanes, dtype = self._kernels.library.lanes, self._storage.shape.dtype
        packer = Packer(lanes, dtype, empty=partial(torch.empty, dtype=torch.uint8))
        self._adapters[slot] = {
            matrix: (packer.pack(delta.down), packer.pack(delta.up, gated=matrix.gated))
            for matrix, delta in deltas.items()
        }
        self._lora_tape = Tape(self._model, self._storage, self._buffers, self._adapters)

    def warm_up(self) -> None:
        pass

    def drop_graphs(self) -> None:
        pass


class EagerRunner(ReferenceRunner):
    """For a model that torch runs: only the KV write, attention and sampling are in C."""

    def __init__(self, kernels: CpuKernels, model: Model, storage: KVStorage) -> None:
        super().__init__(model, storage)
        self._kernels = kernels

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        return self._kernels.sample(logits, requests)

    def ops(self, batch: Batch, on_kv_written: OnKVWritten | None) -> ReferenceOps:
        return EagerOps(
            kernels=self._kernels,
            heads=self._model.heads,
            storage=self.storage,
            batch=batch,
            on_kv_written=on_kv_written,
            adapters=self.adapters,
        )


class EagerOps(ReferenceOps):
    def __init__(
        self,
        kernels: CpuKernels,
        heads: int,
        storage: KVStorage,
        batch: Batch,
        on_kv_written: OnKVWritten | None,
        adapters: Adapters,
    ) -> None:
        super().__init__(heads, storage, batch, on_kv_written, adapters)
        self._kernels, self._step = kernels, describe_step(heads, storage, batch)

    def write_kv(self, qkv: Tensor, layer: int) -> None:
        qkv = qkv.float().contiguous()
        group, layer, is_last = self.storage.shape.groups.place(layer)
        self._run(Op.of(Kind.WRITE_KV, qkv, qkv, weight=self.storage.tensor[layer], group=group))
        if self.on_kv_written and is_last:
            self.on_kv_written(layer)

    def attention(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        queries = qkv[:, : self.heads * self.storage.shape.head_dim].float().contiguous()
        out = torch.empty_like(queries)
        fields = attention_fields(self.storage, layer, spec)
        self._run(Op.of(Kind.ATTENTION, queries, out, **fields))
        return out

    def _run(self, op: Op) -> None:
        library, threads = self._kernels.library, self._kernels.threads
        library.run((Op * 1)(op), first=0, end=1, step=self._step, threads=threads)


def describe_step(heads: int, storage: KVStorage, batch: Batch) -> Step:
    shape, state_fields = storage.shape, {}
    if state := shape.state:
        size, pages = state.page_floats(shape.head_bytes), state.pages(shape.head_bytes)
        state_fields = vars(state) | {"page_floats": size, "pages": pages}
    return Step(
        dtype=DTYPE_CODES[shape.dtype],
        kv_dtype=DTYPE_CODES[shape.quantized or shape.dtype],
        heads=heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        latent=shape.latent,
        block_size=shape.block_size,
        rows=len(batch.tokens),
        sequences=batch.sequences,
        sampled=len(batch.sampled_rows),
        **state_fields,
        **{name: getattr(batch, name).buffer_info()[0] for name in ARRAYS},
    )
