"""The ways in which the larger families' checkpoints are published."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from common.errors import StartupError
from engine.kernels.reference import ReferenceKernels
from engine.models.checkpoint import Checkpoint
from engine.models.llama import Llama
from tests.engine.kernels import cpu_checks
from tests.engine.models.test_families import CPU, error_beside_transformers, load
from tests.engine.steps import make_worker, random_prompts, run_shuffled, worst_error
from tests.engine.test_startup import edit
from tests.models import (
    FAMILIES,
    FEW_HEADS,
    byte_tokenizer,
    randomized,
    save_family,
    save_lora,
    true_logits,
)


def rewrite(folder, change):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    change(tensors)
    save_file({name: it.clone() for name, it in tensors.items()}, path, {"format": "pt"})


def reference_worker(folder, **options):
    return make_worker(folder, ReferenceKernels(CPU, torch.float32), torch.float32, **options)


@pytest.mark.parametrize("as_published", [True, False])
def test_a_multimodal_gemma_is_served_as_its_language_model(tmp_path, as_published):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=FEW_HEADS | FAMILIES["gemma3_text"],
        vision_config=vision | {"num_attention_heads": 2, "image_size": 8},
        mm_tokens_per_image=4,
        image_token_index=300,
    )
    model = randomized(AutoModelForCausalLM.from_config(config), seed=0)
    model.save_pretrained(folder := str(tmp_path / "model"), save_original_format=as_published)
    byte_tokenizer().save_pretrained(folder)
    pair = [save_lora(tmp_path / "lora", folder, target_modules=["q_proj", "v_proj"]), ""]
    saved = load_file(path := Path(pair[0], "adapter_model.safetensors"))
    assert any("vision_tower" in name for name in saved)
    copies = ("model.language_model.embed_tokens.weight", "lm_head.weight")
    saved |= {f"base_model.model.{it}": model.get_parameter(it).detach().clone() for it in copies}
    save_file(saved, path)
    worker = reference_worker(folder, adapters=pair)
    assert isinstance(worker._runner._model, Llama)
    assert error_beside_transformers(worker, folder, pair) < 1e-4


@pytest.mark.parametrize(
    ("kind", "per_expert"), [("qwen3_5", True), ("qwen3_5_moe", True), ("qwen3_5_moe", False)]
)
def test_a_multimodal_qwen_is_served_as_its_language_model(tmp_path, kind, per_expert):
    text = {name: it for name, it in FAMILIES[f"{kind}_text"].items() if name != "spread"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = AutoConfig.for_model(
        kind,
        text_config=FEW_HEADS | text,
        vision_config=vision | {"out_hidden_size": 49, "num_position_embeddings": 4},
        tie_word_embeddings=kind == "qwen3_5",
    )
    model = randomized(AutoModelForImageTextToText.from_config(config), seed=0, spread=0.1)
    model.save_pretrained(folder := str(tmp_path / "model"), save_original_format=per_expert)
    byte_tokenizer().save_pretrained(folder)
    rewrite(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(3, 3)}))
    assert [it for it in Checkpoint(Path(folder)) if it.startswith("model.visual.")]
    pair = [save_lora(tmp_path / "lora", folder, target_modules=["q_proj", "in_proj_z"]), ""]
    assert error_beside_transformers(reference_worker(folder, adapters=pair), folder, pair) < 1e-4


def test_granites_experts_load_under_transformers_own_names_too(tmp_path):
    published = save_family(tmp_path / "published", "granitemoe")
    model = AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(folder := str(tmp_path / "saved"), save_original_format=False)
    assert error_beside_transformers(reference_worker(folder), published) < 1e-4


def test_gpt_oss_in_mxfp4_matches_what_transformers_dequantises(tmp_path, library):
    folder = save_family(tmp_path, "gpt_oss", hidden_size=96, intermediate_size=64, spread=0.05)
    torch.manual_seed(0)

    def quantize(tensors):
        for name in [it for it in tensors if it.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, rows = tensors.pop(name).shape
            shape = (experts, rows, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)

    rewrite(folder, quantize)
    edit(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    truth = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager"
    ).float()
    prompts = random_prompts(0, [90, 17])
    expected = [truth(torch.tensor([it])).logits[0].detach() for it in prompts]
    assert worst_error(run_shuffled(reference_worker(folder), prompts, seed=0), expected) < 1e-4
    cpu_checks.matches_reference(library, folder, torch.float32, 16, kv_cache_dtype="int8")


def test_deepseek_loads_in_block_fp8_beside_an_extra_prediction_layer(tmp_path):
    exact, folder = (save_family(tmp_path / it, "deepseek_v3") for it in ("exact", "fp8"))
    dequantized = {}

    def quantize(tensors):
        for name in [it for it in tensors if "_proj" in it and it.endswith("weight")]:
            rows, inputs = tensors[name].shape
            scales = 0.001 + 0.002 * torch.rand(-(-rows // 16), -(-inputs // 32))
            each = scales.repeat_interleave(16, 0).repeat_interleave(32, 1)[:rows, :inputs]
            tensors[name] = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], dequantized[name] = scales, tensors[name].float() * each
        for name in [it for it in tensors if ".layers.2." in it]:
            tensors[name.replace(".layers.2.", ".layers.3.")] = tensors[name]
        tensors["model.layers.3.eh_proj.weight"] = torch.ones(3, 3)

    rewrite(folder, quantize)
    rewrite(exact, lambda tensors: tensors.update(dequantized))
    edit(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    assert error_beside_transformers(load(folder).worker, exact) < 1e-4


def test_kimi_k2_is_deepseek_by_another_name(tmp_path):
    changes = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False}
    exact, folder = (save_family(tmp_path / it, "deepseek_v3", **changes) for it in "ab")
    remote = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit(folder, model_type="kimi_k2", auto_map=remote)
    assert error_beside_transformers(load(folder).worker, exact) < 1e-4


def test_mla_caches_only_its_latent_and_its_rotary_part(tmp_path):
    folder, sizes = save_family(tmp_path, "deepseek_v3"), FAMILIES["deepseek_v3"]
    shape = load(folder).worker.storage.shape
    assert shape.block_layer_bytes == 16 * 4 * (sizes["kv_lora_rank"] + sizes["qk_rope_head_dim"])
    with pytest.raises(StartupError, match="--kv-cache-dtype int8 does not work with MLA"):
        load(folder, kv_cache_dtype="int8")


def test_longrope_takes_the_long_factors_only_for_a_context_that_needs_them(tmp_path):
    folder = save_family(tmp_path, "phi3")
    config = json.loads(Path(folder, "config.json").read_text())
    rope = config["rope_parameters"] | {"original_max_position_embeddings": 100}
    edit(folder, rope_parameters=rope, original_max_position_embeddings=100)
    short, long = load(folder), load(folder, max_model_len=101 + 99)
    assert short.info.context_length == 100
    assert short.info.fingerprint["architecture"] != long.info.fingerprint["architecture"]
    for model, length in ((short, 100), (long, 150)):
        logits = run_shuffled(model.worker, prompts := random_prompts(0, [length]), seed=0)
        assert worst_error(logits, [true_logits(folder, prompts[0])]) < 1e-4


def test_lora_adapts_mlas_projections_whose_rows_are_reordered(tmp_path):
    folder = save_family(tmp_path / "model", "deepseek_v3")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]
    pair = [save_lora(tmp_path / "lora", folder, target_modules=targets), ""]
    assert error_beside_transformers(reference_worker(folder, adapters=pair), folder, pair) < 1e-4
