"""Triton kernels that read a `QuantizedMatrix`: its matmul, that matmul's inputs, and embedding.

As in the other matmuls, a column is an output. The matrix stores WIDTH codes for each output.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.triton.codes import decode, decode_nibbles, encode, scale_for
from engine.kernels.cuda.triton.matmul import find_group, finish_tile, tile_columns


@triton.jit
def prepare_inputs(
    x,
    out,
    out_scales,
    order,
    experts,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    REPEATS: tl.constexpr,
    STEPS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Puts rows in the matrix's activation order and, given `out_scales`, rounds them to 8 bits.

    Each STEP inputs of a row get a scale. Row r of `out` is row r // REPEATS of `x`, in the order
    of expert `experts[r]`. Grid: rows of `out`, blocks of STEPS steps.
    """
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEPS + tl.arange(0, STEPS)
    k = step[:, None] * STEP + tl.arange(0, STEP)[None, :]
    if order is None:
        source, used = k, k < INPUTS
    else:
        if experts is not None:
            order += tl.load(experts + row) * WIDTH
        source = tl.load(order + k, k < WIDTH, -1)
        used = source >= 0
    values = tl.load(x + row // REPEATS * INPUTS + source, used, 0).to(tl.float32)
    if out_scales is not None:
        scales = scale_for(tl.max(tl.abs(values), 1), out.dtype.element_ty)
        tl.store(out_scales + row * tl.cdiv(WIDTH, STEP) + step, scales, step * STEP < WIDTH)
        values = encode(values, scales[:, None], out.dtype.element_ty)
    tl.store(out + row * WIDTH + k, values, k < WIDTH)


@triton.jit
def _load_codes(data, column, start, WIDTH: tl.constexpr, STEP: tl.constexpr, PACK: tl.constexpr):
    """[column, byte]: STEP codes from `start` on, PACK to a byte."""
    byte = tl.multiple_of(start // PACK, STEP // PACK) + tl.arange(0, STEP // PACK)[None, :]
    inside = (byte < WIDTH // PACK) | (WIDTH % STEP == 0)
    return tl.load(data + column[:, None] * (WIDTH // PACK) + byte, inside, 0.0)


@triton.jit
def _dequantize(
    data,
    scales,
    zeros,
    row_scales,
    column,
    start,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    STEP: tl.constexpr,
):
    """float32 [column, input]: STEP weights from `start` on."""
    if FORMAT == "int4" or FORMAT == "fp4":
        values = decode_nibbles(_load_codes(data, column, start, WIDTH, STEP, PACK=2), FORMAT)
    else:
        values = decode(_load_codes(data, column, start, WIDTH, STEP, PACK=1), tl.float32)
    # The tile is cut into runs, the longest that never span two groups.
    GROUPS: tl.constexpr = (WIDTH + GROUP_SIZE - 1) // GROUP_SIZE
    RUN: tl.constexpr = STEP if GROUPS == 1 else min(STEP, GROUP_SIZE & -GROUP_SIZE)
    group = (start + tl.arange(0, STEP // RUN) * RUN) // GROUP_SIZE
    at = column[:, None] * GROUPS + tl.minimum(group, GROUPS - 1)[None, :]
    factors = decode(tl.load(scales + at), tl.float32)
    if row_scales is not None:
        factors *= tl.load(row_scales + column)[:, None]
    runs = tl.reshape(values, [column.shape[0], STEP // RUN, RUN])
    if zeros is not None:
        runs -= tl.load(zeros + at).to(tl.float32)[:, :, None]
    return tl.reshape(runs * factors[:, :, None], [column.shape[0], STEP])


@triton.jit(do_not_specialize=["rows"])
def quantized_matmul(
    x,
    x_scales,
    data,
    scales,
    zeros,
    row_scales,
    bias,
    out,
    sorted_rows,
    starts,
    rows,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    STEP: tl.constexpr,
    UNROLL: tl.constexpr,
    DOT_TYPE: tl.constexpr,
):
    """Adds to `out` or overwrites it. Grid: row tiles, column tiles.

    Given `x_scales`, `x` holds 8-bit codes, and each step multiplies codes by codes and scales the
    sums. Otherwise each step dequantises its weights. Given `sorted_rows` and `starts`, this is a
    grouped GEMM, as in `grouped_matmul`. GATED is as in `skinny_matmul`.
    """
    if sorted_rows is None:
        expert = 0
        row = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
        used = row < rows
    else:
        expert, before, tiles = find_group(starts, EXPERTS, EXPERT_TILE, ROW_TILE)
        if expert >= EXPERTS:
            return
        row_tile = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))
        place = tl.load(starts + expert) + row_tile * ROW_TILE + tl.arange(0, ROW_TILE)
        used = place < tl.load(starts + expert + 1)
        row = tl.load(sorted_rows + place, used, 0)
    row, k = row.to(tl.int64), tl.arange(0, STEP)[None, :]
    tile = tl.program_id(1)
    column = tile_columns(tile, OUTPUTS, COLUMN_TILE, GATED)
    column = (expert * OUTPUTS + column).to(tl.int64)
    source = row // REPEATS
    x += source[:, None] * INPUTS + k

    sums = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for step in tl.range((WIDTH + STEP - 1) // STEP, loop_unroll_factor=UNROLL):
        start = step * STEP
        inside = (k < INPUTS - start) | (INPUTS % STEP == 0)
        values = tl.load(x + start, used[:, None] & inside, 0.0)
        if x_scales is None:
            weights = _dequantize(
                data, scales, zeros, row_scales, column, start, FORMAT, WIDTH, GROUP_SIZE, STEP
            )
            sums = tl.dot(values.to(DOT_TYPE), weights.to(DOT_TYPE).T, sums, input_precision="ieee")
        else:
            at = column * tl.cdiv(WIDTH, GROUP_SIZE) + start // GROUP_SIZE
            factors = decode(tl.load(scales + at), tl.float32)
            x_factors = tl.load(x_scales + source * tl.cdiv(WIDTH, STEP) + step, used, 0)
            codes = _load_codes(data, column, start, WIDTH, STEP, PACK=1)
            sums += tl.dot(values, codes.T).to(tl.float32) * x_factors[:, None] * factors[None, :]
    if x_scales is not None and row_scales is not None:
        sums *= tl.load(row_scales + column)[None, :]
    finish_tile(out, sums, bias, column, row[:, None], used[:, None], tile, OUTPUTS, ADD, GATED)


@triton.jit
def quantized_embed(
    tokens,
    sampled,
    data,
    scales,
    zeros,
    row_scales,
    order,
    out,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Like `embed`. Grid: rows, steps."""
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP
    token = tl.load(tokens + row + tl.arange(0, 1))
    token = tl.load(sampled - 1 - token, token < 0, token).to(tl.int64)
    values = _dequantize(
        data, scales, zeros, row_scales, token, start, FORMAT, WIDTH, GROUP_SIZE, STEP
    )
    target = start + tl.arange(0, STEP)[None, :]
    if order is not None:
        target = tl.load(order + target, target < WIDTH, -1)
    tl.store(out + row * INPUTS + target, values, (target >= 0) & (target < INPUTS))
