"""One step's operations on a GPU: large unquantised matmuls by cuBLAS, the rest in Triton."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from engine.kernels.cuda import quantized_gemm
from engine.kernels.cuda.attention import LayerAttention, cache_arguments
from engine.kernels.cuda.grouped_gemm import Grouping, LoRAStacks
from engine.kernels.cuda.matrices import GpuMatrix, PlainMatrix, QuantizedMatrix
from engine.kernels.cuda.recurrent import LayerRecurrence
from engine.kernels.cuda.routing import Routes
from engine.kernels.cuda.tiling import SKINNY_ROWS, Counts, Tiling
from engine.kernels.cuda.triton import elementwise as triton_elementwise
from engine.kernels.cuda.triton import latent as triton_latent
from engine.kernels.cuda.triton import matmul as triton_matmul
from engine.kernels.interface import SILU, Activation, AttentionSpec, Experts, OnKVWritten
from engine.kernels.reference import Stack, linear_heads
from engine.kv_cache.storage import KVStorage

GATE_COLUMNS = 1024
SKINNY_TILE_BYTES = 16384


def _is_skinny(x: Tensor) -> bool:
    return 0 < len(x) <= SKINNY_ROWS


def _act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, width), (rows, triton.cdiv(width, GATE_COLUMNS))
    triton_elementwise.act_and_mul[grid](
        gate_up,
        out,
        WIDTH=width,
        BLOCK=GATE_COLUMNS,
        SLOPE=activation.slope,
        CUBIC=activation.cubic,
        LIMIT=activation.limit if activation.limit < math.inf else None,
        SHIFT=activation.shift,
    )
    return out


def _rms_norm(x: Tensor, scale: Tensor, eps: float, *, out: Tensor, add: bool) -> Tensor:
    width = x.shape[1]
    triton_elementwise.rms_norm[(len(x),)](
        x, scale, out, eps, WIDTH=width, BLOCK=triton.next_power_of_2(width), ADD=add, num_warps=16
    )
    return out


@dataclass
class GpuOps:
    """The residual stream is float32. Everything else is in the model's type.

    `rope` launches nothing, so that a `write_kv` right after it can do both in one kernel. Every
    other operation that reads rows must therefore start with `_flush_rope`.
    """

    heads: int
    storage: KVStorage
    tiling: Tiling
    arrays: Mapping[str, Tensor]
    counts: Counts
    on_kv_written: OnKVWritten | None = None
    adapters: LoRAStacks | None = None  # None if no row uses an adapter
    insert_embeddings: Callable[[Tensor], None] = lambda embedded: None
    _selected: bool = False
    _by_adapter: Grouping | None = None
    _pending_rope: tuple[Tensor, Tensor] | None = None  # its qkv and its table

    @property
    def tokens(self) -> Tensor:
        tokens = self.arrays["tokens"][: self.counts.rows]
        return torch.where(tokens < 0, self.arrays["sampled_tokens"][(-1 - tokens).relu()], tokens)

    @property
    def positions(self) -> Tensor:
        return self.arrays["positions"][: self.counts.rows]

    def embed(self, table: GpuMatrix, factor: float = 1.0) -> Tensor:
        out = self._look_up(table)
        self.insert_embeddings(out if factor == 1 else out.mul_(factor))
        return out

    def multiply(self, x: Tensor, factor: float) -> None:
        self._flush_rope()
        x.mul_(factor)

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        self._flush_rope()
        out = torch.empty_like(x, dtype=self.storage.shape.dtype)
        return _rms_norm(x, scale, eps, out=out, add=False)

    def add_norm(self, total: Tensor, x: Tensor, scale: Tensor, eps: float) -> None:
        self._flush_rope()
        _rms_norm(x, scale, eps, out=total, add=True)

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float, first: int = 0) -> None:
        self._flush_rope()
        block = triton.next_power_of_2(scales.shape[1])
        triton_elementwise.norm_heads[(len(qkv), len(scales))](
            qkv,
            scales,
            eps,
            WIDTH=qkv.shape[1],
            FIRST=first,
            HEAD_DIM=scales.shape[1],
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )

    def linear(self, x: Tensor, matrix: GpuMatrix) -> Tensor:
        self._flush_rope()
        if isinstance(matrix, QuantizedMatrix):
            out = self._quantized_gemm(x, matrix)
        elif _is_skinny(x):
            out = self._skinny_gemm(x, matrix, out=x.new_empty(len(x), len(matrix.weight)))
        else:
            out = functional.linear(x, matrix.weight, matrix.bias)
        self.add_lora(out, x, matrix)
        return out

    def add_linear(self, total: Tensor, x: Tensor, matrix: GpuMatrix) -> None:
        self._flush_rope()
        if isinstance(matrix, QuantizedMatrix):
            self.add_lora(self._quantized_gemm(x, matrix, total=total), x, matrix)
        elif _is_skinny(x):
            self.add_lora(self._skinny_gemm(x, matrix, out=total, add=True), x, matrix)
        else:
            total.add_(self.linear(x, matrix))

    def linear_heads(self, x: Tensor, stack: Stack) -> Tensor:
        self._flush_rope()
        return linear_heads(x, stack.weights)

    def gated(self, x: Tensor, matrix: GpuMatrix, activation: Activation = SILU) -> Tensor:
        self._flush_rope()
        if activation == SILU and not (self.adapters and matrix in self.adapters.by_matrix):
            if isinstance(matrix, QuantizedMatrix):
                return self._quantized_gemm(x, matrix, gated=True)
            if _is_skinny(x):
                out = x.new_empty(len(x), len(matrix.weight) // 2)
                return self._skinny_gemm(x, matrix, out, gated=True)
        return _act_and_mul(self.linear(x, matrix), activation)

    def add_lora(self, out: Tensor, x: Tensor, matrix: object) -> None:
        self._flush_rope()
        if self.adapters and (delta := self.adapters.by_matrix.get(matrix)):
            if not self._by_adapter:
                slots = self.arrays["adapters"][: self.counts.rows]
                slots = self.select(slots) if self._selected else slots
                self._by_adapter = Grouping(slots, self.adapters.slots, self.tiling.dot_type)
            shrunk = self._by_adapter.multiply(x, delta.down)
            self._by_adapter.multiply(shrunk, delta.up, total=out)

    def add_experts(self, total: Tensor, x: Tensor, experts: Experts) -> None:
        self._flush_rope()
        router = experts.router
        if isinstance(router, PlainMatrix) and router.weight.dtype != x.dtype:
            routes = Routes(functional.linear(x.float(), router.weight), experts)
        else:
            routes = Routes(self.linear(x, router), experts)
        by_expert = Grouping(routes.chosen, len(experts.down.weights), self.tiling.dot_type)
        gate_up, is_plain = experts.gate_up, experts.activation == SILU
        if isinstance(gate_up.weights, QuantizedMatrix) and is_plain and gate_up.biases is None:
            hidden = self._quantized_gemm(x, gate_up.weights, gated=True, by_expert=by_expert)
        else:
            hidden = _act_and_mul(self._by_expert(x, gate_up, by_expert), experts.activation)
        routes.add_to(total, self._by_expert(hidden, experts.down, by_expert))

    def rope(self, qkv: Tensor, table: Tensor) -> None:
        self._flush_rope()
        shape, half = self.storage.shape, table.shape[1] // 2
        if 2 * half == shape.head_dim:
            self._pending_rope = (qkv, table)
            return
        heads = min(self.heads + shape.kv_heads, qkv.shape[1] // shape.head_dim)
        triton_elementwise.partial_rope[(len(qkv), heads)](
            qkv,
            table,
            self.arrays["positions"],
            WIDTH=qkv.shape[1],
            HEAD_DIM=shape.head_dim,
            HALF=half,
            BLOCK=triton.next_power_of_2(half),
            num_warps=1,
        )

    def write_kv(self, qkv: Tensor, layer: int) -> None:
        rotary = None
        if self._pending_rope and self._pending_rope[0] is qkv:
            rotary, self._pending_rope = self._pending_rope[1], None
        self._flush_rope()
        group, layer, is_last = self.storage.shape.groups.place(layer)
        if self.storage.shape.latent:
            sizes = {it: self.tiling.model[it] for it in ("HEAD_DIM", "BLOCK_SIZE", "DIM_TILE")}
            cache, slots = self.storage.tensor[layer], self._of_group("slots", group)
            triton_latent.write_latent[(len(qkv),)](qkv, cache, slots, **sizes)
        else:
            self._rope_and_write_kv(qkv, rotary=rotary, layer=layer, group=group)
        if self.on_kv_written and is_last:
            self.on_kv_written(layer)

    def attention(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        self._flush_rope()
        group, layer, _ = self.storage.shape.groups.place(layer)
        return LayerAttention(
            storage=self.storage,
            layer=layer,
            spec=spec,
            tiling=self.tiling,
            arrays={**self.arrays, "table_starts": self._of_group("table_starts", group)},
            counts=self.counts,
        )(qkv)

    def causal_conv(self, x: Tensor, layer: int, weights: Tensor) -> Tensor:
        return self._recurrence(layer).causal_conv(x, weights)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: int, rates: Tensor) -> Tensor:
        out = self._recurrence(layer).delta_rule(qkv, gates, rates)
        _, layer, is_last = self.storage.shape.groups.place(layer)
        if self.on_kv_written and is_last:
            self.on_kv_written(layer)
        return out

    def gate(
        self, x: Tensor, gates: Tensor, columns: range | None = None, silu: bool = False
    ) -> Tensor:
        self._flush_rope()
        columns = columns or range(x.shape[1])
        out = x.new_empty(len(x), len(columns))
        triton_elementwise.gate[(len(x), triton.cdiv(len(columns), GATE_COLUMNS))](
            x,
            gates,
            out,
            X_WIDTH=x.shape[1],
            FIRST=columns.start,
            GATES=gates.shape[1],
            WIDTH=len(columns),
            BLOCK=GATE_COLUMNS,
            SILU=silu,
        )
        return out

    def select(self, x: Tensor) -> Tensor:
        self._flush_rope()
        self._selected, self._by_adapter = True, None
        return x.index_select(0, self.arrays["sampled_rows"][: self.counts.sampled])

    def call(self, function: Callable[[Tensor], Any], x: Tensor, width: int = 0) -> Any:
        self._flush_rope()
        return function(x)

    def _flush_rope(self) -> None:
        """Launches a deferred RoPE on its own."""
        if self._pending_rope:
            (qkv, table), self._pending_rope = self._pending_rope, None
            self._rope_and_write_kv(qkv, rotary=table, layer=None)

    def _rope_and_write_kv(
        self, qkv: Tensor, rotary: Tensor | None, layer: int | None, group: int = 0
    ) -> None:
        cache: dict[str, Tensor | None] = {"storage": None, "scales": None}
        if layer is not None:
            cache = cache_arguments(self.storage, layer, self.tiling)
        triton_elementwise.rope_and_write_kv[(len(qkv), self.storage.shape.kv_heads)](
            qkv,
            **cache,
            rotary=rotary,
            positions=self.arrays["positions"],
            slots=self._of_group("slots", group),
            **self.tiling.model,
            GROUP_TILE=self.tiling.group_tile,
            ROPE=rotary is not None,
            WRITE_KV=layer is not None,
            num_warps=1,
        )

    def _recurrence(self, layer: int) -> LayerRecurrence:
        self._flush_rope()
        return LayerRecurrence(self.storage, layer=layer, arrays=self.arrays, counts=self.counts)

    def _of_group(self, name: str, group: int) -> Tensor:
        return self.arrays[name].view(len(self.storage.shape.groups), -1)[group]

    def _look_up(self, table: GpuMatrix) -> Tensor:
        tokens, sampled = self.arrays["tokens"][: self.counts.rows], self.arrays["sampled_tokens"]
        if isinstance(table, QuantizedMatrix):
            return quantized_gemm.embed(table, tokens, sampled=sampled)
        rows, width = self.counts.rows, table.weight.shape[1]
        out = table.weight.new_empty(rows, width, dtype=torch.float32)
        triton_elementwise.embed[(rows,)](
            tokens=tokens,
            sampled=sampled,
            table=table.weight,
            out=out,
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            num_warps=8,
        )
        return out

    def _by_expert(self, x: Tensor, stack: Stack, by_expert: Grouping) -> Tensor:
        if isinstance(stack.weights, QuantizedMatrix):
            out = self._quantized_gemm(x, stack.weights, by_expert=by_expert)
        else:
            out = by_expert.multiply(x, stack.weights)
        return out if stack.biases is None else out.add_(stack.biases[by_expert.groups])

    def _quantized_gemm(self, x: Tensor, matrix: QuantizedMatrix, **options: Any) -> Tensor:
        return quantized_gemm.multiply(x, matrix, dot_type=self.tiling.dot_type, **options)

    def _skinny_gemm(
        self, x: Tensor, matrix: PlainMatrix, out: Tensor, add: bool = False, gated: bool = False
    ) -> Tensor:
        outputs, inputs = matrix.weight.shape
        columns = 32 if outputs <= quantized_gemm.NARROW_OUTPUTS else 64
        triton_matmul.skinny_matmul[(triton.cdiv(outputs, columns),)](
            x,
            matrix.weight,
            matrix.bias,
            out,
            rows=len(x),
            OUTPUTS=outputs,
            INPUTS=inputs,
            ADD=add,
            GATED=gated,
            COLUMN_TILE=columns,
            INPUT_TILE=SKINNY_TILE_BYTES // columns // x.itemsize,
            **self.tiling.skinny,
            maxnreg=128,  # Otherwise ptxas spills registers, to fit more programs on an SM.
        )
        return out
