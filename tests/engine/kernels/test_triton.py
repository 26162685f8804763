"""What can be checked of the GPU path without a GPU. tests/gpu runs it on one."""

import os
import subprocess
import sys
from array import array
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from engine.batch import ARRAYS, Batch
from engine.kernels.interface import Attention
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models.checkpoint import Checkpoint
from engine.models.config import read_config, reduce_config
from engine.models.llama import Llama
from engine.plan import Chunk
from tests.engine.steps import GREEDY
from tests.models import save_adapted

triton = pytest.importorskip("triton")


def check(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", "tests.engine.kernels.triton_checks", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("model", "dtype", "block_size"),
    [("ragged", "float32", 5), pytest.param("tiny", "bfloat16", 16, marks=pytest.mark.slow)],
)
def test_interpreted_kernels_match_the_reference(request, model, dtype, block_size):
    check("interpret", request.getfixturevalue(model), dtype, block_size, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "llama", "gpt2"])
def test_interpreted_kernels_run_windows_norms_experts_adapters_and_other_models(tmp_path, kind):
    folder, adapters = save_adapted(tmp_path, kind)
    check("interpret", folder, "float32", 16, *adapters, interpret=True)


def test_the_interpreted_sampler_matches_the_reference_and_feeds_the_next_step(tiny):
    check("interpret_sampling", tiny, interpret=True)


@pytest.mark.parametrize(("capability", "dtype"), [(80, "bfloat16"), (90, "bfloat16")])
def test_kernels_compile_without_spills(capability, dtype):
    check("compile_for", capability, dtype, interpret=False)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_to_its_end():
    assert "a batch-1 step" in check("rehearse_benchmark", interpret=True)


def test_every_tensor_of_a_step_is_on_the_device(tiny, monkeypatch):
    from engine.kernels.cuda.ops import Counts, GpuOps, Tiling

    device, dtype, devices = torch.device("lazy:0"), torch.bfloat16, []

    def launch(kernel, *arguments, **_):
        devices.extend(value.device for value in arguments if isinstance(value, torch.Tensor))

    monkeypatch.setattr(triton.JITFunction, "run", launch)
    checkpoint = Checkpoint(Path(tiny))
    config = reduce_config(read_config(checkpoint))
    monkeypatch.setattr(checkpoint, "tensor", lambda _, *shape: torch.empty(shape))
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    batch = Batch([Chunk(0, [1, 2, 3], 0, array("i", [0]), [GREEDY])], 16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        kernels = ReferenceKernels(device, dtype)
        model = Llama(config, checkpoint, kernels, 64)
        storage = KVStorage(KVShape(config.layers, config.kv_heads, 64, 16, dtype), 4, device)
        assert kernels.runner(model, storage, 16, 4)(batch).device == device

        names = [*ARRAYS, "counts", "tiles", "sampled_tokens"]
        arrays = {name: torch.zeros(8, dtype=torch.int32, device=device) for name in names}
        attention = Attention(config.heads, model.attention.rotary.to(device))
        ops = GpuOps(attention, storage, Tiling(config.heads, storage), arrays, Counts(4, 2, 1, 1))
        assert model.forward(ops)[1].device == device
    assert set(devices) == {device}
