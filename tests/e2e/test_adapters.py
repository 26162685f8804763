"""The tests share one fleet, and the last ones change it."""

import asyncio
import json
import signal
from types import SimpleNamespace

import pytest
import torch

import kvrelay
from tests.e2e.servers import (
    all_ready,
    ask,
    ask_across,
    assert_pools_empty,
    fails,
    seen_usable,
    stream,
    until,
    wait_for,
)
from tests.models import save_lora, save_prompt_tuning, true_logits

PROMPT = list(range(30, 80))
WITH_LOGPROBS = {"logprobs": 0, "prompt_logprobs": {}, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def cluster(start_shared, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = {
        name: save_lora(folder / name, tiny, seed) for seed, name in enumerate(("a", "b", "new"))
    }
    paths |= {"soft": save_prompt_tuning(folder / "soft", tiny), "": ""}
    flags = ["--kv-blocks=256", *(f"--lora={name}={paths[name]}" for name in ("a", "b", "soft"))]
    full = start_shared("decode", tiny, *flags, fault="slow")
    mismatched = [f"--lora=other-name={paths['a']}", f"--lora=b={paths['new']}", "--kv-blocks=256"]
    partial = start_shared("decode", tiny, *mismatched)
    (nodes := folder / "nodes").write_text(f"{full.address}\n{partial.address}")
    routing = [f"--decode=file:{nodes}", "--balancer=round-robin"]
    prefill = start_shared("prefill", tiny, *flags, *routing, "--max-loras=4")
    all_ready(prefill, full, partial)
    wait_for(seen_usable(prefill, full, partial))
    return SimpleNamespace(**locals())


def assert_agrees_with_peft(cluster, answer, adapter):
    tokens = PROMPT + answer.tokens
    truth = true_logits(cluster.tiny, tokens, cluster.paths[adapter]).log_softmax(-1)[:-1]
    assert answer.tokens == truth[len(PROMPT) - 1 :].argmax(1).tolist()
    logprobs = [it.logprob for m in answer.messages for it in (*m.prompt_logprobs, *m.logprobs)]
    expected = truth[torch.arange(len(truth)), tokens[1:]].tolist()
    assert logprobs == pytest.approx(expected[len(expected) - len(logprobs) :], abs=1e-3)
    assert answer.usage.prompt_tokens == len(PROMPT) and answer.route.disaggregated


async def test_adapters_in_one_batch_agree_with_peft_and_share_no_blocks(cluster):
    names = ["", "a", "b", "soft"]
    for name in names:
        assert (await ask(cluster.prefill, PROMPT, adapter=name)).usage.cached_tokens == 0
    for sampling in (WITH_LOGPROBS, None):
        requests = (
            ask(cluster.prefill, PROMPT, 20, sampling=sampling, adapter=name) for name in names
        )
        for name, answer in zip(names, await asyncio.gather(*requests), strict=True):
            assert_agrees_with_peft(cluster, answer, name)
            assert sampling or answer.usage.cached_tokens >= 45


async def test_a_request_goes_only_to_a_node_with_the_same_weights(cluster):
    async def nodes(name):
        return {(await ask(cluster.prefill, [1], adapter=name)).route.decode_node for _ in range(4)}

    assert await nodes("a") == {cluster.full.address, cluster.partial.address}
    assert await nodes("b") == {cluster.full.address}
    with fails("NOT_FOUND", "UNKNOWN_ADAPTER", "a, b, soft"):
        await ask(cluster.prefill, [1], adapter="other-name")


async def test_an_adapter_is_a_model_of_the_openai_routes(cluster):
    listed = json.loads(cluster.prefill.get("/v1/models")[1])["data"]
    assert [(it["id"], it["parent"]) for it in listed][:2] == [
        (cluster.tiny, None),
        ("a", cluster.tiny),
    ]
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    answer = cluster.prefill.post("/v1/completions", body | {"model": "a", "ignore_eos": True})[1]
    assert (
        answer["choices"][0]["token_ids"]
        == (await ask(cluster.prefill, PROMPT, adapter="a")).tokens
    )
    vectors = [
        cluster.prefill.post("/v1/embeddings", {"model": it, "input": "a"})[1] for it in ("", "a")
    ]
    with kvrelay.Client(cluster.prefill.address) as client:
        (grpc_vector,) = client.embed(["a"], adapter="a")
    assert vectors[0]["data"][0]["embedding"] != vectors[1]["data"][0]["embedding"] == grpc_vector


def test_a_cut_chat_leaves_room_for_virtual_tokens_and_reports_the_prompt_that_ran(cluster):
    turns = [{"role": role, "content": "a" * 2000} for role in ("user", "assistant")]
    body = {"model": "soft", "messages": turns * 2 + turns[:1], "max_tokens": 2}
    body |= {"truncate_prompt_tokens": -1, "return_token_ids": True}
    answer = cluster.prefill.post("/v1/chat/completions", body)[1]
    assert len(answer["prompt_token_ids"]) == answer["usage"]["prompt_tokens"] == 4096 - 2 - 19
    body = {"model": "soft", "input": [*turns, {"role": "user", "content": "a" * 30}]}
    body |= {"max_output_tokens": 16, "truncation": "auto"}
    assert (
        cluster.prefill.post("/v1/responses", body | {"model": ""})[1]["usage"]["input_tokens"]
        > 4000
    )
    assert cluster.prefill.post("/v1/responses", body)[1]["usage"]["input_tokens"] < 100


def test_lora_path_names_an_adapter_for_all_prompts_or_for_each(cluster):
    def tokens(prompts=1, **fields):
        body = {"prompt": [PROMPT] * prompts, "temperature": 0, "return_token_ids": True}
        status, answer = cluster.prefill.post("/v1/completions", body | fields)
        return [it["token_ids"] for it in answer["choices"]] if status == 200 else status

    base, a, b = (tokens(model=name)[0] for name in ("", "a", "b"))
    assert base != a != b != base
    assert tokens(2, lora_path="a") == tokens(2, model=f"{cluster.tiny}:a") == [a, a]
    assert tokens(3, lora_path=["b", None, "a"]) == [b, base, a]
    assert tokens(lora_path="unknown") == 404
    assert tokens(3, lora_path=["a", "b"]) == tokens(model="a", lora_path="b") == 400


async def test_a_bad_load_is_refused_and_changes_nothing(cluster):
    for name, path, code, reason, words in [
        ("c", cluster.tiny, "INVALID_ARGUMENT", "INVALID_FIELD", "adapter_model.safetensors"),
        ("", cluster.paths["a"], "INVALID_ARGUMENT", "INVALID_FIELD", "name"),
        ("a", cluster.paths["b"], "ALREADY_EXISTS", "ADAPTER_NAME_IN_USE", "'a'"),
    ]:
        with fails(code, reason, words):
            cluster.prefill.admin("LoadAdapter", name=name, path=path)
    assert_agrees_with_peft(cluster, await ask(cluster.prefill, PROMPT, adapter="a"), "a")


async def test_a_loaded_adapter_reaches_the_nodes_and_stays_while_it_is_used(cluster):
    loaded = cluster.prefill.admin("LoadAdapter", name="new", path=cluster.paths["new"])
    assert [node.error for node in loaded.nodes] == ["", ""]
    answers = [await ask(cluster.prefill, PROMPT, adapter="new") for _ in range(2)]
    assert len({answer.route.decode_node for answer in answers}) == 2
    for answer in answers:
        assert_agrees_with_peft(cluster, answer, "new")
    with fails("FAILED_PRECONDITION", "TOO_MANY_ADAPTERS", "--max-loras"):
        cluster.prefill.admin("LoadAdapter", name="fifth", path=cluster.paths["a"])
    async with stream(cluster.prefill, PROMPT, 4000, adapter="b") as call:
        await call.read(), await call.read()
        for server in (cluster.prefill, cluster.full):
            with fails("FAILED_PRECONDITION", "ADAPTER_IN_USE", "'b'"):
                await asyncio.to_thread(server.admin, "UnloadAdapter", name="b")
    assert not any(it.error for it in cluster.prefill.admin("UnloadAdapter", name="b").nodes)
    cluster.partial.admin("UnloadAdapter", name="b")  # Its `b` has other weights, so it stayed.
    with fails("NOT_FOUND", "UNKNOWN_ADAPTER"):
        cluster.full.admin("UnloadAdapter", name="b")
    assert_agrees_with_peft(cluster, await ask(cluster.prefill, PROMPT, adapter="new"), "new")


async def test_a_node_that_was_away_catches_up_and_requests_wait_for_that(start, cluster):
    decode = start("decode", cluster.tiny, "--kv-blocks=64")
    prefill = start("prefill", cluster.tiny, "--kv-blocks=64", f"--decode={decode.address}")
    all_ready(prefill, decode)
    prefill.admin("LoadAdapter", name="x", path=cluster.paths["a"])
    decode.process.send_signal(signal.SIGSTOP)
    assert prefill.admin("LoadAdapter", name="y", path=cluster.paths["new"]).nodes[0].error
    assert prefill.admin("UnloadAdapter", name="x").nodes[0].error
    prefill.admin("LoadAdapter", name="x", path=cluster.paths["b"])
    decode.process.send_signal(signal.SIGCONT)
    await until(prefill.ready)
    for name, weights in (("x", "b"), ("y", "new")):
        assert_agrees_with_peft(cluster, await ask(prefill, PROMPT, adapter=name), weights)


async def test_a_node_that_lacks_an_adapter_gets_it_and_takes_over_its_streams(cluster):
    cluster.prefill.admin("UnloadAdapter", name="soft")
    cluster.nodes.write_text(cluster.full.address)
    await until(lambda: "no longer listed" in cluster.prefill.log.read_text())
    cluster.prefill.admin("LoadAdapter", name="soft", path=cluster.paths["soft"])

    def swap():
        cluster.full.admin("Pause")
        cluster.nodes.write_text(f"{cluster.full.address}\n{cluster.partial.address}")
        with kvrelay.Client(cluster.prefill.address) as client:
            wait_for(
                lambda: sum("soft" in it.adapters for it in client.server_info().decode_nodes) == 2
            )
        cluster.full.kill()

    answer = await ask_across(swap, cluster.prefill, PROMPT, 60, adapter="soft")
    assert_agrees_with_peft(cluster, answer, "soft")
    assert_pools_empty(cluster.prefill, cluster.partial)
