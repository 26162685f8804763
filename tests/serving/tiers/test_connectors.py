"""Each tier, from the flags that name it down to a real pool, disk and Redis."""

import asyncio
import contextlib
import logging
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
import torch

from common.errors import StartupError
from common.settings import ServerSettings
from common.stores import check_store_url, parse_size
from engine.distributed.sharding import SINGLE_RANK
from engine.kv_cache.storage import KVShape, KVStorage
from kvrelay.connector import Connector
from serving.tiers import entries, tier
from serving.tiers.opening import open_tiers
from tests.redis_server import RedisServer, needs_redis

SAMPLE = Path(__file__).parents[2] / "release/samples/kv-store"
BLOCKS, ENTRY_BYTES = 64, 48 + 256
KEYS = [f"{number:064x}" for number in range(BLOCKS)]
KINDS = ["host", "file", "sqlite", pytest.param("redis", marks=needs_redis)]


def open_one(weights="a", **flags):
    """A tier over a pool whose block n starts out as the numbers from 64n on."""
    storage, evicted = (
        KVStorage(KVShape(2, 1, 4, 4, torch.float32), BLOCKS, torch.device("cpu")),
        [],
    )
    storage.tensor.copy_(
        numbers := torch.arange(64.0 * BLOCKS).view(BLOCKS, 2, 1, 2, 16).transpose(0, 1)
    )
    ranks = open_tiers(
        ServerSettings(**flags),
        model=SimpleNamespace(fingerprint={"weights": weights}, kv_heads=1),
        storage=storage,
        rank_info=SINGLE_RANK,
        on_evicted=lambda name, keys: evicted.extend(keys),
    )

    async def held(keys=KEYS):
        return [n for n, found in enumerate((await ranks.lookup(keys))[0]) if found]

    async def save(blocks):
        return (await ranks.save([KEYS[n] for n in blocks], list(blocks)))[0]

    async def load(blocks):
        """Which of them came back, into a wiped pool. Any other must stay wiped."""
        storage.tensor.fill_(-1)
        filled = await ranks.load(0, [KEYS[n] for n in blocks], list(blocks))
        for block, is_filled in zip(blocks, filled, strict=True):
            assert (storage.tensor[:, block] == (numbers[:, block] if is_filled else -1)).all()
        storage.tensor.copy_(numbers)
        return [block for block, is_filled in zip(blocks, filled, strict=True) if is_filled]

    return SimpleNamespace(
        ranks=ranks, held=held, save=save, load=load, evicted=evicted, pool=storage
    )


def warnings(caplog):
    return [it.getMessage() for it in caplog.records if it.levelno >= logging.WARNING]


@pytest.fixture
def server():
    with contextlib.closing(RedisServer()) as server:
        yield server


@pytest.fixture
def flags(kind, request, tmp_path, monkeypatch):
    monkeypatch.setenv("KV_DATABASE", str(tmp_path / "kv.db"))
    if kind == "redis":
        return {"kv_store": [request.getfixturevalue("server").url]}
    return {
        "host": {"kv_host_cache": str(20 * 256)},
        "file": {"kv_store": [f"file:{tmp_path}"], "kv_store_size": str(20 * ENTRY_BYTES)},
        "sqlite": {"kv_connector": ["examples/sqlite_connector.py:SqliteConnector"]},
    }[kind]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_tier_gives_back_what_it_was_given_until_it_is_cleared(flags, kind):
    store, other_model = open_one(**flags), open_one("b", **flags)
    assert await store.save([1, 2]) == [True, True]
    assert await store.save([2, 5]) == [False, True]
    assert (await store.held(), await other_model.held()) == ([1, 2, 5], [])
    assert await store.load([1, 3, 5]) == [1, 5]
    assert await open_one(**flags).load([1, 2]) == ([] if kind == "host" else [1, 2])
    await other_model.save([7])
    assert await store.ranks.clear() == [""]
    assert (await store.held(), await other_model.held()) == ([], [7])


@pytest.mark.parametrize("kind", ["host", "file"])
async def test_a_full_tier_evicts_the_least_recently_used_but_not_what_is_retained(flags):
    store = open_one(**flags)
    await store.save(range(4))
    await store.ranks.retain(KEYS[:1], 90, duration_s=60)
    await store.ranks.retain(KEYS[3:4], 10, duration_s=60)
    for block in range(4, 50):
        await store.held(KEYS[1:2])
        await store.save([block])
        await asyncio.sleep(0.005)  # A file's time has the grain of the kernel's tick.
    held = await store.held()
    assert held[:2] == [0, 1] and held[2] > 30 and 14 <= len(held) <= 20
    assert store.evicted[0].startswith(KEYS[3]) and len(store.evicted) == 50 - len(held)


