"""One step of a beam search. Whoever holds the finished answers decides when the search is over."""

from collections.abc import Iterable

from engine.messages import BeamCandidate
from engine.plan import SampleRequest


def propose(request: SampleRequest, total: float) -> list[BeamCandidate]:
    """What one beam, with this log probability, could become."""
    sampling = request.sampling
    last = request.position + 1 >= sampling.max_tokens
    return [
        BeamCandidate(
            request.choice,
            token,
            total + logprob,
            last or token in sampling.stop_token_ids,
            logprobs,
        )
        for token, logprob, logprobs in request.candidates
    ]


def select(proposals: Iterable[BeamCandidate], width: int) -> list[BeamCandidate]:
    """The best `width` that go on, and those that end among the best `width` of all. Best first."""
    ranked = sorted(
        proposals, key=lambda candidate: (-candidate.total, candidate.parent, candidate.token_id)
    )
    going_on = sum(not candidate.ends for candidate in ranked[:width])
    return (
        ranked[:width]
        + [candidate for candidate in ranked[width:] if not candidate.ends][: width - going_on]
    )
