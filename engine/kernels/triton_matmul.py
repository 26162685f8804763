"""A Triton matmul for a few rows, where the time is that of reading the weights."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def thin_matmul(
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
    """Adds to `out` or replaces it. A gated tile alternates gate and up. Grid: tiles of columns."""
    row, k = tl.arange(0, ROW_TILE)[:, None], tl.arange(0, INPUT_TILE)
    # Columns past the end repeat the last one, so that the weights' loads need no mask for them.
    column = tl.minimum(tl.program_id(0) * COLUMN_TILE + tl.arange(0, COLUMN_TILE), OUTPUTS - 1)
    if GATED:
        column = column // 2 + column % 2 * (OUTPUTS // 2)
    weight += column.to(tl.int64)[None, :] * INPUTS + k[:, None]
    x += row * INPUTS + k[None, :]
    sums = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = (k < INPUTS - start) | (INPUTS % INPUT_TILE == 0)
        values = tl.load(x + start, (row < rows) & inside[None, :], 0).to(DOT_TYPE)
        weights = tl.load(weight + start, inside[:, None], 0, eviction_policy="evict_first")
        sums = tl.dot(values, weights.to(DOT_TYPE), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [ROW_TILE, COLUMN_TILE // 2, 2]))
        sums = gate * tl.sigmoid(gate) * up
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    place = tl.program_id(0) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    real = (row < rows) & (place < WIDTH)
    if ADD:
        sums += tl.load(out + row * WIDTH + place, real, 0)
    tl.store(out + row * WIDTH + place, sums, real)
