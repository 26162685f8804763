"""One step's operations on a GPU: large matmuls by cuBLAS through torch, the rest in Triton."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.cuda.grouped_gemm import Grouping, LoRAStacks
from engine.kernels.cuda.triton import attention as triton_attention
from engine.kernels.cuda.triton import elementwise as triton_elementwise
from engine.kernels.cuda.triton import matmul as triton_matmul
from engine.kernels.interface import Attention, Experts
from engine.kernels.reference import Matrix, route
from engine.kv_cache.storage import KVStorage

MAX_SPLITS = 32
PROGRAMS_WANTED = 512  # a few for each multiprocessor of a large GPU
GATE_COLUMNS = 1024
SKINNY_ROWS = 16  # cuBLAS takes more
SKINNY_TILE_BYTES = 16384
NARROW_OUTPUTS = 4096  # up to here, wider tiles would leave multiprocessors idle


@dataclass(frozen=True)
class Counts:
    """What a step's launches have room for. The index arrays say how much of it is used."""

    rows: int
    sampled: int
    decoding: int  # leading sequences of one row
    tiles: int  # of the other sequences' queries

    def covers(self, other: "Counts") -> bool:
        return all(map(operator.ge, vars(self).values(), vars(other).values()))


class Tiling:
    """The kernels' constants for one model and device."""

    def __init__(self, heads: int, storage: KVStorage) -> None:
        shape, wide = storage.shape, storage.shape.dtype == torch.float32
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
        self.skinny = {"ROW_TILE": SKINNY_ROWS, "DOT_TYPE": dot_type}
        self.skinny |= {"num_stages": 5 if is_hopper(storage) else 3}
        # The fastest of a sweep on an H200 at Llama-8B's shapes. Older cards get prompt tiles that
        # fit their smaller shared memory.
        shared = self.model | {"KEY_TILE": 16 if wide else 64, "DOT_TYPE": dot_type}
        query_tile = max(16 if wide else 128, self.group_tile)
        self.tile_tokens = query_tile // (heads // shape.kv_heads)
        self.prompts = shared | {"QUERY_TILE": query_tile, "num_warps": 8, "num_stages": 5}
        if wide or self.dim_tile > 128 or not is_hopper(storage):
            self.prompts |= {"KEY_TILE": 16 if wide else 32, "num_stages": 2}
        self.split = shared | {"QUERY_TILE": max(16, self.group_tile), "num_stages": 3}
        self.split |= {"num_warps": 2}


def _is_skinny(x: Tensor) -> bool:
    return 0 < len(x) <= SKINNY_ROWS


def _gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, width), (rows, triton.cdiv(width, GATE_COLUMNS))
    triton_elementwise.silu_gate[grid](gate_up, out, width, GATE_COLUMNS)
    return out


def is_hopper(storage: KVStorage) -> bool:
    return storage.on_gpu and torch.cuda.get_device_capability(storage.tensor.device)[0] == 9


