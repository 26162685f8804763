"""Every family, tuned or through transformers, alone and under adapters."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch

from common.errors import StartupError
from common.settings import EngineSettings
from engine.kernels.reference import ReferenceKernels
from engine.models.llama import Llama
from engine.models.lora import CONFIG, WEIGHTS, AdapterFiles, parse_adapter
from engine.startup import load_model
from tests.engine.kernels import cpu_checks
from tests.engine.steps import make_worker, random_prompts, run_shuffled, worst_error
from tests.models import FAMILIES, save_adapted, save_family, save_lora, save_model, true_logits

CPU = torch.device("cpu")
SMALL = {"vocab_size": 258, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"max_position_embeddings": 1024, "pad_token_id": 0}
GROUPED = {"intermediate_size": 40, "num_key_value_heads": 2}
OTHERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 40, "rotary_pct": 0.5},
    "gemma3_text": GROUPED
    | {"final_logit_softcapping": 3.0}
    | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "llama": GROUPED | {"hidden_act": "gelu", "sliding_window": 20},  # which Llama ignores
    "phimoe": GROUPED | {"num_local_experts": 4, "sliding_window": 20},
}
LINEAR_LAYERS = {"layer_types": ["conv", "full_attention"]}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda kind: save_family(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def adapters(ragged, tmp_path_factory):
    """Three LoRA adapters, of different ranks and targets, and "" for the base model."""
    options = [
        {},
        {"r": 40, "target_modules": ["v_proj", "up_proj"], "use_rslora": True},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\.down_proj": 30}},
    ]
    saving = [tmp_path_factory.mktemp("lora") for _ in options]
    return [*(save_lora(saving[n], ragged, n, **it) for n, it in enumerate(options)), ""]


def load(folder, **settings):
    return load_model(EngineSettings(str(folder), device="cpu", kv_blocks=160, **settings))


def error_beside_transformers(worker, folder, adapters=("",)):
    prompts = random_prompts(0, [200, 75, 17, 1])
    logits = run_shuffled(worker, prompts, seed=0, singles=3, adapters=adapters)
    named = zip(prompts, adapters * len(prompts), strict=False)
    return worst_error(logits, [true_logits(folder, *pair) for pair in named])


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_gives_transformers_logits_on_the_c_and_reference_kernels(family, kind):
    tuned = load(folder := family(kind)).worker
    assert isinstance(tuned._runner._model, Llama)
    assert error_beside_transformers(tuned, folder) < 1e-4
    plain = make_worker(folder, ReferenceKernels(CPU, torch.float32), torch.float32)
    assert error_beside_transformers(plain, folder) < 1e-4


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_accurate_and_bit_identical_in_16_bits(family, library, kind):
    cpu_checks.matches_reference(library, family(kind), torch.bfloat16, 16)
    cpu_checks.is_bit_identical(library, family(kind), torch.bfloat16, seed=0)


@pytest.mark.parametrize(
    "kind", ["gemma3_text", "gpt_oss", "granitemoe", "phi3", "deepseek_v3", "qwen3_next"]
)
def test_a_family_is_accurate_when_quantised(tmp_path, library, kind):
    """Small weights keep the model from amplifying the rounding of activations."""
    folder = save_family(tmp_path, kind, spread=0.05)
    cpu_checks.matches_reference(library, folder, torch.float32, 16, quantization="int8")


def test_a_recurrent_state_stays_float32_in_a_pool_of_8_bits(family, library):
    folder = family("qwen3_5_text")
    cpu_checks.matches_reference(library, folder, torch.float32, 16, kv_cache_dtype="int8")
    cpu_checks.is_bit_identical(library, folder, torch.float32, seed=0, kv_cache_dtype="int8")


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"linear_num_key_heads": 1}, {}, "a multiple of linear_num_key_heads, and that of"),
        ({"full_attention_interval": 9}, {}, "layer_types must be full_attention"),
        ({}, {"block_size": 1}, "raise --block-size"),
    ],
)
def test_a_hybrid_that_the_pool_cannot_hold_is_refused(tmp_path, changes, settings, words):
    with pytest.raises(StartupError, match=words):
        load(save_family(tmp_path, "qwen3_5_text", **changes), **settings)


@pytest.mark.parametrize(
    ("kind", "released"), [("qwen2", "f7f6323f1eb60f59"), ("mixtral", "98d0fa24b37a9ca6")]
)
def test_an_architecture_keeps_its_released_fingerprint(family, kind, released):
    """Otherwise servers of two versions refuse each other. Renaming a config field changes it."""
    assert load(family(kind)).info.fingerprint["architecture"] == released


def test_the_chosen_experts_weights_are_scaled_only_if_the_model_says_so(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe", norm_topk_prob=True, decoder_sparse_step=3)
    assert error_beside_transformers(load(folder).worker, folder) < 1e-4


def test_expert_parallelism_is_refused_for_a_model_without_experts(tiny):
    with pytest.raises(StartupError, match="an expert for each rank: the model has 0"):
        load(tiny, expert_parallel=True)


def test_yarn_lengthens_the_context_by_its_factor(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = save_model(tmp_path, base=SMALL, **GROUPED, rope_parameters=rope)
    assert load(folder).info.context_length == 4096
    with pytest.raises(StartupError, match="beyond the model's 4096"):
        load(folder, max_model_len=4097)


@pytest.mark.parametrize("kind", OTHERS)
def test_another_model_runs_through_transformers_over_our_attention(tmp_path, kind):
    folder = save_model(tmp_path, kind=kind, base=SMALL, **OTHERS[kind])
    for kernels in ("auto", "reference"):
        assert error_beside_transformers(load(folder, kernels=kernels).worker, folder) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("bloom", {}, "BloomForCausalLM has no attention that ours can replace"),
        ("gemma2", GROUPED, "capped scores"),
        ("lfm2", GROUPED | LINEAR_LAYERS, "'conv' need another kind of cache"),
        ("qwen3", GROUPED | {"is_causal": False}, "not causal"),
        ("bert", {"intermediate_size": 40}, "not causal"),
    ],
)
def test_a_model_that_would_be_misread_is_refused_by_name(tmp_path, kind, changes, words):
    folder = save_model(tmp_path, kind=kind, base=SMALL, **changes)
    with pytest.raises(StartupError, match=words):
        load(folder)


def test_three_adapters_and_the_base_model_in_one_batch_agree_with_peft(ragged, adapters, library):
    for kernels in (
        ReferenceKernels(CPU, torch.float32),
        cpu_checks.CpuKernels(library, torch.float32, 2),
    ):
        worker = make_worker(ragged, kernels, torch.float32, adapters=adapters)
        assert error_beside_transformers(worker, ragged, adapters) < 1e-4
        worker.set_adapter(adapters[0], {})
        assert error_beside_transformers(worker, ragged, adapters[1:]) < 1e-4
    cpu_checks.is_bit_identical(library, ragged, torch.bfloat16, 1, adapters)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_takes_adapters(tmp_path, kind):
    folder, adapters = save_adapted(tmp_path, kind)
    kernels = ReferenceKernels(CPU, torch.float32)
    worker = make_worker(folder, kernels, torch.float32, adapters=adapters)
    assert error_beside_transformers(worker, folder, adapters) < 1e-4


def test_a_model_that_transformers_runs_takes_adapters_too(tmp_path):
    folder = save_model(tmp_path / "model", kind="gpt2", base=SMALL)
    pair = [save_lora(tmp_path / "lora", folder, fan_in_fan_out=True), ""]
    worker = make_worker(folder, ReferenceKernels(CPU, torch.float32), torch.float32, adapters=pair)
    assert error_beside_transformers(worker, folder, pair) < 1e-4


def test_an_adapter_is_named_by_what_it_does_and_refused_if_that_is_not_plain(
    ragged, tiny, adapters, tmp_path
):
    model, files = load(ragged), AdapterFiles.read(Path(adapters[0]))

    def parse(weights=files.weights, into=model, **changes):
        config = json.dumps(json.loads(files.config) | changes).encode()
        return parse_adapter(
            AdapterFiles(config, weights), into.weights.lora_targets, into.info.hidden_size
        ).digest

    assert (
        parse() == parse(base_model_name_or_path="moved", lora_dropout=0.5) != parse(lora_alpha=8)
    )
    for changes, words in [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "not finite"),
        ({"peft_type": "PROMPT_TUNING"}, "not supported in prompt tuning"),
        ({"weights": files.weights[:-9]}, "damaged"),
        ({"into": load(tiny)}, "another model's"),
    ]:
        with pytest.raises(ValueError, match=words):
            parse(**changes)
    shutil.copy(Path(adapters[0], CONFIG), tmp_path)
    with pytest.raises(ValueError, match=WEIGHTS):
        AdapterFiles.read(tmp_path)
