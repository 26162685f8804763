"""What can be checked without a GPU of its kernels for quantised weights and an 8-bit KV cache."""

from functools import partial

import pytest

from tests.engine.kernels import test_triton
from tests.models import save_adapted

check = partial(test_triton.check, module="triton_quantized_checks")


@pytest.mark.slow
def test_an_interpreted_matmul_of_each_format_matches_its_dequantised_weights():
    check("interpret_briefly", interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize("part", ["matmuls", "kv_caches"])
def test_every_layout_matches_the_reference_when_interpreted(part):
    check(f"interpret_{part}", interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize(("weights", "kv"), [("int4", "int8"), ("fp8", "auto")])
def test_an_interpreted_model_runs_experts_and_adapters_in_padded_steps(tmp_path, weights, kv):
    folder, adapters = save_adapted(tmp_path, "qwen3_moe")
    check("interpret_model", folder, weights, kv, *adapters, interpret=True)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "sizes"), [(80, "2/1 999/8"), (89, "2/8 999/1"), (90, "2/1 99/1 999/1")]
)
def test_matmuls_compile_for_tensor_cores_without_spills(capability, sizes):
    check("compile_matmuls", capability, "bfloat16", *sizes.split(), interpret=False)


@pytest.mark.triton
@pytest.mark.parametrize(("capability", "kv"), [(80, "fp8"), (89, "int8"), (90, "fp8")])
def test_attention_over_an_8_bit_cache_compiles_without_spills(capability, kv):
    check("compile_kv_caches", capability, "bfloat16", kv, interpret=False)
