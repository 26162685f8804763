import json
import shutil
from pathlib import Path

import pytest

from common.errors import StartupError
from common.settings import EngineSettings
from engine.kv_cache import sizing
from engine.models import matrices
from engine.startup import load_model
from tests.engine.steps import random_prompts, run_shuffled, worst_error
from tests.models import save_model, true_logits

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def load(folder, **settings):
    return load_model(EngineSettings(str(folder), **{"kv_blocks": 32, "device": "cpu"} | settings))


def edit(folder, name="config.json", drop=(), **changes):
    path = Path(folder) / name
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_matches_transformers(folder):
    prompts = random_prompts(0, [120])
    logits = run_shuffled(load(folder).worker, prompts, seed=0)
    assert worst_error(logits, [true_logits(str(folder), prompts[0])]) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"shard_size": "50KB"},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}},
    ],
    ids=["tied head", "shards", "llama3 rope", "yarn"],
)
def test_folders_load_as_transformers_loads_them(tmp_path, changes):
    assert_matches_transformers(save_model(tmp_path, **changes))


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2.0}])
def test_the_older_rope_keys_are_read(folder, scaling):
    edit(folder, drop=["rope_parameters"], rope_theta=777, rope_scaling=scaling)
    assert_matches_transformers(folder)


def test_eos_ids_come_from_the_generation_config_first(folder):
    edit(folder, "generation_config.json", eos_token_id=[3, 4])
    assert load(folder).info.eos_token_ids == {3, 4}
    (folder / "generation_config.json").unlink()
    assert load(folder).info.eos_token_ids == {257}


def test_the_fingerprint_follows_content_not_files(tiny, folder, tmp_path):
    def differences(other, **settings):
        theirs = load(other, **settings).info.fingerprint
        return {
            part for part, value in load(tiny).info.fingerprint.items() if theirs[part] != value
        }

    assert not differences(save_model(tmp_path / "sharded", shard_size="50KB"), kv_blocks=9)
    assert differences(save_model(tmp_path / "other", seed=1)) == {"weights"}
    assert differences(tiny, dtype="bfloat16", block_size=32) == {"dtype", "block size"}
    edit(folder, rms_norm_eps=0.1)
    edit(folder, "tokenizer.json", added_tokens=[])
    assert differences(folder) == {"architecture", "tokenizer"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read as JSON"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\x10" * 99), "damaged or cut short"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda f: edit(f, model_type="t5"), "model_type 't5' is no causal"),
        (lambda f: edit(f, model_type="qwen3"), "no model.layers.0.self_attn.q_norm"),
        (lambda f: edit(f, auto_map={"AutoModelForCausalLM": "own.Model"}), "remote code"),
        (lambda f: edit(f, model_type="own", auto_map={"AutoConfig": "own.C"}), "remote code"),
        (lambda f: edit(f, quantization_config={}), "quantised"),
        (lambda f: edit(f, intermediate_size=8), "gate_proj.weight has shape"),
        (lambda f: edit(f, num_hidden_layers=9), "no model.layers.2"),
        (lambda f: edit(f, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "'dynamic'"),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    "settings", [{"kv_blocks": 10**9}, {"max_model_len": 10**6}, {"device": "cuda:99"}]
)
def test_an_impossible_setting_is_refused_by_its_flag(tiny, settings):
    with pytest.raises(StartupError, match="--" + next(iter(settings)).replace("_", "-")):
        load(tiny, **settings)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(tiny, monkeypatch):
    monkeypatch.setattr(matrices, "free_memory_bytes", lambda: 100_000)
    with pytest.raises(StartupError, match="the weights need 1 MB, but 0 MB is free"):
        load(tiny)


def test_the_pool_takes_its_share_of_free_memory_and_warns_if_that_is_little(
    tiny, monkeypatch, caplog
):
    monkeypatch.setattr(sizing, "free_memory_bytes", lambda: 2**21)
    model = load(tiny, kv_blocks=None, cpu_memory_utilization=0.5)
    assert model.worker.storage.size_bytes == 2**20
    assert model.info.max_request_tokens == 512
    assert "smaller than the context" in caplog.text
