"""Triton kernels for a latent KV cache (MLA).

All heads share a token's one key: its rotary part, then its latent. The latent is also the value.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.triton.attention import load_three, store_split


@triton.jit
def write_latent(
    keys, storage, slots, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM_TILE: tl.constexpr
):
    """A row whose slot is negative is padding. Grid: rows."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_TILE)
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        at = (slot // BLOCK_SIZE * HEAD_DIM + d) * BLOCK_SIZE + slot % BLOCK_SIZE
        tl.store(storage + at, tl.load(keys + row * HEAD_DIM + d, d < HEAD_DIM), d < HEAD_DIM)


@triton.jit
def latent_attention(
    queries,
    storage,
    out,
    partial_outputs,
    partial_lse,
    positions,
    pieces,
    row_sequences,
    table_starts,
    tables,
    tiles,
    counts,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """A program takes QUERY_TILE heads of one row.

    Without `tiles` the rows are the decoding sequences', and their keys are split as in
    `decode_attention`. Otherwise each tile is one row of a prompt.
    """
    ROPE: tl.constexpr = HEAD_DIM - LATENT
    HEAD_TILES: tl.constexpr = (HEADS + QUERY_TILE - 1) // QUERY_TILE
    piece = tl.program_id(0) // HEAD_TILES
    if piece >= tl.load(counts + (0 if tiles is None else 1)):
        return
    if tiles is None:
        row, split, splits = load_three(pieces, piece)
        sequence = tl.load(row_sequences + row)
    else:
        sequence, row = tl.load(tiles + 2 * piece), tl.load(tiles + 2 * piece + 1)
        split, splits = 0, 1
    table, length = tables + tl.load(table_starts + sequence), tl.load(positions + row) + 1
    span = tl.cdiv(length, splits * KEY_TILE) * KEY_TILE
    first, end = split * span, tl.minimum(length, (split + 1) * span)

    head = tl.program_id(0) % HEAD_TILES * QUERY_TILE + tl.arange(0, QUERY_TILE)
    heads, used = row.to(tl.int64) * HEADS + head, head < HEADS
    r, d = tl.arange(0, ROPE_TILE), tl.arange(0, LATENT_TILE)
    queries += heads[:, None] * HEAD_DIM
    rotary = tl.load(queries + r[None, :], used[:, None] & (r < ROPE)[None, :], 0).to(DOT_TYPE)
    absorbed = tl.load(queries + ROPE + d[None, :], used[:, None] & (d < LATENT)[None, :], 0)
    absorbed = absorbed.to(DOT_TYPE)

    outputs = tl.zeros([QUERY_TILE, LATENT_TILE], tl.float32)
    peaks, totals = tl.full([QUERY_TILE], -1e30, tl.float32), tl.zeros([QUERY_TILE], tl.float32)
    for masked in tl.static_range(2):  # Only the last tile needs a mask, which narrows its loads.
        stop = end if masked else tl.maximum(first, end // KEY_TILE * KEY_TILE)
        for start in range(first, stop, KEY_TILE):
            key = tl.multiple_of(start, KEY_TILE) + tl.arange(0, KEY_TILE)
            seen = key < end if masked else tl.full([KEY_TILE], 1, tl.int1)
            block = tl.load(table + key // BLOCK_SIZE, seen, 0).to(tl.int64)
            at = storage + (block * (HEAD_DIM * BLOCK_SIZE) + key % BLOCK_SIZE)[None, :]
            keys = tl.load(at + r[:, None] * BLOCK_SIZE, seen[None, :] & (r < ROPE)[:, None], 0)
            scores = tl.dot(rotary, keys.to(DOT_TYPE), input_precision="ieee")
            mask = seen[None, :] & (d < LATENT)[:, None]
            latents = tl.load(at + (ROPE + d[:, None]) * BLOCK_SIZE, mask, 0).to(DOT_TYPE)
            scores = tl.dot(absorbed, latents, scores, input_precision="ieee")
            scores = tl.where(seen[None, :], scores * SCALE, float("-inf"))
            new_peaks = tl.maximum(peaks, tl.max(scores, 1))
            rescale, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
            outputs *= rescale[:, None]
            outputs = tl.dot(
                weights.to(DOT_TYPE), tl.trans(latents), outputs, input_precision="ieee"
            )
            peaks, totals = new_peaks, totals * rescale + tl.sum(weights, 1)
        first = stop
    store_split(
        out,
        partial_outputs,
        partial_lse,
        outputs,
        peaks,
        totals,
        heads=heads,
        partials=piece * HEADS + head,
        used=used,
        splits=splits,
        HEAD_DIM=LATENT,
    )
