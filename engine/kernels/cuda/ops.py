"""One step's operations on a GPU: large unquantised matmuls by cuBLAS, the rest in Triton."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.cuda import quantized_gemm
from engine.kernels.cuda.grouped_gemm import Grouping, LoRAStacks
from engine.kernels.cuda.matrices import GpuMatrix, PlainMatrix, QuantizedMatrix
from engine.kernels.cuda.shared_memory import Card, fit_attention
from engine.kernels.cuda.triton import attention as triton_attention
from engine.kernels.cuda.triton import elementwise as triton_elementwise
from engine.kernels.cuda.triton import matmul as triton_matmul
from engine.kernels.interface import AttentionSpec, Experts, OnKVWritten
from engine.kernels.reference import route
from engine.kv_cache.storage import SCALE_DTYPE, KVStorage

MAX_SPLITS = 32  # of one sequence's keys, in split-K decode attention
TARGET_PROGRAMS = 512  # that split-K aims to launch: a few for each SM of a large GPU
GATE_COLUMNS = 1024
SKINNY_ROWS = 16  # A GEMM of more rows goes to cuBLAS.
SKINNY_TILE_BYTES = 16384


@dataclass(frozen=True)
class Counts:
    """The sizes that a step's kernels are launched for. A padded step uses only part of them."""

    rows: int
    sampled: int
    decoding: int  # leading sequences of one row
    tiles: int  # query tiles of the other sequences

    def covers(self, other: "Counts") -> bool:
        return all(map(operator.ge, vars(self).values(), vars(other).values()))


