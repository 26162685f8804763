"""Picks tokens. A token depends only on its logits, the seed, the choice and its position."""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.plan import Draw

GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32, and means the same
FLAT_ABOVE = 1e30  # and likewise a higher one
FIRST_CANDIDATES = 128


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    tokens = _likeliest(logits)
    rows = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW]
    if rows:
        chosen = _draw(logits[rows], [draws[row] for row in rows])
        for row, token in zip(rows, chosen, strict=True):
            tokens[row] = token
    return tokens


def uniform(draw: Draw) -> float:
    """A number in [0, 1) from a hash, so that any server can go on from any position."""
    counter = struct.pack("<qII", draw.sampling.seed, draw.choice, draw.position)
    return (int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()) >> 11) / 2**53


def _likeliest(logits: Tensor) -> list[int]:
    # On a CPU, numpy's argmax is vectorised and torch's is not.
    best = logits.numpy().argmax(-1) if logits.is_cpu else logits.argmax(-1)
    tokens: list[int] = best.tolist()
    return tokens


def _draw(logits: Tensor, draws: list[Draw]) -> list[int]:
    temperatures = _column([min(draw.sampling.temperature, FLAT_ABOVE) for draw in draws], logits)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperatures).softmax(-1)
    vocabulary = logits.shape[1]
    rows = [
        row
        for row, draw in enumerate(draws)
        if draw.sampling.top_p < 1 or 0 < draw.sampling.top_k < vocabulary
    ]
    if rows:
        # Ranked by logit, not weight: a huge temperature makes all weights equal.
        floors = torch.full_like(temperatures, -torch.inf)
        floors[rows] = _lowest_kept(logits[rows], weights[rows], [draws[row] for row in rows])
        weights.masked_fill_(logits < floors, 0)
    totals = weights.cumsum(-1, dtype=torch.float64)
    targets = _column([uniform(draw) for draw in draws], totals) * totals[:, -1:]
    chosen = torch.searchsorted(totals, targets, right=True).clamp_(max=vocabulary - 1)
    tokens: list[int] = chosen.flatten().tolist()
    return tokens


def _lowest_kept(logits: Tensor, weights: Tensor, draws: list[Draw]) -> Tensor:
    """Each row's lowest logit that survives top-k and then top-p. Ties with it survive too.

    Only the likeliest tokens are sorted, and more are taken while a row's top-p is not reached.
    """
    vocabulary = logits.shape[1]
    limits = [min(draw.sampling.top_k or vocabulary, vocabulary) for draw in draws]
    candidates = max([FIRST_CANDIDATES, *(limit for limit in limits if limit < vocabulary)])
    last = torch.tensor(limits, device=logits.device).unsqueeze(1) - 1
    while True:
        candidates = min(candidates, vocabulary)
        top, ids = logits.topk(candidates)
        mass = weights.gather(1, ids).cumsum(-1, dtype=torch.float64)
        kept_mass = mass.gather(1, last.clamp(max=candidates - 1)).where(last < vocabulary - 1, 1)
        wanted = _column([draw.sampling.top_p for draw in draws], mass) * kept_mass
        ranks = torch.minimum(torch.searchsorted(mass, wanted), last)
        if int(ranks.max()) < candidates:
            return top.gather(1, ranks)
        candidates *= 16


def _column(values: list[float], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device).unsqueeze(1)
