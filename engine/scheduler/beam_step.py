"""One step of a beam search. Whoever holds the finished answers decides when the search is over."""

from collections.abc import Iterable

from engine.messages import Pick
from engine.plan import Draw


def propose(draw: Draw, total: float) -> list[Pick]:
    """What one beam, with this log probability, could become."""
    sampling = draw.sampling
    last = draw.position + 1 >= sampling.max_tokens
    return [
        Pick(draw.choice, token, total + logprob, last or token in sampling.stop_token_ids, scores)
        for token, logprob, scores in draw.candidates
    ]


def select(proposals: Iterable[Pick], width: int) -> list[Pick]:
    """The best `width` that go on, and those that end among the best `width` of all. Best first."""
    ranked = sorted(proposals, key=lambda pick: (-pick.total, pick.parent, pick.token_id))
    going_on = sum(not pick.ends for pick in ranked[:width])
    return ranked[:width] + [pick for pick in ranked[width:] if not pick.ends][: width - going_on]
