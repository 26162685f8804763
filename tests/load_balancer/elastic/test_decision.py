import pytest

from common.addresses import Address
from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from common.latency.targets import Targets
from load_balancer.elastic import decision
from load_balancer.elastic.decision import Candidate, Demand
from load_balancer.elastic.placer import CANDIDATES, Placer
from load_balancer.node import Node

# A step takes 10 ms, and 1 ms for each token. So 89 streams just keep the ITL target.
COSTS = StepCosts(base_s=0.01, token_s=(0.001, 0, 0))
TARGETS = Targets(ttft_s=2, itl_s=0.1)
REQUEST = Demand(tokens=300)
A, B = Node(Address("node", 0), ""), Node(Address("node", 1), "")


def load(prompts=0, streams=0, free_tokens=10**6):
    work = Work.of_prompt(0, prompts).plus(Work.of_streams(streams, 100))
    return EngineLoad(COSTS, work, free_tokens, free_sequences=100, token_budget=512)


def for_prompt(here, *candidates, demand=REQUEST):
    found = decision.node_for_prompt(
        demand, here=here, candidates=candidates, targets=TARGETS, is_overloaded=False
    )
    return found.candidate and (found.candidate.node, found.reason)


def for_stream(here, *loads, prompt_demand=0):
    candidates = list(map(Candidate, (A, B), loads))
    return decision.node_for_stream(
        REQUEST, here=here, prompt_demand=prompt_demand, candidates=candidates, targets=TARGETS
    )


def test_with_slack_a_request_is_split_to_the_balancers_pick():
    assert for_prompt(load(prompts=200), Candidate(A, load())) is None
    assert for_stream(load(prompts=300), load(streams=10), load()) is A


def test_a_queue_of_prompts_sends_the_next_to_the_quickest_node():
    nodes = Candidate(A, load(streams=60)), Candidate(B, load(streams=5))
    assert for_prompt(load(prompts=1500), *nodes) == (B, "prefill_busy")
    assert for_prompt(load(free_tokens=100), *nodes) == (B, "prefill_busy")


@pytest.mark.parametrize(
    "node", [load(streams=85), load(prompts=3000), load(free_tokens=100), None], ids=str
)
def test_a_slower_full_or_older_node_is_not_given_a_prompt(node):
    assert for_prompt(load(prompts=1500), Candidate(A, node)) is None


def test_late_prompts_spare_the_nodes_until_most_prompts_are_late():
    node = Node(Address("node", 2), "", reported_load=load(prompts=2500))
    placer = Placer([node], TARGETS, block_size=16, clock=lambda: 0)
    choices = [
        placer.place_prompt(REQUEST, here=load(prompts=9000), accept=bool, holder=None)
        for _ in range(20)
    ]
    assert all(it.is_late for it in choices)
    assert not choices[1].candidate and choices[-1].candidate.node is node


def test_a_prompt_goes_where_it_is_cached():
    holder = Candidate(A, load(streams=5), cached_tokens=288)
    assert for_prompt(load(), holder) == (A, "node_cached")
    assert for_prompt(load(), holder, demand=Demand(tokens=300, cached_here=288)) is None


def test_a_stream_stays_only_if_the_nodes_are_worse_off():
    assert for_stream(load(), load(streams=70), load(streams=10)) is B
    assert for_stream(load(), load(streams=70)) is None
    assert for_stream(load(streams=75), load(streams=70)) is A
    assert for_stream(load(), load(streams=50), prompt_demand=0.9) is A
    assert for_stream(load(streams=75), load(free_tokens=0)) is None
    assert for_stream(load(), None) is A


def test_a_kept_stream_moves_when_prompts_are_late_and_a_node_has_room():
    def moves(here, node):
        candidates = [Candidate(A, node)]
        return decision.should_leave(REQUEST, here=here, candidates=candidates, targets=TARGETS)

    assert moves(load(prompts=1500, streams=20), load())
    assert moves(load(prompts=10, streams=20, free_tokens=-1), load())
    assert not moves(load(prompts=100, streams=20), load())
    assert not moves(load(prompts=1500, streams=20), load(streams=80))


def test_a_first_token_waits_only_for_a_busy_node_and_within_the_ttft_target():
    def holds(node, waited_s=0.5):
        return decision.first_token_hold_s(waited_s=waited_s, node=node, targets=TARGETS) > 0

    assert holds(load(prompts=100)) and holds(load(streams=60))
    assert not (holds(load(streams=5)) or holds(None) or holds(load(prompts=100), waited_s=1.9))


def test_a_decision_looks_at_few_nodes_and_later_ones_reach_the_rest():
    nodes = [Node(Address("node", n), "", reported_load=load(streams=80)) for n in range(1000)]
    nodes[500].reported_load, asked = load(), []
    placer = Placer(nodes, TARGETS, block_size=16, clock=lambda: 0.0)

    def accept(node):
        asked.append(node)
        return True

    found = [
        placer.place_prompt(REQUEST, here=load(prompts=1500), accept=accept, holder=None)
        for _ in range(1000 // CANDIDATES)
    ]
    assert len(asked) == len(set(asked)) == 1000
    assert [it.candidate.node for it in found if it.candidate] == [nodes[500]]
