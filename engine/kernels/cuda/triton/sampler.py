"""engine/sampling/reference.py as one Triton kernel, which neither sorts nor waits for the host.

A token's weight is its unnormalised probability. Top-k and top-p each find a floor, the lowest
logit that they keep, by bisection.
"""

import triton
import triton.language as tl


@triton.jit
def _load(logits, start, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    token = start + tl.arange(0, TILE)
    return tl.load(logits + token, token < VOCABULARY, float("-inf"))


@triton.jit
def _weights(x, floor, peak, scale):
    return tl.where(x >= floor, tl.exp2((x - peak) * scale), 0.0)


@triton.jit
def _survey(logits, floor, peak, scale, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The weight of the logits from `floor` up, the lowest of them, and the highest of the rest."""
    mass = tl.zeros([TILE], tl.float32)
    above, below = mass + float("inf"), mass + float("-inf")
    for start in range(0, VOCABULARY, TILE):
        x = _load(logits, start, VOCABULARY, TILE)
        mass += _weights(x, floor, peak, scale)
        above = tl.where((x >= floor) & (x < above), x, above)
        below = tl.where((x < floor) & (x > below), x, below)
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _raise_floor(logits, floor, peak, scale, wanted, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The highest floor that keeps the `wanted` weight. Both bounds of the bisection snap to actual
    logits, so the search ends as soon as no logit lies between them."""
    ceiling = peak
    while floor < ceiling:
        middle = 0.5 * floor + 0.5 * ceiling
        middle = tl.where(middle > floor, middle, ceiling)
        mass, above, below = _survey(logits, middle, peak, scale, VOCABULARY, TILE)
        floor = tl.where(mass >= wanted, above, floor)
        ceiling = tl.where(mass >= wanted, ceiling, below)
    return floor


@triton.jit
def _token_at(logits, floor, peak, scale, target, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Inverse CDF: the last kept token with at most `target` of weight before it."""
    found, before_found, before = 0, 0.0, 0.0
    for start in range(0, VOCABULARY, TILE):
        mass = tl.sum(_weights(_load(logits, start, VOCABULARY, TILE), floor, peak, scale))
        reached = (mass > 0) & (before <= target)
        found = tl.where(reached, start, found)
        before_found = tl.where(reached, before, before_found)
        before += mass
    weights = _weights(_load(logits, found, VOCABULARY, TILE), floor, peak, scale)
    passed = (weights > 0) & (tl.cumsum(weights) - weights <= target - before_found)
    return found + tl.max(tl.where(passed, tl.arange(0, TILE), 0))


@triton.jit
def sample(logits, settings, out, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """A row of `settings` is temperature (0 is greedy), top-k, top-p and a uniform random number.

    Grid: rows.
    """
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * VOCABULARY, settings + 4 * row
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    best, starts = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCABULARY, TILE):
        x = _load(logits, start, VOCABULARY, TILE)
        starts = tl.where(x > best, start, starts)
        best = tl.where(x > best, x, best)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, starts + tl.arange(0, TILE), VOCABULARY - 1))
    if temperature > 0:
        scale = 1.4426950409 / temperature
        total, floor, _ = _survey(logits, -3e38, peak, scale, VOCABULARY, TILE)
        if (top_k > 0) & (top_k < VOCABULARY):  # At a scale of 0 every token weighs 1.
            floor = _raise_floor(logits, floor, peak, 0.0, top_k, VOCABULARY, TILE)
            total, _, _ = _survey(logits, floor, peak, scale, VOCABULARY, TILE)
        if top_p < 1:
            floor = _raise_floor(logits, floor, peak, scale, top_p * total, VOCABULARY, TILE)
            total, _, _ = _survey(logits, floor, peak, scale, VOCABULARY, TILE)
        target = tl.load(settings + 3) * total
        token = _token_at(logits, floor, peak, scale, target, VOCABULARY, TILE)
    tl.store(out + row, token)
