"""Records a model's operations once, over fixed buffers, as csrc/step.h describes them."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.cpu.native import Kind, Op
from engine.kernels.cpu.packing import Matrix
from engine.kernels.interface import Experts, Model
from engine.kv_cache.storage import KVStorage

Adapters = dict[int, dict[Matrix, tuple[Matrix, Matrix]]]  # by slot: each change's down and up
Counts = dict[bool, int]  # of all rows, and of those that sample


@dataclass(frozen=True)
class Rows:
    buffer: Tensor
    sampled_only: bool

    @property
    def width(self) -> int:
        return self.buffer.shape[1]


class Buffers:
    """Every layer uses the same few, so that they stay in the cache."""

    def __init__(self, max_rows: int, max_sampled: int) -> None:
        self.capacity = {False: max_rows, True: max_sampled}
        self.slots = {kind: np.zeros(most, np.int32) for kind, most in self.capacity.items()}
        self._rows: dict[Hashable, Rows] = {}

    def rows(self, use: Hashable, width: int, sampled_only: bool, times: int = 1) -> Rows:
        if (key := (use, width, sampled_only, times)) not in self._rows:
            buffer = torch.empty(times * self.capacity[sampled_only], width)
            self._rows[key] = Rows(buffer, sampled_only)
        return self._rows[key]


class Tape:
    def __init__(
        self, model: Model, storage: KVStorage, buffers: Buffers, adapters: Adapters
    ) -> None:
        self._model, self._storage, self._buffers, self._adapters = (
            model,
            storage,
            buffers,
            adapters,
        )
        self._recorded: list[Op] = []
        self._kept: list[Tensor] = []  # that only the operations point to
        # Where Python may have something to do: after so many operations, why, and with what.
        self._pauses: list[tuple[int, str, Any]] = []
        states, logits = model.forward(self)
        self.states: Tensor = states.buffer
        self.logits: Tensor = logits.buffer
        self.ops = (Op * len(self._recorded))(*self._recorded)

    def pauses(
        self, batch: Batch, counts: Counts, stored: Callable[[int], None] | None
    ) -> Iterator[tuple[int, Callable[[], object]]]:
        for end, why, subject in self._pauses:
            if why == "stored" and stored:
                yield end, partial(stored, subject)
            elif why == "embedded" and batch.input_embeddings:
                yield end, partial(batch.insert_embeddings, subject)
            elif why == "call":
                yield end, partial(subject, counts)

    def embed(self, table: Matrix) -> Rows:
        out = self._buffers.rows(Kind.EMBED, table.inputs, sampled_only=False)
        self._record(Kind.EMBED, out, out, weight=table.panels)
        self._pause("embedded", out.buffer)
        return out

    def norm(self, x: Rows, scale: Tensor, eps: float) -> Rows:
        out = self._buffers.rows(Kind.NORM, x.width, x.sampled_only)
        return self._record(Kind.NORM, x, out, weight=scale, eps=eps)

    def norm_heads(self, qkv: Rows, scales: Tensor, eps: float) -> None:
        self._record(Kind.NORM_HEADS, qkv, qkv, weight=scales, eps=eps, count=len(scales))

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._buffers.rows(Kind.LINEAR, matrix.outputs, x.sampled_only)
        return self._multiply(Kind.LINEAR, x, out, matrix)

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        self._multiply(Kind.LINEAR_ADD, x, total, matrix)

    def gated(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._buffers.rows(Kind.GATED, matrix.outputs, x.sampled_only)
        return self._multiply(Kind.GATED, x, out, matrix)

    def add_experts(self, total: Rows, x: Rows, experts: Experts) -> None:
        rows, only, chosen = self._buffers.rows, x.sampled_only, experts.chosen
        scores = rows("scores", experts.router.outputs, only)
        grouped = rows("grouped", x.width, only, chosen)
        hidden = rows("hidden", experts.gate_up.matrices[0].outputs, only, chosen)
        # A thread that lags counts an operation's items late, so each layer keeps its own starts.
        starts = self._keep(torch.zeros(scores.width + 1, dtype=torch.int32))
        routes = {"count": chosen, "routes": rows("routes", 3, only, chosen).buffer}
        by_expert = {"starts": starts, "experts": scores.width}
        self._multiply(Kind.LINEAR, x, scores, experts.router)
        self._record(Kind.ROUTE, scores, scores, **routes, normalized=experts.normalized)
        self._record(Kind.SORT, scores, scores, **routes, **by_expert)
        self._record(Kind.GATHER, x, grouped, **routes)
        self._record(Kind.GATED, grouped, hidden, weight=experts.gate_up.addresses, **by_expert)
        self._record(Kind.LINEAR, hidden, grouped, weight=experts.down.addresses, **by_expert)
        self._record(Kind.COMBINE, grouped, total, **routes)

    def attend(self, qkv: Rows, layer: int, window: int = 0) -> Rows:
        width, cache = (
            self._model.attention.heads * self._storage.shape.head_dim,
            self._storage.tensor,
        )
        self._record(Kind.STORE_KV, qkv, qkv, weight=cache[layer])
        self._pause("stored", layer)
        out = self._buffers.rows(Kind.ATTEND, width, sampled_only=False)
        return self._record(Kind.ATTEND, qkv, out, weight=cache[layer], count=window)

    def select(self, x: Rows) -> Rows:
        out = self._buffers.rows((Kind.SELECT, id(x)), x.width, sampled_only=True)
        return self._record(Kind.SELECT, x, out)

    def call(self, function: Callable[[Tensor], Any], x: Rows, width: int = 0) -> Rows:
        out = self._buffers.rows("call", width, x.sampled_only) if width else x

        def act(counts: Counts) -> None:
            result = function(x.buffer[: (rows := counts[x.sampled_only])])
            if width:
                out.buffer[:rows] = result

        self._pause("call", act)
        return out

    def _multiply(self, kind: Kind, x: Rows, out: Rows, matrix: Matrix) -> Rows:
        deltas = {slot: it[matrix] for slot, it in self._adapters.items() if matrix in it}
        adapted: dict[str, Any] = {}
        if deltas:
            table = self._keep(torch.zeros(max(self._adapters) + 1, 3, dtype=torch.int64))
            for slot, (down, up) in deltas.items():
                entry = (down.panels.data_ptr(), up.panels.data_ptr(), down.outputs)
                table[slot] = torch.tensor(entry)
            width = max(len(down.panels) * down.panels[0, 0].numel() for down, _ in deltas.values())
            reduced = self._buffers.rows(Kind.REDUCE, width, x.sampled_only)
            slots = torch.from_numpy(self._buffers.slots[x.sampled_only])
            adapted = {"adapters": table, "slots": slots, "reduced": reduced.buffer, "count": width}
            self._record(Kind.REDUCE, x, reduced, **adapted)
        return self._record(kind, x, out, weight=matrix.panels, bias=matrix.bias, **adapted)

    def _record(self, kind: Kind, x: Rows, out: Rows, **more: Any) -> Rows:
        op = Op.of(kind, x.buffer, out.buffer, sampled_only=out.sampled_only, **more)
        self._recorded.append(op)
        return out

    def _pause(self, why: str, subject: object) -> None:
        self._pauses.append((len(self._recorded), why, subject))

    def _keep(self, tensor: Tensor) -> Tensor:
        self._kept.append(tensor)
        return tensor
