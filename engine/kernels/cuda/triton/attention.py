"""Triton paged attention. The query heads that share a KV head are rows of one tile, so each key
and value is read once for all of them.

An 8-bit cache comes as two views of the same bytes: `storage` for codes, and `scales`. Codes enter
the matmuls as they are, and a token's scales multiply its score and its softmax weight.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.triton.codes import decode

# Keeps a softmax weight times a value's scale clear of float16's subnormals. It cannot overflow,
# because a scale is at most 1/127 of a value.
WEIGHT_GAIN = tl.constexpr(64.0)
LOG2_E = tl.constexpr(1.4426950409)  # A kernel's SCALE includes it.


@triton.jit
def _attend_keys(
    queries,
    positions,
    storage,
    scales,
    table,
    first,
    shared_end,
    end,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Online softmax over keys `first` to `end`, in base 2. The cache starts at one KV head.

    Every query sees all keys before `shared_end`, so without a window those tiles need no mask.
    Returns the unnormalised outputs, and each query's peak score and total weight.
    """
    SLOT: tl.constexpr = HEAD_DIM if scales is None else HEAD_DIM + 2  # a key's items in `storage`
    RUN: tl.constexpr = min(KEY_TILE, BLOCK_SIZE & -BLOCK_SIZE)  # keys that always lie together
    d = tl.arange(0, queries.shape[1])
    in_head = d < HEAD_DIM
    outputs = tl.zeros(queries.shape, tl.float32)
    peaks = tl.full([queries.shape[0]], -1e30, tl.float32)
    totals = tl.zeros([queries.shape[0]], tl.float32)
    for masked in tl.static_range(1 if shared_end is None or WINDOW > 0 else 0, 2):
        stop = end if masked else shared_end // KEY_TILE * KEY_TILE
        for start in range(first, stop, KEY_TILE):
            key = tl.multiple_of(start, KEY_TILE) + tl.arange(0, KEY_TILE)
            held, used = tl.full([KEY_TILE], 1, tl.int1), tl.full([KEY_TILE], 1, tl.int1)
            if masked:
                # Keys are masked by whole blocks, which keeps their loads wide. The last block's
                # unused slots may hold NaN: their scores are replaced, and their values not loaded.
                held, used = key // BLOCK_SIZE * BLOCK_SIZE < end, key < end
            block = tl.load(table + key // BLOCK_SIZE, held, 0).to(tl.int64)
            base = block * (KV_HEADS * 2 * BLOCK_SIZE * SLOT)
            at = (base + key % BLOCK_SIZE)[None, :] + d[:, None] * BLOCK_SIZE
            if scales is not None:  # Without these hints, Triton cannot pipeline byte loads.
                at = tl.max_contiguous(tl.multiple_of(at, [1, RUN]), [1, RUN])
            keys = tl.load(storage + at, held[None, :] & in_head[:, None], 0.0)
            scores = tl.dot(queries, decode(keys, queries.dtype), input_precision="ieee")
            if scales is not None:
                key_scales = scales + block * (KV_HEADS * BLOCK_SIZE * SLOT) + key % BLOCK_SIZE
                key_scales += BLOCK_SIZE * HEAD_DIM // 2
                scores *= tl.load(key_scales, held, 0).to(tl.float32)[None, :]
            if masked:
                seen = (key[None, :] <= positions[:, None]) & used[None, :]
                if WINDOW > 0:
                    seen &= key[None, :] > positions[:, None] - WINDOW
                scores = tl.where(seen, scores, float("-inf"))
            new_peaks = tl.maximum(peaks, tl.max(scores, 1) * SCALE)
            rescale = tl.exp2(peaks - new_peaks)
            weights = tl.exp2(scores * SCALE - new_peaks[:, None])
            at = (base + (BLOCK_SIZE + key % BLOCK_SIZE) * HEAD_DIM)[:, None] + d[None, :]
            scaled = weights
            if scales is not None:
                at += 2 * BLOCK_SIZE  # past the keys' scales
                value_scales = tl.load(key_scales + BLOCK_SIZE * SLOT // 2, held, 0).to(tl.float32)
                scaled *= tl.where(used, value_scales * WEIGHT_GAIN, 0)[None, :]
            values = tl.load(storage + at, used[:, None] & in_head[None, :], 0.0)
            values = decode(values, queries.dtype)
            outputs *= rescale[:, None]
            outputs = tl.dot(scaled.to(queries.dtype), values, outputs, input_precision="ieee")
            peaks, totals = new_peaks, totals * rescale + tl.sum(weights, 1)
        first = stop
    if scales is not None:
        outputs *= 1 / WEIGHT_GAIN
    return outputs, peaks, totals


@triton.jit
def _add_sinks(outputs, peaks, totals, scores):
    """Takes one more key for each query into the softmax. Its value is 0."""
    new_peaks = tl.maximum(peaks, scores * LOG2_E)
    rescale = tl.exp2(peaks - new_peaks)
    totals = totals * rescale + tl.exp2(scores * LOG2_E - new_peaks)
    return outputs * rescale[:, None], new_peaks, totals


@triton.jit
def _first_key(position, KEY_TILE: tl.constexpr, WINDOW: tl.constexpr):
    """The start of the tile that holds the oldest key in a query's sliding window."""
    return tl.maximum(0, position + 1 - WINDOW) // KEY_TILE * KEY_TILE


@triton.jit
def prefill_attention(
    qkv,
    storage,
    scales,
    sinks,
    out,
    positions,
    row_starts,
    table_starts,
    tables,
    tiles,
    counts,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Attention for the sequences that have many rows. Grid: query tiles times KV heads.

    `tiles` holds each query tile's sequence and first row. The last tiles have the most keys, so
    they start first. `counts[1]` is the number of tiles; a padded grid has more programs.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLOT: tl.constexpr = HEAD_DIM if scales is None else HEAD_DIM + 2
    program = tl.load(counts + 1) * KV_HEADS - 1 - tl.program_id(0)
    if program < 0:
        return
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence, first_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    tokens = tl.minimum(QUERY_TILE // GROUP, tl.load(row_starts + sequence + 1) - first_row)
    position = tl.load(positions + first_row)
    query, d = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    row = (first_row + query // GROUP).to(tl.int64)[:, None]
    column = (kv_head * GROUP + query % GROUP)[:, None] * HEAD_DIM + d
    mask = (query // GROUP < tokens)[:, None] & (d < HEAD_DIM)
    queries = tl.load(qkv + row * ((HEADS + 2 * KV_HEADS) * HEAD_DIM) + column, mask, 0)
    outputs, peaks, totals = _attend_keys(
        queries.to(DOT_TYPE),
        positions=position + query // GROUP,
        storage=storage + kv_head * (2 * BLOCK_SIZE * SLOT),
        scales=None if scales is None else scales + kv_head * (BLOCK_SIZE * SLOT),
        table=tables + tl.load(table_starts + sequence),
        first=_first_key(position, KEY_TILE, WINDOW) if WINDOW > 0 else 0,
        shared_end=position + 1,
        end=position + tokens,
        KV_HEADS=KV_HEADS,
        HEAD_DIM=HEAD_DIM,
        BLOCK_SIZE=BLOCK_SIZE,
        KEY_TILE=KEY_TILE,
        WINDOW=WINDOW,
        SCALE=SCALE,
    )
    if sinks is not None:
        scores = tl.load(sinks + kv_head * GROUP + query % GROUP)
        outputs, peaks, totals = _add_sinks(outputs, peaks, totals, scores)
    tl.store(out + row * (HEADS * HEAD_DIM) + column, outputs / totals[:, None], mask)


@triton.jit
def load_three(table, index):
    """An item of `pieces` or of `merges`, which split_k.py describes."""
    return (
        tl.load(table + 3 * index),
        tl.load(table + 3 * index + 1),
        tl.load(table + 3 * index + 2),
    )


@triton.jit
def decode_attention(
    qkv,
    storage,
    scales,
    sinks,
    out,
    partial_outputs,
    partial_lse,
    positions,
    pieces,
    row_sequences,
    row_starts,
    table_starts,
    tables,
    counts,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Split-K attention for the sequences that have few rows, so that a few still fill the GPU.

    A program takes one split of a sequence's keys, and writes its partial output and log-sum-exp,
    or the final result if there is one split. Grid: at least pieces times KV heads.

    A decode's draft tokens fill the rest of its query tile, so they share its read of the keys.
    The program of a tile's first row takes the whole tile, and the others return.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLOT: tl.constexpr = HEAD_DIM if scales is None else HEAD_DIM + 2
    kv_head, piece = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    if piece >= tl.load(counts):
        return
    row, split, splits = load_three(pieces, piece)
    sequence = tl.load(row_sequences + row)
    if (row - tl.load(row_starts + sequence)) % (QUERY_TILE // GROUP) != 0:
        return
    tokens = tl.minimum(QUERY_TILE // GROUP, tl.load(row_starts + sequence + 1) - row)
    position = tl.load(positions + row)
    length = position + tokens
    first = _first_key(position, KEY_TILE, WINDOW) if WINDOW > 0 else 0
    span = tl.cdiv(length - first, splits * KEY_TILE) * KEY_TILE
    query, d = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    token, head = query // GROUP, kv_head * GROUP + query % GROUP
    used, table = token < tokens, tables + tl.load(table_starts + sequence)
    at = ((row + token) * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + d
    outputs, peaks, totals = _attend_keys(
        tl.load(qkv + at, used[:, None] & (d < HEAD_DIM), 0).to(DOT_TYPE),
        positions=position + token,
        storage=storage + kv_head * (2 * BLOCK_SIZE * SLOT),
        scales=None if scales is None else scales + kv_head * (BLOCK_SIZE * SLOT),
        table=table,
        first=first + split * span,
        shared_end=None,
        end=tl.minimum(length, first + (split + 1) * span),
        KV_HEADS=KV_HEADS,
        HEAD_DIM=HEAD_DIM,
        BLOCK_SIZE=BLOCK_SIZE,
        KEY_TILE=KEY_TILE,
        WINDOW=WINDOW,
        SCALE=SCALE,
    )
    if sinks is not None:
        scores = tl.where(split == 0, tl.load(sinks + head), -1e30)
        outputs, peaks, totals = _add_sinks(outputs, peaks, totals, scores)
    store_split(
        out,
        partial_outputs,
        partial_lse,
        outputs,
        peaks,
        totals,
        heads=(row + token) * HEADS + head,
        partials=(piece + token * splits) * HEADS + head,
        used=used,
        splits=splits,
        HEAD_DIM=HEAD_DIM,
    )


@triton.jit
def store_split(
    out,
    partial_outputs,
    partial_lse,
    outputs,
    peaks,
    totals,
    heads,
    partials,
    used,
    splits,
    HEAD_DIM: tl.constexpr,
):
    """`heads` are counted over all rows, and `partials` over all pieces."""
    d = tl.arange(0, outputs.shape[1])[None, :]
    mask = used[:, None] & (d < HEAD_DIM)
    totals = tl.maximum(totals, 1e-30)  # A split with no keys gets an output and a weight of 0.
    outputs /= totals[:, None]
    if splits == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + d, outputs, mask)
    elif partial_outputs is not None:
        tl.store(partial_outputs + partials[:, None] * HEAD_DIM + d, outputs, mask)
        tl.store(partial_lse + partials, peaks + tl.log2(totals), used)


@triton.jit
def merge_splits(
    partial_outputs,
    partial_lse,
    out,
    merges,
    counts,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Combines the partial outputs. Grid: at least the rows to merge times heads."""
    merge, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    split, d = tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_TILE)
    if merge < tl.load(counts + 3):
        row, first_piece, splits = load_three(merges, merge)
        at = (first_piece + split) * HEADS + head
        weights = tl.load(partial_lse + at, split < splits, float("-inf"))
        mask = (split < splits)[:, None] & (d < HEAD_DIM)[None, :]
        outputs = tl.load(partial_outputs + at[:, None] * HEAD_DIM + d[None, :], mask, 0)
        weights = tl.exp2(weights - tl.max(weights))
        merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * HEADS + head) * HEAD_DIM + d, merged, d < HEAD_DIM)
