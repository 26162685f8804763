"""An engine's load, as it reports it, and the latencies that follow from it."""

from typing import NamedTuple

from common.latency.costs import StepCosts, Work
from common.latency.targets import prompt_time_s, step_limit_s


class EngineLoad(NamedTuple):
    costs: StepCosts
    work: Work  # Its streams include those that will decode there once their KV is in place.
    free_tokens: int  # in the KV pool, less what waiting prompts need
    free_sequences: int
    token_budget: int

    def plus(self, work: Work) -> "EngineLoad":
        """With jobs that the engine had not yet seen when it reported."""
        if not any(work):
            return self
        return EngineLoad(
            costs=self.costs,
            work=self.work.plus(work),
            free_tokens=self.free_tokens - max(work.prompt_tokens, work.context_tokens),
            free_sequences=self.free_sequences - work.streams,
            token_budget=self.token_budget,
        )

    @property
    def fits(self) -> bool:
        return self.free_tokens >= 0 and self.free_sequences >= 0

    @property
    def queued_s(self) -> float:
        """The time that its prompts would take with nothing else to do."""
        return self.costs.step_s(self.work.minus(self.work.decode_only))

    def prefill_s(self, itl_s: float) -> float:
        """The time until all of its prompts are computed, in chunks that keep its streams' ITL."""
        costs, (tokens, pairs, *_), streams = self.costs, self.work, self.work.decode_only
        if tokens <= 0:
            return 0.0
        chunk, depth = min(tokens, self.token_budget), pairs // tokens
        if streams.streams:
            spare_s = prompt_time_s(costs, streams, itl_s)
            chunk = max(1, costs.tokens_within(spare_s, step=streams, depth=depth, limit=chunk))
        return tokens / chunk * costs.step_s(streams.plus(Work(chunk, chunk * depth)))

    def decode_share(self, itl_s: float, *, prompt_demand: float = 0.0) -> float:
        """How much of a step's usable time its streams take. Above 1, they miss the ITL target.

        `prompt_demand` adds prompts that need that share of the engine's time.
        """
        costs = self.costs
        used_s = costs.step_s(self.work.decode_only) - costs.base_s
        return (used_s + prompt_demand * step_limit_s(costs, itl_s)) / self._usable_s(itl_s)

    def base_share(self, itl_s: float) -> float:
        """The fixed cost of a step, on the scale of `decode_share`."""
        return self.costs.base_s / self._usable_s(itl_s)

    def _usable_s(self, itl_s: float) -> float:
        limit_s = step_limit_s(self.costs, itl_s)
        return max(limit_s - self.costs.base_s, 0.01 * limit_s)
