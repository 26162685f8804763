"""Guesses with a smaller model. It computes a sequence's KV only once that is asked for."""

from common.latency.costs import Work
from engine.kv_cache.draft_index import DraftIndex
from engine.plan import Chunk
from engine.speculation.draft_runner import DraftRunner
from engine.speculation.proposer import Draft, DraftCost, Guess, Outcome

MIN_CATCH_UP_TOKENS = 4  # in a step, so that it always gains on the sequence


class DraftModelProposer:
    needs_every_step = False

    def __init__(
        self, runner: DraftRunner, index: DraftIndex, *, context_length: int, max_rows: int
    ) -> None:
        self._runner, self._index = runner, index
        self._context_length, self._max_rows = context_length, max_rows
        self._written: dict[int, int] = {}  # how far each draft has KV, by its chunk's id

    def cost(self, draft: Draft) -> DraftCost:
        start = draft.chunk.start
        unseen = 0 if draft.guesses else max(0, start - self._index.count(draft.sequence))
        return self._runner.cost(start, unseen=unseen)

    def guess(self, drafts: list[Draft], *, max_catch_up_s: float) -> list[Guess | None]:
        """A sequence that is too far behind for one step catches up in part, and gets no guess."""
        allowed = self._runner.costs.tokens_within(
            max_catch_up_s, step=Work(), depth=drafts[0].chunk.start, limit=self._max_rows
        )
        allowed = min(max(allowed, MIN_CATCH_UP_TOKENS), self._max_rows - len(drafts))
        chunks: list[Chunk] = []
        guessing: list[Draft] = []
        for draft in drafts:
            sequence, own = draft.sequence, draft.chunk
            if (end := own.start + len(own.tokens)) > self._context_length:
                continue
            if draft.guesses:
                start, tokens = end - 1, own.tokens[-1:]
                self._written[id(own)] = end
            else:
                start = min(self._index.count(sequence), end - 1)
                tokens = sequence.tokens[start : min(end, start + allowed + 1)]
                allowed -= len(tokens) - 1
                # Marked at once, so that the sequences that share these blocks skip them.
                self._index.mark(sequence, start, start + len(tokens))
            if is_caught_up := start + len(tokens) == end:
                guessing.append(draft)
            chunks.append(self._runner.chunk(own, tokens=tokens, start=start, guesses=is_caught_up))
        guesses = dict(zip(guessing, self._runner.run(chunks) if chunks else (), strict=True))
        return [guesses.get(draft) for draft in drafts]

    def observe(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            sequence, chunk, _, sampled = outcome
            if written := self._written.get(id(chunk)):
                accepted_end = chunk.start + 1 + chunk.accepted(sampled)
                self._index.mark(sequence, chunk.start, min(written, accepted_end))
            elif chunk.push_chunk and chunk.push_chunk.draft_runs:
                self._runner.push(chunk, is_complete=self._prefill(outcome))
        self._written.clear()

    def _prefill(self, outcome: Outcome) -> bool:
        """After a long cache hit, it leaves the catching up to the node, where no TTFT waits."""
        sequence, chunk = outcome.sequence, outcome.chunk
        seen, end = self._index.count(sequence), chunk.start + len(chunk.tokens)
        if chunk.start - seen > self._max_rows or end > self._context_length:
            return False
        for start in range(seen, end, self._max_rows):
            tokens = sequence.tokens[start : min(end, start + self._max_rows)]
            self._runner.run([self._runner.chunk(chunk, tokens=tokens, start=start)])
        self._index.mark(sequence, seen, end)
        return True
