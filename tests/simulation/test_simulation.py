"""Every request ends once, with its calm tokens, and no block leaks or has two owners."""

from collections import Counter

import pytest

from decode_server.leases import LeaseTable
from prefill_server.routing.placement import Placement
from serving.tensor_parallel.leader import TPLeader
from tests.simulation.world import simulate

SCHEDULES, IN_A_TEST = 2000, 100


@pytest.mark.parametrize(
    "first",
    [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(IN_A_TEST, SCHEDULES, IN_A_TEST))],
)
def test_random_schedules_of_faults_break_no_promise(first):
    seen = sum((simulate(seed) for seed in range(first, first + IN_A_TEST)), Counter())
    for event in ("finished", "cancelled", "ABORTED", "QUEUE_FULL", "failovers", "evictions"):
        assert seen[event], event
    assert seen["speculating steps"] and seen["fetches"] > IN_A_TEST / 4
    assert seen["ROUTE_REASON_PREFILL_BUSY"] and seen["ROUTE_REASON_DECODE_BUSY"]


def test_a_schedule_repeats():
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


async def release_without_a_fence(table, lease):
    table._release_blocks(lease.job_id)


def release_the_source_under_its_puts(placement, close=Placement.close):
    close(placement)
    if placement._push:
        placement._context.engine.release(placement._job_id)


async def skip_the_fence(ranks, link_set, cause):
    pass


def free_blocks_that_are_loading(placement, close=Placement.close):
    placement._loading = None
    close(placement)


def keep_the_blocks_after_a_refusal(placement, close=Placement.close):
    if placement._destination or not placement.node:
        close(placement)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (LeaseTable, "_release_when_fenced", release_without_a_fence, "a put landed"),
        (Placement, "close", release_the_source_under_its_puts, "another request's KV"),
        (Placement, "close", keep_the_blocks_after_a_refusal, "leaked|lost"),
        pytest.param(TPLeader, "fence_links", skip_the_fence, "a put", marks=pytest.mark.slow),
        (Placement, "close", free_blocks_that_are_loading, "a put"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, bug, finding):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(SCHEDULES):
            simulate(seed)
