import asyncio

import pytest

from common.server.grpc_writer import WriteBehind


class Stream:
    def __init__(self):
        self.begun, self.done = [], None

    async def write(self, message):
        assert not self.done or self.done.done(), "gRPC allows one write at a time"
        self.begun.append(message)
        self.done = asyncio.Future()
        await self.done


async def test_a_write_returns_at_once_and_the_next_waits_for_it():
    async with WriteBehind((stream := Stream()).write) as writer:
        await writer.write(1)
        second = asyncio.create_task(writer.write(2))
        await asyncio.sleep(0.01)
        assert stream.begun == [1]
        stream.done.set_result(None)
        await second
        assert stream.begun == [1, 2]
        asyncio.get_running_loop().call_later(0.01, stream.done.set_result, None)
    assert stream.done.done()


@pytest.mark.parametrize("writes_again", [False, True])
async def test_a_failed_write_is_raised_by_the_next_call_or_at_the_end(writes_again):
    with pytest.raises(ConnectionError):
        async with WriteBehind((stream := Stream()).write) as writer:
            await writer.write(1)
            stream.done.set_exception(ConnectionError())
            if writes_again:
                await writer.write(2)
    assert stream.begun == [1]


async def test_another_error_is_not_held_up_for_long_by_a_client_that_reads_nothing():
    with pytest.raises(KeyError):
        async with WriteBehind((stream := Stream()).write) as writer:
            await writer.write(1)
            raise KeyError
    assert stream.done.cancelled()
