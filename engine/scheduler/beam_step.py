"""One step of a beam search. The prefill server keeps the finished beams, and ends the search."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.messages import BeamCandidate
from engine.plan import SampleRequest


def select(beams: Sequence[tuple[SampleRequest, float]], width: int) -> list[BeamCandidate]:
    """The best `width` candidates overall, then more until `width` continue. Best first.

    Each beam comes with its cumulative logprob.
    """
    parts = [(request, total, request.candidates) for request, total in beams if request.candidates]
    counts = [len(it.tokens) for _, _, it in parts]
    tokens = np.concatenate([it.tokens for _, _, it in parts])
    totals = np.concatenate([total + it.logprobs.astype(np.float64) for _, total, it in parts])
    raw_logprobs = np.concatenate([it.raw_logprobs for _, _, it in parts])
    parents = np.repeat([request.choice for request, _, _ in parts], counts)
    first, _ = beams[0]
    is_last = first.position + 1 >= first.sampling.max_tokens
    ends = np.isin(tokens, first.sampling.stop_array) | is_last

    ranked = np.lexsort((tokens, parents, -totals))
    best, rest = ranked[:width], ranked[width:]
    chosen = [*best, *rest[~ends[rest]][: ends[best].sum()]]
    reports = {request.choice: request.logprobs for request, _ in beams}
    selected = []
    for index in chosen:
        parent, token = int(parents[index]), int(tokens[index])
        if report := reports[parent]:
            report = replace(report, token_id=token, logprob=float(raw_logprobs[index]))
        selected.append(
            BeamCandidate(
                parent=parent,
                token_id=token,
                total=float(totals[index]),
                ends=bool(ends[index]),
                logprobs=report,
            )
        )
    return selected
