"""The full sampler: logprobs, penalties and beam candidates around a back end's sampling kernel.

A step whose requests are all `SamplingParams.plain` skips it, and calls the kernel directly.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from engine.plan import SampledTokens, SampleRequest
from engine.sampling.logprobs import RawLogprobs, TokenLogprobs, take_rows, top_logprobs
from engine.sampling.params import LogprobsParams
from engine.sampling.penalties import adjust_logits
from kvrelay.logits import LogitsProcessor

SamplingKernel = Callable[[Tensor, Sequence[SampleRequest]], SampledTokens]


def sample_tokens(
    logits: Tensor,
    requests: list[SampleRequest],
    sample: SamplingKernel,
    processors: Mapping[str, LogitsProcessor],
) -> list[int]:
    """Returns each request's token, and sets its `logprobs`, `candidates` or `error`.

    Overwrites `logits`.
    """
    rows = [
        row
        for row, request in enumerate(requests)
        if request.sampling.logprobs_params or request.sampling.beam_width
    ]
    params = [requests[row].sampling.logprobs_params or LogprobsParams() for row in rows]
    raw = RawLogprobs(take_rows(logits, rows), params)
    for index, row in enumerate(rows):
        if requests[row].sampling.beam_width:  # A beam's penalties act on its logprobs.
            logits[row] = raw.logprobs[index]
    adjust_logits(logits, requests, processors)
    sampled = sample(logits, requests)
    tokens = sampled() if callable(sampled) else sampled

    # The tokens to report logprobs for: a beam's candidates, or else the sampled token.
    reported = [
        _beam_candidates(logits[row], requests[row])
        if requests[row].sampling.beam_width
        else [(tokens[row], 0.0)]
        for row in rows
    ]
    pairs = [(index, token) for index, entries in enumerate(reported) for token, _ in entries]
    logprobs = iter(raw.gather(pairs))
    for row, entries in zip(rows, reported, strict=True):
        request = requests[row]
        if request.sampling.beam_width:
            request.candidates = [
                (token, score, report if request.sampling.logprobs_params else None)
                for (token, score), report in zip(entries, logprobs, strict=False)
            ]
        else:
            request.logprobs = next(logprobs)
    return tokens


def _beam_candidates(logprobs: Tensor, request: SampleRequest) -> TokenLogprobs:
    """The `beam_width` likeliest tokens, plus the next non-stop token for each stop among them."""
    width, stops = request.sampling.beam_width, request.sampling.stop_token_ids
    (top,) = top_logprobs(logprobs[None], width + len(stops))
    ranked = [it for it in top if math.isfinite(it[1])]
    extra = sum(token in stops for token, _ in ranked[:width])
    return ranked[:width] + [it for it in ranked[width:] if it[0] not in stops][:extra]
