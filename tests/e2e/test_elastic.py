"""`--split elastic` on real servers. A paused engine with prompts queued stands for a busy one."""

import contextlib
import signal

import pytest

from kvrelay import Client
from kvrelay.v1 import inference_pb2 as pb
from tests.e2e.servers import all_ready, assert_pools_empty, seen_usable, wait_for
from tests.e2e.test_features import CASES, PROCESSOR, make_request
from tests.engine.steps import random_prompts

FLAGS = ("--kv-blocks=4096", PROCESSOR)
ELASTIC = ("--split=elastic", "--target-ttft=0.001", "--target-itl=10")
ON_A_NODE = {name: it for name, it in CASES.items() if "prompt_logprobs" not in it["sampling"]}
ON_A_NODE["one token"] = make_request([], 7) | {"sampling": {"max_tokens": 1, "seed": 7, "n": 2}}


def long_answer(seed, tokens=300):
    case = make_request([], seed)
    return case | {"sampling": case["sampling"] | {"max_tokens": tokens}}


def placed(answer):
    placement = pb.RoutePlacement.Name(answer.route.placement).removeprefix("ROUTE_PLACEMENT_")
    return placement, pb.RouteReason.Name(answer.route.reason).removeprefix("ROUTE_REASON_")


@contextlib.contextmanager
def busy(prefill):
    """The backlog overfills the KV pool, so no placement depends on this machine's speed."""
    prefill.admin("Pause")
    with Client(prefill.address) as client:
        prompts = random_prompts(0, [4000] * 18)
        ids = [f"backlog {n}" for n in range(len(prompts))]
        futures = [
            client.submit(token_ids={"ids": it}, request_id=name, local_only=True, cache_salt=name)
            for name, it in zip(ids, prompts, strict=True)
        ]
        wait_for(
            lambda: prefill.metric("requests_waiting") + prefill.metric("requests_running") == 18
        )
        try:
            yield
        finally:
            for name in ids:
                client.abort(name)
            assert all(future.exception() for future in futures)
            prefill.admin("Resume")


@pytest.fixture(scope="module")
def pair(start_shared, tiny):
    node = start_shared("decode", tiny, *FLAGS)
    prefill = start_shared("prefill", tiny, *FLAGS, *ELASTIC, f"--decode={node.address}")
    all_ready(prefill, node)
    return prefill, node


def test_every_feature_gives_the_same_result_wholly_on_a_node(pair, client):
    local = client.complete_batch(ON_A_NODE.values(), local_only=True, cache_salt="local")
    with busy(pair[0]):
        answers = [client.complete(**case, cache_salt="node") for case in ON_A_NODE.values()]
    for name, expected, answer in zip(ON_A_NODE, local, answers, strict=True):
        assert placed(answer) == ("NODE", "PREFILL_BUSY"), name
        assert answer.choices == expected.choices, name
        assert answer.usage.completion_tokens == expected.usage.completion_tokens, name
        assert (answer.route.decode_node, answer.route.transferred_bytes) == (pair[1].address, 0)
    assert pair[0].metric("placements_total", placement="node") == len(ON_A_NODE)


def test_a_node_reports_the_cached_tokens_of_a_prompt_that_it_computes(pair, client):
    case = {"token_ids": {"ids": [5] * 70}, "sampling": {"max_tokens": 300, "ignore_eos": True}}
    with busy(pair[0]):
        first, second = client.complete(**case), client.complete(**case)
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 64)
    assert [stage.name for stage in first.stages][-3:] == ["allocate", "prefill", "decode"]


def test_a_prompt_whose_logprobs_are_wanted_stays_on_the_prefill_server(pair, client):
    with busy(pair[0]):
        future = client.submit(**CASES["prompt logprobs"])
        assert placed(client.complete(**make_request([], 1)))[0] == "NODE"
        assert not future.done()
    assert future.result().prompt_logprobs
    assert placed(future.result())[0] != "NODE"


def test_with_slack_it_splits_and_reports_its_derived_targets_and_costs(start, tiny, pair):
    prefill = start("prefill", tiny, *FLAGS, "--split=elastic", f"--decode={pair[1].address}")
    all_ready(prefill)
    with Client(prefill.address) as client:
        assert placed(client.complete(**make_request([], 3))) == ("SPLIT", "BALANCED")
        info = client.server_info()
    assert 0 < info.target_itl_s < info.target_ttft_s
    assert f"target ITL {info.target_itl_s:.3g} s (derived from" in prefill.log.read_text()
    for costs in (info.step_costs, info.decode_nodes[0].step_costs):
        assert costs.base_s + sum(costs.token_s) + costs.stream_s > 0


def test_a_stream_is_kept_while_the_node_is_full_and_moves_when_prompts_wait(start, tiny):
    node = start("decode", tiny, *FLAGS, "--max-num-seqs=1", fault="slow")
    flags = ("--split=elastic", "--target-ttft=0.05", "--target-itl=10", "--max-stall-tokens=1")
    prefill = start("prefill", tiny, *FLAGS, *flags, f"--decode={node.address}", fault="slow")
    all_ready(prefill, node)
    with Client(prefill.address) as client:
        blocker = client.submit(**long_answer(1, 3000), request_id="blocker")
        wait_for(lambda: node.metric("requests_running") == 1)
        assert placed(client.complete(**make_request([], 2))) == ("LOCAL", "DECODE_BUSY")

        kept = client.submit(**long_answer(3))
        wait_for(lambda: prefill.metric("placements_total", placement="local") == 2)
        (prompt,) = random_prompts(4, [4000])
        queued = client.submit(
            token_ids={"ids": prompt}, sampling={"max_tokens": 1}, local_only=True
        )
        client.abort("blocker")
        moved = kept.result()
        assert blocker.exception() and queued.result()
        assert (placed(moved)[0], moved.route.moves) == ("SPLIT", 1)
        assert moved.choices == client.complete(**long_answer(3), local_only=True).choices
    assert_pools_empty(prefill, node)


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "drain"])
def test_requests_wholly_on_a_node_outlive_it(start, tiny, harm):
    """One is decoding there, and the other is still in its prefill."""
    node = start("decode", tiny, *FLAGS, "--max-stall-tokens=2", "--grace-period=1", fault="slow")
    prefill = start("prefill", tiny, *FLAGS, *ELASTIC, f"--decode={node.address}")
    wait_for(seen_usable(prefill, node))
    (prompt,) = random_prompts(5, [2000])
    cases = [long_answer(6, 1000), make_request([], 7) | {"token_ids": {"ids": prompt}}]
    with Client(prefill.address) as client:
        with busy(prefill):
            futures = [client.submit(**cases[0])]
            wait_for(lambda: node.metric("generated_tokens_total") > 2)
            futures.append(client.submit(**cases[1]))
            wait_for(lambda: prefill.metric("placements_total", placement="node") == 2)
        node.process.send_signal(harm)
        for case, future in zip(cases, futures, strict=True):
            answer = future.result()
            assert answer.route.failovers + answer.route.moves == 1
            assert answer.choices == client.complete(**case, local_only=True).choices
    assert_pools_empty(prefill)
