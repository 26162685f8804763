"""Packed messages over real UCX, and the puts that stand in for them."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest

from kv_transfer.interface import TransferError
from kv_transfer.push import LinkPush
from kv_transfer.ucx import library, packing
from kv_transfer.ucx.context import Context
from kv_transfer.ucx.selector import select_ucx
from kv_transfer.ucx.worker import Endpoint
from tests.kv_transfer.pairs import MB, connected, needs_ucx, pool, ready

pytestmark = needs_ucx


@pytest.fixture
def puts(monkeypatch):
    """The ranges of each call that used puts."""
    calls, put = [], Endpoint.put

    def recorded(endpoint, region, ranges):
        calls.append(ranges)
        return put(endpoint, region, ranges)

    monkeypatch.setattr(Endpoint, "put", recorded)
    return calls


def without_c(monkeypatch, *, sides):
    """A receiver's context is made before the sender's, and both ask whether they can pack."""
    make = Context.__init__
    names = iter(["receiver", "sender"])

    def made(context, ucx, *arguments, **options):
        if next(names) in sides:
            ucx = copy.copy(ucx)
            ucx.native = None
        make(context, ucx, *arguments, **options)

    monkeypatch.setattr(Context, "__init__", made)


def random_batches(chance, pool_bytes):
    """Ranges from empty to several messages long, often adjacent on one side or on both."""
    source = target = 0
    for _ in range(30):
        largest, ranges = chance.choice([3, 300, 9000, 400_000]), []
        for _ in range(chance.randrange(min(1500, MB // largest))):
            size = chance.randrange(largest)
            if chance.random() < 0.5 or source + size > pool_bytes:
                source = chance.randrange(pool_bytes - size)
            target += chance.choice([0, 0, 1, 64])
            ranges.append((source, target, size))
            source, target = source + size, target + size
        yield ranges


async def check_random_batches_land(link, region, sent, got):
    chance = random.Random(0)
    sent[:] = np.frombuffer(chance.randbytes(len(sent)), np.uint8)
    expected, push = got.copy(), LinkPush(link, region)
    for ranges in random_batches(chance, len(sent)):
        for source, target, size in ranges:
            expected[target : target + size] = sent[source : source + size]
        push.put(ranges, ready)
        if chance.random() < 0.3:
            await push.finish()
            assert (got == expected).all()
            push = LinkPush(link, region)
    await push.finish()
    assert (got == expected).all()


def test_the_c_is_built():
    assert select_ucx().native


@pytest.mark.parametrize("segment", ["128K", "8K"])
async def test_over_tcp_ranges_are_packed_and_land_exactly(monkeypatch, puts, segment):
    monkeypatch.setenv("UCX_TCP_TX_SEG_SIZE", segment)
    (source, sent), (target, got) = pool(2), pool(16)
    async with connected("ucx", source, target) as (link, receiver):
        await check_random_batches_land(link, receiver.region, sent, got)
    assert not puts


@pytest.mark.parametrize("sides", [{"sender"}, {"receiver"}, {"sender", "receiver"}])
async def test_if_either_side_lacks_the_c_puts_land_exactly(monkeypatch, puts, sides):
    without_c(monkeypatch, sides=sides)
    (source, sent), (target, got) = pool(2), pool(16)
    async with connected("ucx", source, target) as (link, receiver):
        await check_random_batches_land(link, receiver.region, sent, got)
    assert puts


@pytest.mark.parametrize("on_gpu", ["source", "target"])
async def test_a_pool_on_a_gpu_is_left_to_puts(monkeypatch, puts, on_gpu):
    monkeypatch.setattr(library.Ucx, "has_cuda", lambda ucx, context: True)
    (source, sent), (target, got) = pool(1), pool(1)
    claimed = {"source": source, "target": target}[on_gpu]
    claimed.on_gpu, claimed.bind_thread, sent[:] = True, lambda: None, 1
    async with connected("ucx", source, target) as (link, receiver):
        (push := LinkPush(link, receiver.region)).put([(0, 0, MB)], ready)
        await push.finish()
    assert puts and got.all()


async def test_puts_and_packed_messages_share_a_link(puts):
    (source, sent), (target, got) = pool(1), pool(2)
    sent[:] = 1
    async with connected("ucx", source, target) as (link, receiver):
        plain = replace(receiver.region, key=receiver.region.key.removesuffix(packing.OFFER))
        pushes = [LinkPush(link, plain), LinkPush(link, receiver.region)]
        for at in range(0, MB, 4096):
            for half, push in enumerate(pushes):
                push.put([(at, half * MB + at, 4096)], ready)
        for push in pushes:
            await push.finish()
    assert got.all() and sum(map(len, puts)) == MB // 4096


@pytest.mark.parametrize("outside", [(0, MB - 9, 10), (0, MB + 1, 1), (0, -8, 16)])
async def test_a_message_that_leaves_the_pool_writes_nothing_and_fails_the_link(outside, caplog):
    (source, sent), (target, got) = pool(1), pool(1)
    sent[:] = 1
    async with connected("ucx", source, target) as (link, receiver):
        (push := LinkPush(link, receiver.region)).put([(0, 0, 100), outside], ready)
        with pytest.raises(TransferError):
            await push.finish()
        assert not receiver.is_open(link.epoch)
    assert not got.any() and "does not fit the pool" in caplog.text
