"""The full sampler: logprobs, penalties and beam candidates around a back end's sampling kernel.

A step whose requests are all `SamplingParams.plain` skips it, and calls the kernel directly.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from engine.plan import BeamCandidates, SampledTokens, SampleRequest
from engine.sampling.logprobs import RawLogprobs, take_rows
from engine.sampling.params import LogprobsParams, SamplingParams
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

    reports = raw.gather([(index, tokens[row]) for index, row in enumerate(rows)])
    for index, (row, report) in enumerate(zip(rows, reports, strict=True)):
        request = requests[row]
        request.logprobs = report if request.sampling.logprobs_params else None
        if request.sampling.beam_width:
            ids = _beam_candidates(logits[row], request.sampling)
            request.candidates = BeamCandidates(
                tokens=ids.cpu().numpy(),
                logprobs=logits[row, ids].cpu().numpy(),
                raw_logprobs=raw.logprobs[index, ids].cpu().numpy(),
            )
    return tokens


def _beam_candidates(logprobs: Tensor, sampling: SamplingParams) -> Tensor:
    """The `beam_width` likeliest tokens, plus the next non-stop token for each stop among them."""
    ids = logprobs.topk(min(sampling.beam_width, len(logprobs))).indices
    if stops := len(sampling.stop_token_ids.intersection(ids.tolist())):
        others = logprobs.clone()
        others[ids] = others[torch.from_numpy(sampling.stop_array)] = -math.inf
        top, extra = others.topk(stops)
        ids = torch.cat([ids, extra[top.isfinite()]])
    return ids[logprobs[ids].isfinite()]
