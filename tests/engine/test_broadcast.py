from engine.broadcast import BACKLOG, Broadcast


async def test_a_slow_subscriber_loses_the_oldest_entries_and_no_other_does():
    broadcast = Broadcast()
    with broadcast.subscribe() as slow, broadcast.subscribe() as quick:
        for number in range(1, BACKLOG + 11):
            broadcast.publish(-number)
            assert await anext(quick) == (number, -number)
        assert [await anext(slow) for _ in range(2)] == [(11, -11), (12, -12)]
    broadcast.publish(0)
    assert not broadcast._readers
