from collections import Counter

from common.addresses import Address
from load_balancer.node import Load, Node
from load_balancer.policy import equal_weight, idleness, pick


def nodes(*loads):
    return [Node(Address("node", port), load=load) for port, load in enumerate(loads)]


def picks(candidates, weight, count, finish=True):
    ports = []
    for _ in range(count):
        ports.append((node := pick(candidates, weight)).address.port)
        node.own_requests += not finish
    return ports


def test_round_robin_takes_turns_whatever_the_load():
    ports = picks(nodes(Load(9), Load(0), Load(4)), equal_weight, 3000)
    assert all(len(set(ports[i : i + 3])) == 3 for i in range(0, 3000, 3))
    assert picks(nodes(Load(9), Load(0)), equal_weight, 6) == [0, 1, 0, 1, 0, 1]


def test_weights_are_spread_smoothly():
    ports = picks(nodes(Load(), Load(), Load()), lambda node: [4, 2, 2][node.address.port], 8)
    assert ports == [0, 1, 2, 0, 0, 1, 2, 0]


def test_weighted_favours_fewer_requests_and_more_room():
    assert Counter(picks(nodes(Load(3), Load(0)), idleness, 170)) == {0: 10, 1: 160}
    assert Counter(picks(nodes(Load(0, 9, 99), Load(0, 89, 99)), idleness, 100)) == {0: 10, 1: 90}


def test_a_burst_between_reports_evens_the_load():
    counts = Counter(picks(nodes(Load(10), Load(0)), idleness, 70, finish=False))
    assert abs((10 + counts[0]) - counts[1]) <= 2
