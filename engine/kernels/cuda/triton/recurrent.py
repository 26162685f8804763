"""Triton kernels for Gated DeltaNet layers. `state_shape.py` has the layout of a state.

`states` and `state_starts` are the batch's, and `counts[2]` is its number of sequences.
"""

import triton
import triton.language as tl


@triton.jit
def _state_at(pool, pages, index, inside, BLOCK_FLOATS: tl.constexpr, PAGE_FLOATS: tl.constexpr):
    """Pointers to these floats of a state. `pool` points at the KV head's part of block 0."""
    block = tl.load(pages + index // PAGE_FLOATS, inside, 0).to(tl.int64)
    return pool + block * BLOCK_FLOATS + index % PAGE_FLOATS


@triton.jit
def _inputs(
    x,
    pool,
    pages,
    rows,
    first,
    index,
    inside,
    position,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_FLOATS: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
):
    """The convolution's inputs at these rows. Those before row `first` come from the state."""
    is_old = inside & (rows < first) & (rows >= first - position)
    at = _state_at(
        pool, pages, index + (rows - first) * CHANNELS, is_old, BLOCK_FLOATS, PAGE_FLOATS
    )
    new = tl.load(x + rows.to(tl.int64) * WIDTH, inside & (rows >= first), 0)
    return new.to(tl.float32) + tl.load(at, is_old, 0)


@triton.jit
def causal_conv(
    x,
    weights,
    out,
    pool,
    positions,
    tables,
    states,
    state_starts,
    counts,
    first_page,
    KV_HEADS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    MATRIX_FLOATS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
):
    """KEPT is the inputs that a state holds. Grid: sequences, KV heads, tiles of channels."""
    sequence, kv_head = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(counts + 2):
        return
    WIDTH: tl.constexpr = KV_HEADS * CHANNELS
    BLOCK: tl.constexpr = KV_HEADS * HEAD_FLOATS
    channels = tl.program_id(2) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)[None, :]
    columns, offsets = kv_head * CHANNELS + channels, tl.arange(0, ROW_TILE)[:, None]
    pool += kv_head * HEAD_FLOATS
    source, end = tl.load(state_starts + sequence), tl.load(state_starts + sequence + 1)
    first, last = tl.load(states + 2 * source), tl.load(states + 2 * end - 2)
    pages = tables + tl.load(states + 2 * source + 1) + first_page
    position = tl.load(positions + first)
    index = MATRIX_FLOATS + KEPT * CHANNELS + channels  # where row `first` would lie in the state
    for start in range(first, last, ROW_TILE):
        inside = (start + offsets < last) & (channels < CHANNELS)
        sums = tl.zeros([ROW_TILE, CHANNEL_TILE], tl.float32)
        for tap in range(KEPT + 1):
            rows = start + offsets + tap - KEPT
            sums += tl.load(weights + tap * WIDTH + columns, channels < CHANNELS, 0) * _inputs(
                x + columns,
                pool,
                pages,
                rows,
                first,
                index,
                inside,
                position,
                WIDTH,
                CHANNELS,
                BLOCK,
                PAGE_FLOATS,
            )
        tl.store(
            out + (start + offsets).to(tl.int64) * WIDTH + columns, sums * tl.sigmoid(sums), inside
        )
    is_kept = (offsets < KEPT) & (channels < CHANNELS)
    for write in range(source + 1, end):
        rows = tl.load(states + 2 * write) - KEPT + offsets
        kept = _inputs(
            x + columns,
            pool,
            pages,
            rows,
            first,
            index,
            is_kept,
            position,
            WIDTH,
            CHANNELS,
            BLOCK,
            PAGE_FLOATS,
        )
        tl.debug_barrier()  # The last write may be to the state that other threads still read.
        target = tables + tl.load(states + 2 * write + 1) + first_page
        at = index + (offsets - KEPT) * CHANNELS
        tl.store(_state_at(pool, target, at, is_kept, BLOCK, PAGE_FLOATS), kept, is_kept)


@triton.jit
def _unit_vector(at, inside):
    x = tl.load(at, inside, 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def delta_rule(
    qkv,
    gates,
    rates,
    out,
    pool,
    positions,
    tables,
    states,
    state_starts,
    counts,
    first_page,
    KV_HEADS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
):
    """Keeps some columns of a head's matrix in registers, and takes in the tokens one by one.

    KEY_HEADS and VALUE_HEADS are one KV head's. Grid: sequences, value heads, tiles of columns.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(counts + 2):
        return
    HEADS: tl.constexpr = KV_HEADS * VALUE_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    BLOCK: tl.constexpr = KV_HEADS * HEAD_FLOATS
    kv_head, in_share = head // VALUE_HEADS, head % VALUE_HEADS
    dims, columns = tl.arange(0, DIM_TILE), tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    inside = is_dim[:, None] & is_column[None, :]
    index = (in_share * KEY_DIM + dims) * VALUE_DIM  # of each row, which lies within one page
    pool += kv_head * HEAD_FLOATS
    source, end = tl.load(state_starts + sequence), tl.load(state_starts + sequence + 1)
    pages = tables + tl.load(states + 2 * source + 1) + first_page
    position = tl.load(positions + tl.load(states + 2 * source))
    at = _state_at(pool, pages, index, is_dim, BLOCK, PAGE_FLOATS)
    state = tl.where(position > 0, tl.load(at[:, None] + columns[None, :], inside, 0), 0)
    rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    query_dims = in_share // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
    value_dims = 2 * KEY_HEADS * KEY_DIM + in_share * VALUE_DIM + columns
    for write in range(source + 1, end):
        for number in range(tl.load(states + 2 * write - 2), tl.load(states + 2 * write)):
            row = tl.cast(number, tl.int64)
            share = qkv + (row * KV_HEADS + kv_head) * CHANNELS
            query = _unit_vector(share + query_dims, is_dim) * KEY_DIM**-0.5
            key = _unit_vector(share + KEY_HEADS * KEY_DIM + query_dims, is_dim)
            value = tl.load(share + value_dims, is_column, 0).to(tl.float32)
            beta = tl.sigmoid(tl.load(gates + 2 * row * HEADS + head).to(tl.float32))
            step = tl.load(gates + (2 * row + 1) * HEADS + head).to(tl.float32) + bias
            state *= tl.exp(rate * (tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))))
            state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
            read = tl.sum(query[:, None] * state, 0)
            tl.store(out + (row * HEADS + head) * VALUE_DIM + columns, read, is_column)
        target = tables + tl.load(states + 2 * write + 1) + first_page
        to = _state_at(pool, target, index, is_dim, BLOCK, PAGE_FLOATS)
        tl.store(to[:, None] + columns[None, :], state, inside)
