"""Guesses with a checkpoint's own multi-token prediction (MTP) layer.

Its KV at a position comes from the target's hidden state there and the token after. That state
exists only right after its step, so the layer cannot catch up later on a step that it has missed.
"""

import torch

from engine.kv_cache.draft_index import DraftIndex
from engine.models.mtp import PredictionLayer
from engine.scheduler.sequence import Sequence
from engine.speculation.draft_runner import DraftRunner
from engine.speculation.proposer import Draft, DraftCost, Guess, Outcome


class MTPProposer:
    needs_every_step = True

    def __init__(self, runner: DraftRunner, index: DraftIndex, *, layer: PredictionLayer) -> None:
        self._runner, self._index, self._layer = runner, index, layer
        # The state that each sequence's next guess starts from, as a row of `_states`.
        self._rows: dict[Sequence, int] = {}
        self._states = layer.target_states

    def cost(self, draft: Draft) -> DraftCost:
        return self._runner.cost(draft.chunk.start)

    @torch.inference_mode()
    def guess(self, drafts: list[Draft], *, max_catch_up_s: float) -> list[Guess | None]:
        """A sequence that has just come from another server or another choice has no state yet."""
        if not (known := [draft for draft in drafts if draft.sequence in self._rows]):
            return [None] * len(drafts)
        self._layer.inputs[: len(known)] = self._states[[self._rows[it.sequence] for it in known]]
        chunks = [
            self._runner.chunk(
                own, tokens=own.tokens[-1:], start=own.start + own.draft_tokens - 1, guesses=True
            )
            for own in (draft.chunk for draft in known)
        ]
        guesses = dict(zip(known, self._runner.run(chunks), strict=True))
        self._rows = {draft.sequence: row for row, draft in enumerate(known)}
        self._states = self._layer.outputs
        return [guesses.get(draft) for draft in drafts]

    @torch.inference_mode()
    def observe(self, outcomes: list[Outcome]) -> None:
        chunks, rows = [], list[int]()
        self._rows, self._states = {}, self._layer.target_states
        for sequence, chunk, first_row, sampled in outcomes:
            sampling = sequence.job.run_command.sampling
            if sampling.beam_width or not sampling.max_tokens:
                continue
            if chunk.draft_tokens:
                following = sampled[: chunk.accepted(sampled) + 1]
            else:
                end = chunk.start + len(chunk.tokens)
                following = [*sequence.tokens[chunk.start + 1 : end + 1], *sampled[:1]]
            self._clear_unseen(sequence, chunk.start)
            self._index.mark(sequence, chunk.start, chunk.start + len(following))
            chunks.append(self._runner.chunk(chunk, tokens=following, start=chunk.start))
            rows += range(first_row, first_row + len(following))
            self._rows[sequence] = rows[-1]
        if chunks:
            self._layer.inputs[: len(rows)] = self._layer.target_states[rows]
            self._runner.run(chunks)
        for outcome in outcomes:
            self._runner.push(outcome.chunk, is_complete=outcome.sequence in self._rows)

    def _clear_unseen(self, sequence: Sequence, end: int) -> None:
        """Blocks that came without draft KV hold an older request's, which would mislead it."""
        if (seen := self._index.count(sequence)) < end:
            self._runner.storage.tensor[:, self._index.empty_blocks(sequence, end)] = 0
            self._index.mark(sequence, seen, end)
