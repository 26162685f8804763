"""The order in which waiting requests get a full node's blocks. Times are simulated."""

import asyncio

import pytest

from decode_server import wait_queue
from kvrelay.v1 import decode_pb2
from prefill_server.routing.stage_stream import StageStream
from tests.simulation.scenario import run_scenario, until

POOL = 32  # blocks, of 4 tokens
LARGE = {"prompt_tokens": 100, "max_tokens": 4}
SMALL = {"prompt_tokens": 10, "max_tokens": 4}


def waiters(world):
    return len(world.node().server._node.wait_queue)


async def occupy(world, server=0):
    """Starts a request that leaves room for a small one but not a large one, for about 1 s."""
    task = world.ask(server, prompt_tokens=40, max_tokens=60)
    await until(lambda: world.node().engine.stats.tokens_generated)
    return task


@pytest.mark.parametrize("priority", [0, -10])
def test_a_large_request_is_not_starved_by_another_server_s_short_ones(priority):
    async def script(world):
        async with world.short_requests(server=0):
            large = await world.ask(1, priority=priority, **LARGE)
        assert large.ending == "finished"
        assert large.placed_at - large.started_at < 3

    run_scenario(script, pools=[POOL], max_wait=10)


def test_a_server_that_can_only_poll_is_not_starved_either(monkeypatch):
    def allocate(stream, request, *arguments, allocate=StageStream.allocate, **options):
        allocate(stream, request, *arguments, **options)
        if len(request.prompt) == LARGE["prompt_tokens"]:
            stream._outbox._queue[-1].allocate.ClearField("wait_ms")

    async def script(world):
        async with world.short_requests(server=0):
            assert (await world.ask(1, **LARGE)).ending == "finished"

    monkeypatch.setattr(StageStream, "allocate", allocate)
    run_scenario(script, pools=[POOL], max_wait=10)


def test_waiters_from_several_servers_are_served_by_priority_and_then_by_age():
    async def script(world):
        tasks = [await occupy(world)]
        await world.node().spawn(world.node().engine.set_paused(True))
        for server, priority in enumerate([1, 0, 0, -1]):
            tasks.append(world.ask(server, priority=priority, **LARGE))
            await until(lambda: waiters(world) == len(tasks) - 1)
        await world.node().spawn(world.node().engine.set_paused(False))
        outcomes = await asyncio.gather(*tasks[1:])
        assert sorted(range(4), key=lambda server: outcomes[server].placed_at) == [3, 1, 2, 0]

    run_scenario(script, pools=[POOL], servers=4)


@pytest.mark.slow
def test_two_busy_servers_share_a_node_evenly():
    async def script(world):
        world.server(0).machine.step_s = world.server(1).machine.step_s = 0.02
        async with world.short_requests(0) as first, world.short_requests(1) as second:
            before = len(first), len(second)
            await asyncio.sleep(30)  # long enough for the requests' lengths to even out
            served = len(first) - before[0], len(second) - before[1]
        assert min(served) > 0.8 * max(served)

    run_scenario(script, pools=[POOL])


@pytest.mark.parametrize("how", ["cancelled", "timed out", "frozen"])
def test_a_waiter_that_has_gone_holds_no_blocks_and_delays_nobody(how):
    async def script(world):
        occupant = await occupy(world)
        gone = world.ask(1, timeout_ms=500 * (how == "timed out"), **LARGE)
        await until(lambda: waiters(world))
        if how == "cancelled":
            gone.cancel()
        world.server(1).frozen = how == "frozen"
        later = await world.ask(0, **LARGE)
        assert later.placed_at - (await occupant).ended_at < (5 if how == "frozen" else 0.5)
        await asyncio.sleep(0.2)
        assert not world.node().engine.stats.blocks_used
        assert not any("fencing" in line for line in world.log)
        world.server(1).thaw()
        if how == "frozen":
            assert ((await gone).ending, (await gone).route.failovers) == ("finished", 0)

    run_scenario(script, pools=[POOL])


def test_blocks_that_a_waiter_never_claims_go_to_the_next(monkeypatch):
    def claim(stream, claim=StageStream.claim):
        claim(stream)
        if not ignored:
            ignored.append(stream._outbox._queue.pop())
            stream._outbox.put_nowait(decode_pb2.RelayRequest(heartbeat={}))

    async def script(world):
        ignored.clear()
        await occupy(world)
        outcomes = await asyncio.gather(world.ask(0, **LARGE), world.ask(1, **LARGE))
        assert ignored
        assert [(it.ending, it.route.failovers) for it in outcomes] == [("finished", 0)] * 2

    ignored = []
    monkeypatch.setattr(StageStream, "claim", claim)
    run_scenario(script, pools=[POOL])


def test_a_full_queue_keeps_its_oldest_waiters_and_loses_no_request(monkeypatch):
    async def script(world):
        await occupy(world)
        tasks = [world.ask(server, priority=-server, **LARGE) for server in range(4)]
        most = 0
        while not all(task.done() for task in tasks):
            most = max(most, waiters(world))
            await asyncio.sleep(0.01)
        assert most == 2
        assert {task.result().ending for task in tasks} == {"finished"}
        assert min(tasks, key=lambda task: task.result().placed_at) is tasks[3]

    monkeypatch.setattr(wait_queue, "MAX_WAITERS", 2)
    run_scenario(script, pools=[POOL], servers=4)


def test_a_request_that_waits_for_the_large_node_leaves_the_small_one_to_others():
    async def script(world):
        occupant = world.ask(0, prompt_tokens=200, max_tokens=300)
        await until(lambda: world.node().engine.stats.tokens_generated)
        large = world.ask(0, prompt_tokens=400, max_tokens=4)
        await until(lambda: world.server(0).server._context.wait_queue)
        small = await asyncio.gather(*(world.ask(0, **SMALL) for _ in range(12)))
        assert not (occupant.done() or large.done())
        assert {outcome.route.decode_node for outcome in small} == {str(world.nodes[1])}
        assert (await large).ending == "finished"

    run_scenario(script, pools=[128, 16], servers=1)
