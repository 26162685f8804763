"""One prefill and one decode server on a tiny model, as a client sees them."""

import asyncio
import json
import math
import random
import signal
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvrelay import Client, error_details, retry_delay
from kvrelay.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.e2e.servers import (
    KVRELAY,
    SEEDED,
    Answer,
    all_ready,
    ask,
    assert_pools_empty,
    fails,
    rest_of,
    stream,
    until,
)
from tests.engine.steps import random_prompts
from tests.models import true_greedy

PROMPT = list(range(40))
LONG = 3000  # output tokens: about half a minute on the slow decode node


@pytest.fixture(scope="module")
def pair(start_shared, tiny):
    decode = start_shared("decode", tiny, "--kv-blocks=2048", fault="slow")
    flags = (f"--decode={decode.address}", "--max-num-batched-tokens=64", "--max-requests=40")
    prefill = start_shared("prefill", tiny, "--kv-blocks=2048", "--log-level=debug", *flags)
    all_ready(prefill, decode)
    return prefill, decode


@pytest.fixture
def prefill(pair):
    yield pair[0]
    assert_pools_empty(*pair)


def test_probes_health_reflection_and_zeroed_metrics(pair):
    for server, service in zip(pair, ("InferenceService", "DecodeService"), strict=True):
        assert [server.get(path)[0] for path in ("/live", "/ready", "/health")] == [200] * 3
        assert server.metric("kv_blocks_capacity") == 2048
        assert server.metric("generated_tokens_total") == 0
        assert server.metric("prompt_tokens_computed_total") == 0
        assert server.metric("transfer_bytes_total", transport="ucx") == 0
        with grpc.insecure_channel(server.address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING
            services = ProtoReflectionDescriptorDatabase(channel).get_services()
            assert f"kvrelay.v1.{service}" in services


async def test_an_answer_has_its_usage_route_and_stages_and_the_metrics_agree(prefill, pair, tiny):
    names = ("prompt_tokens_computed_total", "generated_tokens_total", "transfer_bytes_total")
    before = [server.metric(name) for server in pair for name in names]
    answer = await ask(prefill, PROMPT, 5, request_id="named", cache_salt="fresh")
    after = [server.metric(name) for server in pair for name in names]
    moved = answer.route.transferred_bytes
    assert [b - a for a, b in zip(before, after, strict=True)] == [40, 1, moved, 0, 4, moved]
    assert answer.tokens == true_greedy(tiny, PROMPT, 5)
    assert len(answer.messages[0].token_ids) == 1
    assert (answer.finish_reason, answer.request_id) == (FINISH_REASON_LENGTH, "named")
    assert (answer.usage.prompt_tokens, answer.route.decode_node) == (40, pair[1].address)
    stages = ["tokenize", "queue", "allocate", "prefill", "transfer", "load", "decode"]
    assert [stage.name for stage in answer.stages] == stages
    assert all(f"request named: {stage} took" in prefill.log.read_text() for stage in stages)


async def test_the_first_token_can_end_a_request(prefill, tiny):
    expected = true_greedy(tiny, PROMPT, 2)
    one, two = await ask(prefill, PROMPT, 1), await ask(prefill, PROMPT, 2)
    assert (one.tokens, one.route.disaggregated, one.HasField("route")) == (
        expected[:1],
        False,
        True,
    )
    assert (two.tokens, two.route.disaggregated) == (expected, True)
    for count in (1, 2):
        stopped = await ask(prefill, PROMPT, sampling={"stop_token_ids": [expected[count - 1]]})
        assert (stopped.tokens, stopped.finish_reason) == (expected[:count], FINISH_REASON_STOP)


async def test_a_seed_gives_the_same_tokens_split_local_and_batched(prefill):
    def sample(seed, **fields):
        sampling = {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "seed": seed}
        return ask(prefill, "Hello", 30, sampling=sampling, **fields)

    alone = [await sample(seed, local_only=True) for seed in (-1, 0, 2**62)]
    batch = await asyncio.gather(*(sample(seed) for seed in (-1, 0, 2**62, None, None)))
    assert [answer.tokens for answer in batch[:3]] == [answer.tokens for answer in alone]
    assert len({tuple(answer.tokens) for answer in batch}) == 5


async def test_without_max_tokens_the_answer_fills_the_context(prefill):
    assert len((await ask(prefill, [1] * 4090, None)).tokens) == 6


@pytest.mark.parametrize(
    ("prompt", "sampling", "reason", "word"),
    [
        (None, {}, "INVALID_FIELD", "required"),
        ("", {}, "INVALID_FIELD", "prompt is empty"),
        ([], {}, "INVALID_FIELD", "token_ids is empty"),
        ([1, 258], {}, "INVALID_FIELD", "0 to 257"),
        ([-1], {}, "INVALID_FIELD", "token_ids"),
        ("a", {"temperature": math.nan}, "INVALID_FIELD", "temperature"),
        ("a", {"temperature": math.inf}, "INVALID_FIELD", "temperature"),
        ("a", {"top_p": 0}, "INVALID_FIELD", "top_p"),
        ("a", {"top_k": -2}, "INVALID_FIELD", "top_k"),
        ("a", {"max_tokens": -1}, "INVALID_FIELD", "max_tokens"),
        ("a", {"stop": [""]}, "INVALID_FIELD", "stop"),
        ("a", {"stop_token_ids": [999]}, "INVALID_FIELD", "stop_token_ids"),
        ("a", {"n": 0}, "INVALID_FIELD", "sampling.n"),
        ("a", {"n": 2**31 - 1}, "INVALID_FIELD", "from 1 to 64"),
        ("a", {"n": 64, "max_tokens": 4000}, "TOO_LONG", "each of 64 choices"),
        ("a", {"min_p": math.nan}, "INVALID_FIELD", "min_p"),
        ("a", {"min_tokens": 9}, "INVALID_FIELD", "min_tokens"),
        ("a", {"repetition_penalty": 0}, "INVALID_FIELD", "repetition_penalty"),
        ("a", {"presence_penalty": math.inf}, "INVALID_FIELD", "presence_penalty"),
        ("a", {"logit_bias": {258: 1}}, "INVALID_FIELD", "logit_bias"),
        ("a", {"logit_bias": {1: math.nan}}, "INVALID_FIELD", "logit_bias"),
        ("a", {"logprobs": 129}, "INVALID_FIELD", "logprobs"),
        ("a", {"logprob_token_ids": [-1]}, "INVALID_FIELD", "logprob_token_ids"),
        ("a", {"prompt_logprobs": {"offset": 3}}, "INVALID_FIELD", "offset"),
        ("a", {"prompt_logprobs": {"token_ids": [999]}}, "INVALID_FIELD", "prompt_logprobs"),
        ("a", {"beam_width": 2, "n": 3}, "INVALID_FIELD", "beam_width"),
        ("a", {"beam_width": 2, "stop": ["x"]}, "INVALID_FIELD", "beam search"),
        ("a", {"processors": [{"name": "poet"}]}, "INVALID_FIELD", "poet"),
        ("a", {"json_schema": "{"}, "INVALID_FIELD", "json_schema"),
        ("a", {"json_schema": ""}, "INVALID_FIELD", "json_schema"),
        ("a", {"json_schema": "false"}, "INVALID_FIELD", "json_schema"),
        ("a", {"json_schema": '{"type": "colour"}'}, "INVALID_FIELD", "colour"),
        ("a", {"json_schema": '{"$ref": "#"}'}, "INVALID_FIELD", "json_schema"),
        ("a", {"json_schema": " " * 300_000}, "INVALID_FIELD", "262144"),
        ("a", {"json_schema": '{"items":' * 9000 + "{}" + "}" * 9000}, "INVALID_FIELD", "json_"),
        ("a", {"regex": "(" * 50_000 + "a" + ")" * 50_000}, "INVALID_FIELD", "regex"),
        ("a", {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "INVALID_FIELD", "gra"),
        ("a", {"grammar": "start: missing"}, "INVALID_FIELD", "missing"),
        ("a", {"regex": "a", "one_of": ["a"]}, "INVALID_FIELD", "only one"),
        ("a", {"max_tokens": 4095}, "TOO_LONG", "4096"),
        pytest.param("a" * 5_000_000, {}, "TOO_LONG", "4096", id="huge"),
    ],
)
async def test_a_bad_request_s_error_names_its_field(prefill, prompt, sampling, reason, word):
    with fails("INVALID_ARGUMENT", reason, word):
        await ask(prefill, prompt, sampling=sampling)


@pytest.mark.parametrize("stop", [[], ["ab", "\u00e9"]])
async def test_an_answer_resumed_at_any_message_has_the_same_tokens_and_text(prefill, stop):
    whole = await ask(prefill, "Hello", 24, sampling={"temperature": 2, "stop": stop})
    sampling = {"temperature": 2, "stop": stop, "seed": whole.messages[0].seed}
    for cut in range(len(whole.messages) + 1):
        received = Answer(whole.messages[:cut])
        rest = await ask(
            prefill, "Hello", 24, sampling=sampling, resume=[{"token_ids": received.tokens}]
        )
        assert (received.tokens + rest.tokens, received.text + rest.text) == (
            whole.tokens,
            whole.text,
        )
        assert rest.finish_reason == whole.finish_reason


@pytest.mark.parametrize(
    ("resume", "word"),
    [
        ([{"token_ids": [1] * 9}], "ends after 8"),
        ([{"token_ids": [258]}], "0 to 257"),
        ([{"index": 1}], "resume"),
        ([{}, {}], "resume"),
    ],
)
async def test_an_invalid_resume_is_refused(prefill, resume, word):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", word):
        await ask(prefill, "a", 8, resume=resume)


async def test_bad_requests_do_not_harm_their_batch(prefill):
    baseline = await ask(prefill, PROMPT, 60, sampling=SEEDED)
    extreme = [
        {"temperature": t, "top_p": p} for t in (1e-30, 1e308, math.nan) for p in (1e-300, 1)
    ]
    batch = [ask(prefill, PROMPT, 60, sampling=sampling) for sampling in [SEEDED, *extreme]]
    batch += [
        ask(prefill, prompt) for prompt in ("\u00e9" * 400_000, "a" * 17_000_000, [1] * 10**5)
    ]
    good, *others = await asyncio.gather(*batch, return_exceptions=True)
    assert good.tokens == baseline.tokens
    assert [isinstance(other, Answer) for other in others] == [True] * 4 + [False] * 5
    assert "16777216" in others[-2].details()


def test_a_deep_check_goes_through_the_node_and_is_left_out_of_the_metrics(prefill, pair):
    names = ("prompt_tokens_computed_total", "generated_tokens_total", "transfer_bytes_total")
    before = [server.metric(name) for server in pair for name in names]
    assert prefill.get("/health/deep") == (200, f"generated a token through {pair[1].address}\n")
    assert [server.metric(name) for server in pair for name in names] == before


async def test_sigquit_logs_requests_without_their_text_and_the_server_goes_on(prefill, pair):
    await ask(prefill, "a secret", request_id="the last one")
    for server in pair:
        server.process.send_signal(signal.SIGQUIT)
        await until(lambda: "thread engine" in server.log.read_text())  # noqa: B023
        assert '"request_id": "the last one"' in server.log.read_text()
        assert "secret" not in server.log.read_text()
    await ask(prefill, PROMPT)


async def test_an_adapter_is_not_found(prefill):
    with fails("NOT_FOUND", "UNKNOWN_ADAPTER", "poet"):
        await ask(prefill, "a", adapter="poet")


@pytest.mark.parametrize("local", [False, True])
async def test_abort_ends_a_request_and_frees_its_id(prefill, local):
    async with stream(prefill, PROMPT, 4000, request_id="mine", local_only=local) as call:
        await call.read()
        with Client(prefill.address) as client:
            if not local:
                with fails("ALREADY_EXISTS", "REQUEST_ID_IN_USE"):
                    await ask(prefill, PROMPT, request_id="mine")
            assert (client.abort("mine"), client.abort("unknown")) == (True, False)
        with fails("CANCELLED", "ABORTED"):
            await rest_of(call)
    await ask(prefill, PROMPT, request_id="mine")


async def test_deadlines_reach_the_decode_node(prefill, pair):
    before = pair[1].metric("generated_tokens_total")
    with fails("DEADLINE_EXCEEDED", "TIMED_OUT") as failure:
        await ask(prefill, PROMPT, LONG, timeout_ms=1000)
    details = error_details(failure.value)
    assert (details["stage"], details["node"]) == ("decode", pair[1].address)
    assert int(details["stage_ms"]) <= int(details["elapsed_ms"]) >= 1000
    with pytest.raises(grpc.RpcError) as caught:
        await ask(prefill, PROMPT, LONG, deadline_s=0.3)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert_pools_empty(*pair)
    assert pair[1].metric("generated_tokens_total") - before < LONG


async def test_a_timeout_at_any_moment_ends_with_its_status(prefill):
    for timeout_ms in [*range(1, 25)] * 4:
        with fails("DEADLINE_EXCEEDED", "TIMED_OUT"):
            await ask(prefill, [1], LONG, deadline_s=20, timeout_ms=timeout_ms)


async def test_past_max_requests_the_server_refuses(prefill):
    held = [asyncio.create_task(ask(prefill, PROMPT, LONG)) for _ in range(40)]
    await until(lambda: prefill.metric("requests_running") == 40)
    with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL", "40") as refusal:
        await ask(prefill, PROMPT)
    assert 0.1 <= retry_delay(refusal.value) <= 10
    assert [prefill.get(path)[0] for path in ("/live", "/ready", "/health/deep")] == [200] * 3
    for task in held:
        task.cancel()
    await asyncio.wait(held)


@pytest.mark.parametrize("seed", range(3))
async def test_cancelling_a_third_of_32_streams_harms_no_other_and_leaks_nothing(prefill, seed):
    rng = random.Random(seed)
    prompts = random_prompts(seed, [rng.randint(1, 600) for _ in range(32)])
    tasks = [asyncio.create_task(ask(prefill, prompt, 40)) for prompt in prompts]
    for task in tasks[::3]:
        asyncio.get_running_loop().call_later(rng.uniform(0, 0.7), task.cancel)
    await asyncio.wait(tasks)
    for prompt, task in zip(prompts, tasks, strict=True):
        if not task.cancelled():
            local = await ask(prefill, prompt, 40, local_only=True, cache_salt="cold")
            assert (task.result().tokens, task.result().route.failovers) == (local.tokens, 0)


def test_the_bench_command_measures_stages_and_cache_hits(prefill, tmp_path):
    flags = (
        "--rate=50,100 --requests=6 --output-tokens=3 --token-ids=0-255 --shared-prefix-tokens=64"
    )
    files = [f"--json={tmp_path}/runs.json", f"--plot={tmp_path}/runs.svg"]
    output = subprocess.check_output([KVRELAY, "bench", prefill.address, *flags.split(), *files])
    result = json.loads((tmp_path / "runs.json").read_text())
    assert (result["version"], [run["level"] for run in result["runs"]]) == (1, [50, 100])
    for run in result["runs"]:
        assert (run["prompt_tokens"], run["errors"]) == (6 * 256, {})
        assert run["cached_tokens"] in range(64, 6 * 64, 64)
        assert run["stages_ms"]["prefill"]["p99"] > 0
    assert b"first token" in output
    assert "requests a second" in (tmp_path / "runs.svg").read_text()


def test_the_generate_command_streams_and_draws_its_timeline(prefill):
    def generate(*flags):
        command = [KVRELAY, "generate", "Hi", "--temperature=0", f"--port={port}", *flags]
        return subprocess.run(command, capture_output=True)

    port = prefill.address.rpartition(":")[2]
    with Client(prefill.address) as client:
        chat, sampling = {"messages": [{"role": "user", "content": "Hi"}]}, {"temperature": 0}
        messages = list(client.generate(chat=chat, sampling=sampling | {"max_tokens": 9}))
    result = generate("--max-tokens=9", "--timeline")
    assert result.stdout.decode() == "".join(message.text for message in messages) + "\n"
    assert b"prefill" in result.stderr
    assert b"bytes of KV moved" in result.stderr
    refused = generate("--max-tokens=99999")
    assert refused.returncode == 1
    assert refused.stderr.startswith(b"Error: INVALID_ARGUMENT")
