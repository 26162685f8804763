"""A beam search's state, kept from the steps that an engine reports, and when it is over."""

from dataclasses import dataclass

from engine.messages import BeamCandidate
from engine.sampling.params import Logprobs


@dataclass(frozen=True)
class Beam:
    tokens: list[int]
    logprobs: list[Logprobs | None]
    total: float  # its log probability


class BeamSearch:
    def __init__(self, width: int, length_penalty: float) -> None:
        self.running = [Beam([], [], 0.0)]
        self.best: list[Beam] = []  # that have ended, best first
        self._width, self._length_penalty = width, length_penalty

    def score(self, beam: Beam) -> float:
        return float(beam.total / len(beam.tokens) ** self._length_penalty)

    def take(self, candidates: list[BeamCandidate]) -> None:
        parents, self.running = self.running, []
        for candidate in candidates:
            parent = parents[candidate.parent]
            beam = Beam(
                [*parent.tokens, candidate.token_id],
                [*parent.logprobs, candidate.logprobs],
                candidate.total,
            )
            (self.best if candidate.ends else self.running).append(beam)
        self.best = sorted(self.best, key=self.score, reverse=True)[: self._width]

    @property
    def over(self) -> bool:
        """As in transformers: when the leading beam, if it ended now, would not be kept."""
        if not self.running or len(self.best) < self._width:
            return not self.running
        return self.score(self.running[0]) <= self.score(self.best[-1])
