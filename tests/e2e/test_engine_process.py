"""`--engine-process on`, as every server on a GPU runs."""

import asyncio
import signal

import psutil
import pytest

from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay.v1.info_pb2 import GetServerInfoRequest
from tests.e2e.servers import (
    SEEDED,
    all_ready,
    ask,
    ask_across,
    assert_pools_empty,
    fails,
    is_gone,
    rest_of,
    seen_usable,
    stream,
    until,
    wait_for,
)

ON = "--engine-process=on"
SERVER_INFO = InferenceServiceStub, "GetServerInfo", GetServerInfoRequest()
PROMPT = list(range(30, 130))


def engine_of(server):
    return min(psutil.Process(server.process.pid).children(), key=psutil.Process.create_time)


@pytest.mark.parametrize("transport", ["ucx", pytest.param("grpc", marks=pytest.mark.slow)])
async def test_kv_moves_both_ways_and_a_dead_engine_loses_no_request(start, tiny, transport):
    flags = (ON, f"--transport={transport}")
    first, spare = start("decode", tiny, *flags, fault="slow"), start("decode", tiny, fault="slow")
    nodes = f"--decode={first.address},{spare.address}"
    prefill = start("prefill", tiny, *flags, nodes, "--transfer-checksum")
    await until(seen_usable(prefill, first, spare))
    spare.admin("Pause")
    await until(lambda: prefill.call(*SERVER_INFO).decode_nodes[1].paused)
    local = await ask(prefill, PROMPT, 200, sampling=SEEDED, local_only=True, cache_salt="local")
    split = await ask(prefill, PROMPT, 200, sampling=SEEDED)
    assert split.tokens == local.tokens
    assert (split.route.transport, split.route.decode_node) == (transport, first.address)
    assert split.route.transferred_bytes == prefill.metric("transfer_bytes_total") > 0

    await ask(prefill, [*PROMPT, *split.tokens, 1])
    assert prefill.metric("kv_loaded_tokens_total", source="decode_node") >= 176
    assert "\nengine;" in "\n" + first.admin("Profile", duration_ms=100).folded_stacks

    def kill_engine():
        spare.admin("Resume")
        engine_of(first).kill()

    assert (
        await ask_across(kill_engine, prefill, PROMPT, 200, sampling=SEEDED)
    ).tokens == local.tokens
    assert first.process.wait(30) == 1
    assert "crash report: the engine has died" in first.log.read_text()
    assert_pools_empty(prefill, spare)

    engine = engine_of(prefill)
    prefill.process.terminate()
    assert prefill.process.wait(30) == 0
    await until(lambda: is_gone(engine))
    assert "crash report" not in prefill.log.read_text()


@pytest.mark.slow
def test_an_engine_reports_and_exits_when_its_server_is_killed(start, tiny):
    all_ready(server := start("decode", tiny, ON))
    engine = engine_of(server)
    server.process.send_signal(signal.SIGQUIT)
    wait_for(lambda: "thread engine:" in server.log.read_text())
    server.process.kill()
    wait_for(lambda: is_gone(engine), timeout_s=10)
    assert "crash report: the server's process is gone" in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["hang", "stop"])
async def test_a_hung_or_stopped_engine_ends_its_server(start, tiny, harm):
    server = start("decode", tiny, ON, "--step-timeout=6", fault="switched")
    all_ready(prefill := start("prefill", tiny, f"--decode={server.address}"), server)
    engine = engine_of(server)
    async with stream(prefill, [1], 3000) as call:
        await call.read(), await call.read()
        server.switch("hang") if harm == "hang" else engine.suspend()
        await until(lambda: server.get("/ready")[1] == "the engine makes no progress\n")
        with fails("UNAVAILABLE", "NODE_FAILED", "--step-timeout"):
            await rest_of(call)
    assert await asyncio.to_thread(server.process.wait, 30) == 1
    await until(lambda: is_gone(engine))
    assert harm == "stop" or "in step" in server.log.read_text().partition("thread engine:")[2]


@pytest.mark.slow
def test_a_model_that_cannot_load_gives_one_message(start, tiny):
    server = start("prefill", tiny, "--api-workers=2", "--kv-blocks=999999999")
    assert server.process.wait(60) == 1
    assert server.log.read_text().count("--kv-blocks 999999999 needs") == 1
