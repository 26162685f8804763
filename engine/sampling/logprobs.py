"""From logits to tokens and scores, for the steps that need more than the sampler."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from engine.messages import PooledStates, PromptLogprobs
from engine.plan import ChunkReadout, SampledTokens, SampleRequest
from engine.sampling.params import Logprobs, LogprobsParams
from engine.sampling.penalties import adjust_logits
from kvrelay.logits import LogitsProcessor

Sample = Callable[[Tensor, Sequence[SampleRequest]], SampledTokens]


class Distribution:
    """The model's own log probabilities for some rows, which no shaping touches."""

    def __init__(self, logits: Tensor, params: Sequence[LogprobsParams]) -> None:
        # Unlike logsumexp, this sums a row in one order whatever the batch and the thread count.
        self.logprobs = logits.log_softmax(-1)
        self._params = params
        self._logits = [
            row.cpu().numpy().astype("<f4").tobytes() if logprobs_params.logits else b""
            for row, logprobs_params in zip(logits, params, strict=True)
        ]

    def scores(self, picks: Sequence[tuple[int, int]]) -> list[Logprobs]:
        """For each pair of a row and its token."""
        rows, tokens = [row for row, _ in picks], [token for _, token in picks]
        logprobs, alternatives = self.logprobs[rows, tokens].tolist(), self._alternatives()
        return [
            Logprobs(token, logprob, *alternatives[row], self._logits[row])
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True)
        ]

    def _alternatives(self) -> list[tuple[list[tuple[int, float]], list[tuple[int, float]]]]:
        # Each count has a call of its own, or the order of ties would depend on the batch.
        tops: dict[int, list[tuple[int, float]]] = {}
        for count in {
            logprobs_params.top for logprobs_params in self._params if logprobs_params.top
        }:
            rows = [
                row
                for row, logprobs_params in enumerate(self._params)
                if logprobs_params.top == count
            ]
            tops |= zip(rows, _top(_rows(self.logprobs, rows), count), strict=True)
        return [(tops.get(row, []), self._named(row)) for row in range(len(self._params))]

    def _named(self, row: int) -> list[tuple[int, float]]:
        ids = list(self._params[row].token_ids)
        return list(zip(ids, self.logprobs[row, ids].tolist(), strict=True)) if ids else []


def read(wanted: ChunkReadout, rows: Tensor) -> None:
    """`rows` are logits if they are to be scored, and otherwise states."""
    if wanted.logprobs_params:
        distribution = Distribution(rows, [wanted.logprobs_params] * len(rows))
        wanted.result = PromptLogprobs(distribution.scores(list(enumerate(wanted.next_tokens))))
    else:
        wanted.result = PooledStates(rows.sum(0, dtype=torch.float64).cpu().numpy(), len(rows))


def pick(
    logits: Tensor,
    requests: list[SampleRequest],
    sample: Sample,
    processors: Mapping[str, LogitsProcessor],
) -> list[int]:
    """Fills in each draw's findings, and returns its token. `logits` are changed."""
    rows = [
        n
        for n, request in enumerate(requests)
        if request.sampling.logprobs_params or request.sampling.beam_width
    ]
    scored = [requests[row] for row in rows]
    own = Distribution(
        _rows(logits, rows),
        [request.sampling.logprobs_params or LogprobsParams() for request in scored],
    )
    for place, row in enumerate(rows):
        if requests[row].sampling.beam_width:  # Penalties act on a beam's log probabilities.
            logits[row] = own.logprobs[place]
    adjust_logits(logits, requests, processors)
    sampled = sample(logits, requests)
    tokens = sampled() if callable(sampled) else sampled
    options = [
        _candidates(logits[row], requests[row])
        if requests[row].sampling.beam_width
        else [(tokens[row], 0.0)]
        for row in rows
    ]
    scores = iter(own.scores([(n, token) for n, some in enumerate(options) for token, _ in some]))
    for request, some in zip(scored, options, strict=True):
        if request.sampling.beam_width:
            found = zip(some, scores, strict=False)
            request.candidates = [
                (*it, score if request.sampling.logprobs_params else None) for it, score in found
            ]
        else:
            request.logprobs = next(scores)
    return tokens


def _candidates(logprobs: Tensor, request: SampleRequest) -> list[tuple[int, float]]:
    """Its likeliest `beam_width` tokens, and enough more that as many are no stop tokens."""
    width, stops = request.sampling.beam_width, request.sampling.stop_token_ids
    ranked = [it for it in _top(logprobs[None], width + len(stops))[0] if math.isfinite(it[1])]
    wanted = sum(token in stops for token, _ in ranked[:width])
    return ranked[:width] + [it for it in ranked[width:] if it[0] not in stops][:wanted]


def _top(values: Tensor, count: int) -> list[list[tuple[int, float]]]:
    top, ids = values.topk(min(count, values.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), top.tolist(), strict=True)]


def _rows(matrix: Tensor, rows: list[int]) -> Tensor:
    return matrix if len(rows) == len(matrix) else matrix[rows]
