"""`UpdateWeights`, `Sleep` and `Wake`, on real servers, against each version's calm run."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

import kvrelay
from engine.sampling.params import SamplingParams
from examples import rollouts
from kvrelay.v1 import decode_pb2
from kvrelay.v1.decode_pb2_grpc import DecodeServiceStub
from tests.e2e.servers import (
    HTTP,
    all_ready,
    ask,
    assert_pools_empty,
    fails,
    free_port,
    rest_of,
    seen_usable,
    stream,
    until,
    wait_for,
)
from tests.e2e.test_images import chat, noise
from tests.engine.stepped import SteppedEngine
from tests.engine.steps import random_prompts
from tests.engine.test_weight_update import rewrite
from tests.models import save_family, save_lora, save_model, save_vision_model

PROMPTS, COUNT = random_prompts(0, [1, 20, 40, 70, 150]), 24
GREEDY = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three checkpoints, each with its version and its answers."""
    found = []
    for seed in range(3):
        engine = SteppedEngine(path := save_model(tmp_path_factory.mktemp("weights"), seed))
        tokens = engine.generate(PROMPTS, SamplingParams(COUNT))
        answers = [[it.token_id for it in tokens[n, 0]] for n in range(len(PROMPTS))]
        version = engine.model.info.first_weights.version
        found.append(SimpleNamespace(path=path, version=version, answers=answers))
    return found


def assert_serves(prefill, model, *, cached=None):
    with kvrelay.Client(prefill.address) as client:
        answer = client.complete(token_ids={"ids": PROMPTS[-1]}, sampling=GREEDY)
        assert answer.weights_version == client.model_info().weights_version == model.version
    assert answer.token_ids == model.answers[-1] and answer.route.disaggregated
    assert cached is None or bool(answer.usage.cached_tokens) == cached


@contextlib.contextmanager
def under_load(addresses, models, clients=6):
    """Yields the count of answers by version. Any failure, or wrong token, fails the test."""
    counts, done = Counter(), threading.Event()
    calm = {model.version: model.answers for model in models}

    def keep_asking(seed):
        rng = random.Random(seed)
        with kvrelay.Client(addresses[seed % len(addresses)]) as client:
            while not done.is_set():
                index = rng.randrange(len(PROMPTS))
                answer = client.complete(token_ids={"ids": PROMPTS[index]}, sampling=GREEDY)
                assert answer.token_ids == calm[answer.weights_version][index]
                assert not answer.route.failovers
                counts[answer.weights_version] += 1

    with ThreadPoolExecutor(clients) as threads:
        asking = [threads.submit(keep_asking, seed) for seed in range(clients)]
        try:
            yield counts
        finally:
            done.set()
            for task in asking:
                task.result()


def update_ten_times(prefills, models):
    addresses = [it.address for it in prefills]
    with under_load(addresses, models) as counts, kvrelay.Admin(addresses) as admin:
        for model in itertools.islice(itertools.cycle(models), 1, 11):
            updated, before = admin.update_weights(model.path), counts[model.version]
            assert updated.weights_version == model.version
            assert updated.nodes and not any(node.error for node in updated.nodes)
            wait_for(lambda: counts[model.version] > before + 6)  # noqa: B023


def test_ten_updates_of_two_prefill_servers_under_load_fail_no_request(start, models, tmp_path):
    first = models[0].path
    tiers = ("--kv-host-cache=20MB", f"--kv-store=file:{tmp_path / 'kv'}", "--kv-blocks=64")
    nodes = [start("decode", first, *tiers), start("decode", first, "--transport=grpc")]
    targets = "--decode=" + ",".join(node.address for node in nodes)
    prefills = [
        start("prefill", first, targets, *tiers),
        start("prefill", first, targets, "--split=elastic", "--speculative=ngram"),
    ]
    for prefill in prefills:
        wait_for(seen_usable(prefill, *nodes))
    update_ten_times(prefills, models)
    assert_pools_empty(*prefills, *nodes)


@pytest.mark.slow
def test_api_workers_and_engine_processes_change_together(start, models):
    node = start("decode", models[0].path, "--engine-process=on")
    all_ready(
        prefill := start("prefill", models[0].path, f"--decode={node.address}", "--api-workers=2")
    )
    update_ten_times([prefill], models)
    prefill.admin("Sleep")
    for _ in range(8):  # Each connection may come to either worker.
        assert prefill.post("/v1/completions", {"prompt": "a"})[1]["error"]["code"] == "asleep"
    prefill.admin("Wake")
    for _ in range(8):
        assert_serves(prefill, models[1])


