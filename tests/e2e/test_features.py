"""Every generation feature gives one result locally, split, across a failover, and speculated."""

import json
import random

import pytest

from kvrelay import Client
from tests.drafts import save_noisy_copy, save_with_mtp
from tests.e2e.servers import all_ready, assert_pools_empty, free_port, seen_usable, wait_for
from tests.engine.steps import random_prompts
from tests.models import save_family

PROCESSOR = "--logits-processor=no_repeats=examples.no_repeats:ban_recent"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 4, "maxItems": 6}
# Every case generates past its sixth token, which is where the decode node dies.
SAMPLING = {
    "plain": {},
    "greedy": {"temperature": 0},
    "truncation": {"top_p": 0.8, "top_k": 30},
    "min_p": {"min_p": 0.3},
    "n": {"n": 3},
    "beams": {"beam_width": 3, "n": 2},
    "length_penalty": {"beam_width": 2, "length_penalty": 0.5},
    "logprobs": {"logprobs": 3},
    "named logprobs": {"logprob_token_ids": [7, 5]},
    "raw logits": {"raw_logits": True},
    "prompt logprobs": {"prompt_logprobs": {"offset": 3, "top": 2, "token_ids": [9]}},
    "repetition": {"repetition_penalty": 1.7},
    "presence": {"presence_penalty": -2},
    "frequency": {"frequency_penalty": -1.5},
    "bias": {"logit_bias": {40: 6, 41: -100}},
    "stop tokens": {"stop_token_ids": range(0, 256, 4), "min_tokens": 8},
    "stop strings": {"stop": list("aeiouAEIOU0123456789"), "min_tokens": 8},
    "kept stop": {
        "stop": [chr(code) for code in range(64, 128)],
        "keep_stop": True,
        "min_tokens": 8,
    },
    "special tokens": {"keep_special_tokens": True, "logit_bias": {256: 7}},
    "processor": {"processors": [{"name": "no_repeats", "argument": "5"}], "temperature": 0.1},
    "schema": {"json_schema": json.dumps(SCHEMA)},
    "regex": {"regex": "[a-f]{4}-[0-9]{6,12}"},
    "grammar": {"grammar": 'start: "((((" pair "))))"\npair: "x" | "(" pair ")"'},
    "one of": {"one_of": ["the first one", "the second one", "another thing"]},
}
CONTROL = {
    "whole": {"whole": True},
    "no text": {"omit_text": True},
    "running usage": {"running_usage": True},
    "priority": {"priority": -3},
    "retention": {"cache_retention": [{"priority": 80, "duration_ms": 500}]},
}
GRAMMARS = {"json_schema", "regex", "grammar", "one_of"}


def make_request(names, seed):
    rng, fields = random.Random(seed), {}
    sampling = {"max_tokens": 20, "temperature": 1.3, "seed": seed, "ignore_eos": True}
    for name in names:
        sampling |= SAMPLING.get(name, {})
        fields |= CONTROL.get(name, {})
    (prompt,) = random_prompts(seed, [rng.choice([4, 15, 16, 17, 32, 33, 70])])
    return {"token_ids": {"ids": prompt}, "sampling": sampling, **fields}


def is_allowed(sampling):
    beams = sampling.get("beam_width")
    if beams and (sampling.get("n", 1) > beams or {"stop", "raw_logits"} & sampling.keys()):
        return False
    grammars = len(GRAMMARS & sampling.keys())
    return grammars < 2 and not (grammars and {"stop_token_ids", "processors"} & sampling.keys())


def make_cases():
    names, rng = [*SAMPLING, *CONTROL], random.Random(0)
    cases = {name: make_request([name], seed) for seed, name in enumerate(names)}
    while len(cases) < len(names) + 40:
        combination = rng.sample(names, rng.randint(2, 6))
        if is_allowed((case := make_request(combination, len(cases)))["sampling"]):
            cases[" + ".join(combination)] = case
    return cases


CASES = make_cases()


def slow(kind):
    return pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.xdist_group(kind)])


@pytest.fixture(
    scope="module", params=["llama", *map(slow, ("qwen3_next", "deepseek_v3", "processes"))]
)
def results(request, start_shared, tiny, tmp_path_factory):
    """Runs on each kind of cache but sliding windows, which have a test file of their own."""
    model, blocks = tiny, 1024
    if (kind := request.param) not in ("llama", "processes"):
        model, blocks = save_family(tmp_path_factory.mktemp(kind), kind, vocab_size=258), 8192
    flags = (f"--kv-blocks={blocks}", PROCESSOR, *["--engine-process=on"] * (kind == "processes"))
    ways, (prefill, _) = three_ways(start_shared, model, CASES, flags, spare_flags=flags)
    with Client(prefill.address) as client:
        plain = (make_request([], seed) for seed in range(len(CASES)))
        ways.append(client.complete_batch(plain))
    return dict(zip(CASES, zip(*ways, strict=True), strict=True))


