"""Folders that hold more or less than a causal model or a LoRA, and folders with malformed JSON."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModel, AutoModelForCausalLM

from common.errors import StartupError
from engine.models.lora import CONFIG, AdapterFiles, parse_adapter
from tests.engine.models.test_families import SMALL, error_beside_transformers
from tests.engine.test_startup import edit, load
from tests.models import save_base_model, save_lora, save_model

NESTED = b'{"a":' * 100_000
NEOX = {"kind": "gpt_neox", "base": SMALL, "intermediate_size": 40}


def parse(model, files):
    return parse_adapter(files, model.weights.lora_targets, model.info.hidden_size)


def lora_files(folder, base, tables, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(folder, save_embedding_layers=tables)
    return AdapterFiles.read(folder)


def with_tables(files, change):
    tensors = safetensors.torch.load(files.weights)
    tensors = {name: it if "lora_" in name else change(it) for name, it in tensors.items()}
    return AdapterFiles(files.config, safetensors.torch.save(tensors))


def test_a_base_model_with_a_tied_head_is_the_same_model(tmp_path):
    whole = save_model(tmp_path / "whole", kind="qwen3", tie_word_embeddings=True)
    model = load(save_base_model(tmp_path / "base", whole))
    assert model.info.fingerprint == load(whole).info.fingerprint
    assert error_beside_transformers(model.worker, whole) < 1e-4


@pytest.mark.parametrize("options", [{}, NEOX], ids=["tuned", "transformers"])
def test_only_a_base_model_may_lack_its_head(tmp_path, options):
    whole = save_model(tmp_path / "whole", **options)
    assert load(whole).info.has_lm_head
    assert not load(save_base_model(tmp_path / "base", whole)).info.has_lm_head
    tensors = safetensors.torch.load(Path(whole, "model.safetensors").read_bytes())
    kept = {name: it for name, it in tensors.items() if name.count(".") > 1}
    safetensors.torch.save_file(kept, Path(whole, "model.safetensors"), {"format": "pt"})
    with pytest.raises(StartupError, match=r"its weights have no (lm_head|embed_out)\.weight"):
        load(whole)


def test_an_adapter_of_the_base_model_alone_finds_its_projections(tiny, tmp_path):
    def only_delta(base, name):
        (delta,) = parse(model, lora_files(tmp_path / name, base, False, **first)).deltas.items()
        return delta

    model, first = load(tiny), {"layers_to_transform": [0], "layers_pattern": "layers"}
    bare = only_delta(AutoModel.from_pretrained(tiny), "bare")
    whole = only_delta(AutoModelForCausalLM.from_pretrained(tiny), "whole")
    assert bare[0] is whole[0] and torch.equal(bare[1].up, whole[1].up)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {}),
        ({}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (NEOX, {"target_modules": ["dense"]}),
    ],
    ids=["untied", "tied", "modules_to_save", "transformers"],
)
def test_an_adapter_may_hold_the_embedding_and_head_only_unchanged(tmp_path, options, lora):
    def saved(name, tables, **lora):
        base = AutoModelForCausalLM.from_pretrained(folder)
        return lora_files(tmp_path / name, base, tables, **lora)

    def nudged(table):
        table[-1, -1] += 1e-3
        return table

    model = load(folder := save_model(tmp_path / "model", **options))
    plain, full = (
        saved("plain", False, **lora | {"modules_to_save": None}),
        saved("full", True, **lora),
    )
    assert len(full.weights) > len(plain.weights)
    for files in (full, with_tables(full, torch.Tensor.bfloat16)):
        assert parse(model, files).digest == parse(model, plain).digest
    with pytest.raises(ValueError, match="weight differs from the base model's"):
        parse(model, with_tables(full, nudged))
    with pytest.raises(ValueError, match="it was resized"):
        parse(model, with_tables(full, lambda table: torch.cat([table, table[:1]])))


def test_a_malformed_adapter_config_is_refused(tiny, tmp_path):
    def changed(**changes):
        return json.dumps(json.loads(files.config) | changes).encode()

    model, files = load(tiny), AdapterFiles.read(Path(save_lora(tmp_path, tiny)))
    for config, words in [
        (NESTED, f"{CONFIG} is damaged .it is nested"),
        (b'{"peft_type":' + b"[" * 500 + b"]" * 500 + b"}", "nested over 64"),
        (b'[["peft_type", "LORA"]]', "not a JSON object"),
        (b"\xff", f"{CONFIG} is damaged"),
        (b" " * (2 << 20), "over the limit"),
        (changed(lora_alpha=10**400), "lora_alpha"),
        (changed(alpha_pattern={"(" * 9999: 1}), "alpha_pattern"),
        (changed(modules_to_save=[None]), "modules_to_save"),
    ]:
        with pytest.raises(ValueError, match=words):
            parse(model, AdapterFiles(config, files.weights))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", NESTED, "nested over 64"),
        ("generation_config.json", NESTED, "nested over 64"),
        ("tokenizer.json", NESTED, "nested over 64"),
        ("config.json", {"auto_map": ["a"]}, "auto_map"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("generation_config.json", {"eos_token_id": [[2]]}, "eos_token_id"),
        ("tokenizer.json", {"added_tokens": [1]}, "added_tokens"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": 1}}', "weight_map"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_json_is_refused_by_its_file(tiny, tmp_path, name, content, words):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if "index" in name:
        (folder / "model.safetensors").unlink()
    if isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        edit(folder, name, **content)
    with pytest.raises(StartupError, match=f"{name}.*{words}"):
        load(folder)


def test_an_eos_id_that_the_model_cannot_produce_is_dropped(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit(folder, "generation_config.json", eos_token_id=[-1, 5, 258])
    assert load(folder).info.eos_token_ids == {5}
