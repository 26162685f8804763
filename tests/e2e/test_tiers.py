"""Cache tiers under real servers."""

import asyncio
import contextlib
import signal

import grpc
import pytest

from kvrelay.v1 import admin_pb2, admin_pb2_grpc
from tests.e2e.servers import SEEDED, all_ready, ask, assert_pools_empty, fails, stream, until
from tests.e2e.test_reuse import start_prefill, turn
from tests.engine.steps import random_prompts
from tests.models import true_greedy
from tests.redis_server import RedisServer, needs_redis

SMALL_POOL = ("--kv-blocks=24", "--local-only")
# Dies half way through its fifth entry's bytes.
DIES_IN_MID_WRITE = """
import builtins, itertools, os, pathlib, signal
from serving.tiers import folder

writes = itertools.count(1)

class Dying:
    def __init__(self, file): self.file = file
    def __enter__(self): return self
    def __exit__(self, *_): self.file.close()
    def write(self, data):
        if next(writes) < 5:
            return self.file.write(data)
        self.file.write(data[: len(data) // 2])
        self.file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

class Doomed(folder.FolderConnector):
    def __init__(self, config):
        folder.open = lambda *args, **options: Dying(builtins.open(*args, **options))
        super().__init__(config, pathlib.Path(__file__).parent, max_bytes=10**9)
"""


def local(start, model, *flags):
    all_ready(server := start("prefill", model, *SMALL_POOL, *flags))
    return server


def stop(*servers):
    for server in servers:
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


@pytest.fixture
def redis():
    with contextlib.closing(RedisServer()) as server:
        yield server


async def test_a_conversation_outlives_a_restart_of_the_whole_fleet(start, tiny, tmp_path):
    store, (prompt,) = f"--kv-store=file:{tmp_path}", random_prompts(0, [200])
    for is_restart in (False, True):
        node = start("decode", tiny, "--kv-blocks=64", store)
        prefill = start_prefill(start, tiny, [node], store)
        answer = await turn(prefill, prompt, new_tokens=1 if is_restart else 200)
        loaded = prefill.metric("kv_loaded_tokens_total", source="file")
        assert loaded == answer.usage.cached_tokens == 224 * is_restart
        prompt += [*answer.tokens, 5]
        stop(prefill, node)


async def test_a_failover_resumes_from_what_the_dead_node_had_saved(start, tiny, tmp_path):
    store, (prompt,) = f"--kv-store=file:{tmp_path}", random_prompts(1, [50])
    node = start("decode", tiny, "--kv-blocks=64", store, fault="switched")
    prefill = start_prefill(start, tiny, [node], store, "--fallback")
    node.switch("slow")
    async with stream(prefill, prompt, 200, sampling=SEEDED) as call:
        tokens = []
        async for message in call:
            if len(tokens := tokens + list(message.token_ids)) >= 100:
                node.process.kill()
    assert message.route.failovers == 1
    assert prefill.metric("kv_loaded_tokens_total", source="file") >= 64
    assert tokens == (await ask(prefill, prompt, 200, sampling=SEEDED, cache_salt="cold")).tokens


