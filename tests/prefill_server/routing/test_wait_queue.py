from types import SimpleNamespace

from common.addresses import Address
from load_balancer.node import Node
from prefill_server.routing.wait_queue import WaitQueue


def new_nodes():
    return [Node(Address("decode", port)) for port in range(2)]


def arriving(at):
    return SimpleNamespace(effective_arrival=at)


def anywhere(node):
    return True


async def test_the_oldest_request_is_first_even_if_it_joins_last():
    wait_queue, nodes = WaitQueue(), new_nodes()
    preempted, young, youngest = map(arriving, (1.0, 5.0, 6.0))

    def may_ask(*requests):
        return [not wait_queue.awaited_by_older(nodes, request) for request in requests]

    with wait_queue.join(young, anywhere) as waiter, wait_queue.join(youngest, anywhere):
        assert may_ask(young, youngest) == [True, False]
        with wait_queue.join(preempted, anywhere):
            assert may_ask(preempted, young) == [True, False]
            waiter.woken.clear()
        assert may_ask(young, youngest) == [True, False]
        assert waiter.woken.is_set()
    assert not wait_queue


async def test_a_waiter_holds_back_only_the_nodes_that_can_run_it():
    wait_queue, nodes = WaitQueue(), new_nodes()
    nodes[0].adapters = frozenset(["digest"])
    with wait_queue.join(arriving(1.0), lambda node: "digest" in node.adapters):
        assert wait_queue.awaited_by_older(nodes, arriving(2.0)) == {nodes[0]}
        nodes[1].adapters = nodes[0].adapters
        assert wait_queue.awaited_by_older(nodes, arriving(2.0)) == set(nodes)
    assert not wait_queue.awaited(nodes)
