"""Triton matmuls for what cuBLAS does badly: skinny GEMM (a few rows), and grouped GEMM."""

import triton
import triton.language as tl


@triton.jit
def tile_columns(tile, OUTPUTS: tl.constexpr, COLUMN_TILE: tl.constexpr, GATED: tl.constexpr):
    """The matrix's outputs that a tile computes. If GATED, they alternate between gate and up."""
    # Columns past the end repeat the last one, so that the weights' loads need no mask for them.
    column = tl.minimum(tile * COLUMN_TILE + tl.arange(0, COLUMN_TILE), OUTPUTS - 1)
    if GATED:
        column = column // 2 + column % 2 * (OUTPUTS // 2)
    return column


@triton.jit
def finish_tile(
    out,
    sums,
    bias,
    column,
    row,
    used,
    tile,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
):
    """Applies the bias and the gate, and writes or adds the rows. `row` and `used` are [row, 1]."""
    if bias is not None:
        sums += tl.load(bias + column).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = gate * tl.sigmoid(gate) * up
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    place = tile * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    out, mask = out + row * WIDTH + place, used & (place < WIDTH)
    if ADD:
        sums += tl.load(out, mask, 0)
    tl.store(out, sums, mask)


@triton.jit(do_not_specialize=["rows"])
def skinny_matmul(
    x,
    weight,
    bias,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
):
    """Adds to `out` or overwrites it. Grid: column tiles.

    If GATED, a tile's columns alternate between gate and up, and the result is silu(gate) * up.
    """
    row, k = tl.arange(0, ROW_TILE)[:, None], tl.arange(0, INPUT_TILE)
    column = tile_columns(tl.program_id(0), OUTPUTS, COLUMN_TILE, GATED)
    weight += column.to(tl.int64)[None, :] * INPUTS + k[:, None]
    x += row * INPUTS + k[None, :]
    sums = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = (k < INPUTS - start) | (INPUTS % INPUT_TILE == 0)
        values = tl.load(x + start, (row < rows) & inside[None, :], 0).to(DOT_TYPE)
        weights = tl.load(weight + start, inside[:, None], 0, eviction_policy="evict_first")
        sums = tl.dot(values, weights.to(DOT_TYPE), sums, input_precision="ieee")
    finish_tile(out, sums, bias, column, row, row < rows, tl.program_id(0), OUTPUTS, ADD, GATED)


@triton.jit
def find_group(starts, GROUPS: tl.constexpr, GROUP_TILE: tl.constexpr, ROW_TILE: tl.constexpr):
    """The group of this program's row tile, which groups come before it, and each one's tiles."""
    groups = tl.arange(0, GROUP_TILE)
    firsts = tl.load(starts + groups, groups < GROUPS, 0).to(tl.int32)
    ends = tl.load(starts + groups + 1, groups < GROUPS, 0).to(tl.int32)
    tiles = tl.cdiv(ends - firsts, ROW_TILE)
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    return tl.sum(before.to(tl.int32)), before, tiles


@triton.jit
def grouped_matmul(
    x,
    stack,
    out,
    order,
    starts,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    ADD: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
):
    """Row r of `out` is row r // REPEATS of `x` times the matrix of r's group.

    `order` lists the rows group by group, and `starts` says where each group begins in it. Grid: at
    least as many as the row tiles, none of which spans two groups; column tiles.
    """
    group, before, tiles = find_group(starts, GROUPS, GROUP_TILE, ROW_TILE)
    if group >= GROUPS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))
    place = tl.load(starts + group) + tile * ROW_TILE + tl.arange(0, ROW_TILE)
    mask = place < tl.load(starts + group + 1)
    row, k = tl.load(order + place, mask, 0).to(tl.int64)[:, None], tl.arange(0, INPUT_TILE)
    column = (tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE))[None, :]
    weight = stack + (group.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)) * INPUTS
    x += row // REPEATS * INPUTS + k[None, :]
    sums = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = (k < INPUTS - start) | (INPUTS % INPUT_TILE == 0)
        values = tl.load(x + start, inside[None, :], 0).to(DOT_TYPE)
        weights = tl.load(weight + start + k[:, None], inside[:, None], 0).to(DOT_TYPE)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    written = mask[:, None] & (column < OUTPUTS)
    if ADD:
        sums += tl.load(out + row * OUTPUTS + column, written, 0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, sums, written)
