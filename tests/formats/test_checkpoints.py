"""Checkpoints that outside tools wrote, against transformers on their dequantised weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.errors import StartupError
from engine.models.checkpoint import read_json
from tests.engine.stepped import SteppedEngine
from tests.engine.steps import random_prompts, run_shuffled, worst_error
from tests.engine.test_startup import edit, load
from tests.engine.test_weight_update import EXACT
from tests.formats.writers import NAMES
from tests.models import true_logits

pytestmark = [pytest.mark.formats, pytest.mark.timeout(900)]  # The writers take minutes.
PROMPTS = random_prompts(0, [70, 9])
DOWN = "model.layers.1.mlp.down_proj"


def assert_matches_transformers(folder):
    expected = [true_logits(str(folder / "dequantized"), prompt) for prompt in PROMPTS]
    # The C kernels round the activations to int8, unless the weights are FP8.
    rounding = 1e-4 if "fp8" in folder.name.lower() else 0.1 * expected[0].std()
    for kernels, tolerance in {"reference": 1e-4, "auto": rounding}.items():
        model = load(folder / "quantized", kernels=kernels, dtype="float32")
        assert worst_error(run_shuffled(model.worker, PROMPTS, seed=0), expected) < tolerance
    return model.info.fingerprint["quantization"]


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_the_logits_of_its_dequantised_weights(dense, name):
    detected = assert_matches_transformers(dense / name)
    assert name.split()[0].lower() in detected


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_each_format_is_loaded_in_place_after_a_sleep(dense, name, kernels):
    engine = SteppedEngine(str(folder := dense / name / "quantized"), kernels=kernels)
    expected = engine.generate(PROMPTS, EXACT)
    engine.sleep()
    assert "its quantization is none, not" in engine.update(dense / name / "dequantized")
    assert engine.update(folder) == engine.model.info.first_weights
    assert engine.generate(PROMPTS, EXACT) == expected


@pytest.mark.parametrize("name", ["AWQ", "fp8 by block"])
def test_so_do_quantised_experts(experts, name):
    assert_matches_transformers(experts / name)
    tensors = load_file(next((experts / name / "quantized").glob("*.safetensors")))
    assert any("experts.3.up_proj" in key and "scale" in key for key in tensors)


def tensor(part, change):
    def harm(folder):
        tensors = load_file(file := next(folder.glob("*.safetensors")))
        tensors[f"{DOWN}.{part}"] = change(tensors.get(f"{DOWN}.{part}"))
        save_file({name: it.contiguous() for name, it in tensors.items() if it is not None}, file)

    return harm


def setting(**changes):
    def harm(folder):
        config = read_json(folder, "config.json")["quantization_config"]
        edit(folder, quantization_config=config | changes)

    return harm


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("GPTQ", setting(group_size=64), "qzeros has shape"),
        ("GPTQ", setting(bits=8), "qweight has shape"),
        ("GPTQ", setting(checkpoint_format="gptq_v2"), "says sym, but as gptq_v2"),
        ("GPTQ", setting(quant_method="awq"), "qweight has shape"),
        ("GPTQ with activation order", setting(desc_act=False), "desc_act is false"),
        ("GPTQ with activation order", tensor("g_idx", lambda it: None), f"no {DOWN}.g_idx"),
        ("GPTQ with activation order", tensor("g_idx", lambda it: it + 1), "g_idx does not give"),
        ("AWQ", tensor("scales", lambda it: it / 0), "scales hold a NaN"),
        ("AWQ", tensor("pre_quant_scale", lambda _: torch.ones(256)), "pre_quant_scale means"),
        ("fp8 by block", tensor("weight_scale_inv", lambda it: None), "no .*weight_scale_inv"),
        ("fp8 by block", setting(weight_block_size=None), "weight_scale_inv has shape"),
        ("fp8 by block", tensor("weight", lambda it: it.to(torch.float8_e5m2)), "float8_e5m2"),
        ("fp8 by block", lambda it: edit(it, drop=["quantization_config"]), "is F8_E4M3, not"),
        ("compressed-tensors W4A16", setting(ignore=[DOWN]), "`ignore` lists it"),
        ("compressed-tensors W8A8", tensor("weight_zero_point", lambda _: torch.ones(1)), "means"),
        ("NVFP4", tensor("weight_global_scale", lambda it: it * 0), "scales hold a NaN"),
    ],
)
def test_a_checkpoint_that_contradicts_itself_is_refused(dense, tmp_path, name, harm, cause):
    harm(folder := shutil.copytree(dense / name / "quantized", tmp_path / "model"))
    with pytest.raises(StartupError, match=cause):
        load(folder)