@dataclass
class GpuOps:
    """The residual stream is float32. Everything else is in the model's type."""

    attention: Attention
    storage: KVStorage
    tiling: Tiling
    arrays: Mapping[str, Tensor]
    counts: Counts
    stored: Callable[[int], None] | None = None
    adapters: LoRAStacks | None = None  # if a row may name one
    insert_embeddings: Callable[[Tensor], None] = lambda embedded: None
    _selected: bool = False
    _by_adapter: Grouping | None = None

    @property
    def tokens(self) -> Tensor:
        tokens = self.arrays["tokens"][: self.counts.rows]
        return torch.where(tokens < 0, self.arrays["sampled_tokens"][(-1 - tokens).relu()], tokens)

    @property
    def positions(self) -> Tensor:
        return self.arrays["positions"][: self.counts.rows]

    def embed(self, table: Matrix) -> Tensor:
        rows, width = self.counts.rows, table.weight.shape[1]
        out = table.weight.new_empty(rows, width, dtype=torch.float32)
        tokens = (self.arrays["tokens"], self.arrays["sampled_tokens"])
        block = triton.next_power_of_2(width)
        triton_elementwise.embed[(rows,)](*tokens, table.weight, out, width, block, num_warps=8)
        self.insert_embeddings(out)
        return out

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        out, width = torch.empty_like(x, dtype=self.storage.shape.dtype), x.shape[1]
        block = triton.next_power_of_2(width)
        triton_elementwise.rms_norm[(len(x),)](x, scale, out, eps, width, block, num_warps=16)
        return out

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        sizes = (qkv.shape[1], scales.shape[1], self.tiling.dim_tile)
        triton_elementwise.norm_heads[(len(qkv), len(scales))](
            qkv, scales, eps, *sizes, num_warps=1
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if _is_skinny(x):
            out = self._skinny(x, matrix, x.new_empty(len(x), len(matrix.weight)))
        else:
            out = functional.linear(x, matrix.weight, matrix.bias)
        self.add_lora(out, x, matrix)
        return out

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        if _is_skinny(x):
            self.add_lora(self._skinny(x, matrix, total, add=True), x, matrix)
        else:
            total.add_(self.linear(x, matrix))

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        if _is_skinny(x) and not (self.adapters and matrix in self.adapters.by_matrix):
            return self._skinny(x, matrix, x.new_empty(len(x), len(matrix.weight) // 2), gated=True)
        return _gate(self.linear(x, matrix))

    def add_lora(self, out: Tensor, x: Tensor, matrix: object) -> None:
        if self.adapters and (delta := self.adapters.by_matrix.get(matrix)):
            if not self._by_adapter:
                slots = self.arrays["adapters"][: self.counts.rows]
                slots = self.select(slots) if self._selected else slots
                self._by_adapter = Grouping(slots, self.adapters.slots, self.tiling.dot_type)
            reduced = self._by_adapter.multiply(x, delta.down)
            self._by_adapter.multiply(reduced, delta.up, out)

    def add_experts(self, total: Tensor, x: Tensor, experts: Experts) -> None:
        weights, chosen = route(self.linear(x, experts.router), experts)
        by_expert = Grouping(chosen, len(experts.down), self.tiling.dot_type)
        out = by_expert.multiply(_gate(by_expert.multiply(x, experts.gate_up)), experts.down)
        total.add_((out.unflatten(0, weights.shape) * weights.unsqueeze(2)).sum(1))

    def call(self, function: Callable[[Tensor], Any], x: Tensor, width: int = 0) -> Any:
        return function(x)

    def _skinny(
        self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False, gated: bool = False
    ) -> Tensor:
        outputs, inputs = matrix.weight.shape
        columns = 32 if outputs <= NARROW_OUTPUTS else 64
        tiles = {"COLUMN_TILE": columns, "INPUT_TILE": SKINNY_TILE_BYTES // columns // x.itemsize}
        tiles |= self.tiling.skinny | {"maxnreg": 128}  # or ptxas spills to fit more on a processor
        triton_matmul.skinny_matmul[(triton.cdiv(outputs, tiles["COLUMN_TILE"]),)](
            x, matrix.weight, matrix.bias, out, len(x), outputs, inputs, add, gated, **tiles
        )
        return out

    def select(self, x: Tensor) -> Tensor:
        self._selected, self._by_adapter = True, None
        return x.index_select(0, self.arrays["sampled_rows"][: self.counts.sampled])

    def attend(self, qkv: Tensor, layer: int, window: int = 0) -> Tensor:
        shape, arrays, storage = self.storage.shape, self.arrays, self.storage.tensor[layer]
        triton_elementwise.rotate_and_store[(len(qkv), shape.kv_heads)](
            *(qkv, storage, self.attention.rotary, arrays["positions"], arrays["slots"]),
            **self.tiling.model,
            GROUP_TILE=self.tiling.group_tile,
            num_warps=1,
        )
        if self.stored:
            self.stored(layer)
        out = qkv.new_empty(len(qkv), self.attention.heads * shape.head_dim)
        if self.counts.decoding:
            self.attend_decoding(qkv, storage, out, window)
        if self.counts.tiles:
            names = ("positions", "row_starts", "table_starts", "tables", "tiles", "counts")
            triton_attention.attend_prompts[(self.counts.tiles * shape.kv_heads,)](
                qkv,
                storage,
                out,
                *(arrays[name] for name in names),
                **self.tiling.prompts,
                WINDOW=window,
            )
        return out

    def attend_decoding(self, qkv: Tensor, storage: Tensor, out: Tensor, window: int = 0) -> None:
        shape, rows, heads = self.storage.shape, self.counts.decoding, self.attention.heads
        sharing = {"PROGRAMS": PROGRAMS_WANTED, "MAX_SPLITS": MAX_SPLITS}
        pieces = min(PROGRAMS_WANTED // shape.kv_heads, rows * MAX_SPLITS)  # rows times shares
        outputs = qkv.new_empty(max(1, pieces), heads, shape.head_dim, dtype=torch.float32)
        weights = qkv.new_empty(max(1, pieces), heads, dtype=torch.float32)
        arrays = [self.arrays[name] for name in ("positions", "table_starts", "tables", "counts")]
        triton_attention.attend_split[(max(rows, pieces) * shape.kv_heads,)](
            qkv,
            storage,
            out,
            outputs,
            weights,
            *arrays,
            **self.tiling.split | sharing,
            WINDOW=window,
        )
        triton_attention.merge_splits[(max(1, min(rows, pieces // 2)) * heads,)](
            *(outputs, weights, out, self.arrays["counts"]),
            *(heads, shape.kv_heads, shape.head_dim, self.tiling.dim_tile),
            **sharing,
        )
