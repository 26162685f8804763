"""Tracks a beam search from the steps that an engine reports, and decides when it ends."""

from dataclasses import dataclass

from engine.messages import BeamCandidate
from engine.sampling.params import Logprobs


@dataclass(frozen=True)
class Beam:
    tokens: list[int]
    logprobs: list[Logprobs | None]
    total: float  # cumulative logprob


class BeamSearch:
    def __init__(self, width: int, length_penalty: float) -> None:
        self.running = [Beam(tokens=[], logprobs=[], total=0.0)]
        self.best: list[Beam] = []  # finished beams, best first
        self._width, self._length_penalty = width, length_penalty

    def score(self, beam: Beam) -> float:
        return float(beam.total / len(beam.tokens) ** self._length_penalty)

    def advance(self, candidates: list[BeamCandidate]) -> None:
        parents, self.running = self.running, []
        for candidate in candidates:
            parent = parents[candidate.parent]
            beam = Beam(
                tokens=[*parent.tokens, candidate.token_id],
                logprobs=[*parent.logprobs, candidate.logprobs],
                total=candidate.total,
            )
            (self.best if candidate.ends else self.running).append(beam)
        self.best = sorted(self.best, key=self.score, reverse=True)[: self._width]

    @property
    def finished(self) -> bool:
        """As in transformers: the best running beam, if it ended now, would not enter `best`."""
        if not self.running or len(self.best) < self._width:
            return not self.running
        return self.score(self.running[0]) <= self.score(self.best[-1])
