"""Triton kernels that work a row at a time. Values are cast up on load, and computed in float32."""

import triton
import triton.language as tl

from engine.kernels.cuda.triton.codes import encode, scale_for


@triton.jit
def embed(tokens, sampled, table, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Token -1 - n stands for the nth token that the previous step sampled. Grid: rows."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    token = tl.load(sampled - 1 - token, token < 0, token).to(tl.int64)
    values = tl.load(table + token * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def rms_norm(x, scale, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr):
    """Normalises and scales, and adds to `out` or overwrites it. Grid: rows."""
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    scales = tl.load(scale + columns, inside, 0)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * inverse * scales
    if ADD:
        values += tl.load(out + at, inside, 0)
    tl.store(out + at, values, inside)


@triton.jit
def norm_heads(
    qkv,
    scales,
    eps,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """RMSNorm of each head, in place. Grid: rows, heads."""
    d = tl.arange(0, BLOCK)
    inside, column = d < HEAD_DIM, tl.program_id(1) * HEAD_DIM + d
    head = qkv + tl.program_id(0).to(tl.int64) * WIDTH + FIRST + column
    values = tl.load(head, inside, 0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) / HEAD_DIM + eps)
    tl.store(head, values * inverse * tl.load(scales + column, inside, 0), inside)


@triton.jit
def act_and_mul(
    gate_up,
    out,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """An `Activation`, whose LIMIT may be None. Grid: rows, blocks of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
    tl.store(out + row * WIDTH + columns, gate * opening * (up + SHIFT), inside)


@triton.jit
def _rotate_in_place(heads, mask, cos, sin, HALF: tl.constexpr):
    first = tl.load(heads, mask, 0).to(tl.float32)
    second = tl.load(heads + HALF, mask, 0).to(tl.float32)
    tl.debug_barrier()  # A small tile is loaded by several warps, and all must see the old values.
    tl.store(heads, first * cos - second * sin, mask)
    tl.store(heads + HALF, second * cos + first * sin, mask)


@triton.jit
def partial_rope(
    x,
    rotary,
    positions,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Rotates the first 2 * HALF items of each head, in place. Grid: rows, heads."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, cos_sin = d < HALF, rotary + tl.load(positions + row) * (2 * HALF) + d
    cos, sin = tl.load(cos_sin, inside, 0), tl.load(cos_sin + HALF, inside, 0)
    _rotate_in_place(x + row * WIDTH + tl.program_id(1) * HEAD_DIM + d, inside, cos, sin, HALF)


@triton.jit
def _write_codes(codes, scale, low, high, mask, HIGH_OFFSET: tl.constexpr):
    """Rounds the two halves of a key or a value to 8 bits, and stores them and their scale."""
    CODE_TYPE: tl.constexpr = codes.dtype.element_ty
    low, high = low.to(tl.float32), high.to(tl.float32)
    rounded = scale_for(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), CODE_TYPE).to(tl.bfloat16)
    tl.store(scale, rounded)
    tl.store(codes, encode(low, rounded.to(tl.float32), CODE_TYPE), mask)
    tl.store(codes + HIGH_OFFSET, encode(high, rounded.to(tl.float32), CODE_TYPE), mask)


@triton.jit
def rope_and_write_kv(
    qkv,
    storage,
    scales,
    rotary,
    positions,
    slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROPE: tl.constexpr,
    WRITE_KV: tl.constexpr,
):
    """RoPE in place, the write to one layer of the KV cache, or both. Grid: rows, KV heads.

    With both, the rotated keys go only to the cache. A row whose slot is negative is padding, and
    writes no KV. An 8-bit cache comes as two views of the same bytes: `storage` and `scales`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    SLOT: tl.constexpr = HEAD_DIM if scales is None else HEAD_DIM + 2  # a key's items in `storage`
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d, member = tl.arange(0, DIM_TILE // 2)[None, :], tl.arange(0, GROUP_TILE)[:, None]
    inside = d < HALF
    if ROPE:
        cos_sin = rotary + tl.load(positions + row) * HEAD_DIM + d
        cos, sin = tl.load(cos_sin, inside, 0), tl.load(cos_sin + HALF, inside, 0)
    slot = tl.load(slots + row).to(tl.int64)
    qkv += row * (HEADS + 2 * KV_HEADS) * HEAD_DIM + d

    if ROPE:
        queries = qkv + (kv_head * GROUP + member) * HEAD_DIM
        _rotate_in_place(queries, inside & (member < GROUP), cos, sin, HALF)

    if not WRITE_KV:
        _rotate_in_place(qkv + (HEADS + kv_head) * HEAD_DIM, inside, cos, sin, HALF)
    elif slot >= 0:
        key = qkv + (HEADS + kv_head) * HEAD_DIM
        value = qkv + (HEADS + KV_HEADS + kv_head) * HEAD_DIM
        head = slot // BLOCK_SIZE * KV_HEADS + kv_head
        block = storage + head * (2 * BLOCK_SIZE * SLOT)
        keys = block + d * BLOCK_SIZE + slot % BLOCK_SIZE
        values = block + (BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM + d
        low = tl.load(key, inside, 0).to(tl.float32)
        high = tl.load(key + HALF, inside, 0).to(tl.float32)
        if scales is None:
            tl.store(keys, low * cos - high * sin if ROPE else low, inside)
            tl.store(keys + HALF * BLOCK_SIZE, high * cos + low * sin if ROPE else high, inside)
            tl.store(values, tl.load(value, inside, 0), inside)
            tl.store(values + HALF, tl.load(value + HALF, inside, 0), inside)
        else:
            if ROPE:  # Rounds to the model's type first, as RoPE on its own does.
                rotated = (low * cos - high * sin).to(qkv.dtype.element_ty)
                low, high = rotated, (high * cos + low * sin).to(qkv.dtype.element_ty)
            scale = scales + head * (BLOCK_SIZE * SLOT) + BLOCK_SIZE * HALF + slot % BLOCK_SIZE
            _write_codes(keys, scale, low, high, inside, HIGH_OFFSET=HALF * BLOCK_SIZE)
            low, high = tl.load(value, inside, 0), tl.load(value + HALF, inside, 0)
            values += 2 * BLOCK_SIZE  # past the keys' scales
            _write_codes(values, scale + BLOCK_SIZE * SLOT // 2, low, high, inside, HALF)


@triton.jit
def gate(
    x,
    gates,
    out,
    X_WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
):
    """A row has WIDTH gates, or one for all its columns. Grid: rows, blocks of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * X_WIDTH + FIRST + columns, inside, 0).to(tl.float32)
    opening = tl.load(gates + row * GATES + columns * (GATES > 1), inside, 0).to(tl.float32)
    if SILU:
        values *= opening
    tl.store(out + row * WIDTH + columns, values * tl.sigmoid(opening), inside)
