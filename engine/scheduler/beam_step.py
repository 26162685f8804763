"""One step of a beam search. The prefill server keeps the finished beams, and ends the search."""

from collections.abc import Iterable

from engine.messages import BeamCandidate
from engine.plan import SampleRequest


def propose(request: SampleRequest, total: float) -> list[BeamCandidate]:
    """The candidate extensions of one beam, whose cumulative logprob is `total`."""
    sampling = request.sampling
    last = request.position + 1 >= sampling.max_tokens
    return [
        BeamCandidate(
            parent=request.choice,
            token_id=token,
            total=total + logprob,
            ends=last or token in sampling.stop_token_ids,
            logprobs=logprobs,
        )
        for token, logprob, logprobs in request.candidates
    ]


def select(beam_candidates: Iterable[BeamCandidate], width: int) -> list[BeamCandidate]:
    """The best `width` candidates overall, then more until `width` continue. Best first."""
    ranked = sorted(
        beam_candidates,
        key=lambda candidate: (-candidate.total, candidate.parent, candidate.token_id),
    )
    continuing = sum(not candidate.ends for candidate in ranked[:width])
    return (
        ranked[:width]
        + [candidate for candidate in ranked[width:] if not candidate.ends][: width - continuing]
    )
