"""Tensor parallelism, on a model with two KV heads, experts, biases and uneven shards."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import kvrelay
from tests.e2e.servers import (
    KVRELAY,
    all_ready,
    ask,
    ask_across,
    assert_pools_empty,
    free_port,
    seen_usable,
    stream,
    until,
    wait_for,
)
from tests.e2e.users_folder import write_users_folder
from tests.engine.steps import random_prompts
from tests.models import (
    FEW_HEADS,
    save_family,
    save_lora,
    save_model,
    save_prompt_tuning,
    true_logits,
)

pytestmark = pytest.mark.tensor_parallel
PROMPTS = random_prompts(0, [1, 16, 33, 150])


@pytest.fixture(scope="module")
def fleet(start_shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model = save_family(folder / "model", "qwen3_moe", sliding_window=70)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = {"": "", "lora": save_lora(folder / "lora", model, target_modules=targets)}
    adapters["soft"] = save_prompt_tuning(folder / "soft", model)
    shared = ["--kv-blocks=512", "--max-num-batched-tokens=64", f"--lora=soft={adapters['soft']}"]

    def start(role, ranks, *flags, **options):
        return start_shared(role, model, f"--tensor-parallel={ranks}", *shared, *flags, **options)

    nodes = {ranks: start("decode", ranks) for ranks in (1, 2, 4)}
    node_files = {ranks: folder / f"nodes{ranks}" for ranks in (1, 2)}
    prefills = {
        ranks: start("prefill", ranks, f"--decode=file:{path}", "--transfer-checksum")
        for ranks, path in node_files.items()
    }
    for server in nodes.values():
        wait_for(server.ready, timeout_s=180)

    def route_to(ranks, *wanted):
        """Points the prefill server of this TP size at just these decode nodes, and returns it."""
        node_files[ranks].write_text("\n".join(node.address for node in wanted))
        wait_for(seen_usable(prefills[ranks], *wanted))
        wait_for(lambda: prefills[ranks].metric("decode_nodes_usable") == len(wanted))
        loaded = prefills[ranks].admin("LoadAdapter", name="lora", path=adapters["lora"])
        assert sum(not node.error for node in loaded.nodes) == len(wanted)
        return prefills[ranks]

    return SimpleNamespace(**locals())


def assert_right(fleet, prompt, answer, adapter=""):
    logits = true_logits(fleet.model, prompt + answer.tokens, fleet.adapters[adapter])
    assert answer.tokens == logits[len(prompt) - 1 : -1].argmax(1).tolist()


async def assert_all_right(fleet, prefill, node):
    cases = [(prompt, adapter) for adapter in fleet.adapters for prompt in PROMPTS]
    salt = os.urandom(4).hex()
    for _ in ("cold", "cached"):
        asking = (ask(prefill, prompt, 6, adapter=it, cache_salt=salt) for prompt, it in cases)
        for (prompt, adapter), answer in zip(cases, await asyncio.gather(*asking), strict=True):
            assert_right(fleet, prompt, answer, adapter=adapter)
            assert (answer.route.decode_node, answer.route.failovers) == (node.address, 0)
    assert_pools_empty(prefill, node)
    return answer


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (1, 4), (2, 1), (2, 2), (2, 4)])
async def test_any_ranks_to_any_ranks_give_the_single_rank_tokens(fleet, prefill_tp, decode_tp):
    prefill = fleet.route_to(prefill_tp, node := fleet.nodes[decode_tp])
    before = [it.metric("transfer_bytes_total") for it in (prefill, node)]
    assert (await assert_all_right(fleet, prefill, node)).route.transport == "ucx"
    sent, got = (
        it.metric("transfer_bytes_total") - n for it, n in zip((prefill, node), before, strict=True)
    )
    assert sent == got > 0


async def test_choices_and_beams_copy_blocks_on_every_rank(fleet):
    for sampling in ({"n": 3, "temperature": 1, "seed": 1}, {"beam_width": 3}):
        outputs = []
        for ranks, local in ((1, True), (2, False)):
            prefill = fleet.route_to(ranks, fleet.nodes[4])
            async with stream(
                prefill, PROMPTS[2], sampling=sampling, local_only=local, whole=True
            ) as call:
                outputs.append({it.index: list(it.token_ids) async for it in call})
        assert outputs[0] == outputs[1]


async def test_cancelled_requests_leave_no_rank_writing(fleet):
    prefill = fleet.route_to(2, node := fleet.nodes[4])

    async def abandon(prompt, after_s):
        async with stream(prefill, prompt, 500):
            await asyncio.sleep(after_s)

    await asyncio.gather(
        *(abandon(it, n / 40) for n, it in enumerate(random_prompts(1, [200] * 24)))
    )
    await assert_all_right(fleet, prefill, node)


async def test_a_dead_rank_fails_its_server_and_the_stream_goes_on(fleet):
    prefill = fleet.route_to(2, node := fleet.nodes[4])
    ranks = psutil.Process(node.process.pid).children()

    def kill():
        node.admin("Pause")
        fleet.node_files[2].write_text(f"{node.address}\n{fleet.nodes[2].address}")
        wait_for(lambda: prefill.metric("decode_nodes_usable") == 2)
        ranks[1].kill()

    answer = await ask_across(kill, prefill, PROMPTS[2], 60, adapter="soft")
    assert_right(fleet, PROMPTS[2], answer, adapter="soft")
    assert node.process.wait(10) == 1 and "is gone" in node.log.read_text()
    await until(lambda: not any(it.is_running() and it.status() != "zombie" for it in ranks))


async def test_torchrun_ranks_take_kv_over_grpc_and_all_exit_with_0_on_a_drain(fleet, tmp_path):
    rendezvous = [
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--no-python",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *rendezvous]
    flags = [f"--model={fleet.model}", "--transport=grpc", "--threads=1", *fleet.shared]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, "--node-rank=1", KVRELAY, "decode", "--device=cpu", *flags]
    with subprocess.Popen(command, env=os.environ | loopback) as second:  # noqa: ASYNC220
        try:
            within = [*torchrun, "--node-rank=0"]
            node = fleet.start("decode", 1, "--transport=grpc", within=within, environment=loopback)
            all_ready(node)
            answer = await assert_all_right(fleet, fleet.route_to(2, node), node)
            assert answer.route.transport == "grpc"
            node.admin("Drain")
            assert [node.process.wait(30), second.wait(30)] == [0, 0]
        finally:
            second.terminate()


def test_sigterm_drains_a_server_and_ends_its_ranks(fleet):
    (rank,) = psutil.Process((node := fleet.nodes[2]).process.pid).children()
    node.process.send_signal(signal.SIGTERM)
    assert node.process.wait(20) == 0
    wait_for(lambda: not rank.is_running() or rank.status() == "zombie", timeout_s=5)


async def test_three_ranks_share_two_kv_heads_and_an_adapter_of_every_projection(start, tmp_path):
    model = save_model(tmp_path / "model", **FEW_HEADS | {"hidden_size": 54})
    adapter = save_lora(tmp_path / "lora", model)
    flags = ["--local-only", "--tensor-parallel=3", "--kv-blocks=64", f"--lora=a={adapter}"]
    all_ready(server := start("prefill", model, *flags))
    answer = await ask(server, PROMPTS[3], sampling={"logprobs": 0}, adapter="a")
    truth = true_logits(model, PROMPTS[3] + answer.tokens, adapter).log_softmax(-1)[-9:-1]
    logprobs = [it.logprob for message in answer.messages for it in message.logprobs]
    assert logprobs == pytest.approx(truth.amax(1).tolist(), abs=1e-4)


def test_every_process_starts_among_a_users_modules_of_the_same_names(tiny, tmp_path, monkeypatch):
    """Covers `up`, both roles, their TP ranks, the grammar sandbox and a processor's file."""
    folder = write_users_folder(tmp_path)
    (folder / "decode_server.py").write_text("def force(logits, rows): logits[:, 7] += 1e4")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    flags = {"tensor_parallel": 2, "logits_processor": "force=decode_server.py:force"}
    with kvrelay.serve(tiny, kv_blocks=64, **flags) as up, kvrelay.Client(up.prefill) as client:
        sampling = {"max_tokens": 4, "processors": [{"name": "force"}]}
        answer = client.complete(prompt="Hi", sampling=sampling)
        assert (answer.token_ids, answer.route.disaggregated) == ([7] * 4, True)
        assert client.complete(prompt="Hi", sampling={"regex": "ab", "max_tokens": 4}).text == "ab"


def test_ranks_that_cannot_start_give_one_message(tiny):
    flags = [
        f"--model={tiny}",
        "--port=0",
        "--http-port=0",
        "--tensor-parallel=2",
        "--kv-blocks=999999999",
    ]
    result = subprocess.run(
        [KVRELAY, "decode", *flags], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("--kv-blocks") == 1


async def test_ranks_overlap_their_steps_on_a_device_that_completes_late(start, tiny):
    flags = ("--local-only", "--tensor-parallel=2", "--max-num-batched-tokens=64")
    plain = start("prefill", tiny, *flags)
    late = start("prefill", tiny, *flags, "--engine-process=on", fault="late_device")
    all_ready(plain, late)
    sampling = {"temperature": 1, "seed": 3, "repetition_penalty": 1.3, "min_p": 0.1, "logprobs": 2}
    expected, got = [
        await asyncio.gather(*(ask(server, it, 40, sampling=sampling) for it in PROMPTS))
        for server in (plain, late)
    ]
    assert [it.tokens for it in got] == [it.tokens for it in expected]
    handed_over = re.findall(r"(\d+) tokens from the device", late.log.read_text())
    assert sum(map(int, handed_over)) == len(PROMPTS) * 39
