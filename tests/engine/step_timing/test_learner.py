import math
import random

import pytest

from common.latency.costs import StepCosts, Work
from engine.step_timing.learner import CostLearner

TRUTH = StepCosts(
    base_s=0.03, token_s=(0, 0.003, 0), stream_s=0.001, prompt_pair_s=1e-6, context_token_s=3e-6
)
MIXED = Work.of_prompt(700, 740).plus(Work.of_streams(6, 500))


def random_step(rng):
    start, tokens = rng.randrange(2000), rng.choice([0, 0, 10, 50, 300])
    streams = Work.of_streams(rng.randint(0 if tokens else 1, 30), rng.randrange(2000))
    return Work.of_prompt(start, start + tokens).plus(streams)


def run(learner, rng, steps, *, slowdown=1.0, noise=0.0, step=random_step):
    for work in (step(rng) for _ in range(steps)):
        learner.observe(work, slowdown * TRUTH.step_s(work) * rng.lognormvariate(0, noise))


@pytest.mark.parametrize("seed", range(5))
def test_it_learns_the_costs_and_the_jitter_from_noisy_steps(seed):
    run(learner := CostLearner(), rng := random.Random(seed), 1000, noise=0.1)
    for work in (random_step(rng) for _ in range(50)):
        assert learner.costs.step_s(work) == pytest.approx(TRUTH.step_s(work), rel=0.1)
    assert learner.costs.jitter == pytest.approx(0.2, abs=0.07)


def test_it_follows_a_machine_that_slows_down():
    run(learner := CostLearner(), rng := random.Random(0), 300)
    run(learner, rng, 1000, slowdown=5)
    assert learner.costs.step_s(MIXED) == pytest.approx(5 * TRUTH.step_s(MIXED), rel=0.1)


def test_long_decoding_and_a_pause_leave_the_cost_of_prompts_alone():
    run(learner := CostLearner(), rng := random.Random(0), 300)
    run(learner, rng, 5000, noise=0.05, step=lambda rng: Work.of_streams(2, 100))
    learner.observe(MIXED, 600)
    assert learner.costs.step_s(MIXED) == pytest.approx(TRUTH.step_s(MIXED), rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_any_times_give_finite_costs_that_are_not_negative(seed):
    learner, rng = CostLearner(), random.Random(seed)
    for _ in range(60):
        learner.observe(random_step(rng), rng.choice([0, 1e-9, 1e-3, 1, 1e5]))
        costs = learner.costs
        terms = [costs.base_s, *costs.token_s, costs.stream_s, costs.prompt_pair_s, costs.jitter]
        assert all(0 <= term < math.inf for term in terms)


def test_noisy_decode_steps_do_not_shrink_the_chunks():
    run(learner := CostLearner(), rng := random.Random(0), 300, noise=0.02)
    run(learner, rng, 1000, noise=0.3, step=lambda rng: Work.of_streams(2, 100))
    assert learner.costs.jitter < 0.15


def test_one_slow_step_shrinks_the_next_chunks_but_not_for_long():
    run(learner := CostLearner(), rng := random.Random(0), 300, noise=0.02)
    learner.observe(MIXED, 1.5 * TRUTH.step_s(MIXED))
    assert learner.costs.jitter == pytest.approx(0.5, abs=0.05)
    run(learner, rng, 10, noise=0.02)
    assert learner.costs.jitter < 0.15
