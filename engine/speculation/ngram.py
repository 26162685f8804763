"""Prompt lookup: guesses that what followed the last few tokens earlier will follow again."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from engine.scheduler.sequence import Job, Sequence
from engine.speculation.proposer import Draft, DraftCost, Guess, Outcome

NGRAM_SIZES = (1, 2, 4)
MAX_MATCH = 32  # A longer match is no better a sign.
EVEN_ODDS_MATCH = 3  # A match of this length has a confidence of a half.
MAX_INDEXED_PER_STEP = 8192  # prompt tokens, which take a few milliseconds


@dataclass(slots=True)
class _Index:
    """For each n-gram's hash, the position that followed it last."""

    end: int
    positions: dict[int, int] = field(default_factory=dict)

    def extend(self, tokens: list[int], end: int) -> None:
        for size in NGRAM_SIZES:
            if (first := max(self.end, size)) < end:
                columns = (tokens[first - back : end - back] for back in range(size, 0, -1))
                hashes = map(hash, zip(*columns, strict=True))
                self.positions.update(zip(hashes, range(first, end), strict=True))
        self.end = end


@dataclass(slots=True)
class _Match:
    """A sequence's last `length` tokens also came `distance` tokens earlier."""

    output: _Index
    distance: int = 0
    length: int = 0


class NgramProposer:
    """Each token costs constant time, to index and to look up. Choices share the prompt's index."""

    needs_every_step = False

    def __init__(self) -> None:
        self._prompts = WeakKeyDictionary[Job, _Index]()
        self._matches = WeakKeyDictionary[Sequence, _Match]()
        self._may_index = MAX_INDEXED_PER_STEP

    def cost(self, draft: Draft) -> DraftCost:
        return DraftCost()

    def guess(self, drafts: list[Draft], *, max_catch_up_s: float) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def observe(self, outcomes: list[Outcome]) -> None:
        self._may_index = MAX_INDEXED_PER_STEP

    def _guess(self, draft: Draft) -> Guess | None:
        sequence, guesses = draft.sequence, draft.guesses
        match = self._matches[sequence] if guesses else self._find_match(sequence)
        if not match.length:
            return None
        back = match.distance - len(guesses)
        token = sequence.tokens[-back] if back > 0 else guesses[-match.distance].token
        length = match.length + len(guesses)
        return Guess(token, confidence=length / (length + EVEN_ODDS_MATCH))

    def _find_match(self, sequence: Sequence) -> _Match:
        """Keeps to the last match while none is longer, so a quote survives a repeated phrase."""
        job, tokens = sequence.job, sequence.tokens
        if not (prompt := self._prompts.get(job)):
            prompt = self._prompts[job] = _Index(0)
        if count := min(self._may_index, len(job.input.prompt) - prompt.end):
            prompt.extend(tokens, prompt.end + count)
            self._may_index -= count
        if not (match := self._matches.get(sequence)):
            match = self._matches[sequence] = _Match(_Index(len(job.input.prompt)))
        match.output.extend(tokens, len(tokens))
        match.length = _match_length(tokens, match.distance) if match.distance else 0
        for size in reversed(NGRAM_SIZES if match.length < MAX_MATCH else ()):
            key = hash(tuple(tokens[-size:]))
            for position in filter(None, (it.positions.get(key) for it in (match.output, prompt))):
                if (length := _match_length(tokens, len(tokens) - position)) > match.length:
                    match.distance, match.length = len(tokens) - position, length
        return match


def _match_length(tokens: list[int], distance: int) -> int:
    limit = min(MAX_MATCH, len(tokens) - distance)
    return next((n for n in range(limit) if tokens[-1 - n] != tokens[-1 - n - distance]), limit)
