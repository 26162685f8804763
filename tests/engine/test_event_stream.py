from engine.event_stream import BACKLOG, EventStream


async def test_a_slow_subscriber_loses_the_oldest_entries_and_no_other_does():
    stream = EventStream()
    with stream.subscribe() as slow, stream.subscribe() as quick:
        for number in range(1, BACKLOG + 11):
            stream.publish(-number)
            assert await anext(quick) == (number, -number)
        assert [await anext(slow) for _ in range(2)] == [(11, -11), (12, -12)]
    stream.publish(0)
    assert not stream._readers
