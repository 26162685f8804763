"""Launches the kernels that read quantised weights. No size depends on the data.

The matrix and the card decide how a row is multiplied. The number of rows only picks the tiles.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.grouped_gemm import Grouping
from engine.kernels.cuda.matrices import QuantizedMatrix
from engine.kernels.cuda.triton import quantized as triton_quantized

MAX_ACTIVATION_GROUP = 128  # inputs that share a scale
MIN_ACTIVATION_GROUP = 32  # the fewest inputs that an 8-bit `tl.dot` takes
ELEMENTWISE_BLOCK = 1024
NARROW_OUTPUTS = 4096  # Up to this many outputs, wider tiles would leave SMs idle.


def activation_group(matrix: QuantizedMatrix) -> int | None:
    """How many inputs share a scale in an 8-bit matmul, or None if the matmul is weight-only."""
    if matrix.data.dtype == torch.uint8 or matrix.zeros is not None:
        return None  # Tensor cores cannot multiply these codes as they are.
    if matrix.group_size >= matrix.width:
        return MAX_ACTIVATION_GROUP
    size = math.gcd(matrix.group_size, MAX_ACTIVATION_GROUP)
    return size if size >= MIN_ACTIVATION_GROUP else None


def multiply(
    x: Tensor,
    matrix: QuantizedMatrix,
    *,
    dot_type: Any,
    total: Tensor | None = None,
    gated: bool = False,
    by_expert: Grouping | None = None,
) -> Tensor:
    """Adds to `total`, if given. With `by_expert`, rows are as in `Grouping.multiply`."""
    rows = len(by_expert.order) if by_expert else len(x)
    out = x.new_empty(rows, matrix.outputs // (2 if gated else 1)) if total is None else total
    if not rows:
        return out
    tiles = _tiles(matrix, rows=rows, float32=x.dtype == torch.float32)
    row_tiles = triton.cdiv(rows, tiles["ROW_TILE"])
    if by_expert:
        row_tiles = by_expert.max_tiles(tiles["ROW_TILE"])
    x, x_scales = _prepare_inputs(x, matrix, by_expert)
    triton_quantized.quantized_matmul[row_tiles, triton.cdiv(matrix.outputs, tiles["COLUMN_TILE"])](
        x,
        x_scales,
        **_arguments(matrix),
        bias=matrix.bias,
        out=out,
        sorted_rows=by_expert.order if by_expert else None,
        starts=by_expert.starts if by_expert else None,
        rows=rows,
        EXPERTS=len(matrix),
        OUTPUTS=matrix.outputs,
        INPUTS=x.shape[1],
        REPEATS=rows // len(x),
        ADD=total is not None,
        GATED=gated,
        EXPERT_TILE=triton.next_power_of_2(len(matrix)),
        DOT_TYPE=dot_type,
        **tiles,
    )
    return out


def embed(table: QuantizedMatrix, tokens: Tensor, sampled: Tensor) -> Tensor:
    out = tokens.new_empty(len(tokens), table.inputs, dtype=torch.float32)
    triton_quantized.quantized_embed[len(tokens), triton.cdiv(table.width, ELEMENTWISE_BLOCK)](
        tokens,
        sampled,
        **_arguments(table),
        order=table.order,
        out=out,
        INPUTS=table.inputs,
        STEP=ELEMENTWISE_BLOCK,
    )
    return out


def _arguments(matrix: QuantizedMatrix) -> dict[str, Any]:
    return {
        "data": matrix.data,
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "row_scales": matrix.row_scales,
        "FORMAT": matrix.format.value,
        "WIDTH": matrix.width,
        "GROUP_SIZE": matrix.group_size,
    }


def _tiles(matrix: QuantizedMatrix, *, rows: int, float32: bool) -> dict[str, int]:
    """Chosen to compile without spills and to fit every card. They have not been timed."""
    group, rows_each = activation_group(matrix), rows / len(matrix)
    if float32 and not group:  # This runs without tensor cores, and needs many registers.
        row_tile, column_tile, inputs = 16, 32, 32
    elif rows_each <= 16:  # Bound by bandwidth, so each turn of the loop loads many inputs.
        row_tile, column_tile, inputs = 16, 32 if matrix.outputs <= NARROW_OUTPUTS else 64, 256
    elif rows_each <= 256:
        row_tile, column_tile, inputs = 64, 64, 64
    else:  # An 8-bit matmul holds two tiles of sums: a step's, and the total.
        row_tile, column_tile, inputs = 128, 64 if group else 128, 64
    step = group or inputs
    return {
        "ROW_TILE": row_tile,
        "COLUMN_TILE": column_tile,
        "STEP": step,
        "UNROLL": max(1, inputs // step),
        "num_warps": 8 if row_tile == 128 else 4,
        "num_stages": 3,
        "maxnreg": 255,  # Otherwise ptxas spills registers, to fit more programs on an SM.
    }


def _prepare_inputs(
    x: Tensor, matrix: QuantizedMatrix, by_expert: Grouping | None
) -> tuple[Tensor, Tensor | None]:
    """The rows as the matmul reads them, and their scales if they are 8-bit codes."""
    group = activation_group(matrix)
    if not group and matrix.order is None:
        return x, None
    # Each expert has its own activation order, so a token is then copied for each of its routes.
    experts = by_expert.groups if by_expert and matrix.order is not None else None
    rows, step = len(x if experts is None else experts), group or ELEMENTWISE_BLOCK
    out, scales = x.new_empty(rows, matrix.width, dtype=matrix.data.dtype if group else None), None
    if group:
        scales = x.new_empty(rows, triton.cdiv(matrix.width, group), dtype=torch.float32)
    triton_quantized.prepare_inputs[rows, triton.cdiv(matrix.width, ELEMENTWISE_BLOCK)](
        x,
        out,
        out_scales=scales,
        order=matrix.order,
        experts=experts,
        INPUTS=matrix.inputs,
        WIDTH=matrix.width,
        REPEATS=rows // len(x),
        STEPS=ELEMENTWISE_BLOCK // step,
        STEP=step,
    )
    return out, scales
