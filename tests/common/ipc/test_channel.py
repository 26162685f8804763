import asyncio
import contextlib
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.ipc.channel import Channel
from common.ipc.codec import Codec


@dataclass(frozen=True, kw_only=True)
class Box:
    content: object


class Pair(NamedTuple):
    left: object
    right: object


CODEC = Codec([Box, Pair, ValueError])
keys = st.integers() | st.text(st.characters()) | st.binary() | st.builds(range, st.integers(0, 9))
values = st.recursive(
    keys | st.none() | st.booleans() | st.floats(allow_nan=False) | st.just(Path("a/b")),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner)
        | st.frozensets(keys)
        | st.builds(Box, content=inner)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(values)
def test_a_value_comes_back_equal_and_of_its_own_type(value):
    assert (copy := CODEC.unpack(CODEC.pack(value))) == value
    assert type(copy) is type(value)


def test_an_array_comes_back_writable_and_an_unknown_type_is_refused():
    copy = CODEC.unpack(CODEC.pack(array := np.arange(6, dtype=np.float32).reshape(3, 2).T))
    assert copy.flags.writeable and copy.dtype == array.dtype and (copy == array).all()
    with pytest.raises(TypeError, match="socket"), socket.socket() as unknown:
        CODEC.pack([unknown])


@pytest.fixture
async def ends():
    sockets = socket.socketpair()
    yield [Channel(it, peer="the peer", codec=CODEC, failure=ConnectionError) for it in sockets]
    for connection in sockets:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    await asyncio.sleep(0.01)


async def test_messages_keep_their_order_past_one_that_fills_the_socket(ends):
    seen = []
    ends[1].serve({"note": seen.append, "count": lambda: len(seen)})
    for item in (1, large := bytes(8 << 20), 3):
        ends[0].notify("note", item)
    assert await ends[0].call("count") == 3 and seen == [1, large, 3]


async def test_a_known_error_is_raised_and_another_is_only_logged(ends, caplog):
    async def fail(kind):
        raise {"known": ValueError, "other": KeyError}[kind]("a secret")

    ends[1].serve({"fail": fail})
    with pytest.raises(ValueError, match="a secret"):
        await ends[0].call("fail", "known")
    with pytest.raises(ConnectionError, match="internal error"):
        await ends[0].call("fail", kind="other")
    assert caplog.text.count("Traceback") == 1


async def test_a_hold_ends_with_its_block_its_cancellation_or_its_process(ends):
    lock = asyncio.Lock()
    ends[1].serve({"lock": lambda: lock})

    async def hold_forever():
        async with ends[0].hold("lock"):
            await asyncio.Future()

    async with ends[0].hold("lock"):
        waiting = asyncio.create_task(hold_forever())
        await asyncio.sleep(0.01)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert lock.locked()
    assert not lock.locked()

    ends[1].serve({"hang": asyncio.Future})
    async with ends[0].hold("lock"):
        pending = asyncio.create_task(ends[0].call("hang"))
        await asyncio.sleep(0.01)
        ends[0]._socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ConnectionError, match="the peer is gone"):
            await pending
        await asyncio.wait_for(lock.acquire(), 5)


async def test_a_long_backlog_ends_the_channel_only_if_the_peer_has_stopped_reading(
    ends, monkeypatch
):
    monkeypatch.setattr("common.ipc.channel.MAX_UNSENT_BYTES", 1 << 10)
    ends[1].serve({"size": len})
    ends[0].notify("size", large := bytes(4 << 20))
    assert await ends[0].call("size", large) == len(large)
    monkeypatch.setattr("common.ipc.channel.MAX_UNREAD_S", -1)
    ends[0].notify("size", large)
    with pytest.raises(ConnectionError, match="the peer is gone"):
        await ends[0].call("size", b"")
