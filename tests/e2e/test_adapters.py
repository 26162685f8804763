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
SCORED = {"logprobs": 0, "prompt_logprobs": {}, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def site(start_shared, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = {
        name: save_lora(folder / name, tiny, seed) for seed, name in enumerate(("a", "b", "new"))
    }
    paths |= {"soft": save_prompt_tuning(folder / "soft", tiny), "": ""}
    every = ["--kv-blocks=256", *(f"--lora={name}={paths[name]}" for name in ("a", "b", "soft"))]
    full = start_shared("decode", tiny, *every, fault="slow")
    crossed = [f"--lora=other-name={paths['a']}", f"--lora=b={paths['new']}", "--kv-blocks=256"]
    partial = start_shared("decode", tiny, *crossed)
    (nodes := folder / "nodes").write_text(f"{full.address}\n{partial.address}")
    routing = [f"--decode=file:{nodes}", "--balancer=round-robin"]
    prefill = start_shared("prefill", tiny, *every, *routing, "--max-loras=4")
    all_ready(prefill, full, partial)
    wait_for(seen_usable(prefill, full, partial))
    return SimpleNamespace(**locals())


def assert_agrees_with_peft(site, answer, adapter):
    tokens = PROMPT + answer.tokens
    truth = true_logits(site.tiny, tokens, site.paths[adapter]).log_softmax(-1)[:-1]
    assert answer.tokens == truth[len(PROMPT) - 1 :].argmax(1).tolist()
    scores = [it.logprob for m in answer.messages for it in (*m.prompt_logprobs, *m.logprobs)]
    expected = truth[torch.arange(len(truth)), tokens[1:]].tolist()
    assert scores == pytest.approx(expected[len(expected) - len(scores) :], abs=1e-3)
    assert answer.usage.prompt_tokens == len(PROMPT) and answer.route.disaggregated


async def test_adapters_in_one_batch_agree_with_peft_and_share_no_blocks(site):
    names = ["", "a", "b", "soft"]
    for name in names:
        assert (await ask(site.prefill, PROMPT, adapter=name)).usage.cached_tokens == 0
    for sampling in (SCORED, None):
        asking = (ask(site.prefill, PROMPT, 20, None, sampling, adapter=name) for name in names)
        for name, answer in zip(names, await asyncio.gather(*asking), strict=True):
            assert_agrees_with_peft(site, answer, name)
            assert sampling or answer.usage.cached_tokens >= 45


async def test_a_request_goes_only_to_a_node_with_the_same_weights(site):
    async def nodes(name):
        return {(await ask(site.prefill, [1], adapter=name)).route.decode_node for _ in range(4)}

    assert await nodes("a") == {site.full.address, site.partial.address}
    assert await nodes("b") == {site.full.address}
    with fails("NOT_FOUND", "UNKNOWN_ADAPTER", "a, b, soft"):
        await ask(site.prefill, [1], adapter="other-name")


async def test_an_adapter_is_a_model_of_the_openai_routes(site):
    listed = json.loads(site.prefill.get("/v1/models")[1])["data"]
    assert [(it["id"], it["parent"]) for it in listed][:2] == [(site.tiny, None), ("a", site.tiny)]
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    answer = site.prefill.post("/v1/completions", body | {"model": "a", "ignore_eos": True})[1]
    assert (
        answer["choices"][0]["token_ids"] == (await ask(site.prefill, PROMPT, adapter="a")).tokens
    )
    vectors = [
        site.prefill.post("/v1/embeddings", {"model": it, "input": "a"})[1] for it in ("", "a")
    ]
    with kvrelay.Client(site.prefill.address) as client:
        (own,) = client.embed(["a"], adapter="a")
    assert vectors[0]["data"][0]["embedding"] != vectors[1]["data"][0]["embedding"] == own


async def test_a_bad_load_is_refused_and_changes_nothing(site):
    for name, path, code, reason, words in [
        ("c", site.tiny, "INVALID_ARGUMENT", "INVALID_FIELD", "adapter_model.safetensors"),
        ("", site.paths["a"], "INVALID_ARGUMENT", "INVALID_FIELD", "name"),
        ("a", site.paths["b"], "ALREADY_EXISTS", "ADAPTER_NAME_IN_USE", "'a'"),
    ]:
        with fails(code, reason, words):
            site.prefill.admin("LoadAdapter", name=name, path=path)
    assert_agrees_with_peft(site, await ask(site.prefill, PROMPT, adapter="a"), "a")


async def test_a_loaded_adapter_reaches_the_nodes_and_stays_while_it_is_used(site):
    loaded = site.prefill.admin("LoadAdapter", name="new", path=site.paths["new"])
    assert [node.error for node in loaded.nodes] == ["", ""]
    answers = [await ask(site.prefill, PROMPT, adapter="new") for _ in range(2)]
    assert len({answer.route.decode_node for answer in answers}) == 2
    for answer in answers:
        assert_agrees_with_peft(site, answer, "new")
    with fails("FAILED_PRECONDITION", "TOO_MANY_ADAPTERS", "--max-loras"):
        site.prefill.admin("LoadAdapter", name="fifth", path=site.paths["a"])
    async with stream(site.prefill, PROMPT, 4000, adapter="b") as call:
        await call.read(), await call.read()
        for server in (site.prefill, site.full):
            with fails("FAILED_PRECONDITION", "ADAPTER_IN_USE", "'b'"):
                await asyncio.to_thread(server.admin, "UnloadAdapter", name="b")
    assert not any(it.error for it in site.prefill.admin("UnloadAdapter", name="b").nodes)
    site.partial.admin("UnloadAdapter", name="b")  # Its `b` is other weights, so it has kept them.
    with fails("NOT_FOUND", "UNKNOWN_ADAPTER"):
        site.full.admin("UnloadAdapter", name="b")
    assert_agrees_with_peft(site, await ask(site.prefill, PROMPT, adapter="new"), "new")


async def test_a_node_that_was_away_catches_up_and_requests_wait_for_that(start, site):
    decode = start("decode", site.tiny, "--kv-blocks=64")
    prefill = start("prefill", site.tiny, "--kv-blocks=64", f"--decode={decode.address}")
    all_ready(prefill, decode)
    prefill.admin("LoadAdapter", name="x", path=site.paths["a"])
    decode.process.send_signal(signal.SIGSTOP)
    assert prefill.admin("LoadAdapter", name="y", path=site.paths["new"]).nodes[0].error
    assert prefill.admin("UnloadAdapter", name="x").nodes[0].error
    prefill.admin("LoadAdapter", name="x", path=site.paths["b"])
    decode.process.send_signal(signal.SIGCONT)
    await until(prefill.ready)
    for name, weights in (("x", "b"), ("y", "new")):
        assert_agrees_with_peft(site, await ask(prefill, PROMPT, adapter=name), weights)


async def test_a_node_that_lacks_an_adapter_gets_it_and_takes_over_its_streams(site):
    site.prefill.admin("UnloadAdapter", name="soft")
    site.nodes.write_text(site.full.address)
    await until(lambda: "no longer listed" in site.prefill.log.read_text())
    site.prefill.admin("LoadAdapter", name="soft", path=site.paths["soft"])

    def swap():
        site.full.admin("Pause")
        site.nodes.write_text(f"{site.full.address}\n{site.partial.address}")
        with kvrelay.Client(site.prefill.address) as client:
            wait_for(
                lambda: sum("soft" in it.adapters for it in client.server_info().decode_nodes) == 2
            )
        site.full.kill()

    answer = await ask_across(swap, site.prefill, PROMPT, 60, adapter="soft")
    assert_agrees_with_peft(site, answer, "soft")
    assert_pools_empty(site.prefill, site.partial)
