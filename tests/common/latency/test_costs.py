import random

import pytest

from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from common.latency.targets import Targets, step_limit_s
from common.latency.wire import load_message, parse_load
from kvrelay.v1 import decode_pb2

# 10 ms for a step, and 1 ms for each of its tokens
COSTS = StepCosts(base_s=0.01, token_s=(0.001, 0, 0))


@pytest.mark.parametrize("seed", range(50))
def test_tokens_within_is_the_most_that_fit_the_time(seed):
    rng = random.Random(seed)
    token_s = tuple(rng.choice([0, rng.uniform(0, 1e-3)]) for _ in range(3))
    costs = StepCosts(base_s=0.01, token_s=token_s, prompt_pair_s=rng.choice([0, 1e-7]))
    step, depth = Work.of_streams(rng.choice([0, 3, 20, 600]), 50), rng.randrange(2000)
    seconds, limit = rng.choice([-1, 0.002, 0.1, 1]), rng.choice([1, 100, 2000])

    def added_s(tokens):
        return costs.step_s(step.plus(Work(tokens, tokens * depth))) - costs.step_s(step)

    tokens = costs.tokens_within(seconds, step=step, depth=depth, limit=limit)
    assert 0 <= tokens <= limit
    assert added_s(tokens) <= max(0, seconds) + 1e-9
    assert tokens == limit or added_s(tokens + 1) > seconds - 1e-9


def test_streams_slow_prompts_down_under_an_itl_target():
    idle = EngineLoad(COSTS, Work.of_prompt(0, 1000), 10**6, 100, token_budget=500)
    assert idle.prefill_s(itl_s=0.05) == pytest.approx(1.02)
    # 19 prompt tokens fit beside 20 streams in a step of 49 ms.
    assert idle.plus(Work.of_streams(20, 9)).prefill_s(0.05) == pytest.approx(1000 / 19 * 0.049)


def test_jitter_shortens_the_step_and_an_impossible_target_does_not():
    jittery = StepCosts(base_s=0.01, token_s=(0.001, 0, 0), jitter=0.2)
    assert step_limit_s(jittery, 0.1) * 1.2 < step_limit_s(COSTS, 0.1) < 0.1
    assert step_limit_s(COSTS, 0.001) == 1.5 * COSTS.step_s(Work.of_streams(1, 1))


def test_only_missing_targets_are_derived():
    assert Targets.derived(COSTS) == Targets(pytest.approx(2.058), pytest.approx(0.066))
    assert Targets.derived(COSTS, ttft_s=3, itl_s=0.5) == Targets(3, 0.5)


def test_a_load_crosses_the_wire_and_an_older_node_has_none():
    load = EngineLoad(COSTS, Work(1, 2**40, 3, 4), -5, 6, 7)
    assert parse_load(load_message(load)) == load
    assert parse_load(decode_pb2.GetStatusResponse().load) is None
