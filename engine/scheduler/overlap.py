"""Overlap scheduling: what a plan can know of the step that the device is still running."""

from collections.abc import Container, Iterable
from itertools import accumulate

from engine.plan import Chunk
from engine.scheduler.sequence import Job, Sequence


class RunningStep:
    """A sequence whose next chunk depends on more than a token's value sits out one step.

    That is a beam, a fork, a prompt that is still given blocks or states as it advances, or one of
    several choices that wait for their grammar masks together.
    """

    def __init__(
        self,
        chunks: list[Chunk],
        *,
        decoding: Container[Sequence | None],
        with_grammar: Iterable[Job] = (),
    ) -> None:
        rows = accumulate([len(chunk.sample_requests) for chunk in chunks], initial=0)
        # For each sequence in the step, what stands for the first token that it samples.
        self.placeholders = {
            chunk.sequence: -1 - row
            for chunk, row in zip(chunks, rows, strict=False)
            if not chunk.is_void
        }
        self._prompts = {
            sequence: chunk
            for chunk in chunks
            if (sequence := chunk.sequence) not in decoding and sequence and not sequence.has_ended
        }
        # A late mask voids all of a job's rows. That cannot undo a recurrent state or a prompt.
        self.jobs_sitting_out = {
            job
            for job in with_grammar
            if (job.prefilling and len(job.sequences) > 1) or _has_states(job)
            if any(sequence in self.placeholders for sequence in job.sequences.values())
        }

    def prompt_tokens(self, sequence: Sequence) -> int:
        return len(self._prompts[sequence].tokens) if sequence in self._prompts else 0

    def may_continue(self, sequence: Sequence) -> bool:
        """Whether a prompt's next chunk can be planned now."""
        if sequence.job in self.jobs_sitting_out:
            return False
        if not (tokens := self.prompt_tokens(sequence)):
            return True
        return _is_settled(sequence) and sequence.num_computed_tokens + tokens < len(
            sequence.tokens
        )

    def starting(self) -> list[Sequence]:
        """The prompts that end in this step, and whose first decode can be planned now."""
        return [
            sequence
            for sequence, chunk in self._prompts.items()
            if len(chunk.sample_requests) == 1
            and _is_settled(sequence)
            and not sequence.job.run_command.destination
        ]


def _has_states(job: Job) -> bool:
    return any(sequence.state for sequence in job.sequences.values())


def _is_settled(sequence: Sequence) -> bool:
    return not (sequence.state or sequence.blocks_to_come)
