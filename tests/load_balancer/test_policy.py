from collections import Counter

import pytest

from common.addresses import Address
from load_balancer.node import Load, Node
from load_balancer.policy import Balancer, Hints, Rotation


def nodes(*loads):
    return [Node(Address("node", port), load=load) for port, load in enumerate(loads)]


def accept_all(node):
    return True


def picks(fleet, count, weighted=True, finish=True, accept=accept_all):
    balancer, ports = Balancer(fleet, weighted), []
    for _ in range(count):
        node, _ = balancer.pick(accept, Hints())
        ports.append(node.address.port)
        node.own_requests += not finish
    return ports


def test_round_robin_ignores_load_and_skips_rejected_nodes():
    fleet = nodes(Load(9), Load(0), Load(4))
    assert picks(fleet, 6, weighted=False) == [0, 1, 2, 0, 1, 2]
    assert picks(fleet, 4, weighted=False, accept=lambda node: node is not fleet[1]) == [0, 2, 0, 2]
    assert Balancer(fleet, weighted=True).pick(lambda _: False, Hints()) is None


def test_weights_are_spread_smoothly():
    rotation = Rotation(nodes(Load(), Load()), lambda node: [3, 1.5][node.address.port])
    assert [rotation.next(accept_all).address.port for _ in range(9)] == [0, 0, 1] * 3


def test_weighted_favours_fewer_requests_and_more_free_blocks():
    assert Counter(picks(nodes(Load(0), Load(3)), 170)) == {0: 160, 1: 10}
    assert Counter(
        picks(
            nodes(Load(free_blocks=79, total_blocks=99), Load(free_blocks=9, total_blocks=99)), 90
        )
    ) == {0: 80, 1: 10}


def test_a_burst_between_reports_evens_the_load():
    counts = Counter(picks(nodes(Load(0), Load(10)), 70, finish=False))
    assert abs(counts[0] - (10 + counts[1])) <= 2


def test_the_only_acceptable_node_is_found_however_loaded():
    fleet = nodes(Load(0), Load(10**6), Load(0))
    balancer = Balancer(fleet, weighted=True)
    for _ in range(7):
        balancer.pick(accept_all, Hints())
        assert balancer.pick(lambda node: node is fleet[1], Hints()) == (fleet[1], "balanced")


@pytest.mark.parametrize(
    ("hints", "why"),
    [(Hints("chat 1"), "routing_key"), (Hints("", [b"a", b"b", b"x", b"y"]), "prefix")],
)
def test_a_node_with_affinity_is_preferred_until_it_is_loaded(hints, why):
    fleet = nodes(Load(), Load(), Load())
    balancer = Balancer(fleet, weighted=True)
    balancer.remember(fleet[2], Hints("chat 1", [b"a", b"b", b"c"]))
    fleet[2].own_requests = 1
    assert {balancer.pick(accept_all, hints) for _ in range(6)} == {(fleet[2], why)}
    assert balancer.pick(lambda node: node is fleet[0], hints) == (fleet[0], "balanced")
    assert balancer.pick(accept_all, Hints("chat 2", [b"a", b"x", b"y", b"z"]))[1] == "balanced"
    fleet[2].own_requests = 2
    assert balancer.pick(accept_all, hints)[1] == "balanced"
