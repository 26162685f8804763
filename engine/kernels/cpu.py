"""The tuned path without a GPU: packs weights, and runs a whole step in one call into C."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import ARRAYS, Batch
from engine.host_memory import Arena
from engine.kernels.interface import Model, Runner
from engine.kernels.native import DTYPE_CODES, ITEM_PANELS, Kind, Library, Op, Step
from engine.kv_pool import KvPool
from engine.plan import Draw


@dataclass(frozen=True)
class Matrix:
    panels: Tensor  # as csrc/matmul.h describes
    bias: Tensor | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Rows:
    buffer: Tensor
    sampled_only: bool

    @property
    def width(self) -> int:
        return self.buffer.shape[1]


class CpuKernels:
    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        self.name = library.name
        self._library, self._dtype, self._threads = library, dtype, threads
        self._arena = Arena()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._pack(weight, bias, parts=1)

    def gated_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._pack(weight, bias, parts=2)

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def runner(self, model: Model, pool: KvPool, most_rows: int, most_sampled: int) -> Runner:
        return Program(self._library, self._threads, model, pool, most_rows, most_sampled)

    def _pack(self, weight: Tensor, bias: Tensor | None, parts: int) -> Matrix:
        lanes, outputs = self._library.lanes, len(weight) // parts
        columns = 2 * lanes // parts  # that each part gives to a panel

        def panels(matrix: Tensor) -> Tensor:
            """[panel, vector, lane, input]"""
            halves: Tensor = matrix.view(parts, outputs, -1)
            if padding := -outputs % (ITEM_PANELS * columns):
                halves = functional.pad(halves, (0, 0, 0, padding))
            return (
                torch.unflatten(halves, 1, (-1, columns))
                .transpose(0, 1)
                .reshape(-1, 2, lanes, halves.shape[-1])
            )

        order = (0, 3, 2, 1) if self._dtype == torch.bfloat16 else (0, 3, 1, 2)
        packed = self._arena.copy(panels(weight.to(self._dtype)).permute(order))
        if bias is not None:
            bias = self._arena.copy(panels(bias.to(self._dtype).float()))
        return Matrix(packed, bias, weight.shape[1], outputs)


class Program:
    """A model's operations, recorded once over fixed buffers and replayed for every batch.

    Between two calls into C the engine must win the GIL back from the network thread. Replaying
    makes that once a step instead of several times a layer.
    """

    def __init__(
        self,
        library: Library,
        threads: int,
        model: Model,
        pool: KvPool,
        most_rows: int,
        most_sampled: int,
    ) -> None:
        # The operations hold bare addresses of the model's weights and of the pool.
        self._library, self._threads, self._model, self._pool = library, threads, model, pool
        self._capacity = {False: most_rows, True: most_sampled}
        self._buffers: dict[tuple[Kind, int, bool], Rows] = {}
        self._selected: list[Rows] = []
        self._recorded: list[Op] = []
        self._stores: list[tuple[int, int]] = []  # (layer, operations up to its KV write)
        states, logits = model.forward(self)
        self.states: Tensor = states.buffer
        self._logits: Tensor = logits.buffer
        self._ops = (Op * len(self._recorded))(*self._recorded)
        shape, attention = pool.shape, model.attention
        self._step = Step(
            DTYPE_CODES[shape.dtype],
            attention.heads,
            shape.kv_heads,
            shape.head_dim,
            shape.block_size,
            attention.rotary.data_ptr(),
        )

    def __call__(self, batch: Batch, stored: Callable[[int], None] | None = None) -> Tensor:
        step, sampled = self._step, len(batch.sampled_rows)
        if len(batch.tokens) > self._capacity[False] or sampled > self._capacity[True]:
            raise ValueError("the batch is larger than the buffers that were set aside for it")
        step.rows, step.sequences, step.sampled = len(batch.tokens), batch.sequences, sampled
        for name in ARRAYS:
            setattr(step, name, getattr(batch, name).buffer_info()[0])
        done = 0
        if stored:
            for layer, end in self._stores:
                self._library.run(self._ops, done, end, step, self._threads)
                stored(layer)
                done = end
        self._library.run(self._ops, done, len(self._ops), step, self._threads)
        return self._logits[:sampled]

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._library.sample(logits, draws, self._threads)

    def warm_up(self) -> None:
        pass

    def embed(self, table: Matrix) -> Rows:
        out = self._rows(Kind.EMBED, table.inputs, sampled_only=False)
        return self._record(Kind.EMBED, out, out, table.panels)

    def norm(self, x: Rows, scale: Tensor, eps: float) -> Rows:
        out = self._rows(Kind.NORM, x.width, x.sampled_only)
        return self._record(Kind.NORM, x, out, scale, eps=eps)

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._rows(Kind.LINEAR, matrix.outputs, x.sampled_only)
        return self._record(Kind.LINEAR, x, out, matrix.panels, matrix.bias)

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        self._record(Kind.LINEAR_ADD, x, total, matrix.panels, matrix.bias)

    def gated(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._rows(Kind.GATED, matrix.outputs, x.sampled_only)
        return self._record(Kind.GATED, x, out, matrix.panels, matrix.bias)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        width = self._model.attention.heads * self._pool.shape.head_dim
        self._record(Kind.STORE_KV, qkv, qkv, self._pool.tensor[layer])
        self._stores.append((layer, len(self._recorded)))
        out = self._rows(Kind.ATTEND, width, sampled_only=False)
        return self._record(Kind.ATTEND, qkv, out, self._pool.tensor[layer])

    def select(self, x: Rows) -> Rows:
        self._selected.append(Rows(torch.empty(self._capacity[True], x.width), sampled_only=True))
        return self._record(Kind.SELECT, x, self._selected[-1])

    def _rows(self, kind: Kind, width: int, sampled_only: bool) -> Rows:
        """Every layer uses the same few buffers, so that they stay in the cache."""
        key = (kind, width, sampled_only)
        if key not in self._buffers:
            self._buffers[key] = Rows(
                torch.empty(self._capacity[sampled_only], width), sampled_only
            )
        return self._buffers[key]

    def _record(
        self,
        kind: Kind,
        x: Rows,
        out: Rows,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 0.0,
    ) -> Rows:
        tensors = (x.buffer, out.buffer, weight, bias)
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        self._recorded.append(Op(kind, out.sampled_only, x.width, out.width, eps, *addresses))
        return out
