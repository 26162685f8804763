"""Real split servers on a GPU, with CUDA graphs, against a local one with the reference kernels."""

import random
from itertools import takewhile

import pytest
import torch

from benchmarks.gpu import serving
from benchmarks.gpu.checkpoint import save_random_model
from kvrelay import Admin, Client
from tests.e2e.servers import launcher, wait_for
from tests.e2e.test_features import CASES, PROCESSOR
from tests.models import FAMILIES, save_family, save_model

gpu = pytest.mark.gpu
SMALL = ("--kv-blocks=8192", "--max-num-seqs=64", "--max-num-batched-tokens=256")


def with_logprobs(case):
    return case | {"sampling": {"logprobs": 0} | case["sampling"]}


def answers(folder, model, cases, *, device, flags=SMALL, kernels="reference"):
    """Each case's answer split on `device`, and from the CPU's `kernels`."""
    flags = (PROCESSOR, *flags)
    with launcher(folder) as start:
        # An environment gives a new interpreter, since CUDA does not survive a fork.
        on_device = {"environment": {"KVRELAY_ENGINE_PROCESS": "on"}}
        node = start("decode", model, *flags, f"--device={device}", **on_device)
        nodes = f"--decode={node.address}"
        prefill = start("prefill", model, *flags, f"--device={device}", nodes, **on_device)
        reference = start(
            "prefill", model, *flags, f"--kernels={kernels}", "--local-only", "--threads=4"
        )
        for server in (node, prefill, reference):
            wait_for(server.ready, timeout_s=300)
        with Client(prefill.address) as split, Client(reference.address) as local:
            cases = list(map(with_logprobs, cases))
            return list(zip(split.complete_batch(cases), local.complete_batch(cases), strict=True))


def assert_close(pairs, *, tolerance, min_equal):
    """Rounding may change a token. Up to that one, the logprobs must agree."""
    errors, equal = [], []
    for got, expected in pairs:
        assert got.route.disaggregated
        for ours, theirs in zip(got.choices, expected.choices, strict=True):
            equal.append(ours.token_ids == theirs.token_ids)
            both = zip(ours.logprobs, theirs.logprobs, strict=False)
            shared = takewhile(lambda it: it[0].token_id == it[1].token_id, both)
            errors += [abs(one.logprob - other.logprob) for one, other in shared]
    assert len(errors) > len(pairs) and torch.tensor(errors).quantile(0.9) < tolerance
    assert sum(equal) >= min_equal * len(equal)


@gpu
def test_weights_are_updated_under_cuda_graphs_and_a_sleep_frees_the_card(tmp_path, tiny):
    new, request = save_model(tmp_path / "new", seed=1), {"prompt": "Once"}
    request["sampling"] = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    with launcher(tmp_path) as start:
        flags = ("--device=cuda", "--kv-blocks=65536", *SMALL[1:])  # a pool of 2 GB
        on_device = {"environment": {"KVRELAY_ENGINE_PROCESS": "on"}}
        node = start("decode", tiny, *flags, **on_device)
        prefill = start("prefill", tiny, *flags, f"--decode={node.address}", **on_device)
        wait_for(prefill.ready, timeout_s=300)
        with Client(prefill.address) as client, Admin(prefill.address) as admin:
            first = client.complete(**request)
            admin.update_weights(new)
            assert client.complete(**request).token_ids != first.token_ids
            free_bytes = torch.cuda.mem_get_info()[0]
            admin.sleep()
            # Other tests share the card, so only most of the two pools must show.
            assert torch.cuda.mem_get_info()[0] - free_bytes > 2e9
            admin.update_weights(tiny)
            again = client.complete(**request)
    assert again.token_ids == first.token_ids and again.route.disaggregated


@gpu
@pytest.mark.parametrize("kind", ["llama", *FAMILIES])
def test_every_family_serves_every_feature(tmp_path, tiny, kind):
    model = tiny if kind == "llama" else save_family(tmp_path / "model", kind, vocab_size=258)
    assert_close(
        answers(tmp_path, model, CASES.values(), device="cuda"), tolerance=1e-3, min_equal=0.9
    )


@gpu
@pytest.mark.parametrize(("weights", "kv"), [("int8", "int8"), ("int4", "auto"), ("fp8", "fp8")])
def test_every_quantisation_serves(tmp_path, tiny, weights, kv):
    flags = (*SMALL, f"--quantization={weights}", f"--kv-cache-dtype={kv}")
    pairs = answers(tmp_path, tiny, CASES.values(), device="cuda", flags=flags)
    assert_close(pairs, tolerance=0.5, min_equal=0)  # The GPU rounds activations to 8 bits too.


@gpu
def test_a_prompt_of_32k_tokens_crosses_between_pools_of_over_4_gb_a_layer(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=40_000)
    prompt = random.Random(0).choices(range(256), k=32_768)
    case = {"token_ids": {"ids": prompt}, "sampling": {"max_tokens": 8, "temperature": 0}}
    pairs = answers(
        tmp_path, model, [case], device="cuda", flags=["--kv-blocks=280000"], kernels="auto"
    )
    assert_close(pairs, tolerance=1e-2, min_equal=1)


@pytest.mark.slow
def test_the_comparison_runs_on_a_cpu(tmp_path, tiny):
    assert_close(
        answers(tmp_path, tiny, CASES.values(), device="cpu"), tolerance=1e-3, min_equal=0.9
    )


@pytest.mark.triton
def test_the_serving_benchmark_runs_on_a_cpu(tmp_path, capsys):
    shapes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    save_random_model(tmp_path, shapes | {"num_attention_heads": 2}, torch.device("cpu"))
    serving.main(tmp_path, streams=1, bare_step_s=1, gpus=0)
    assert capsys.readouterr().out.count("tokens/s") == 9
