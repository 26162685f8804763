from prefill_server.routing.wait_queue import Line


async def test_the_oldest_request_is_first_even_if_it_joins_last():
    line = Line()
    async with line.join(5.0) as young, line.join(6.0) as youngest:
        assert (young.is_set(), youngest.is_set()) == (True, False)
        async with line.join(1.0) as evicted:
            assert (evicted.is_set(), young.is_set()) == (True, False)
        assert (young.is_set(), youngest.is_set()) == (True, False)
    assert not line
