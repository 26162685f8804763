"""What elastic placement does when a node turns out slower, or colder, than it expected."""

import pytest

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.routing.router import Router
from tests.simulation.scenario import run_scenario

ELASTIC = {"servers": 1, "split": "elastic", "target_ttft": 100, "target_itl": 10}


@pytest.mark.parametrize(("hold_s", "first_tokens"), [(5, 2), (0.001, 1)])
def test_a_held_first_token_goes_with_the_second_or_when_the_hold_ends(
    monkeypatch, hold_s, first_tokens
):
    async def script(world):
        world.node().machine.step_s = 0.5
        outcome = await world.ask(0, prompt_tokens=10, max_tokens=4)
        counts = [len(it.token_ids) for it in outcome.messages if it.token_ids]
        assert (counts[0], sum(counts)) == (first_tokens, 4)

    monkeypatch.setattr(Router, "first_token_hold_s", lambda *_: hold_s)
    run_scenario(script, pools=[32], **ELASTIC)


@pytest.mark.parametrize(
    ("node_blocks", "placement"), [(2000, pb.ROUTE_PLACEMENT_NODE), (128, pb.ROUTE_PLACEMENT_SPLIT)]
)
def test_a_prompt_goes_to_the_node_that_had_it_only_if_that_still_has_it(node_blocks, placement):
    async def script(world):
        prompts = [[first] * 200 for first in (1, 2, 3, 4, 5, 6, 7, 8, 1)]
        for prompt in prompts:  # They overflow the prefill server's cache.
            outcome = await world.ask(0, prompt=prompt, max_tokens=4)
        assert (outcome.route.placement, outcome.route.failovers) == (placement, 0)

    run_scenario(script, pools=[node_blocks], **ELASTIC)
