"""Which draft tokens are worth their time in one step."""

import math

from common.latency.costs import StepCosts, Work
from engine.plan import draft_work

MARGIN = 1.1  # A gain must exceed its predicted cost by this ratio, since both are estimates.
MIN_CHANCE = 0.05  # No row is free, though a fit to noisy step times may say so.


class DraftBudget:
    """Values an accepted draft token at the engine's current time per output token.

    So a draft token pays if its chance times that is more than verifying it adds to the step.
    A lone stream's step is bound by reading the weights, and has room for unlikely tokens. In a
    large batch a row costs as much as it can gain, and nothing is proposed.
    """

    def __init__(
        self,
        costs: StepCosts,
        decodes: Work,
        *,
        speedup: float,
        max_rows: int,
        max_step_s: float | None = None,
    ) -> None:
        """`speedup` is what speculation has lately achieved."""
        self.plain_s = self._verify_s = costs.step_s(decodes)
        self.token_worth_s = self.plain_s / decodes.streams / speedup / MARGIN
        self.expected_tokens = float(decodes.streams)
        self._costs, self._work, self._max_rows = costs, decodes, max_rows
        self._max_step_s, self._proposer_s = max_step_s or math.inf, 0.0

    @property
    def step_s(self) -> float:
        return self._verify_s + self._proposer_s

    @property
    def spare_s(self) -> float:
        """What the ITL target leaves."""
        return self._max_step_s - self.step_s

    def row_s(self, position: int) -> float:
        """What verifying one more token adds. Infinite if the step has no room for it."""
        added_s = self._costs.step_s(self._work.plus(draft_work(position))) - self._verify_s
        has_room = self._work.streams < self._max_rows and added_s <= self.spare_s
        return added_s if has_room else math.inf

    def gain_s(self, chance: float, position: int) -> float:
        worth_s = self.token_worth_s
        return chance * worth_s - max(self.row_s(position), MIN_CHANCE * worth_s)

    def spend_row(self, position: int, *, chance: float) -> None:
        self.expected_tokens += chance
        self._work = self._work.plus(draft_work(position))
        self._verify_s = self._costs.step_s(self._work)

    def spend_proposing(self, seconds: float) -> None:
        self._proposer_s += seconds

    def spend_catching_up(self, seconds: float) -> None:
        """It counts against the ITL target, but not in `step_s`, since it does not recur."""
        self._max_step_s -= seconds
