"""A server that was itself paused blames no peer."""

import asyncio

import pytest

from tests.simulation.scenario import frozen, run_scenario, until


@pytest.mark.parametrize("pause_s", [5, 60])
def test_a_paused_prefill_server_blames_no_node_and_loses_no_request(pause_s):
    async def script(world):
        async with world.short_requests(server=0, clients=8) as outcomes:
            for _ in range(2):
                with frozen(world.server(0)):
                    await asyncio.sleep(pause_s)
                    for call in calls_to_nodes(world) if pause_s > 50 else ():
                        call.time_out_keepalive()
                await asyncio.sleep(world.chance.uniform(0.1, 1))
        assert not any(outcome.route.failovers for outcome in outcomes)
        assert [line for line in world.log if "decode node" in line] == []

    run_scenario(script, pools=[12, 12], servers=1, max_wait=300)


def calls_to_nodes(world):
    monitors = world.server(0).server.fleet._monitors.values()
    return [call for monitor in monitors for call in monitor._channel.calls]


def test_a_node_that_died_during_the_pause_is_still_found_out():
    async def script(world):
        async with world.short_requests(server=0):
            with frozen(world.server(0)):
                world.node(0).run(world.node(0).kill)
                await asyncio.sleep(6)
            await asyncio.sleep(1.5)
            assert "cannot be reached" in world.server(0).server.fleet.nodes[0].why_unusable
        world._start(world.nodes[0])

    run_scenario(script, pools=[32, 32], servers=1)


def test_a_paused_node_expires_no_lease():
    async def script(world):
        world.server(0).machine.step_s = 0.5  # so that the lease is open for a while
        request = world.ask(0, prompt_tokens=500, max_tokens=4)
        await until(lambda: world.node().engine.stats.blocks_used)
        lease = next(iter(world.node().server._node.leases.leases.values()))
        with frozen(world.server(0)), frozen(world.node()):  # as when their machine is suspended
            await asyncio.sleep(30)
        outcome = await request
        assert (outcome.ending, outcome.route.evictions) == ("finished", 0)
        await until(lambda: "ending" in lease.facts)
        assert (outcome.route.failovers, lease.facts["ending"]) == (0, "released")

    run_scenario(script, pools=[128], servers=1)
