"""Chunks under an ITL target, and the load that the scheduler reports."""

import random

import pytest

from common.latency.costs import StepCosts, Work
from common.latency.targets import step_limit_s
from engine.config import SchedulerConfig
from engine.messages import Adopt, JobInput, NoRoom, Release, Reserve, Reserved, Run
from engine.plan import step_work
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

COSTS = StepCosts(base_s=0.01, token_s=(0, 0.001, 0), prompt_pair_s=1e-6, context_token_s=2e-6)


def new_scheduler(**sizes):
    defaults = {"num_blocks": 2000, "block_size": 16, "max_num_seqs": 16, "token_budget": 512}
    config = SchedulerConfig(**defaults | sizes, default_stall_tokens=48)
    return Scheduler(config, step_costs=lambda: COSTS)


def add(scheduler, job_id, tokens, *, target_itl_s, command=Reserve):
    scheduler.handle(command(job_id, JobInput([job_id] * tokens, target_itl_s=target_itl_s)))


def step(scheduler, max_tokens=10**4):
    chunks = scheduler.plan()
    scheduler.complete(chunks, [0] * len(chunks))
    for job_id, event in scheduler.take_events():
        if isinstance(event, Reserved):
            scheduler.handle(Run(job_id, SamplingParams(max_tokens)))
    return step_work(chunks)


def steps_of_a_prompt_beside_a_stream(target_itl_s, **sizes):
    add(scheduler := new_scheduler(**sizes), 0, 8, target_itl_s=target_itl_s)
    step(scheduler), step(scheduler)
    add(scheduler, 1, 3000, target_itl_s=None)
    step(scheduler)
    steps = []
    while scheduler.load().work.prompt_tokens:
        steps.append(step(scheduler))
    return steps[:-1]


@pytest.mark.parametrize("target_itl_s", [0.05, 0.2, 0.4])
def test_chunks_fill_the_target_and_shrink_as_the_context_grows(target_itl_s):
    steps, limit_s = (
        steps_of_a_prompt_beside_a_stream(target_itl_s),
        step_limit_s(COSTS, target_itl_s),
    )
    assert all(0.9 * limit_s < COSTS.step_s(it) <= limit_s for it in steps)
    assert steps[0].prompt_tokens > 2 * steps[-1].prompt_tokens


def test_a_fixed_size_applies_without_a_target_or_when_it_is_asked_for():
    assert {it.prompt_tokens for it in steps_of_a_prompt_beside_a_stream(None)} == {48}
    capped = steps_of_a_prompt_beside_a_stream(0.4, max_stall_tokens=20)
    assert {it.prompt_tokens for it in capped} == {20}


def test_a_prompt_advances_when_the_streams_alone_fill_the_target():
    assert 1000 < len(steps_of_a_prompt_beside_a_stream(0.0101)) <= 3000


def test_only_an_adopted_prompt_is_chunked_on_an_engine_with_no_stream():
    for command, is_short in ((Reserve, False), (Adopt, True)):
        add(scheduler := new_scheduler(), 0, 600, target_itl_s=0.1, command=command)
        step(scheduler)
        assert (COSTS.step_s(step(scheduler)) < 0.1) == is_short


def test_a_prompt_that_does_not_fit_is_not_adopted():
    add(scheduler := new_scheduler(num_blocks=4), 0, 100, target_itl_s=0.1, command=Adopt)
    assert scheduler.take_events() == [(0, NoRoom())]
    assert scheduler.load().work == Work()


@pytest.mark.parametrize("seed", range(10))
def test_the_load_counts_what_is_left_and_returns_to_nothing(seed):
    rng, scheduler = random.Random(seed), new_scheduler(max_num_seqs=4, token_budget=64)
    empty, lengths = scheduler.load(), [rng.randint(1, 300) for _ in range(12)]
    for job_id, tokens in enumerate(lengths):
        add(scheduler, job_id, tokens, target_itl_s=rng.choice([None, 0.05]))
    for _ in range(rng.randint(0, 60)):
        left = sum(lengths) - scheduler.prompt_tokens_computed
        assert scheduler.load().work.prompt_tokens == left
        step(scheduler, max_tokens=5)
    for job_id in range(len(lengths)):
        scheduler.handle(Release(job_id))
    assert scheduler.load() == empty