async def test_servers_that_share_a_folder_share_its_limit_and_leave_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 10**5)
    flags = {"kv_store": [f"file:{tmp_path}"], "kv_store_size": str(20 * ENTRY_BYTES)}
    stores = [open_one(weights, **flags) for weights in "abc"]
    for block in range(BLOCKS):
        await asyncio.gather(*(store.save([block]) for store in stores))
    assert len(list(tmp_path.glob("kvrelay-kv/*/*"))) <= 20 + 2 * len(stores)
    assert (tmp_path / "notes.txt").exists()
    for path in tmp_path.glob("kvrelay-kv/**/*"):
        with contextlib.suppress(FileNotFoundError):
            assert path.stat().st_mode & 0o077 == 0


HARMS = {
    "a flipped bit": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "cut short": lambda data, other: data[:100],
    "empty": lambda data, other: b"",
    "too long": lambda data, other: data + b"\0",
    "another key's": lambda data, other: other,
    "a later version": lambda data, other: data[:8] + b"\2" + data[9:],
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", ["file", KINDS[3]])
async def test_a_damaged_entry_is_a_miss_and_one_line_and_is_saved_again(
    flags, kind, harm, tmp_path, caplog
):
    await (store := open_one(**flags)).save(range(3))
    if kind == "file":
        first, second, _ = sorted(tmp_path.glob("kvrelay-kv/*/*"))
        second.write_bytes(HARMS[harm](second.read_bytes(), first.read_bytes()))
    else:
        first, second, _ = sorted((client := redis.from_url(*flags["kv_store"])).keys())
        client.set(second, HARMS[harm](client.get(second), client.get(first)))
    assert await store.load(range(3)) == [0, 2]
    (line,) = warnings(caplog)
    assert "1 of 3 entries were damaged or gone" in line
    assert await store.save(range(3)) == [False, True, False]
    assert await store.load(range(3)) == [0, 1, 2]


async def test_another_models_entry_under_this_ones_name_is_a_miss(tmp_path):
    ours, theirs = (open_one(it, kv_store=[f"file:{tmp_path}"]) for it in "ab")
    await theirs.save([0])
    (file,) = tmp_path.glob("kvrelay-kv/*/*")
    file.rename(file.parents[1] / entries.namespace({"weights": "a"}) / file.name)
    assert await ours.load([0]) == []


async def test_a_store_of_version_1_still_opens(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    assert await open_one(kv_store=[f"file:{tmp_path}"]).load(range(4)) == [1, 3]


async def test_a_disk_that_takes_no_more_is_one_line_and_is_still_read(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(tier, "RETRY_AFTER_S", 0)
    await (store := open_one(kv_store=[f"file:{tmp_path}"])).save([0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # A write fails part of the way.
    try:
        saved = [await store.save([block]) for block in range(1, 6)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved == [[False]] * 5 and await store.load([0]) == [0]
    (line,) = warnings(caplog)
    assert "cannot save" in line and len(list(tmp_path.glob("kvrelay-kv/*/*"))) == 1
    shutil.rmtree(tmp_path / "kvrelay-kv")
    assert await store.save([1]) == [True]


@needs_redis
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_dead_or_frozen_redis_is_one_line_and_is_used_again(
    server, fault, caplog, monkeypatch
):
    monkeypatch.setattr(tier, "RETRY_AFTER_S", 0.1)
    await (store := open_one(kv_store=[server.url])).save([0])
    server.process.send_signal(fault)
    assert (await store.held(), await store.load([0]), await store.save([1])) == ([], [], [False])
    assert len(warnings(caplog)) == 1
    if fault == signal.SIGKILL:
        server.close()
        assert "was not cleared" in (await store.ranks.clear())[0]
        server.start()
    server.process.send_signal(signal.SIGCONT)
    async with asyncio.timeout(30):
        while await store.save([2]) != [True]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert await store.load([2]) == [2] and len(warnings(caplog)) == 1


@needs_redis
async def test_redis_takes_a_password_and_retention_and_its_errors_quote_no_secret(
    caplog, monkeypatch
):
    with contextlib.closing(RedisServer("--requirepass", "sesame")) as server:
        caplog.set_level(logging.INFO)
        assert await open_one(kv_store=[server.url.replace("//", "//:wrong@")]).held() == []
        monkeypatch.setenv("REDIS_PASSWORD", "sesame")
        await (store := open_one(kv_store=[server.url])).save(range(3))
        await store.ranks.retain(KEYS[:1], 90, duration_s=600)
        await store.ranks.retain(KEYS[2:3], 10, duration_s=600)
        client = redis.from_url(server.url, password="sesame")
        high, usual, low = map(client.ttl, sorted(client.keys()))
        assert high > usual > low > 0
        client.config_set("maxmemory", 1)
        assert await store.save([5]) == [False] and await store.load([0]) == [0]
    assert "maxmemory" in warnings(caplog)[1]
    assert not any(secret in caplog.text for secret in ("wrong@", "sesame", "KVRELAY"))


class Late(Connector):
    """Its load ends long after the server has given up on it."""

    go_on, ended, data = threading.Event(), threading.Event(), b""

    def lookup(self, keys):
        return [False] * len(keys)

    def save(self, entries):
        Late.data = bytes(entries[0].dump())

    def load(self, entries):
        self.go_on.wait()
        try:
            entries[0].restore(self.data)
        finally:
            self.ended.set()

    delete = clear = None


async def test_a_connector_that_answers_too_late_cannot_write_to_the_pool(monkeypatch):
    monkeypatch.setattr(tier, "BEAT_S", 0.01)
    monkeypatch.setattr("serving.tiers.opening.load_object", lambda *_, **__: Late)
    await (store := open_one(kv_connector=["late"])).save([0])
    assert await store.load([0]) == []
    store.pool.tensor.fill_(7)
    Late.go_on.set()
    assert Late.ended.wait(10) and (store.pool.tensor == 7).all()


@needs_redis
async def test_a_frozen_store_is_noticed_even_if_no_caller_waits_that_long(server, caplog):
    store = open_one(kv_store=[server.url])
    server.process.send_signal(signal.SIGSTOP)
    async with asyncio.timeout(30):
        while not warnings(caplog):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(store.held(), 0.01)


async def test_a_partial_file_is_removed_once_its_writer_must_be_dead(tmp_path):
    await open_one(kv_store=[f"file:{tmp_path}"]).save([0])
    (folder,) = tmp_path.glob("kvrelay-kv/*")
    for name, age_s in (("old.partial", 100), ("new.partial", 1)):
        (folder / name).touch()
        os.utime(folder / name, (time.time() - age_s,) * 2)
    open_one(kv_store=[f"file:{tmp_path}"]).ranks.tiers[0]._connector._scan.join()
    assert [it.name for it in folder.glob("*.partial")] == ["new.partial"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"kv_store": ["file:/dev/null/kv"]}, "--kv-store file:/dev/null/kv: .*Not a directory"),
        ({"kv_store": ["file:unused"], "kv_store_size": "20"}, "too small for KV blocks of 304"),
        ({"kv_host_cache": "900TB"}, "--kv-host-cache .* MB is free"),
        ({"kv_connector": ["no_such_module:Tier"]}, "--kv-connector: cannot load no_such_module"),
        ({"kv_connector": ["json:JSONDecoder"]}, "is no kvrelay.connector.Connector"),
        ({"kv_connector": ["kvrelay.connector:Connector"]}, "abstract"),
    ],
)
async def test_a_tier_that_cannot_open_is_refused_by_name(flags, words):
    with pytest.raises(StartupError, match=words):
        open_one(**flags)


def test_sizes_and_urls():
    sizes = ["20GB", "1.5 gib", "512M", "4096", "2TB"]
    assert list(map(parse_size, sizes)) == [20 * 10**9, 3 * 2**29, 512 * 10**6, 4096, 2 * 10**12]
    for size in ("", "GB", "-1GB", "20 gigs", "1e9", "nan"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(size)
    for url in ("file:kv", "file:///var/kv", "redis://cache", "rediss://me:pw@[::1]:6380/2"):
        check_store_url(url)
    for url in ("/var/kv", "file:", "file://host/kv", "s3://b", "redis://", "redis://:pw@a:port"):
        with pytest.raises(ValueError, match="not file:PATH or redis") as caught:
            check_store_url(url)
        assert "pw" not in str(caught.value)
