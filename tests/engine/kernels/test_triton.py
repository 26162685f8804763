"""What can be checked of the GPU path without a GPU. tests/gpu runs it on one."""

import os
import subprocess
import sys
from array import array
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from common.errors import StartupError
from engine.batch import ARRAYS, Batch
from engine.kernels.interface import AttentionSpec, LoRAWeights
from engine.kernels.reference import ReferenceKernels
from engine.kernels.selector import call_before_compiles
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models.checkpoint import Checkpoint
from engine.models.hf_config import read_config, reduce_config
from engine.models.llama import Llama
from engine.plan import Chunk
from tests.drafts import save_with_mtp
from tests.engine.steps import GREEDY
from tests.models import save_adapted, save_model

triton = pytest.importorskip("triton")


def check(*arguments, interpret, module="triton_checks"):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", f"tests.engine.kernels.{module}", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.triton
@pytest.mark.parametrize(
    ("model", "dtype", "block_size"), [("ragged", "float32", 5), ("tiny", "bfloat16", 16)]
)
def test_interpreted_kernels_match_the_reference(request, model, dtype, block_size):
    check("interpret", request.getfixturevalue(model), dtype, block_size, interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["qwen3_moe", "llama", "gpt2"])
def test_interpreted_kernels_run_windows_norms_experts_adapters_and_other_models(tmp_path, kind):
    folder, adapters = save_adapted(tmp_path, kind)
    check("interpret", folder, "float32", 16, *adapters, interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_interpreted_kernels_run_cache_groups_sinks_latents_states_and_other_routers(
    tmp_path, kind
):
    folder, _ = save_adapted(tmp_path, kind)
    check("interpret", folder, "float32", 16, interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
def test_the_other_families_kernels_compile_without_spills(capability):
    check("compile_for", capability, "bfloat16", "families", interpret=False)


@pytest.mark.triton
@pytest.mark.parametrize("proposer", ["model", "mtp"])
def test_interpreted_kernels_speculate_and_give_the_cpus_tokens(tiny, tmp_path, proposer):
    models = tiny, tiny
    if proposer == "mtp":
        models = save_with_mtp(tmp_path, "qwen3_5_text", num_hidden_layers=2)[0], ""
    check("interpret_speculation", *models, interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize("quantization", ["", "fp8"])
def test_an_interpreted_update_keeps_the_graphs_and_a_wake_captures_them_again(
    tiny, tmp_path, quantization
):
    new = save_model(tmp_path, seed=1)
    check("interpret_weight_update", tiny, new, quantization, interpret=True)


@pytest.mark.triton
def test_interpreted_expert_parallel_ranks_add_up_to_the_whole_layer():
    check("compare_shares_of_experts", "cpu", interpret=True)


def test_rope_and_the_kv_write_give_the_same_bits_fused_or_apart(ragged):
    check("interpret_unfused", ragged, interpret=True)


def test_rope_is_fused_only_with_a_kv_write_of_the_same_rows_right_after_it(monkeypatch):
    from engine.kernels.cuda.matrices import PlainMatrix
    from engine.kernels.cuda.ops import GpuOps
    from engine.kernels.cuda.tiling import Counts, Tiling

    launched = []

    def launch(kernel, *_, ROPE=False, WRITE_KV=False, **options):
        launched.append((ROPE, WRITE_KV))

    monkeypatch.setattr(triton.JITFunction, "run", launch)
    shape = KVShape(layers=1, kv_heads=1, head_dim=16, block_size=16, dtype=torch.float32)
    storage = KVStorage(shape, 1, torch.device("cpu"))
    arrays = dict.fromkeys(
        [*ARRAYS, "counts", "row_sequences", "pieces", "merges"], torch.zeros(1, dtype=torch.int32)
    )
    counts = Counts(rows=1, sampled=1, decoding=1, tiles=0)
    qkv, table = torch.zeros(1, 48), torch.zeros(1, 16)
    matrix = PlainMatrix(torch.zeros(48, 48), None)

    def launches_after_rope(operation, *arguments):
        launched.clear()
        ops = GpuOps(1, storage, Tiling(1, storage), arrays, counts)
        ops.rope(qkv, table)
        getattr(ops, operation)(*arguments)
        return launched

    assert launches_after_rope("write_kv", qkv, 0) == [(True, True)]
    assert launches_after_rope("write_kv", qkv.clone(), 0) == [(True, False), (False, True)]
    for call in [
        ("rope", qkv, table),
        ("attention", qkv, 0, AttentionSpec()),
        ("norm", qkv, qkv[0], 1e-5),
        ("norm_heads", qkv, table, 1e-5),
        ("add_norm", qkv, qkv, qkv[0], 1e-5),
        ("multiply", qkv, 2.0),
        ("linear", qkv, matrix),
        ("add_linear", qkv, qkv, matrix),
        ("gated", qkv, matrix),
        ("add_lora", qkv, qkv, matrix),
        ("gate", qkv, qkv),
        ("select", qkv),
        ("call", len, qkv),
    ]:
        assert launches_after_rope(*call)[:1] == [(True, False)], call[0]


@pytest.mark.triton
def test_the_interpreted_sampler_matches_the_reference_and_feeds_the_next_step(tiny):
    check("interpret_sampling", tiny, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, "bfloat16"), (90, "bfloat16")])
def test_kernels_compile_without_spills(capability, dtype):
    check("compile_for", capability, dtype, interpret=False)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (89, "bfloat16", "256/8 64/8 96/32 128/8 256/1 512/8"),
        (86, "float16", "256/8"),
        (86, "float32", "256/8 512/8"),
    ],
)
def test_kernels_fit_the_shared_memory_of_small_cards(capability, dtype, shapes):
    check("check_shared_memory", capability, dtype, *shapes.split(), interpret=False)


