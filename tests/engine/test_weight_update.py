"""An engine whose weights were updated gives the bits of one that started with them."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save, save_file

from engine import control
from engine.messages import JobInput, Rejected, Release, Reserve
from engine.models.checkpoint import Checkpoint
from engine.sampling.params import LogprobsParams, SamplingParams
from engine.weight_update.memory import ReleasedMemory
from engine.weight_update.tensors import apply_copies, plan_copies
from engine.worker import Worker
from tests.drafts import save_noisy_copy, save_with_mtp
from tests.engine.stepped import SteppedEngine
from tests.engine.steps import random_prompts
from tests.models import FAMILIES, save_base_model, save_family, save_model

EXACT = SamplingParams(4, temperature=1, seed=3, logprobs_params=LogprobsParams(logits=True))
PROMPTS = random_prompts(0, [3, 40])
DOWN = "model.layers.1.mlp.down_proj.weight"


def assert_updates(old, new, **settings):
    engine, fresh = (SteppedEngine(it, kv_blocks=1024, **settings) for it in (old, new))
    before, expected = engine.generate(PROMPTS, EXACT), fresh.generate(PROMPTS, EXACT)
    assert engine.update(new) == fresh.model.info.first_weights
    assert engine.generate(PROMPTS, EXACT) == expected != before
    engine.sleep()
    assert engine.update(old) == engine.model.info.first_weights
    assert engine.generate(PROMPTS, EXACT) == before
    return engine, fresh


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_is_updated_and_woken(tmp_path, kind):
    assert_updates(*(save_family(tmp_path / str(seed), kind, seed=seed) for seed in (0, 1)))


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_new_weights_are_quantised_as_the_first_were(tmp_path, quantization, kernels):
    models = (save_family(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in (0, 1))
    assert_updates(*models, quantization=quantization, kernels=kernels)


def test_a_model_that_transformers_runs_survives_its_checkpoint_being_overwritten(tmp_path):
    old, new = (save_model(tmp_path / str(seed), seed, kind="gpt2") for seed in (0, 1))
    edit_config(Path(new), use_cache=False)
    engine, fresh = assert_updates(old, new)
    before = engine.generate(PROMPTS, EXACT)
    Path(old, "model.safetensors").write_bytes(save(load_file(Path(new, "model.safetensors"))))
    assert engine.generate(PROMPTS, EXACT) == before
    engine.update(old)
    assert engine.generate(PROMPTS, EXACT) == fresh.generate(PROMPTS, EXACT)


def test_an_mtp_layer_is_updated_with_its_model_or_kept_if_the_checkpoint_lacks_it(tmp_path):
    old, _ = save_with_mtp(tmp_path, "qwen3_5_text")
    new = save_noisy_copy(tmp_path / "new", old, noise=0.1)
    engine, fresh = assert_updates(old, new, speculative="draft")
    engine.update(new)
    layers = [it.model.weights._stager._draft._state_scale for it in (engine, fresh)]
    assert torch.equal(*layers)
    rewrite(Path(new), lambda tensors: {k: v for k, v in tensors.items() if "mtp." not in k})
    assert engine.update(new).digest == fresh.model.info.first_weights.digest
    assert engine.generate(PROMPTS, EXACT) == fresh.generate(PROMPTS, EXACT)


def rewrite(folder, change):
    tensors = change({k: v.clone() for k, v in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def with_down(value):
    return lambda folder: rewrite(folder, lambda it: it | {DOWN: value(it[DOWN])})


def with_another_tokenizer(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace("</s>", "<end>"))


BAD = {
    "neither a folder nor a hub name": shutil.rmtree,
    "config.json is missing": lambda it: (it / "config.json").unlink(),
    "damaged or cut short": lambda it: (it / "model.safetensors").write_bytes(b"\0" * 99),
    f"have no {DOWN}": lambda it: rewrite(it, lambda it: {k: it[k] for k in it if k != DOWN}),
    "has shape (64, 95)": with_down(lambda it: it[:, 1:].contiguous()),
    "mlp.down.panels holds a NaN": with_down(
        lambda it: it.index_fill(0, torch.tensor(9), torch.nan)
    ),
    "or an infinity": with_down(lambda it: it / 0),
    "its layers is 3, not 2": lambda it: save_model(it, num_hidden_layers=3),
    "another model: its rope": lambda it: edit_config(it, rope_parameters={"rope_theta": 9.0}),
    "its model_type is gpt2, not llama": lambda it: save_model(it, kind="gpt2"),
    "its tokenizer differs": with_another_tokenizer,
    "no LM head": lambda it: save_base_model(it, shutil.copytree(it, f"{it}-whole")),
}


def test_a_bad_checkpoint_is_refused_with_its_cause_and_changes_nothing(tiny, tmp_path):
    engine, good = SteppedEngine(tiny), save_model(tmp_path / "good", seed=1)
    before = engine.generate(PROMPTS, EXACT)
    for number, (cause, harm) in enumerate(BAD.items()):
        harm(folder := Path(shutil.copytree(good, tmp_path / str(number))))
        assert cause in engine.update(folder)
        assert engine.call(control.SwitchWeights(0)) == Rejected("no weights are staged")
    assert engine.generate(PROMPTS, EXACT) == before
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path(good, name).unlink()
    assert engine.update(good).version != engine.model.info.first_weights.version


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_file_that_is_cut_short_while_it_is_read_is_refused(tmp_path, monkeypatch, kind):
    old, new = (save_model(tmp_path / str(seed), seed, kind=kind) for seed in (0, 1))
    engine, read = SteppedEngine(old), Checkpoint.read

    def read_and_cut(checkpoint, name):
        tensor = read(checkpoint, name)
        os.truncate(Path(new, "model.safetensors"), 0)
        return tensor

    monkeypatch.setattr(Checkpoint, "read", read_and_cut)
    assert "was written to while it was being read" in engine.update(new)


def test_staging_stops_when_the_machine_runs_out_of_memory(tiny, monkeypatch):
    engine, free_bytes = SteppedEngine(tiny), itertools.count(400 << 20, -(40 << 20))
    monkeypatch.setattr("engine.models.checkpoint.free_memory_bytes", free_bytes.__next__)
    assert "no memory for it beside" in engine.update(tiny)


def test_staging_leaves_the_default_dtype_of_the_steps_alone(tmp_path, monkeypatch):
    old, new = (save_model(tmp_path / str(seed), seed, kind="gpt2") for seed in (0, 1))
    engine, fresh = (SteppedEngine(it, dtype="bfloat16") for it in (old, new))
    monkeypatch.setattr(torch, "set_default_dtype", (defaults := []).append)
    engine.update(new)
    assert set(defaults) == {torch.float32}
    assert engine.generate(PROMPTS, EXACT) == fresh.generate(PROMPTS, EXACT)


def test_a_head_of_its_own_cannot_replace_a_tied_one(tmp_path):
    engine = SteppedEngine(tied := save_model(tmp_path / "tied", tie_word_embeddings=True))
    untied = Path(shutil.copytree(tied, tmp_path / "untied"))
    rewrite(untied, lambda it: it | {"lm_head.weight": it["model.embed_tokens.weight"] + 1})
    assert "lm_head.panels is tied to another tensor" in engine.update(untied)


def test_an_arenas_tensors_of_different_widths_are_not_taken_for_tied_ones():
    arena = torch.zeros(32, dtype=torch.uint8)
    live = [arena[4:8], arena[16:].view(torch.float32)]  # Both begin at their fifth element.
    staged = [torch.full((4,), 7, dtype=torch.uint8), torch.full((4,), 7.0)]
    apply_copies(plan_copies(live, staged))
    assert [it.tolist() for it in live] == [[7] * 4] * 2


def test_nothing_changes_while_a_job_holds_blocks(tiny):
    engine = SteppedEngine(tiny)
    engine.send(Reserve(0, JobInput([1, 2])))
    assert isinstance(engine.call(control.StageWeights(0, tiny)), control.Done)
    for command in (control.SwitchWeights(0), control.Sleep(0)):
        assert engine.call(command) == control.Done(False)
    engine.send(Release(0))
    engine.sleep()


def test_a_wake_without_room_stays_asleep_and_can_be_tried_again(tiny, monkeypatch):
    engine = SteppedEngine(tiny)
    before = engine.generate(PROMPTS, EXACT)
    engine.sleep()
    for owner, name, full in (
        (ReleasedMemory, "restore", Mock(return_value=False)),
        (Worker, "warm_up", Mock(side_effect=torch.OutOfMemoryError)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, full)
            engine.call(control.StageWeights(0, tiny))
            assert "no room to wake" in engine.call(control.SwitchWeights(0)).cause
        assert engine.model.weights.is_asleep
    engine.update(tiny)
    assert engine.generate(PROMPTS, EXACT) == before


def test_released_memory_goes_back_to_the_system_and_spares_its_neighbours():
    whole, process = torch.ones(64 << 20, dtype=torch.uint8), psutil.Process()
    before = process.memory_info().rss
    ReleasedMemory([whole[100 : 20 << 20], whole[(20 << 20) + 64 : -100]])
    assert before - process.memory_info().rss > 60 << 20
    assert whole[:100].all() and whole[-100:].all() and whole[20 << 20 :][:64].all()
