"""From logits to tokens and scores, for the steps that need more than the sampler."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from engine.messages import Pooled, Scored
from engine.plan import Draw, Read, Sampled
from engine.sampling.params import Scores, Scoring
from engine.sampling.penalties import shape
from kvrelay.logits import LogitsProcessor

Sample = Callable[[Tensor, Sequence[Draw]], Sampled]


class Distribution:
    """The model's own log probabilities for some rows, which no shaping touches."""

    def __init__(self, logits: Tensor, scorings: Sequence[Scoring]) -> None:
        # Unlike logsumexp, this sums a row in one order whatever the batch and the thread count.
        self.logprobs = logits.log_softmax(-1)
        self._scorings = scorings
        self._logits = [
            row.cpu().numpy().astype("<f4").tobytes() if scoring.logits else b""
            for row, scoring in zip(logits, scorings, strict=True)
        ]

    def scores(self, picks: Sequence[tuple[int, int]]) -> list[Scores]:
        """For each pair of a row and its token."""
        rows, tokens = [row for row, _ in picks], [token for _, token in picks]
        logprobs, alternatives = self.logprobs[rows, tokens].tolist(), self._alternatives()
        return [
            Scores(token, logprob, *alternatives[row], self._logits[row])
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True)
        ]

    def _alternatives(self) -> list[tuple[list[tuple[int, float]], list[tuple[int, float]]]]:
        # Each count has a call of its own, or the order of ties would depend on the batch.
        tops: dict[int, list[tuple[int, float]]] = {}
        for count in {scoring.top for scoring in self._scorings if scoring.top}:
            rows = [row for row, scoring in enumerate(self._scorings) if scoring.top == count]
            tops |= zip(rows, _top(_rows(self.logprobs, rows), count), strict=True)
        return [(tops.get(row, []), self._named(row)) for row in range(len(self._scorings))]

    def _named(self, row: int) -> list[tuple[int, float]]:
        ids = list(self._scorings[row].token_ids)
        return list(zip(ids, self.logprobs[row, ids].tolist(), strict=True)) if ids else []


def read(wanted: Read, rows: Tensor) -> None:
    """`rows` are logits if they are to be scored, and otherwise states."""
    if wanted.scoring:
        distribution = Distribution(rows, [wanted.scoring] * len(rows))
        wanted.result = Scored(distribution.scores(list(enumerate(wanted.next_tokens))))
    else:
        wanted.result = Pooled(rows.sum(0, dtype=torch.float64).cpu().numpy(), len(rows))


def pick(
    logits: Tensor, draws: list[Draw], sample: Sample, processors: Mapping[str, LogitsProcessor]
) -> list[int]:
    """Fills in each draw's findings, and returns its token. `logits` are changed."""
    rows = [n for n, draw in enumerate(draws) if draw.sampling.scoring or draw.sampling.beam_width]
    scored = [draws[row] for row in rows]
    own = Distribution(_rows(logits, rows), [draw.sampling.scoring or Scoring() for draw in scored])
    for place, row in enumerate(rows):
        if draws[row].sampling.beam_width:  # Penalties act on a beam's log probabilities.
            logits[row] = own.logprobs[place]
    shape(logits, draws, processors)
    sampled = sample(logits, draws)
    tokens = sampled() if callable(sampled) else sampled
    options = [
        _candidates(logits[row], draws[row])
        if draws[row].sampling.beam_width
        else [(tokens[row], 0.0)]
        for row in rows
    ]
    scores = iter(own.scores([(n, token) for n, some in enumerate(options) for token, _ in some]))
    for draw, some in zip(scored, options, strict=True):
        if draw.sampling.beam_width:
            found = zip(some, scores, strict=False)
            draw.candidates = [
                (*it, score if draw.sampling.scoring else None) for it, score in found
            ]
        else:
            draw.scores = next(scores)
    return tokens


def _candidates(logprobs: Tensor, draw: Draw) -> list[tuple[int, float]]:
    """Its likeliest `beam_width` tokens, and enough more that as many are no stop tokens."""
    width, stops = draw.sampling.beam_width, draw.sampling.stop_token_ids
    ranked = [it for it in _top(logprobs[None], width + len(stops))[0] if math.isfinite(it[1])]
    wanted = sum(token in stops for token, _ in ranked[:width])
    return ranked[:width] + [it for it in ranked[width:] if it[0] not in stops][:wanted]


def _top(values: Tensor, count: int) -> list[list[tuple[int, float]]]:
    top, ids = values.topk(min(count, values.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), top.tolist(), strict=True)]


def _rows(matrix: Tensor, rows: list[int]) -> Tensor:
    return matrix if len(rows) == len(matrix) else matrix[rows]
