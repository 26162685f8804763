"""Runs a draft model or an MTP layer on rank 0, over the draft pool, and learns its costs."""

import time
from collections.abc import Sequence

import torch

from common.latency.costs import StepCosts, Work
from engine.plan import Chunk, SampleRequest, step_work
from engine.speculation.draft_sampler import guess_tokens
from engine.speculation.proposer import DraftCost, Guess
from engine.step_timing.learner import CostLearner, Sample
from engine.worker import Worker


class DraftRunner:
    def __init__(
        self,
        worker: Worker,
        *,
        target: Worker,
        calibration: Sequence[Sample],
        vocab_sizes: tuple[int, int],
    ) -> None:
        """`vocab_sizes` are the draft's and the target's."""
        self.storage = worker.storage
        self._worker, self._target, self._learner = worker, target, CostLearner(calibration)
        self._vocab_size, self._target_vocab_size = vocab_sizes

    @property
    def costs(self) -> StepCosts:
        return self._learner.costs

    def cost(self, position: int, *, unseen: int = 0) -> DraftCost:
        """Of a guess at `position`, if the `unseen` tokens before it have no draft KV."""
        step_s, base_s = self.costs.step_s, self.costs.base_s
        return DraftCost(
            round_s=base_s,
            token_s=step_s(Work.of_streams(1, position)) - base_s,
            catch_up_s=step_s(Work.of_prompt(position - unseen, position)) - base_s,
        )

    def chunk(self, of: Chunk, *, tokens: list[int], start: int, guesses: bool = False) -> Chunk:
        """A chunk of the sequence that `of` belongs to. It has the first cache group's blocks."""
        shape = self._target.storage.shape
        count, groups = -(-(start + len(tokens)) // shape.block_size), len(shape.groups)
        return Chunk(
            of.job_id,
            tokens=[token if token < self._vocab_size else 0 for token in tokens],
            start=start,
            blocks=of.blocks[: count * groups : groups],
            sample_requests=of.sample_requests[-1:] if guesses else (),
        )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Guess]:
        """Returns a guess for each chunk that samples."""
        began_at = time.perf_counter()
        requests: list[SampleRequest] = [it for chunk in chunks for it in chunk.sample_requests]
        logits = self._worker.logits(chunks)
        vocab_size, penalties = self._target_vocab_size, self._worker.penalties
        guesses = guess_tokens(logits, requests, vocab_size=vocab_size, penalties=penalties)
        if self.storage.on_gpu:  # Otherwise the rest of its time would count as the target's.
            torch.cuda.current_stream().synchronize()
        self._learner.observe(step_work(chunks), time.perf_counter() - began_at)
        return guesses

    def push(self, chunk: Chunk, *, is_complete: bool) -> None:
        """Sends the draft KV of the blocks that a prompt's chunk has pushed, or withdraws it."""
        if not (chunk.push_chunk and chunk.push_chunk.draft_runs):
            return
        if is_complete:
            self._target.pushes.put_draft(self._target.storage, chunk.push_chunk)
        else:
            self._target.pushes.withdraw_draft(chunk.push_chunk.push_id)
