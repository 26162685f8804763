from collections import Counter

import pytest

from common.addresses import Address
from load_balancer.node import Node, Occupancy
from load_balancer.policy import MAX_ASKED, Balancer, Hints, Rotation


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
    fleet = nodes(Occupancy(9), Occupancy(0), Occupancy(4))
    assert picks(fleet, 6, weighted=False) == [0, 1, 2, 0, 1, 2]
    assert picks(fleet, 4, weighted=False, accept=lambda node: node is not fleet[1]) == [0, 2, 0, 2]
    assert Balancer(fleet, weighted=True).pick(lambda _: False, Hints()) is None


def test_weights_are_spread_smoothly():
    rotation = Rotation(nodes(Occupancy(), Occupancy()), lambda node: [3, 1.5][node.address.port])
    assert [rotation.next(accept_all).address.port for _ in range(9)] == [0, 0, 1] * 3


def test_weighted_favours_fewer_requests_and_more_free_blocks():
    assert Counter(picks(nodes(Occupancy(0), Occupancy(3)), 170)) == {0: 160, 1: 10}
    assert Counter(
        picks(
            nodes(
                Occupancy(free_blocks=79, total_blocks=99),
                Occupancy(free_blocks=9, total_blocks=99),
            ),
            90,
        )
    ) == {0: 80, 1: 10}


def test_a_burst_between_reports_evens_the_load():
    counts = Counter(picks(nodes(Occupancy(0), Occupancy(10)), 70, finish=False))
    assert abs(counts[0] - (10 + counts[1])) <= 2


def test_the_only_acceptable_node_is_found_however_loaded():
    fleet = nodes(Occupancy(0), Occupancy(10**6), Occupancy(0))
    balancer = Balancer(fleet, weighted=True)
    for _ in range(7):
        balancer.pick(accept_all, Hints())
        assert balancer.pick(lambda node: node is fleet[1], Hints()) == (fleet[1], "balanced")


@pytest.mark.parametrize("known_by", ["memory", "asking", "routing key"])
def test_a_node_with_affinity_is_preferred_until_it_is_loaded(known_by):
    fleet, keys = nodes(Occupancy(), Occupancy(), Occupancy()), [b"a", b"b", b"x", b"y"]
    balancer, home, why = Balancer(fleet, weighted=True), fleet[2], "prefix"
    hints = Hints("", keys, held={fleet[1]: 1, home: 2} if known_by == "asking" else {})
    if known_by == "memory":
        balancer.remember(home, Hints("", [b"a", b"b", b"c"]))
    elif known_by == "routing key":
        home, why = balancer.pick(accept_all, hints := Hints("chat 1"))
        assert why == "routing_key"
    home.own_requests = 1
    assert {balancer.pick(accept_all, hints) for _ in range(6)} == {(home, why)}
    assert balancer.pick(lambda node: node is not home, hints)[0] is not home
    assert balancer.pick(accept_all, Hints("", [b"a", b"p", b"q", b"r"]))[1] == "balanced"
    home.own_requests = 2
    assert balancer.pick(accept_all, hints)[1] == "balanced"


def test_servers_agree_on_routing_keys_whatever_they_have_seen_and_few_move_with_the_fleet():
    def homes(fleet):
        balancer = Balancer(fleet, weighted=True)
        return [balancer.pick(accept_all, Hints(f"chat {n}"))[0].address.port for n in range(1000)]

    fleet = nodes(*[Occupancy()] * 5)
    before = homes(fleet)
    assert before == homes(fleet[::-1]) and min(map(before.count, range(5))) > 160
    assert all(old in (new, 4) for old, new in zip(before, homes(fleet[:4]), strict=True))


def test_in_a_large_fleet_another_server_asks_few_nodes_and_finds_each_conversation():
    fleet = nodes(*[Occupancy()] * 200)
    first, second, used = (
        Balancer(fleet, weighted=True),
        Balancer(fleet[::-1], weighted=True),
        set(),
    )
    for number in range(400):
        keys = [b"system", *(f"{number} {block}".encode() for block in range(150))]
        used.add(node := first.pick(accept_all, Hints("", keys[: 5 + number % 30]))[0])
        asked = second.likely_holders(Hints("", keys))
        assert node in asked and len(asked) <= MAX_ASKED
    assert len(used) > 150
