"""Triton kernels that route each row to its experts, and add up their outputs."""

import triton
import triton.language as tl


@triton.jit
def _in_top_groups(ranks, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr):
    """Whether each expert's group, of SIZE, is among the TOP by the sum of its best two."""
    sums = tl.full(ranks.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(experts // SIZE == group, ranks, -float("inf"))
        best, at = tl.max(own, 0, return_indices=True)
        second = tl.max(tl.where(experts == at, -float("inf"), own))
        sums = tl.where(experts // SIZE == group, best + second, sums)
    for _ in range(TOP):
        sums = tl.where(experts // SIZE == tl.argmax(sums, 0) // SIZE, -float("inf"), sums)
    return sums == -float("inf")


@triton.jit
def route(
    logits,
    bias,
    weights,
    chosen,
    factor,
    first,
    EXPERTS: tl.constexpr,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TOP_TILE: tl.constexpr,
):
    """As `RouterSpec` says. `chosen` counts from `first`, or is -1 if not HELD. Grid: rows."""
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERT_TILE)
    inside, places = experts < EXPERTS, tl.arange(0, TOP_TILE)
    scores = tl.load(logits + row * EXPERTS + experts, inside, -float("inf")).to(tl.float32)
    if bias is None:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
        ranks = tl.where(inside, scores, -float("inf"))
    else:
        scores = tl.sigmoid(scores)
        ranks = scores + tl.load(bias + experts, inside, -float("inf"))
    if TOP_GROUPS < GROUPS:
        is_kept = _in_top_groups(ranks, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
        ranks = tl.where(is_kept, ranks, -float("inf"))
    top_scores, top = tl.zeros([TOP_TILE], tl.float32), tl.zeros([TOP_TILE], tl.int32)
    for place in range(TOP_K):
        best = tl.argmax(ranks, 0)
        top = tl.where(places == place, best - first, top)
        score = tl.sum(tl.where(experts == best, scores, 0))
        top_scores = tl.where(places == place, score, top_scores)
        ranks = tl.where(experts == best, -float("inf"), ranks)
    if NORMALIZED:
        top_scores /= tl.sum(top_scores) + 1e-20
    at = row * TOP_K + places
    tl.store(weights + at, top_scores * factor, places < TOP_K)
    tl.store(chosen + at, tl.where((top >= 0) & (top < HELD), top, -1), places < TOP_K)


@triton.jit
def combine(
    total, outputs, weights, chosen, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds a row's weighted outputs, but for another rank's experts. Grid: rows, column blocks."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.load(total + row * WIDTH + columns, inside, 0)
    for place in tl.static_range(TOP_K):
        at = row * TOP_K + place
        if tl.load(chosen + at) >= 0:
            output = tl.load(outputs + at * WIDTH + columns, inside, 0)
            sums += tl.load(weights + at) * output.to(tl.float32)
    tl.store(total + row * WIDTH + columns, sums, inside)