@pytest.fixture(scope="module", params=["ngram", "draft", slow("mtp")])
def speculated(request, start_shared, tiny, tmp_path_factory):
    """Each stream fails over to a node that speculates in another way, or not at all."""
    model, folder, flags = tiny, tmp_path_factory.mktemp("draft"), ["--kv-blocks=40000", PROCESSOR]
    flags += ["--max-num-seqs=1024", "--max-num-batched-tokens=1024"]  # rows for all the drafts
    flags += ["--max-stall-tokens=1024"]  # A step with a prompt has no drafts, so keep those few.
    own, other = ["--speculative=ngram"], [f"--draft-model={save_noisy_copy(folder, tiny)}"]
    if request.param == "draft":
        own, other = other, []
    elif request.param == "mtp":
        model, _ = save_with_mtp(folder, "qwen3_next", vocab_size=258)
        own, other = ["--speculative=draft"], own
    own, other = ([*flags, *it, "--fixed-speculation"] if it else flags for it in (own, other))
    cases = {name: repetitive(case, is_greedy=False) for name, case in CASES.items()}
    cases |= {f"{name}, greedy": repetitive(CASES[name], is_greedy=True) for name in SAMPLING}
    all_ready(server := start_shared("prefill", model, *flags, "--local-only"))
    with Client(server.address) as client:
        expected = client.complete_batch(cases.values())
    ways, (prefill, accepted_on_node) = three_ways(
        start_shared, model, cases, own, spare_flags=other
    )
    assert min(prefill.metric("speculative_accepted_tokens_total"), accepted_on_node) > len(cases)
    return dict(zip(cases, zip(expected, *ways, strict=True), strict=True))


def repetitive(case, *, is_greedy):
    """Favours two tokens, so that even a random model's drafts are often accepted."""
    sampling = case["sampling"]
    bias = {"logit_bias": {2: 8, 3: 8} | sampling.get("logit_bias", {})}
    return case | {"sampling": sampling | bias | ({"temperature": 0} if is_greedy else {})}


def three_ways(start, model, cases, flags, *, spare_flags):
    """The answers each way, the prefill server, and the draft tokens that its node accepted."""
    spare_port, first = free_port(), start("decode", model, *flags, fault="switched")
    nodes = f"--decode={first.address},127.0.0.1:{spare_port}"
    prefill = start("prefill", model, *flags, nodes, "--transfer-checksum", fault="switched")
    all_ready(prefill, first)
    with Client(prefill.address) as client:
        prefill.admin("Pause")  # so that the batch does not depend on how fast requests arrive
        local = [client.submit(**it, local_only=True, cache_salt="local") for it in cases.values()]
        requests = ("requests_running", "requests_waiting")
        wait_for(lambda: sum(map(prefill.metric, requests)) == len(cases))
        prefill.admin("Resume")
        local = [future.result() for future in local]
        split = client.complete_batch(cases.values(), cache_salt="split")
        assert_pools_empty(prefill, first)
        accepted = first.metric("speculative_accepted_tokens_total")

        first.admin("Pause")  # so that every request is at the same token when the node dies
        first.switch("die at the sixth token")
        futures = [client.submit(**case, cache_salt="failover") for case in cases.values()]
        wait_for(lambda: first.metric("requests_running") == len(cases))
        spare = start("decode", model, *spare_flags, f"--port={spare_port}", fault="switched")
        wait_for(seen_usable(prefill, spare))
        first.admin("Resume")
        failed_over = [future.result() for future in futures]
    assert_pools_empty(prefill, spare)
    return [local, split, failed_over], (prefill, accepted)


def assert_same(answer, expected):
    assert answer.choices == expected.choices
    assert answer.prompt_logprobs == expected.prompt_logprobs
    assert answer.usage.completion_tokens == expected.usage.completion_tokens


@pytest.mark.parametrize("name", CASES)
def test_a_feature_gives_one_result_three_ways(results, name):
    local, split, failed_over = ways = results[name][:3]
    assert [it.route.disaggregated for it in ways] == [False, True, True]
    assert [it.route.failovers for it in ways] == [0, 0, 1]
    for other in (split, failed_over):
        assert_same(other, local)


@pytest.mark.parametrize("name", [*SAMPLING, *CONTROL, "combinations"])
def test_speculation_changes_no_result_in_any_of_the_ways(speculated, name):
    names = [name, f"{name}, greedy"] if name in CASES else [it for it in CASES if " + " in it]
    for expected, *ways in filter(None, map(speculated.get, names)):
        assert [it.route.failovers for it in ways] == [0, 0, 1]
        for answer in ways:
            assert_same(answer, expected)


@pytest.mark.parametrize("name", list(SAMPLING)[1:])
def test_a_feature_changes_the_result(results, name):
    answer, *_, plain = results[name]
    assert (answer.choices, answer.prompt_logprobs) != (plain.choices, plain.prompt_logprobs)