@pytest.fixture(scope="module")
def shared_pair(start_shared, models, tmp_path_factory):
    store = f"--kv-store=file:{tmp_path_factory.mktemp('kv')}"
    node = start_shared("decode", models[0].path, store, fault="slow")
    prefill = start_shared("prefill", models[0].path, f"--decode={node.address}", store)
    all_ready(prefill)
    return prefill, node


@pytest.fixture
def pair(shared_pair, models):
    shared_pair[0].admin("UpdateWeights", path=models[0].path)
    yield shared_pair
    assert_pools_empty(*shared_pair)


def test_no_kv_of_other_weights_is_reused_from_any_tier(pair, models):
    prefill, _ = pair
    for server in pair:
        server.admin("FlushCache")
    assert_serves(prefill, models[0], cached=False)
    prefill.admin("UpdateWeights", path=models[0].path)
    assert_serves(prefill, models[0], cached=True)
    for model, cached in ((models[1], False), (models[2], False), (models[1], True)):
        loaded = prefill.metric("kv_loaded_tokens_total", source="file")
        prefill.admin("UpdateWeights", path=model.path)
        assert_serves(prefill, model, cached=cached)
        assert (prefill.metric("kv_loaded_tokens_total", source="file") > loaded) == cached


async def test_a_running_answer_ends_on_its_weights_while_a_new_one_waits(pair, models):
    prefill, _ = pair
    expected = await ask(prefill, PROMPTS[1], 300)
    async with (
        stream(prefill, PROMPTS[1], 300) as call,
        kvrelay.AsyncAdmin(prefill.address) as admin,
    ):
        messages = [await call.read()]
        with fails("FAILED_PRECONDITION", "WEIGHTS_UNCHANGED", "still running after 0.05 s"):
            await admin.update_weights(models[1].path, drain_timeout=0.05)
        assert (await ask(prefill, PROMPTS[1], 2)).weights_version == models[0].version
        updating = asyncio.create_task(admin.update_weights(models[1].path))
        await until(lambda: "being changed" in prefill.get("/health/deep")[1])
        late = await ask(prefill, PROMPTS[1], COUNT)
        messages += await rest_of(call)
        await updating
    assert (late.weights_version, late.tokens) == (models[1].version, models[1].answers[1])
    assert [token for it in messages for token in it.token_ids] == expected.tokens
    assert messages[0].weights_version == messages[-1].weights_version == models[0].version
    resume = [{"token_ids": expected.tokens[:3]}]
    with fails("UNAVAILABLE", "OTHER_WEIGHTS", models[0].version, models[1].version):
        await ask(prefill, PROMPTS[1], resume=resume, weights_version=models[0].version)


async def test_a_caller_that_gives_up_leaves_everything_as_it_was(pair, models):
    prefill, _ = pair
    async with stream(prefill, [1], 500) as call, kvrelay.AsyncAdmin(prefill.address) as admin:
        await call.read()
        updating = asyncio.create_task(admin.update_weights(models[1].path))
        await until(lambda: "being changed" in prefill.get("/health/deep")[1])
        updating.cancel()
        assert (await ask(prefill, [1], 2)).weights_version == models[0].version
    assert_serves(prefill, models[0])


async def test_a_prefill_server_that_cannot_drain_fails_the_update_of_all(pair, models, start):
    prefill, node = pair
    all_ready(other := start("prefill", models[0].path, f"--decode={node.address}", fault="slow"))
    async with (
        stream(prefill, [1], 100) as running,
        stream(other, [1], 4000, local_only=True) as endless,
        kvrelay.AsyncAdmin(prefill.address) as patient,
        kvrelay.AsyncAdmin(other.address) as hasty,
    ):
        await running.read(), await endless.read()
        path = models[1].path
        calls = patient.update_weights(path), hasty.update_weights(path, drain_timeout=2)
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert "has given up the same change" in str(errors[0]) and "still running" in str(errors[1])
    for server in (prefill, other):
        assert_serves(server, models[0])


