"""The scheduler's side of loading and saving, on pools that record each slot's tokens."""

import random

import pytest

from engine.kv_cache.block_pool import BlockHashes
from engine.kv_cache.prefix import PrefixKeys
from engine.messages import (
    CacheKeyExtras,
    Commit,
    JobInput,
    Park,
    Preempted,
    Release,
    Reserve,
    Run,
    Saved,
)
from engine.sampling.params import SamplingParams
from tests.engine.kv_cache.test_groups import SIZE, Node


def chain(tokens):
    return BlockHashes(CacheKeyExtras(), SIZE).of(tokens)


def run_to_the_end(node, job_id, max_tokens=3):
    node.scheduler.handle(Run(job_id, SamplingParams(max_tokens)))
    while job_id in node.scheduler.admitted:
        node.step()


@pytest.mark.parametrize("seed", range(20))
def test_any_part_of_another_pools_cache_can_be_loaded_even_if_the_load_fails(seed):
    chance, loaded_blocks = random.Random(seed), 0
    windows, state = chance.choice([(0,), (6,), (0, 5, 5)]), chance.choice([0, 3])
    source = Node(windows, 2000, state_blocks=state)
    node = Node(windows, 40 * len(windows) + 6 * state, state_blocks=state)
    stem, prefix = [chance.randrange(3) for _ in range(70)], PrefixKeys(node.groups, SIZE)
    for _ in range(25):
        prompt = [*stem[: chance.randint(0, 70)], *[chance.randrange(3)] * chance.randint(1, 20)]
        source.run_alone(prompt, max_tokens=9)
        loadable = {key for key in source.scheduler.pool.keys() if chance.random() < 0.99}  # noqa: SIM118
        outputs = chance.choice([{0: []}, {0: [1], 1: [2, 2]}])
        while True:
            reserved = node.ask(Reserve(0, JobInput(prompt, outputs=outputs), loadable=loadable))
            filled = {key for key in reserved.to_load if chance.random() < 0.98}
            source.copy(
                node, [(source.scheduler.pool.find(it), reserved.to_load[it], 1) for it in filled]
            )
            node.scheduler.handle(Commit(0, filled))
            if not (lost := reserved.to_load.keys() - filled):
                break
            node.scheduler.handle(Release(0))
            loadable -= lost
        reusable = chain(prompt)[: (len(prompt) - 1) // SIZE]
        assert reserved.cached_blocks >= prefix.count_resumable(reusable, loadable.__contains__)
        loaded_blocks += reserved.loaded_blocks
        run_to_the_end(node, 0, max_tokens=4)
        assert node.scheduler.pool.used == 0
    assert loaded_blocks


@pytest.mark.parametrize("first_is_slow", [False, True])
def test_a_prefix_that_is_being_loaded_is_awaited_while_other_prompts_pass(first_is_slow):
    node, prompt = Node((0,), 100), list(range(41))
    assert len(node.ask(Reserve(0, JobInput(prompt), loadable=chain(prompt))).to_load) == 10
    node.scheduler.handle(Reserve(1, JobInput(prompt), loadable=chain(prompt)))
    node.scheduler.handle(Reserve(2, JobInput([7] * 9)))
    assert [job_id for job_id, _ in node.step()] == [2]
    node.scheduler.handle(Park(0) if first_is_slow else Commit(0, chain(prompt)))
    ((job_id, reserved),) = node.step()
    assert (job_id, reserved.cached_blocks, len(reserved.to_load)) == (1, 10, 10 * first_is_slow)


def test_a_stream_waits_for_blocks_that_are_being_saved_and_is_not_preempted():
    node = Node((0,), 10)
    node.run_alone(old := list(range(29)))
    saving = node.scheduler.hold_for_saving(chain(old))
    node.ask(Reserve(0, JobInput([9])))
    node.scheduler.handle(Run(0, SamplingParams(30)))
    events = [event for _ in range(30) for _, event in node.step()]
    assert len(events) == 3 * SIZE
    node.scheduler.handle(Saved([*saving.values()]))
    events += [event for _ in range(30) for _, event in node.step()]
    assert len(events) == 30 and Preempted() not in events
