"""Fits the cost model to the steps that an engine has run."""

import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from common.latency.costs import StepCosts, Work

# Samples are kept by the step's shape, so that hours of decoding do not erase what prompts cost.
SAMPLES_PER_SHAPE = 8
HALF_LIFE_S, MIN_WEIGHT = 20.0, 0.05  # of a sample, in the engine's busy time
REFIT_AFTER_S = 0.5
JITTER_STEPS, MIN_JITTER_STEPS = 256, 20
DEFAULT_JITTER = 0.15
# Slow steps come in bursts, so an overrun above the jitter replaces it for this many steps.
OVERRUN_STEPS = 4
MAX_RATIO = 2.0  # A step that is further than this from its prediction was disturbed.
# If most of this many steps are off by this ratio, the machine's speed has changed for every shape.
SHIFT_STEPS, SHIFT_RATIO = 32, 1.4

Sample = tuple[Work, float]  # a step, and its seconds


class CostLearner:
    """`costs` is replaced, never changed, so other threads may read it."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self.costs = StepCosts(jitter=DEFAULT_JITTER)
        # Each row has the step's features, its seconds, and `_busy_s` when it ran.
        self._by_shape: dict[tuple[int, ...], deque[list[float]]] = {}
        # Predicted and actual seconds: of all steps, and of those with both prompts and streams
        self._recent: deque[tuple[float, float]] = deque(maxlen=JITTER_STEPS)
        self._recent_mixed: deque[tuple[float, float]] = deque(maxlen=JITTER_STEPS)
        self._baseline_jitter, self._overruns = DEFAULT_JITTER, deque([0.0], maxlen=OVERRUN_STEPS)
        self._ratios: list[float] = []  # actual over predicted, since `_checked_at_s`
        self._busy_s = self._fitted_at_s = self._checked_at_s = 0.0
        for work, seconds in samples:
            self._keep(work, seconds)
        if self._by_shape:
            self._fit()

    def observe(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        is_known, overrun = _shape(work) in self._by_shape, 0.0
        if predicted_s := self.costs.step_s(work):
            bound = MAX_RATIO if is_known else MAX_RATIO**3
            seconds = min(max(seconds, predicted_s / bound), bound * predicted_s)
            if work.prompt_tokens and work.streams:
                overrun = min(seconds / predicted_s, MAX_RATIO) - 1
            if is_known:
                self._recent.append((predicted_s, seconds))
                if work.prompt_tokens and work.streams:
                    self._recent_mixed.append((predicted_s, seconds))
                self._ratios.append(seconds / predicted_s)
        self._busy_s += seconds
        self._keep(work, seconds)
        has_shifted = len(self._ratios) == SHIFT_STEPS and self._follow_shift()
        if has_shifted or not is_known or self._busy_s - self._fitted_at_s > REFIT_AFTER_S:
            self._fit()
        self._overruns.append(overrun)
        if (jitter := max(self._baseline_jitter, *self._overruns)) != self.costs.jitter:
            self.costs = replace(self.costs, jitter=jitter)

    def _follow_shift(self) -> bool:
        """Rescales the older samples if the machine's speed has changed since them."""
        ratio, since_s = statistics.median(self._ratios), self._checked_at_s
        self._ratios, self._checked_at_s = [], self._busy_s
        if 1 / SHIFT_RATIO < ratio < SHIFT_RATIO:
            return False
        for rows in self._by_shape.values():
            for row in (row for row in rows if row[-1] <= since_s):
                row[-2] *= ratio
        self._recent.clear()
        self._recent_mixed.clear()
        return True

    def _keep(self, work: Work, seconds: float) -> None:
        rows = self._by_shape.setdefault(_shape(work), deque(maxlen=SAMPLES_PER_SHAPE))
        rows.append([*work.features(), seconds, self._busy_s])

    def _fit(self) -> None:
        rows = np.array([row for rows in self._by_shape.values() for row in rows], np.float64)
        features, seconds, ages_s = rows[:, :-2], rows[:, -2], self._busy_s - rows[:, -1]
        importance = np.sqrt(np.maximum(0.5 ** (ages_s / HALF_LIFE_S), MIN_WEIGHT))
        # Dividing by the time makes the errors relative, so short steps count as much as long ones.
        weights = _nonnegative_fit(features * (importance / seconds)[:, None], importance)
        self._baseline_jitter = self._jitter()
        self.costs = StepCosts.from_weights(weights.tolist(), self._baseline_jitter)
        self._fitted_at_s = self._busy_s

    def _jitter(self) -> float:
        """The overrun of the slowest tenth of steps. Prefers mixed steps: short ones vary more."""
        steps = self._recent_mixed if len(self._recent_mixed) >= MIN_JITTER_STEPS else self._recent
        if len(steps) < MIN_JITTER_STEPS:
            return DEFAULT_JITTER
        predicted, actual = np.array(steps).T
        slowest_first = np.argsort(predicted / actual)
        total = np.cumsum(predicted[slowest_first])
        tenth = slowest_first[: 1 + int(np.searchsorted(total, total[-1] / 10))]
        return max(0.0, float(actual[tenth].sum() / predicted[tenth].sum()) - 1)


def _shape(work: Work) -> tuple[int, ...]:
    """Each size to within a factor of four."""
    tokens = max(1, work.prompt_tokens + work.streams)
    depth = (work.prompt_pairs + work.context_tokens) // tokens
    return tuple((n.bit_length() + 1) // 2 for n in (work.prompt_tokens, work.streams, depth >> 7))


def _nonnegative_fit(matrix: NDArray[np.float64], goal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Least squares, leaving out each column whose weight would be negative."""
    norms = np.linalg.norm(matrix, axis=0)
    used, weights = np.flatnonzero(norms), np.zeros(len(norms))
    scaled = matrix[:, used] / norms[used]
    # The small ridge makes the system solvable while there are fewer samples than weights.
    gram, moments = scaled.T @ scaled + 1e-6 * np.eye(len(used)), scaled.T @ goal
    kept = np.arange(len(used))
    while (found := np.linalg.solve(gram[np.ix_(kept, kept)], moments[kept])).min() < 0:
        kept = np.delete(kept, found.argmin())
    weights[used[kept]] = found / norms[used[kept]]
    return weights
