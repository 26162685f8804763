"""Latency targets, and the step time that an ITL target allows."""

from dataclasses import dataclass

from common.latency.costs import StepCosts, Work

# Steps aim under the ITL target. The jitter counts for more than itself, because it is an average
# and each request meets only a few of the slow steps.
HEADROOM, JITTER_MARGIN = 0.99, 1.5
# When the streams alone fill a step, prompts may still lengthen it by this share, or they starve.
MIN_PROMPT_SHARE = 0.05
LONE_STREAM = Work.of_streams(1, 1)
MIN_LIMIT_STEPS = 1.5  # The limit is never under this many steps of a lone stream.
# The defaults of `--split elastic`
DEFAULT_ITL_STEPS, MIN_DEFAULT_ITL_S = 6, 0.02
DEFAULT_TTFT_ITLS, DEFAULT_TTFT_PROMPT_TOKENS = 20, 2048


@dataclass(frozen=True, slots=True)
class Targets:
    ttft_s: float
    itl_s: float

    @classmethod
    def derived(
        cls, costs: StepCosts, *, ttft_s: float | None = None, itl_s: float | None = None
    ) -> "Targets":
        """Fills in whichever target is missing, from the engine's own speed."""
        itl_s = itl_s or max(MIN_DEFAULT_ITL_S, DEFAULT_ITL_STEPS * costs.step_s(LONE_STREAM))
        long_prompt_s = costs.step_s(Work.of_prompt(0, DEFAULT_TTFT_PROMPT_TOKENS))
        return cls(ttft_s or max(long_prompt_s, DEFAULT_TTFT_ITLS * itl_s), itl_s)


def step_limit_s(costs: StepCosts, itl_s: float) -> float:
    """The longest that a step may be predicted to take, for its streams to keep their ITL.

    A target that leaves prompts almost no time is exceeded instead.
    """
    limit_s = HEADROOM * itl_s / (1 + JITTER_MARGIN * costs.jitter)
    return max(limit_s, MIN_LIMIT_STEPS * costs.step_s(LONE_STREAM))


def prompt_time_s(costs: StepCosts, streams: Work, itl_s: float) -> float:
    """How much longer prompts may make a step that decodes `streams`."""
    decode_s = costs.step_s(streams)
    return max(step_limit_s(costs, itl_s) - decode_s, MIN_PROMPT_SHARE * decode_s)
