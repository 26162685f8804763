"""Runs steps on a GPU: stages the batch in one copy, and replays short steps as CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.cuda import sampler as cuda_sampler
from engine.kernels.cuda.grouped_gemm import LoRAStacks
from engine.kernels.cuda.matrices import PlainMatrix, QuantizedMatrix
from engine.kernels.cuda.ops import GpuOps
from engine.kernels.cuda.staging import Staging
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.interface import (
    AnyWeight,
    LoRAWeights,
    Matrix,
    Model,
    OnKVWritten,
    Runner,
)
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache.storage import KVStorage
from engine.plan import SampleRequest
from engine.quantization.weight import Weight

# Launching a step from Python takes as long as computing several hundred tokens, so a shorter step
# is padded to one of these sizes, and replayed as a graph. The largest holds the default
# --max-stall-tokens beside the default --max-num-seqs.
DECODE_ROWS = (1, 2, 4, 8, *range(16, 257, 16))
MIXED_ROWS = (*range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2305, 128))
# A graph cannot report its layers one by one. A longer step gains more from pushing them early.
MAX_PUSHING_GRAPH_ROWS = 1024
MAX_GRAPH_PROMPTS = 16
MAX_DECODE_TOKENS = 16  # of a sequence that takes the split-K attention kernel

# Records what a function launches, and returns a function that launches it again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class GpuKernels(ReferenceKernels):
    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, graphs: Callable[[], Capture] | None
    ) -> None:
        super().__init__(device, dtype)
        self._graphs = graphs

    def matrix(self, weight: AnyWeight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self._device, self._dtype, copy=True)
        if isinstance(weight, Weight):
            return QuantizedMatrix.of([weight], self._device, bias)
        return PlainMatrix(weight.to(self._device, self._dtype, copy=True), bias)

    gated_matrix = matrix

    def _stacked(self, weights: Iterable[AnyWeight], count: int) -> Any:
        first = next(rest := iter(weights))
        if isinstance(first, Weight):
            return QuantizedMatrix.of(cast(list[Weight], [first, *rest]), self._device)
        return super()._stacked(chain([first], rest), count)

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        capture = self._graphs() if self._graphs and model.paddable else None
        return GpuRunner(model, storage, max_rows, max_sampled, capture)


class CudaGraphs:
    """A `Capture`. Its graphs share one memory pool, because only one runs at a time."""

    def __init__(self) -> None:
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()

    def __call__(self, launch: Callable[[], None]) -> Callable[[], None]:
        if not self._graphs:  # torch frees a pool with its last graph, and cannot use it again.
            self._memory = torch.cuda.graph_pool_handle()
        self._graphs.add(graph := torch.cuda.CUDAGraph())
        # thread_local: the transports' threads go on using CUDA meanwhile.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            launch()
        return graph.replay


class GpuRunner:
    def __init__(
        self,
        model: Model,
        storage: KVStorage,
        max_rows: int,
        max_sampled: int,
        capture: Capture | None,
    ) -> None:
        self._model, self._storage, self._capture = model, storage, capture
        self._tiling = Tiling(model.heads, storage)
        self._decode_shapes = [
            Counts(rows, sampled=rows, decoding=rows, tiles=0)
            for rows in _sizes(DECODE_ROWS, max_sampled)
        ]
        max_decoding = self._decode_shapes[-1].rows
        self._mixed_shapes = [
            Counts(
                rows,
                sampled=min(rows, max_decoding),
                decoding=min(rows, max_decoding),
                tiles=rows // self._tiling.tile_tokens + MAX_GRAPH_PROMPTS,
            )
            for rows in _sizes(MIXED_ROWS, max_rows)
        ]
        max_rows = max(max_rows, max_decoding, self._mixed_shapes[-1].rows)
        self._staging = Staging(
            storage,
            max_rows=max_rows,
            max_sequences=max_sampled,
            max_tokens=model.context_length,
            split_width=self._tiling.split_width,
        )
        self.sampled_tokens: Tensor | None = self._staging.arrays["sampled_tokens"]
        self._adapters = LoRAStacks(storage.tensor.device, storage.shape.dtype)
        self._graphs: dict[tuple[Counts, bool], Callable[[], None]] = {}  # by shape and use of LoRA
        self.states = self._graph_logits = torch.empty(0)

    def __call__(self, batch: Batch, on_kv_written: OnKVWritten | None = None) -> Tensor:
        rows, starts = len(batch.tokens), batch.row_starts
        decoding = self._count_decoding(batch)
        tiles = [
            part
            for sequence in range(decoding, batch.sequences)
            for row in range(starts[sequence], starts[sequence + 1], self._tiling.tile_tokens)
            for part in (sequence, row)
        ]
        counts = Counts(
            rows, sampled=len(batch.sampled_rows), decoding=starts[decoding], tiles=len(tiles) // 2
        )
        shapes = self._mixed_shapes if tiles else self._decode_shapes
        shape = next((shape for shape in shapes if shape.covers(counts)), None)
        adapted = bool(batch.adapters)
        is_long_push = on_kv_written and rows > MAX_PUSHING_GRAPH_ROWS
        is_eager = batch.needs_hidden_states or batch.input_embeddings or is_long_push
        if is_eager or not (shape and self._capture):
            self._staging.fill(batch, decoding, tiles, padded_rows=rows)
            self.states, logits = self._model.forward(
                self._ops(
                    counts,
                    adapted,
                    on_kv_written=on_kv_written,
                    insert_embeddings=batch.insert_embeddings,
                )
            )
            floats: Tensor = logits.float()
            return floats
        self._staging.fill(batch, decoding, tiles, padded_rows=shape.rows)
        self._run_padded(shape, adapted, self._capture)
        if on_kv_written:  # A graph cannot call back, so every layer is reported after it.
            for layer in range(self._storage.shape.layers):
                on_kv_written(layer)
        return self._graph_logits[: counts.sampled]

    def warm_up(self) -> None:
        """Captures the graphs that are missing. Their rows are all padding, so no KV changes."""
        if not self._capture:
            return
        # Capture the largest graph first, so that the others fit in its memory.
        for shape in reversed(self._decode_shapes + self._mixed_shapes):
            for adapted in (False, True) if self._adapters.by_matrix else (False,):
                if (shape, adapted) not in self._graphs:
                    empty = Batch([], block_size=1)
                    self._staging.fill(empty, decoding=0, tiles=[], padded_rows=shape.rows)
                    self._run_padded(shape, adapted=adapted, capture=self._capture)

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        return cuda_sampler.sample(logits, requests, self._staging.arrays["sampled_tokens"])

    def set_adapter(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> None:
        """If the LoRA stacks have to move, it drops the graphs that read them, until `warm_up`."""
        if self._adapters.set(slot, deltas):
            self._graphs = {key: graph for key, graph in self._graphs.items() if not key[1]}

    def _count_decoding(self, batch: Batch) -> int:
        """The leading sequences that have few rows, as far as the decode graphs hold them."""
        if len(batch.tokens) == batch.sequences:
            return batch.sequences
        max_rows = self._decode_shapes[-1].rows
        for sequence, (start, end) in enumerate(pairwise(batch.row_starts)):
            if end - start > MAX_DECODE_TOKENS or (end - start > 1 and end > max_rows):
                return sequence
        return batch.sequences

    def _ops(self, counts: Counts, adapted: bool, **more: Any) -> GpuOps:
        return GpuOps(
            heads=self._model.heads,
            storage=self._storage,
            tiling=self._tiling,
            arrays=self._staging.arrays,
            counts=counts,
            adapters=self._adapters if adapted else None,
            **more,
        )

    def _run_padded(self, counts: Counts, adapted: bool, capture: Capture) -> None:
        """The first step of a shape runs eagerly, which compiles its kernels, and is then captured.

        No step runs twice, since that would advance a recurrent state twice.
        """
        if replay := self._graphs.get((counts, adapted)):
            return replay()

        def launch() -> None:
            _, logits = self._model.forward(self._ops(counts, adapted))
            if not len(self._graph_logits):
                shape = (self._decode_shapes[-1].rows, logits.shape[1])
                self._graph_logits = logits.new_empty(shape, dtype=torch.float32)
            self._graph_logits[: counts.sampled].copy_(logits)

        launch()
        self._graphs[counts, adapted] = capture(launch)


def _sizes(sizes: Sequence[int], max_rows: int) -> Sequence[int]:
    """The graph sizes up to the first that holds `max_rows`."""
    return sizes[: bisect_left(sizes, max_rows) + 1]