async def test_the_nearest_tier_serves_and_events_salts_and_a_flush_cover_each(
    start, tiny, tmp_path
):
    server = local(start, tiny, "--kv-host-cache=2MB", f"--kv-store=file:{tmp_path}")  # 61 blocks
    first, *others = random_prompts(2, [330] * 6)
    async with grpc.aio.insecure_channel(
        server.address, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        events = admin_pb2_grpc.AdminServiceStub(channel).WatchCache(
            admin_pb2.WatchCacheRequest(tiers=True)
        )
        assert (await events.read()).caught_up
        for between, source in ((others[:1], "host"), (others[1:], "file")):
            for prompt in (first, *between):
                await ask(server, prompt, 2)
                await until(lambda: not server.metric("kv_blocks_used"))
            await turn(server, first, new_tokens=0)
            assert server.metric("kv_loaded_tokens_total", source=source) >= 256
        assert (await ask(server, others[1], cache_salt="other")).usage.cached_tokens == 0
        server.admin("FlushCache")
        assert not list(tmp_path.glob("kvrelay-kv/*/*"))
        keys = {}
        while ("file", admin_pb2.CACHE_CHANGE_CLEARED) not in keys:
            event = await events.read()
            keys.setdefault((event.tier, event.change), set()).update(event.keys)
    stored, removed = admin_pb2.CACHE_CHANGE_STORED, admin_pb2.CACHE_CHANGE_REMOVED
    assert keys["", stored] == keys["file", stored] == keys["host", stored] > keys["host", removed]
    assert (await ask(server, first)).usage.cached_tokens == 0
    assert_pools_empty(server)


async def test_a_retained_prompt_stays_in_a_tier_that_others_overflow(start, tiny):
    server, (kept, *others) = (
        local(start, tiny, "--kv-host-cache=2MB"),
        random_prompts(3, [330] * 6),
    )
    await ask(server, kept, cache_retention=[{"priority": 90, "duration_ms": 60_000}])
    for prompt in others:
        await ask(server, prompt)
    assert (await ask(server, kept)).usage.cached_tokens == 320


async def test_a_server_that_dies_in_mid_write_leaves_only_whole_entries(start, tiny, tmp_path):
    (tmp_path / "doomed.py").write_text(DIES_IN_MID_WRITE)
    doomed, (prompt,) = (
        local(start, tiny, f"--kv-connector={tmp_path}/doomed.py:Doomed"),
        random_prompts(4, [200]),
    )
    with contextlib.suppress(grpc.RpcError):
        await ask(doomed, prompt)
    assert doomed.process.wait() == -signal.SIGKILL
    assert len(list(tmp_path.glob("kvrelay-kv/*/*.partial"))) == 1
    answer = await ask(local(start, tiny, f"--kv-store=file:{tmp_path}"), prompt)
    assert (answer.usage.cached_tokens, answer.tokens) == (4 * 16, true_greedy(tiny, prompt, 8))


async def test_damaged_entries_cost_one_line_and_are_replaced(start, tiny, tmp_path):
    server, (prompt, other) = (
        local(start, tiny, f"--kv-store=file:{tmp_path}"),
        random_prompts(5, [200, 376]),
    )
    await ask(server, prompt, 1)
    assert_pools_empty(server)
    for file in tmp_path.glob("kvrelay-kv/*/*"):
        file.write_bytes(file.read_bytes()[:-4] + b"\0\0\xc0\x7f")
    for cached_tokens in (0, 192):
        await ask(server, other)
        answer = await ask(server, prompt)
        assert answer.tokens == true_greedy(tiny, prompt, 8)
        assert answer.usage.cached_tokens == cached_tokens
    assert server.log.read_text().count("were damaged") == 1
    assert_pools_empty(server)


@needs_redis
async def test_servers_share_a_redis_and_go_on_while_it_is_frozen_or_dead(start, tiny, redis):
    first, second = (local(start, tiny, f"--kv-store={redis.url}") for _ in "ab")
    shared, *prompts = random_prompts(6, [200] * 9)
    await ask(first, shared)
    assert_pools_empty(first)
    await turn(second, shared, new_tokens=0)
    assert second.metric("kv_loaded_tokens_total", source="redis") == 192
    for fault, some in ((signal.SIGSTOP, prompts[:4]), (signal.SIGKILL, prompts[4:])):
        redis.process.send_signal(fault)
        answers = await asyncio.gather(*(ask(second, it) for it in some))
        assert [it.tokens for it in answers] == [true_greedy(tiny, it, 8) for it in some]
    assert second.log.read_text().count("requests go on without it") == 1
    with fails("INTERNAL", "INTERNAL", "was not cleared"):
        second.admin("FlushCache")
    assert_pools_empty(second)
