"""`make gpu-check`. Offline, on random weights, with only torch, triton, transformers and gRPC."""

import pytest
import torch

from common.settings import EngineSettings
from engine.loading import load_model
from engine.messages import Sampling
from engine.plan import Draw
from engine.sampler import sample
from tests.engine.steps import random_prompts, run_shuffled, worst_error
from tests.models import true_logits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("model", "block_size"), [("tiny", 16), ("ragged", 5)])
def test_triton_matches_the_reference(request, model, block_size, dtype, graphs):
    from engine.kernels.gpu import CudaGraphs
    from tests.engine.triton_checks import compare_with_reference

    capture = CudaGraphs if graphs else None
    compare_with_reference(request.getfixturevalue(model), dtype, block_size, "cuda", capture)


def test_a_model_loaded_with_device_cuda_matches_transformers(tiny):
    model = load_model(EngineSettings(tiny, device="cuda", gpu_memory_utilization=0.1))
    prompts = random_prompts(0, [700, 33, 1])
    logits = run_shuffled(model.worker, prompts, seed=0, singles=5)
    assert worst_error(logits, [true_logits(tiny, prompt) for prompt in prompts]) < 1e-3


def test_the_sampler_agrees_with_the_cpu():
    logits = 4 * torch.randn(16, 1000, generator=torch.Generator().manual_seed(0))
    draws = [Draw(Sampling(1, i % 3, 0.9, 10 * (i % 2), seed=i), 0, i) for i in range(16)]
    assert sample(logits.cuda(), draws) == sample(logits, draws)


def test_pool_bytes_can_be_read_and_written(tiny):
    pool = load_model(EngineSettings(tiny, device="cuda", kv_blocks=4)).worker.pool
    pool.write(100, memoryview(b"kvrelay"))
    assert pool.read(100, 7) == b"kvrelay"
