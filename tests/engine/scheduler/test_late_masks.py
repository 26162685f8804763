"""Overlap scheduling with grammar masks that come late, at random."""

import random
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace

import pytest

from engine.config import ONE_GROUP, SchedulerConfig
from engine.messages import JobInput, Reserve, Run, Token
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

MAX_TOKENS = 20


class LateMasks:
    def __init__(self, rng):
        self._rng, self._late = rng, []

    def update(self, requests):
        self._late.append((future := Future(), requests))
        self.maybe_finish()
        return future

    def maybe_finish(self):
        if self._late and self._rng.random() < 0.6:
            future, requests = self._late.pop()
            for request in requests:
                request.matcher.length = request.length
            future.set_result(None)

    def close(self):
        pass


@pytest.mark.parametrize("state_blocks", [0, 1])
def test_no_token_has_a_stale_mask_and_no_state_takes_a_token_twice(state_blocks):
    groups = replace(ONE_GROUP, state_blocks=state_blocks)
    for seed in range(300):
        masks = LateMasks(rng := random.Random(seed))
        config = SchedulerConfig(
            num_blocks=128, block_size=4, max_num_seqs=8, token_budget=8, groups=groups
        )
        scheduler = Scheduler(config, find_grammar=lambda _, masks=masks: lambda: masks)
        outputs = {
            choice: [choice] * rng.randrange(1, 13) for choice in range(rng.choice([1, 2, 3]))
        }
        scheduler.handle(Reserve(0, JobInput([1, 2, 3], outputs=outputs)))
        assert not scheduler.plan()
        scheduler.handle(Run(0, SamplingParams(MAX_TOKENS), grammar_id=0))
        running, counts = [], defaultdict(int)
        for _ in range(400):
            masks.maybe_finish()
            if not running:
                scheduler.request_masks()
                running = scheduler.plan()
                check(running)
                continue
            earlier, running = running, scheduler.plan_overlapped(running)
            scheduler.complete(earlier, [5] * sum(len(it.sample_requests) for it in earlier))
            scheduler.request_masks()
            scheduler.settle(running)
            check(running)
            for _, event in scheduler.take_events():
                if isinstance(event, Token):
                    counts[event.choice] += 1
        assert counts == {choice: MAX_TOKENS - len(it) for choice, it in outputs.items()}, seed


def check(chunks):
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.is_void:
            assert sequence.has_ended or not sequence.state
        elif chunk.sample_requests:
            assert sequence.matcher.length == len(sequence.tokens)
