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
from engine.kernels.cpu.packing import Matrix, Stack
from engine.kernels.interface import SILU, Activation, AttentionSpec, Experts, Model, OnKVWritten
from engine.kv_cache.storage import KVStorage

PackedAdapters = dict[int, dict[Matrix, tuple[Matrix, Matrix]]]  # by slot: each delta's down and up
RowCounts = dict[bool, int]  # by `sampled_only`: the number of all rows, and of sampled rows


@dataclass(frozen=True)
class Rows:
    buffer: Tensor
    sampled_only: bool

    @property
    def width(self) -> int:
        return self.buffer.shape[1]


class Buffers:
    """Activation buffers. All layers share the same few, so that they stay in the CPU's cache."""

    def __init__(self, max_rows: int, max_sampled: int) -> None:
        self.capacity: RowCounts = {False: max_rows, True: max_sampled}
        self.lora_slots = {key: np.zeros(rows, np.int32) for key, rows in self.capacity.items()}
        self._rows: dict[Hashable, Rows] = {}

    def rows(self, use: Hashable, width: int, sampled_only: bool, times: int = 1) -> Rows:
        if (key := (use, width, sampled_only, times)) not in self._rows:
            buffer = torch.empty(times * self.capacity[sampled_only], width)
            self._rows[key] = Rows(buffer, sampled_only)
        return self._rows[key]


def attention_fields(storage: KVStorage, layer: int, spec: AttentionSpec) -> dict[str, Any]:
    group, layer, _ = storage.shape.groups.place(layer)
    cache = {"weight": storage.tensor[layer], "group": group}
    return cache | {"count": spec.window, "factor": spec.scale, "bias": spec.sinks}


def _activation_fields(activation: Activation) -> dict[str, float]:
    """The kernels take a slope of 0 for SiLU, for which they have a shorter path."""
    return {} if activation == SILU else vars(activation)