class Tiling:
    """The kernels' compile-time constants and launch options, for one model and device."""

    def __init__(self, heads: int, storage: KVStorage) -> None:
        shape, float32 = storage.shape, storage.shape.dtype == torch.float32
        card = Card.of(storage.tensor.device)
        self.group_tile = triton.next_power_of_2(heads // shape.kv_heads)
        self.dim_tile = max(16, triton.next_power_of_2(shape.head_dim))
        self.model = {
            "HEADS": heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_DIM": shape.head_dim,
            "BLOCK_SIZE": shape.block_size,
            "DIM_TILE": self.dim_tile,
        }
        dot_type = getattr(tl, str(shape.dtype).removeprefix("torch."))
        if triton.knobs.runtime.interpret and shape.dtype == torch.bfloat16:
            dot_type = tl.float32  # The interpreter multiplies bfloat16 as integers.
        self.dot_type = dot_type
        self.kv_dtype = card.code_dtype(shape.quantized or shape.dtype)
        self.skinny = {"ROW_TILE": SKINNY_ROWS, "DOT_TYPE": dot_type}
        self.skinny |= {"num_stages": 5 if card.is_hopper else 3}
        # The fastest tiles of a sweep on an H200 at Llama-8B's shapes. Other cards and larger heads
        # start from a shorter pipeline, and any tiles shrink until they fit the card.
        shared = self.model | {"KEY_TILE": 16 if float32 else 64, "DOT_TYPE": dot_type}
        query_tile = max(16 if float32 else 128, self.group_tile)
        prefill = shared | {"QUERY_TILE": query_tile, "num_warps": 8, "num_stages": 5}
        if float32 or self.dim_tile > 128 or not card.is_hopper:
            prefill |= {"KEY_TILE": 16 if float32 else 32, "num_stages": 2}
        decode = shared | {"QUERY_TILE": max(16, self.group_tile), "num_warps": 2, "num_stages": 3}
        if shape.quantized:  # Two warps have too few registers to widen a tile of codes.
            decode |= {"num_warps": 4, "maxnreg": 255}
        fit = partial(
            fit_attention, card=card, item_bytes=shape.dtype.itemsize, group_tile=self.group_tile
        )
        self.prefill, self.decode = fit(prefill), fit(decode)
        self.tile_tokens: int = self.prefill["QUERY_TILE"] // (heads // shape.kv_heads)


def _is_skinny(x: Tensor) -> bool:
    return 0 < len(x) <= SKINNY_ROWS


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, width), (rows, triton.cdiv(width, GATE_COLUMNS))
    triton_elementwise.silu_and_mul[grid](gate_up, out, WIDTH=width, BLOCK=GATE_COLUMNS)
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

    def embed(self, table: GpuMatrix) -> Tensor:
        if isinstance(table, QuantizedMatrix):
            tokens = self.arrays["tokens"][: self.counts.rows]
            out = quantized_gemm.embed(table, tokens, sampled=self.arrays["sampled_tokens"])
            self.insert_embeddings(out)
            return out
        rows, width = self.counts.rows, table.weight.shape[1]
        out = table.weight.new_empty(rows, width, dtype=torch.float32)
        triton_elementwise.embed[(rows,)](
            tokens=self.arrays["tokens"],
            sampled=self.arrays["sampled_tokens"],
            table=table.weight,
            out=out,
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            num_warps=8,
        )
        self.insert_embeddings(out)
        return out

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        self._flush_rope()
        out, width = torch.empty_like(x, dtype=self.storage.shape.dtype), x.shape[1]
        triton_elementwise.rms_norm[(len(x),)](
            x, scale, out, eps, WIDTH=width, BLOCK=triton.next_power_of_2(width), num_warps=16
        )
        return out

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        self._flush_rope()
        triton_elementwise.norm_heads[(len(qkv), len(scales))](
            qkv,
            scales,
            eps,
            WIDTH=qkv.shape[1],
            HEAD_DIM=scales.shape[1],
            BLOCK=self.tiling.dim_tile,
            num_warps=1,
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

    def gated(self, x: Tensor, matrix: GpuMatrix) -> Tensor:
        self._flush_rope()
        if not (self.adapters and matrix in self.adapters.by_matrix):
            if isinstance(matrix, QuantizedMatrix):
                return self._quantized_gemm(x, matrix, gated=True)
            if _is_skinny(x):
                out = x.new_empty(len(x), len(matrix.weight) // 2)
                return self._skinny_gemm(x, matrix, out, gated=True)
        return _silu_and_mul(self.linear(x, matrix))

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
        weights, chosen = route(self.linear(x, experts.router), experts)
        by_expert = Grouping(chosen, len(experts.down), self.tiling.dot_type)
        if isinstance(experts.gate_up, QuantizedMatrix):
            hidden = self._quantized_gemm(x, experts.gate_up, gated=True, by_expert=by_expert)
        else:
            hidden = _silu_and_mul(by_expert.multiply(x, experts.gate_up))
        if isinstance(experts.down, QuantizedMatrix):
            out = self._quantized_gemm(hidden, experts.down, by_expert=by_expert)
        else:
            out = by_expert.multiply(hidden, experts.down)
        total.add_((out.unflatten(0, weights.shape) * weights.unsqueeze(2)).sum(1))

    def rope(self, qkv: Tensor, table: Tensor) -> None:
        self._flush_rope()
        self._pending_rope = (qkv, table)

    def write_kv(self, qkv: Tensor, layer: int) -> None:
        rotary = None
        if self._pending_rope and self._pending_rope[0] is qkv:
            rotary, self._pending_rope = self._pending_rope[1], None
        self._flush_rope()
        self._rope_and_write_kv(qkv, rotary=rotary, storage=self.storage.tensor[layer])
        if self.on_kv_written:
            self.on_kv_written(layer)

    def attention(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        self._flush_rope()
        shape, arrays, storage = self.storage.shape, self.arrays, self.storage.tensor[layer]
        out = qkv.new_empty(len(qkv), self.heads * shape.head_dim)
        if self.counts.decoding:
            self.decode_attention(qkv, storage, out, spec.window)
        if self.counts.tiles:
            names = ("positions", "row_starts", "table_starts", "tables", "tiles", "counts")
            triton_attention.prefill_attention[(self.counts.tiles * shape.kv_heads,)](
                qkv,
                **self._kv_cache(storage),
                out=out,
                **{name: arrays[name] for name in names},
                **self.tiling.prefill,
                WINDOW=spec.window,
            )
        return out

    def decode_attention(self, qkv: Tensor, storage: Tensor, out: Tensor, window: int = 0) -> None:
        shape, rows, heads = self.storage.shape, self.counts.decoding, self.heads
        split_k = {"PROGRAMS": TARGET_PROGRAMS, "MAX_SPLITS": MAX_SPLITS}
        partials = min(TARGET_PROGRAMS // shape.kv_heads, rows * MAX_SPLITS)  # rows times splits
        outputs = qkv.new_empty(max(1, partials), heads, shape.head_dim, dtype=torch.float32)
        lse = qkv.new_empty(max(1, partials), heads, dtype=torch.float32)
        names = ("positions", "table_starts", "tables", "counts")
        triton_attention.decode_attention[(max(rows, partials) * shape.kv_heads,)](
            qkv,
            **self._kv_cache(storage),
            out=out,
            partial_outputs=outputs,
            partial_lse=lse,
            **{name: self.arrays[name] for name in names},
            **self.tiling.decode,
            **split_k,
            WINDOW=window,
        )
        triton_attention.merge_splits[(max(1, min(rows, partials // 2)) * heads,)](
            partial_outputs=outputs,
            partial_lse=lse,
            out=out,
            counts=self.arrays["counts"],
            HEADS=heads,
            KV_HEADS=shape.kv_heads,
            HEAD_DIM=shape.head_dim,
            DIM_TILE=self.tiling.dim_tile,
            **split_k,
        )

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
            self._rope_and_write_kv(qkv, rotary=table, storage=None)

    def _rope_and_write_kv(
        self, qkv: Tensor, rotary: Tensor | None, storage: Tensor | None
    ) -> None:
        triton_elementwise.rope_and_write_kv[(len(qkv), self.storage.shape.kv_heads)](
            qkv,
            **self._kv_cache(storage),
            rotary=rotary,
            positions=self.arrays["positions"],
            slots=self.arrays["slots"],
            **self.tiling.model,
            GROUP_TILE=self.tiling.group_tile,
            ROPE=rotary is not None,
            WRITE_KV=storage is not None,
            num_warps=1,
        )

    def _kv_cache(self, layer: Tensor | None) -> dict[str, Tensor | None]:
        """A kernel's arguments for one layer. An 8-bit layer is viewed as codes and as scales."""
        if layer is None or not self.storage.shape.quantized:
            return {"storage": layer, "scales": None}
        return {"storage": layer.view(self.tiling.kv_dtype), "scales": layer.view(SCALE_DTYPE)}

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