def test_a_node_lets_no_earlier_call_undo_a_later_one(pair, models):
    prefill, node = pair
    with grpc.insecure_channel(node.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = DecodeServiceStub(channel)
        stage = {"path": models[1].path, "called_at_unix_ms": 1}
        stage["fingerprint"] = stub.GetStatus(decode_pb2.GetStatusRequest()).fingerprint
        with fails("FAILED_PRECONDITION", "WEIGHTS_UNCHANGED", "a later call"):
            next(stub.ChangeWeights(iter([decode_pb2.ChangeWeightsRequest(stage=stage)])))
    assert_serves(prefill, models[0])


def test_a_bad_checkpoint_changes_nothing(pair, models, tmp_path):
    prefill, _ = pair
    other = save_model(tmp_path / "other", num_hidden_layers=1)
    for path, cause in ((other, "another model"), ("", "1 to 4096"), (tmp_path / "no", "neither")):
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "path", cause):
            prefill.admin("UpdateWeights", path=str(path))
    assert_serves(prefill, models[0])


def test_every_http_answer_says_its_version(pair, models):
    prefill, _ = pair
    prefill.admin("UpdateWeights", path=models[1].path)
    messages = [{"role": "user", "content": "a"}]
    bodies = {
        "completions": {"prompt": ["a", "b"], "max_tokens": 2},
        "chat/completions": {"messages": messages, "max_tokens": 2},
        "messages": {"messages": messages, "max_tokens": 2},
        "responses": {"input": "a", "max_output_tokens": 16},
        "embeddings": {"input": "a"},
    }
    for route, body in bodies.items():
        assert prefill.post(f"/v1/{route}", body)[1]["system_fingerprint"] == models[1].version
        if route != "embeddings":
            pinned = [body | {"weights_version": it.version} for it in models[:2]]
            assert [prefill.post(f"/v1/{route}", it)[0] for it in pinned] == [503, 200]
            assert prefill.post(f"/v1/{route}", body | {"weights_version": "latest"})[0] == 400
            data = json.dumps(body | {"stream": True}).encode()
            with HTTP.open(f"http://{prefill.http}/v1/{route}", data) as response:
                found = re.findall(r'"system_fingerprint": ?"(\w*)"', response.read().decode())
            assert set(found) == {models[1].version}, route


async def test_adapters_and_sessions_outlast_an_update_and_a_sleep(pair, models, tmp_path, start):
    prefill, _ = pair
    lora = save_lora(tmp_path / "lora", models[0].path)
    all_ready(fresh := start("prefill", models[1].path, "--local-only", f"--lora=tuned={lora}"))
    with kvrelay.Admin(prefill.address) as admin, kvrelay.Client(prefill.address) as client:
        admin.load_adapter("tuned", lora)
        with client.session() as session:
            first = await ask(prefill, PROMPTS[2], session_id=session, adapter="tuned")
            admin.update_weights(models[1].path)
            admin.sleep()
            with fails("INVALID_ARGUMENT", "INVALID_FIELD", "asleep"):
                admin.load_adapter("late", lora)
            admin.wake()
            second = await ask(prefill, [5], session_id=session, adapter="tuned")
        admin.unload_adapter("tuned")
    expected = await ask(fresh, [*PROMPTS[2], *first.tokens, 5], adapter="tuned")
    assert second.tokens == expected.tokens and second.route.disaggregated


def test_a_sleeping_fleet_refuses_requests_until_it_wakes(pair, models, tmp_path):
    prefill, node = pair
    path = shutil.copytree(models[1].path, tmp_path / "latest")
    with kvrelay.Admin(prefill.address) as admin, kvrelay.Client(prefill.address) as client:
        admin.update_weights(path)
        for _ in range(2):
            assert [it.error for it in admin.sleep().nodes] == [""]
        with fails("UNAVAILABLE", "ASLEEP", "call Wake"):
            client.complete(prompt="a")
        assert client.server_info().why_not_ready == "asleep" and node.ready()
        assert "asleep: the memory" in node.log.read_text()
        for _ in range(2):
            assert admin.wake().weights_version == models[1].version
            assert_serves(prefill, models[1])
        admin.sleep()
        shutil.copytree(models[2].path, path, dirs_exist_ok=True)
        with fails("FAILED_PRECONDITION", "WEIGHTS_UNCHANGED", models[2].version, "UpdateWeights"):
            admin.wake()
        admin.update_weights(path)
    assert_serves(prefill, models[2])


