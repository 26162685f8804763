"""Picks the token that the target model will most likely sample, given a draft model's logits."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.plan import SampleRequest
from engine.sampling.adjustments import adjust_logits
from engine.sampling.penalties import Penalties
from engine.sampling.reference import uniform
from engine.sampling.table import ParamsTable
from engine.speculation.proposer import Guess

CANDIDATES = 64
CDF_ERROR = 0.1  # the typical distance between the two models' CDFs at a token

Floats = NDArray[np.float64]


def guess_tokens(
    logits: Tensor, requests: list[SampleRequest], *, vocab_size: int, penalties: Penalties
) -> list[Guess]:
    """`vocab_size` is the target's, whose vocabulary may be padded differently."""
    if padding := vocab_size - logits.shape[1]:
        logits = functional.pad(logits, (0, padding), value=-math.inf).contiguous()
    adjust_logits(logits, ParamsTable(requests), penalties=penalties, processors=None)
    top, ids = logits.nan_to_num(0.0).topk(min(CANDIDATES, vocab_size))
    rows = zip(top.cpu().double().numpy(), ids.tolist(), requests, strict=True)
    return [_guess(*row) for row in rows]


def _guess(logits: Floats, tokens: Sequence[int], request: SampleRequest) -> Guess:
    sampling = request.sampling
    if not (temperature := sampling.safe_temperature):
        return Guess(tokens[0], confidence=1 / np.exp(logits - logits[0]).sum())
    weights = np.exp((logits[: sampling.top_k or None] - logits[0]) / temperature)
    totals = weights.cumsum()
    kept = 1 + int(totals.searchsorted(sampling.top_p * totals[-1]))
    by_id = np.argsort(tokens[: min(kept, len(weights))])
    chances = _chances(weights[by_id], uniform(request))
    return Guess(tokens[by_id[chances.argmax()]], confidence=float(chances.max()))


def _chances(weights: Floats, number: float) -> Floats:
    """The target takes the token at which its own CDF passes the same random `number`.

    That CDF lies only near this one, so a wide token beside `number` is a better guess than a
    narrow token under it.
    """
    edges = np.concatenate([[0], weights.cumsum() / weights.sum()])
    below = 1 / (1 + np.exp((number - edges) / CDF_ERROR))
    chances: Floats = np.diff(below) / (below[-1] - below[0])
    return chances