def test_tiles_shrink_only_on_a_card_that_they_do_not_fit(monkeypatch):
    from engine.kernels.cuda.shared_memory import Card
    from engine.kernels.cuda.tiling import Tiling

    def prefill_tiles(card, head_dim):
        monkeypatch.setattr(Card, "of", lambda device: card)
        shape = KVShape(1, kv_heads=2, head_dim=head_dim, block_size=16, dtype=torch.bfloat16)
        tiling = Tiling(8, KVStorage(shape, 1, torch.device("cpu")))
        return tiling.prefill["QUERY_TILE"], tiling.prefill["KEY_TILE"], tiling.tile_tokens

    l4, h100 = Card(8, 101_376, has_fp8=True), Card(9, 232_448, has_fp8=True)
    assert [prefill_tiles(l4, size) for size in (128, 256)] == [(128, 32, 32), (64, 32, 16)]
    assert [prefill_tiles(h100, size) for size in (128, 256)] == [(128, 64, 32), (128, 32, 32)]
    with pytest.raises(StartupError, match=r"size 2048 needs .* --kernels reference"):
        prefill_tiles(l4, 2048)


@pytest.mark.triton
def test_the_gpu_benchmark_runs_to_its_end():
    assert "a batch-1 step" in check("dry_run_benchmark", interpret=True)


def test_every_tensor_of_a_step_is_on_the_device(tiny, monkeypatch):
    from engine.kernels.cuda.ops import GpuOps
    from engine.kernels.cuda.tiling import Counts, Tiling

    device, dtype, devices = torch.device("lazy:0"), torch.bfloat16, []

    def launch(kernel, *arguments, **keywords):
        values = [*arguments, *keywords.values()]
        devices.extend(value.device for value in values if isinstance(value, torch.Tensor))

    monkeypatch.setattr(triton.JITFunction, "run", launch)
    checkpoint = Checkpoint(Path(tiny))
    config = reduce_config(read_config(checkpoint))
    monkeypatch.setattr(checkpoint, "tensor", lambda _, *shape: torch.empty(shape))
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    batch = Batch([Chunk(0, [1, 2, 3], 0, array("i", [0]), [GREEDY])], 16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        kernels = ReferenceKernels(device, dtype)
        model = Llama(config, checkpoint, kernels, context_length=64)
        storage = KVStorage(KVShape(config.layers, config.kv_heads, 64, 16, dtype), 4, device)
        assert kernels.runner(model, storage, max_rows=16, max_sampled=4)(batch).device == device

        names = [*ARRAYS, "counts", "tiles", "row_sequences", "pieces", "merges", "sampled_tokens"]
        arrays = {name: torch.zeros(8, dtype=torch.int32, device=device) for name in names}
        counts = Counts(rows=4, sampled=2, decoding=1, tiles=1)
        ops = GpuOps(config.heads, storage, Tiling(config.heads, storage), arrays, counts)
        assert model.forward(ops)[1].device == device
    assert set(devices) == {device}


def test_lora_graphs_are_warmed_and_outlast_a_load_that_fits():
    from engine.kernels.cuda.runner import GpuRunner

    captured = []
    storage = KVStorage(KVShape(1, 1, 16, 16, torch.float32), 1, torch.device("cpu"))
    model = SimpleNamespace(
        heads=1, context_length=64, forward=lambda ops: (None, torch.zeros(ops.counts.sampled, 4))
    )
    runner = GpuRunner(model, storage, 64, 4, lambda launch: captured.append(launch) or launch)

    def captures_after_loading(slot, rank):
        captured.clear()
        deltas = {"q": LoRAWeights(torch.full((rank, 8), slot + 1.0), torch.ones(8, rank))}
        runner.set_adapter(slot, deltas if rank else {})
        runner.warm_up()
        return len(captured)

    runner.warm_up()
    shapes = len(captured)
    loads = [(0, 8), (1, 8), (2, 16), (3, 4), (1, 0), (1, 2), (0, 32)]
    counts = [captures_after_loading(*load) for load in loads]
    assert counts == [shapes, shapes, shapes, 0, 0, 0, shapes]
    assert runner._adapters.by_matrix["q"].down.sum((1, 2)).tolist() == [256, 32, 384, 128]


def test_a_triton_compile_is_announced_first(monkeypatch):
    from triton.backends.compiler import GPUTarget

    from engine.kernels.cuda.triton.attention import merge_splits

    class Announced(Exception):
        pass

    def announce():
        raise Announced

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", None)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver := Mock())
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(merge_splits, "device_caches", defaultdict(merge_splits.create_binder))
    call_before_compiles(announce)
    with pytest.raises(Announced):
        merge_splits[(1,)](*[torch.zeros(4)] * 5, 1, 16, 16, 32)
