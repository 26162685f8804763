import asyncio
import contextlib
import random
import socket

import numpy as np
import pytest

from common.addresses import Address
from common.errors import StartupError
from common.settings import ServerSettings
from kv_transfer import transports
from kv_transfer.interface import TransferError
from kv_transfer.push import LinkPush
from kv_transfer.ucx import selector
from tests.kv_transfer.pairs import MB, TRANSPORTS, connected, pool, ready

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


async def test_kv_crosses_ipv6(transport):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    (source, sent), (target, got) = pool(1), pool(1)
    sent[:] = 7
    async with connected(transport, source, target, host="::1") as (link, receiver):
        (push := LinkPush(link, receiver.region)).put([(0, 0, MB)], ready)
        await push.finish()
    assert (got == 7).all()


async def test_scattered_ranges_land_exactly(transport):
    (source, sent), (target, got), chance = pool(8), pool(8), random.Random(0)
    sent[:] = np.frombuffer(chance.randbytes(8 * MB), np.uint8)
    expected, at = got.copy(), 0
    async with connected(transport, source, target) as (link, receiver):
        push = LinkPush(link, receiver.region)
        for sizes in ([1, 7, 12288], [3 * MB + 5], [4096] * 50):
            ranges = []
            for size in sizes:
                at, start = at + chance.randrange(99), chance.randrange(4 * MB)
                ranges.append((start, at, size))
                expected[at : at + size], at = sent[start : start + size], at + size
            push.put(ranges, ready)
        await push.finish()
        push.put([(0, 7 * MB, 100)], ready)
        await push.finish()
    assert (got == expected).all()
    assert push.size_bytes == 12296 + 3 * MB + 5 + 50 * 4096


@pytest.mark.parametrize("lanes", ["tcp", "shared memory"])
@pytest.mark.parametrize("attempt", range(4))
async def test_no_byte_lands_after_a_fence(transport, lanes, attempt, monkeypatch):
    if lanes != "tcp":
        monkeypatch.setenv("UCX_POSIX_ERROR_HANDLING", "y")
        monkeypatch.setenv("UCX_SYSV_ERROR_HANDLING", "y")
    (source, sent), (target, got) = pool(4), pool(4)
    sent[:] = 1
    async with connected(transport, source, target) as (link, receiver):
        push = LinkPush(link, receiver.region)
        for _ in range(2000):
            push.put([(0, 0, 4 * MB)], ready)
        while not got[-1]:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert receiver.is_open(link.epoch)
        fence = asyncio.ensure_future(receiver.fence(link.epoch))
        if not (await asyncio.wait([fence], timeout=0.5))[0]:
            assert lanes != "tcp"
            link.close("a writer that cannot be fenced is waited for")
        await fence
        got[:] = 0
        assert not receiver.is_open(link.epoch)
        with pytest.raises(TransferError):
            await push.finish()
        assert not link.open
        assert not got.any()


async def test_a_closed_link_fails_its_puts_with_the_cause(transport):
    async with connected(transport, pool(1)[0], pool(1)[0]) as (link, receiver):
        link.close("a reason")
        push = LinkPush(link, receiver.region)
        push.put([(0, 0, 100)], ready)
        with pytest.raises(TransferError, match="a reason"):
            await push.finish()


async def test_connecting_to_a_closed_port_fails(transport):
    settings = ServerSettings(transport=transport)
    sender = transports.open_senders(settings, transports.load_ucx(settings), pool(1)[0])[transport]
    with contextlib.closing(socket.socket()) as unused, pytest.raises(TransferError):
        unused.bind(("127.0.0.1", 0))
        await sender.connect(Address(*unused.getsockname()))


async def test_a_put_waits_for_its_bytes_while_earlier_ones_land(transport):
    (source, sent), (target, got), written = pool(2), pool(2), []
    sent[:MB] = 1
    async with connected(transport, source, target) as (link, receiver):
        early, late = LinkPush(link, receiver.region), LinkPush(link, receiver.region)
        early.put([(0, 0, MB)], ready)
        late.put([(MB, MB, MB)], lambda: bool(written))
        await early.finish()
        sent[MB:] = 1
        written.append(True)
        await late.finish()
    assert got.all()


def test_where_ucx_does_not_load_auto_uses_grpc_and_says_so(transport, monkeypatch, caplog):
    monkeypatch.setattr(selector, "bundled_library", lambda: "/nowhere/libucp.so.0")
    monkeypatch.setattr(selector, "SYSTEM_LIBRARY", "/absent/libucp.so.0")
    if transport == "ucx":
        with pytest.raises(StartupError, match="/nowhere/libucp"):
            transports.load_ucx(ServerSettings(transport="ucx"))
    else:
        assert transports.load_ucx(ServerSettings()) is None
        assert "KV moves over gRPC" in caplog.text


async def test_puts_cross_on_one_connection_and_none_comes_back_once_it_has_closed(transport):
    (near, near_bytes), (far, far_bytes) = pool(64), pool(64)
    near_bytes[: 32 * MB], far_bytes[32 * MB :] = 1, 2
    async with connected(transport, near, far) as (link, receiver):
        out, back = (
            LinkPush(link, receiver.region),
            LinkPush(receiver.link(link.epoch), link.region),
        )
        out.put([(0, 0, 32 * MB)], ready)
        back.put([(32 * MB, 32 * MB, 32 * MB)], ready)
        await asyncio.gather(out.finish(), back.finish())
        assert (near_bytes == far_bytes).all() and near_bytes.min() == 1

        back = LinkPush(receiver.link(link.epoch), link.region)
        near_bytes[:] = 0
        for _ in range(50):
            back.put([(0, 0, 64 * MB)], ready)
        while not near_bytes[0]:  # noqa: ASYNC110
            await asyncio.sleep(0)
        link.close("a fence")
        await link.wait_closed()
        near_bytes[:] = 0
        with pytest.raises(TransferError):
            await back.finish()
        assert not near_bytes.any()
