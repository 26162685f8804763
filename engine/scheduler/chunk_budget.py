"""How many prompt tokens one step takes, beside its decodes."""

import math

from common.latency.costs import StepCosts, Work
from common.latency.targets import prompt_time_s
from engine.config import SchedulerConfig
from engine.plan import Chunk, step_work


class ChunkBudget:
    """A step's duration is every decoding stream's ITL, so a step with streams is kept short.

    Under an ITL target the cost model says how short. Otherwise a fixed number of tokens does.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        *,
        decodes: list[Chunk],
        costs: StepCosts,
        target_itl_s: float | None,
        expects_streams: bool,
    ) -> None:
        """`expects_streams` keeps the step short even if it has no decodes."""
        self.logit_rows = config.max_num_seqs - len(decodes)
        self._tokens, self._spare_s = config.token_budget - len(decodes), math.inf
        self._costs, self._step = costs, Work()
        if not (decodes or expects_streams):
            return
        stall_tokens = config.max_stall_tokens
        if target_itl_s:
            self._step = step_work(decodes)
            self._spare_s = prompt_time_s(costs, self._step, target_itl_s)
        else:
            stall_tokens = stall_tokens or config.default_stall_tokens
        self._tokens = min(self._tokens, stall_tokens or self._tokens)

    def tokens_at(self, start: int) -> int:
        """The most tokens for the next chunk, which begins at position `start`."""
        tokens = self._tokens if self.logit_rows else 0
        if not tokens or math.isinf(self._spare_s):
            return tokens
        # Attention costs more for a longer chunk, so estimate its length first.
        within = self._costs.tokens_within
        estimate = within(self._spare_s, step=self._step, depth=start, limit=tokens)
        tokens = within(self._spare_s, step=self._step, depth=start + estimate // 2, limit=tokens)
        return tokens if self._step.prompt_tokens else max(1, tokens)

    def spend(self, chunk: Chunk) -> None:
        self._tokens -= len(chunk.tokens)
        self.logit_rows -= len(chunk.sampled_rows)
        before = self._step
        self._step = before.plus(Work.of_prompt(chunk.start, chunk.start + len(chunk.tokens)))
        self._spare_s -= self._costs.step_s(self._step) - self._costs.step_s(before)