class Tape:
    """An `Ops` that records the model's calls instead of running them."""

    def __init__(
        self, model: Model, storage: KVStorage, buffers: Buffers, adapters: PackedAdapters
    ) -> None:
        self._model, self._storage = model, storage
        self._buffers, self._adapters = buffers, adapters
        self._recorded: list[Op] = []
        self._kept: list[Tensor] = []  # keeps alive the tensors that only operations point to
        # Where a replay may return to Python: (operations run so far, reason, its argument).
        self._pauses: list[tuple[int, str, Any]] = []
        states, logits = model.forward(self)
        self.states: Tensor = states.buffer
        self.logits: Tensor = logits.buffer
        self.ops = (Op * len(self._recorded))(*self._recorded)

    def pauses(
        self, batch: Batch, counts: RowCounts, on_kv_written: OnKVWritten | None
    ) -> Iterator[tuple[int, Callable[[], object]]]:
        """The callbacks that this step needs, each with the number of operations before it."""
        for end, reason, argument in self._pauses:
            if reason == "kv_written" and on_kv_written:
                yield end, partial(on_kv_written, argument)
            elif reason == "embedded" and batch.input_embeddings:
                yield end, partial(batch.insert_embeddings, argument)
            elif reason == "call":
                yield end, partial(argument, counts)

    def embed(self, table: Matrix, factor: float = 1.0) -> Rows:
        out = self._buffers.rows(Kind.EMBED, table.inputs, sampled_only=False)
        self._record(
            Kind.EMBED, out, out, weight=table.address, prepared_bytes=table.prepared_bytes
        )
        if factor != 1:
            self.multiply(out, factor)
        self._pause("embedded", out.buffer)
        return out

    def multiply(self, x: Rows, factor: float) -> None:
        self._record(Kind.MULTIPLY, x, x, factor=factor)

    def norm(self, x: Rows, scale: Tensor, eps: float) -> Rows:
        out = self._buffers.rows(Kind.NORM, x.width, x.sampled_only)
        return self._record(Kind.NORM, x, out, weight=scale, eps=eps)

    def add_norm(self, total: Rows, x: Rows, scale: Tensor, eps: float) -> None:
        self._record(Kind.ADD_NORM, x, total, weight=scale, eps=eps)

    def norm_heads(self, qkv: Rows, scales: Tensor, eps: float, first: int = 0) -> None:
        heads = {"first": first, "count": len(scales), "size": scales.shape[1]}
        self._record(Kind.NORM_HEADS, qkv, qkv, weight=scales, eps=eps, **heads)

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._buffers.rows(Kind.LINEAR, matrix.outputs, x.sampled_only)
        return self._multiply(Kind.LINEAR, x, out, matrix)

    def add_linear(self, total: Rows, x: Rows, matrix: Matrix) -> None:
        self._multiply(Kind.LINEAR_ADD, x, total, matrix)

    def linear_heads(self, x: Rows, stack: Stack) -> Rows:
        """Each head goes to its matrix as a token goes to an expert."""
        heads, by_head = len(stack.matrices), self._grouping(stack)
        rows = partial(self._buffers.rows, sampled_only=x.sampled_only)
        split = rows(Kind.SPLIT_HEADS, x.width // heads, times=heads)
        products = rows("head products", stack.outputs, times=heads)
        out = rows(Kind.JOIN_HEADS, heads * stack.outputs)
        self._record(Kind.SPLIT_HEADS, x, split, **by_head)
        self._product(Kind.LINEAR, split, products, stack, **by_head)
        return self._record(Kind.JOIN_HEADS, products, out)

    def gated(self, x: Rows, matrix: Matrix, activation: Activation = SILU) -> Rows:
        out = self._buffers.rows(Kind.GATED, matrix.outputs, x.sampled_only)
        return self._multiply(Kind.GATED, x, out, matrix, **_activation_fields(activation))

    def add_experts(self, total: Rows, x: Rows, experts: Experts) -> None:
        rows, spec = partial(self._buffers.rows, sampled_only=x.sampled_only), experts.routing
        scores = rows("scores", experts.router.outputs)
        grouped = rows("grouped", x.width, times=spec.top_k)
        hidden = rows("hidden", experts.gate_up.outputs, times=spec.top_k)
        routes = {"count": spec.top_k, "routes": rows("routes", width=3, times=spec.top_k).buffer}
        routing = {name: it for name, it in vars(spec).items() if name != "top_k"}
        by_expert, activation = self._grouping(experts.down), _activation_fields(experts.activation)
        held = {"first": experts.first, "experts": by_expert["experts"]}
        self._multiply(Kind.LINEAR, x, scores, experts.router)
        self._record(Kind.ROUTE, scores, scores, **routes, **routing, **held)
        self._record(Kind.SORT, scores, scores, **routes, **by_expert)
        self._record(Kind.GATHER, x, grouped, **routes)
        self._product(Kind.GATED, grouped, hidden, experts.gate_up, **by_expert, **activation)
        self._product(Kind.LINEAR, hidden, grouped, experts.down, **by_expert)
        self._record(Kind.COMBINE, grouped, total, **routes)

    def rope(self, qkv: Rows, table: Tensor) -> None:
        self._record(Kind.ROPE, qkv, qkv, rotary=table, size=table.shape[1])

    def write_kv(self, qkv: Rows, layer: int) -> None:
        # WRITE_KV rotates first if it has a table, which saves a pass and a wait for all threads.
        rope = self._recorded.pop() if self._ends_with_rope(qkv) else Op()
        rotary = {"rotary": rope.rotary, "size": rope.size}
        group, layer, is_last = self._storage.shape.groups.place(layer)
        cache = self._storage.tensor[layer]
        self._record(Kind.WRITE_KV, qkv, qkv, weight=cache, group=group, **rotary)
        if is_last:
            self._pause("kv_written", layer)

    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec) -> Rows:
        width = self._model.heads * self._storage.shape.value_dim
        out = self._buffers.rows(Kind.ATTENTION, width, sampled_only=False)
        return self._record(
            Kind.ATTENTION, qkv, out, **attention_fields(self._storage, layer, spec)
        )

    def causal_conv(self, x: Rows, layer: int, weights: Tensor) -> Rows:
        group, layer, _ = self._storage.shape.groups.place(layer)
        out = self._buffers.rows(Kind.CAUSAL_CONV, x.width, sampled_only=False)
        pool = {"weight": self._storage.tensor[layer], "group": group}
        return self._record(Kind.CAUSAL_CONV, x, out, **pool, bias=weights)

    def delta_rule(self, qkv: Rows, gates: Rows, layer: int, rates: Tensor) -> Rows:
        shape = self._storage.shape
        assert shape.state
        group, layer, is_last = shape.groups.place(layer)
        width = rates.shape[1] * shape.state.value_dim
        out = self._buffers.rows(Kind.DELTA_RULE, width, sampled_only=False)
        pool = {"weight": self._storage.tensor[layer], "group": group}
        self._record(Kind.DELTA_RULE, qkv, out, **pool, gates=gates.buffer, bias=rates)
        if is_last:
            self._pause("kv_written", layer)
        return out

    def gate(self, x: Rows, gates: Rows, columns: range | None = None, silu: bool = False) -> Rows:
        kind, columns = Kind.SILU_GATE if silu else Kind.SIGMOID_GATE, columns or range(x.width)
        out = self._buffers.rows(kind, len(columns), x.sampled_only)
        return self._record(kind, x, out, gates=gates.buffer, size=gates.width, first=columns.start)

    def select(self, x: Rows) -> Rows:
        out = self._buffers.rows((Kind.SELECT, id(x)), x.width, sampled_only=True)
        return self._record(Kind.SELECT, x, out)

    def call(self, function: Callable[[Tensor], Any], x: Rows, width: int = 0) -> Rows:
        out = self._buffers.rows("call", width, x.sampled_only) if width else x

        def callback(counts: RowCounts) -> None:
            result = function(x.buffer[: (rows := counts[x.sampled_only])])
            if width:
                out.buffer[:rows] = result

        self._pause("call", callback)
        return out

    def _grouping(self, stack: Stack) -> dict[str, Any]:
        # Each use has its own `starts`: a lagging thread may still read them, to count an old
        # operation's items, while the other threads are already sorting for the next layer.
        starts = self._keep(torch.zeros(len(stack.matrices) + 1, dtype=torch.int32))
        return {"starts": starts, "experts": len(stack.matrices)}

    def _ends_with_rope(self, qkv: Rows) -> bool:
        """Whether RoPE on `qkv` was the last thing recorded, with no pause after it."""
        last = self._recorded[-1]
        paused = any(end == len(self._recorded) for end, _, _ in self._pauses)
        return last.kind == Kind.ROPE and last.input == qkv.buffer.data_ptr() and not paused

    def _multiply(self, kind: Kind, x: Rows, out: Rows, matrix: Matrix, **more: Any) -> Rows:
        deltas = {slot: it[matrix] for slot, it in self._adapters.items() if matrix in it}
        lora: dict[str, Any] = {}
        if deltas:
            table = self._keep(torch.zeros(max(self._adapters) + 1, 3, dtype=torch.int64))
            for slot, (down, up) in deltas.items():
                entry = (down.address, up.address, down.outputs)  # a lora_t
                table[slot] = torch.tensor(entry)
            width = max(len(down.panels) * down.panels[0, 0].numel() for down, _ in deltas.values())
            shrunk = self._buffers.rows(Kind.LORA_SHRINK, width, x.sampled_only)
            slots = torch.from_numpy(self._buffers.lora_slots[x.sampled_only])
            lora = {"adapters": table, "slots": slots, "shrunk": shrunk.buffer, "count": width}
            self._record(Kind.LORA_SHRINK, x, shrunk, **lora)
        return self._product(kind, x, out, matrix, **lora, **more)

    def _product(self, kind: Kind, x: Rows, out: Rows, matrix: Matrix | Stack, **more: Any) -> Rows:
        more |= {"weight": matrix.address, "bias": matrix.bias}
        if size := matrix.prepared_bytes:
            times = len(x.buffer) // self._buffers.capacity[x.sampled_only]
            prepared = self._buffers.rows(Kind.PREPARE, size // 4, x.sampled_only, times)
            more |= {"prepared": prepared.buffer, "prepared_bytes": size}
            self._record(Kind.PREPARE, x, prepared, **more)
        return self._record(kind, x, out, **more)

    def _record(self, kind: Kind, x: Rows, out: Rows, **more: Any) -> Rows:
        op = Op.of(kind, x.buffer, out.buffer, sampled_only=out.sampled_only, **more)
        self._recorded.append(op)
        return out

    def _pause(self, reason: str, argument: object) -> None:
        self._pauses.append((len(self._recorded), reason, argument))

    def _keep(self, tensor: Tensor) -> Tensor:
        self._kept.append(tensor)
        return tensor
