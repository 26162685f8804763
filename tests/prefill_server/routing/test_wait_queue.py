from prefill_server.routing.wait_queue import WaitQueue


async def test_the_oldest_request_is_first_even_if_it_joins_last():
    wait_queue = WaitQueue()
    async with wait_queue.join(5.0) as young, wait_queue.join(6.0) as youngest:
        assert (young.is_set(), youngest.is_set()) == (True, False)
        async with wait_queue.join(1.0) as preempted:
            assert (preempted.is_set(), young.is_set()) == (True, False)
        assert (young.is_set(), youngest.is_set()) == (True, False)
    assert not wait_queue
