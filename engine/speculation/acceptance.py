"""Learns how often guesses are right, by their confidence: for an engine, and for each request."""

from dataclasses import dataclass, field

LEVELS = 10  # Guesses are counted in so many bands of confidence, and once more all together.
FIRST_RATE = 0.7  # hopeful, so that an engine begins by trying
PRIOR_GUESSES = 8  # A request's own rate counts as much as its engine's after so many guesses.
REQUEST_MEMORY, ENGINE_MEMORY = 32, 256  # in guesses of one level
FADE = 0.99


@dataclass(slots=True)
class Acceptance:
    """A request's rates start from its engine's, and an engine's from the confidence itself."""

    parent: "Acceptance | None" = None
    _right: list[float] = field(default_factory=lambda: [0.0] * (LEVELS + 1))
    _seen: list[float] = field(default_factory=lambda: [0.0] * (LEVELS + 1))

    def rate(self, confidence: float | None = None) -> float:
        """The chance that a guess is right if those before it are. By default, of any guess."""
        prior = FIRST_RATE if confidence is None else confidence
        prior, level = self.parent.rate(confidence) if self.parent else prior, _level(confidence)
        return (self._right[level] + PRIOR_GUESSES * prior) / (self._seen[level] + PRIOR_GUESSES)

    def record(self, confidence: float, *, is_right: bool) -> None:
        kept = 1 - 1 / (REQUEST_MEMORY if self.parent else ENGINE_MEMORY)
        for level in (_level(confidence), LEVELS):
            self._right[level] = kept * self._right[level] + is_right
            self._seen[level] = kept * self._seen[level] + 1
        if self.parent:
            self.parent.record(confidence, is_right=is_right)

    def fade(self) -> None:
        """Moves every rate a little towards its prior."""
        self._right, self._seen = ([FADE * it for it in row] for row in (self._right, self._seen))


def _level(confidence: float | None) -> int:
    return LEVELS if confidence is None else min(int(confidence * LEVELS), LEVELS - 1)