def test_a_node_that_was_away_catches_up_and_another_prefill_server_is_refused(start, models):
    first, port = models[0].path, free_port()
    node, away = start("decode", first), f"127.0.0.1:{port}"
    prefill, other = (start("prefill", first, f"--decode={node.address},{away}") for _ in "ab")
    all_ready(prefill, other)
    outcomes = prefill.admin("UpdateWeights", path=models[1].path).nodes
    assert {it.address: bool(it.error) for it in outcomes} == {node.address: False, away: True}
    wait_for(lambda: not other.ready())
    with (
        kvrelay.Client(other.address) as client,
        fails("UNAVAILABLE", "NO_DECODE_NODE", "differ in weights", models[1].version),
    ):
        client.complete(prompt="a")
    node.kill()
    late = start("decode", first, f"--port={port}")
    wait_for(seen_usable(prefill, late))
    assert_serves(prefill, models[1])

    # The later call wins, so the two do not take turns at undoing each other's.
    other.admin("UpdateWeights", path=models[2].path)
    other.admin("UpdateWeights", path=first)
    wait_for(lambda: not prefill.ready())
    for _ in range(10):
        assert_serves(other, models[0])
    assert prefill.log.read_text().count("has missed a change") == 1
    assert [it.error for it in prefill.admin("Wake").nodes if it.address == away] == [""]
    assert_serves(prefill, models[1])


def test_a_node_that_refuses_keeps_the_whole_fleet_as_it_was(start, models):
    first = models[0].path
    nodes = [start("decode", first), start("decode", first, "--admin=off")]
    prefill = start("prefill", first, "--decode=" + ",".join(node.address for node in nodes))
    wait_for(seen_usable(prefill, *nodes))
    for call, fields in (("UpdateWeights", {"path": models[1].path}), ("Sleep", {})):
        with fails("FAILED_PRECONDITION", "WEIGHTS_UNCHANGED", nodes[1].address, "--admin off"):
            prefill.admin(call, **fields)
    nodes[1].kill()
    wait_for(lambda: prefill.metric("decode_nodes_usable") == 1)
    assert_serves(prefill, models[0])
    assert nodes[0].admin("UpdateWeights", path=models[1].path).weights_version == models[1].version
    wait_for(lambda: not prefill.ready())


@pytest.mark.slow
async def test_a_new_vision_tower_is_a_new_version(start, tmp_path):
    old, request = save_vision_model(tmp_path / "old"), {"chat": chat(noise(0), "What is it?")}
    new = Path(shutil.copytree(old, tmp_path / "new"))
    rewrite(new, lambda it: {k: -v if ".connector." in k else v for k, v in it.items()})
    node = start("decode", old)
    prefill, fresh = (start("prefill", it, f"--decode={node.address}") for it in (old, new))
    all_ready(prefill, fresh)
    before, expected = await ask(prefill, None, **request), await ask(fresh, None, **request)
    prefill.admin("UpdateWeights", path=str(new))
    after = await ask(prefill, None, **request)
    assert after.tokens == expected.tokens != before.tokens
    assert after.weights_version == expected.weights_version != before.weights_version


@pytest.mark.tensor_parallel
async def test_all_ranks_update_sleep_and_wake_together(start, tmp_path):
    old, new, bad = (save_family(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in range(3))
    rewrite(Path(bad), lambda it: {k: v for k, v in it.items() if "experts.6." not in k})
    flags = ("--tensor-parallel=2", "--expert-parallel", "--kv-blocks=512")
    node = start("decode", old, *flags)
    prefill = start("prefill", old, f"--decode={node.address}", "--transfer-checksum", *flags)
    all_ready(prefill, fresh := start("prefill", new, "--local-only", *flags))
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "rank 1: ", "experts.6."):
        prefill.admin("UpdateWeights", path=bad)
    expected = await ask(fresh, PROMPTS[-1], COUNT)
    async with stream(prefill, PROMPTS[-1], 200) as call:
        await call.read()
        await asyncio.to_thread(prefill.admin, "UpdateWeights", path=new)
        assert (await rest_of(call))[-1].weights_version != expected.weights_version
    for _ in range(2):
        answer = await ask(prefill, PROMPTS[-1], COUNT)
        assert (answer.tokens, answer.weights_version) == (
            expected.tokens,
            expected.weights_version,
        )
        assert answer.route.transport == "ucx" and not answer.route.failovers
        prefill.admin("Sleep")
        prefill.admin("Wake")


@pytest.mark.slow
def test_the_rollout_example_learns(tiny, capsys):
    rollouts.main(tiny, learning_rate=0.02)
    steps = re.findall(r"weights (\w+), reward (\S+)", capsys.readouterr().out)
    versions, rewards = zip(*steps, strict=True)
    assert len(set(versions)) == rollouts.STEPS and float(rewards[-1]) > 2 * float(rewards[0])
