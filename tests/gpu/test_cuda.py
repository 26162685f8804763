"""`make gpu-check`. Offline, on random weights."""

import pytest
import torch

from common.settings import EngineSettings
from engine.startup import load_model
from tests.engine.steps import make_worker, random_prompts, run_shuffled, worst_error
from tests.models import FAMILIES, save_adapted, save_family, true_logits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("model", "block_size"), [("tiny", 16), ("ragged", 5)])
def test_triton_matches_the_reference(request, model, block_size, dtype, graphs):
    from engine.kernels.cuda.runner import CudaGraphs
    from tests.engine.kernels.triton_checks import compare_with_reference

    capture = CudaGraphs if graphs else None
    compare_with_reference(request.getfixturevalue(model), dtype, block_size, "cuda", capture)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", *FAMILIES, "gpt2"])
def test_each_family_matches_the_reference_under_adapters(tmp_path, kind, dtype):
    from engine.kernels.cuda.runner import CudaGraphs
    from tests.engine.kernels.triton_checks import compare_with_reference

    pytest.importorskip("peft")
    folder, adapters = save_adapted(tmp_path, kind)
    compare_with_reference(folder, dtype, 16, "cuda", CudaGraphs, adapters)


def test_expert_parallel_ranks_add_up_to_the_whole_layer():
    from tests.engine.kernels.triton_checks import compare_shares_of_experts

    compare_shares_of_experts("cuda")


def test_rope_and_the_kv_write_agree_fused_or_apart(ragged):
    from tests.engine.kernels.triton_checks import compare_unfused_with_fused

    # The compiler may contract multiplies and adds differently in the two kernels.
    compare_unfused_with_fused(ragged, torch.float32, "cuda", tolerance=1e-4)


def test_a_model_loaded_with_device_cuda_matches_transformers(tiny):
    model = load_model(EngineSettings(tiny, device="cuda", gpu_memory_utilization=0.1))
    prompts = random_prompts(0, [700, 33, 1])
    logits = run_shuffled(model.worker, prompts, seed=0, singles=5)
    assert worst_error(logits, [true_logits(tiny, prompt) for prompt in prompts]) < 1e-3


def test_blocks_all_over_a_pool_of_9_gb_a_layer_hold_their_kv(tiny):
    from engine.kernels.cuda.runner import GpuKernels

    kernels = GpuKernels(torch.device("cuda"), torch.float32, graphs=None)
    worker = make_worker(tiny, kernels, torch.float32, device="cuda", blocks=560_000)
    logits = run_shuffled(worker, prompts := random_prompts(0, [700, 33]), seed=0, singles=5)
    assert worst_error(logits, [true_logits(tiny, prompt) for prompt in prompts]) < 1e-3


@pytest.mark.parametrize("vocabulary", [301, 20_000])
def test_the_sampler_agrees_with_the_cpu(vocabulary):
    from tests.engine.kernels.triton_checks import compare_samplers

    compare_samplers("cuda", vocabulary, repeats=8)


@pytest.mark.parametrize("graphs", [False, True])
def test_an_overlapped_step_gets_the_previous_step_s_tokens(tiny, graphs):
    from engine.kernels.cuda.runner import CudaGraphs
    from tests.engine.kernels.triton_checks import compare_overlapped_steps

    compare_overlapped_steps(tiny, "cuda", CudaGraphs if graphs else None)


def test_a_copied_block_has_its_source_s_kv(tiny):
    from tests.engine.kernels.triton_checks import compare_block_copies

    compare_block_copies(tiny, "cuda")


def test_no_feature_makes_the_host_wait_before_it_asks_for_the_tokens(tiny):
    from tests.engine.test_overlap import FEATURES, grammar_pool, new_engine, run

    engine = new_engine(tiny, grammar_pool(tiny).compile, device="cuda")
    names = [name for name in FEATURES if name != "processor"]
    run(engine, names)  # Compiling a kernel may synchronise.
    torch.cuda.set_sync_debug_mode("error")  # It lets a wait for an event pass.
    try:
        assert len(run(engine, names)) > len(names)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_logprobs_states_and_penalties_match_the_reference(tiny):
    from engine.kernels.cuda.runner import CudaGraphs
    from tests.engine.kernels.triton_checks import compare_logprobs_and_states

    compare_logprobs_and_states(tiny, "cuda", CudaGraphs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [3, 100, 700])
def test_quantised_matmuls_match_their_dequantised_weights(dtype, rows):
    from tests.engine.kernels.triton_quantized_checks import compare_matrices, compare_stacks

    compare_matrices(dtype, "cuda", rows)
    compare_stacks(dtype, "cuda", rows)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
@pytest.mark.parametrize(("head_dim", "block_size"), [(128, 16), (22, 5)])
def test_an_8_bit_kv_cache_matches_the_reference(kv_cache_dtype, head_dim, block_size):
    from tests.engine.kernels.triton_quantized_checks import compare_kv_caches

    compare_kv_caches(torch.bfloat16, "cuda", kv_cache_dtype, head_dim, block_size)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_a_quantised_mixture_of_experts_runs_under_cuda_graphs(tmp_path, quantization):
    from engine.kernels.cuda.runner import CudaGraphs
    from tests.engine.kernels.triton_quantized_checks import model_errors

    folder = save_family(tmp_path, "qwen3_moe")
    # A last bit can change an 8-bit activation's code, or a route.
    assert model_errors(folder, "cuda", CudaGraphs, quantization, "int8")[0].median() < 0.02


def test_kv_cache_bytes_can_be_read_and_written(tiny):
    storage = load_model(EngineSettings(tiny, device="cuda", kv_blocks=4)).worker.storage
    storage.write(100, memoryview(b"kvrelay"))
    assert storage.read(100, 7) == b"kvrelay"
