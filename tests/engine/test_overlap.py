"""On a device that completes late, every feature overlaps, and changes no result."""

import random
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from engine.control import CompileGrammar
from engine.messages import JobInput, PooledStates, PromptReadout, Reserve, Run
from engine.sampling.params import LogprobsParams, SamplingParams
from engine.structured_output.pool import GrammarPool
from engine.structured_output.sandbox import GrammarSandbox
from serving.tokenizer import Tokenizer
from tests.engine.late_device import LateDevice
from tests.engine.stepped import SteppedEngine
from tests.models import save_family

PLAIN = SamplingParams(max_tokens=24, temperature=1, stop_token_ids=frozenset(range(0, 256, 16)))
GRAMMAR = '{"grammars": [{"lark_grammar": "start: /[a-h]{30}/"}]}'
SCORES = LogprobsParams(top=3, token_ids=(5, 9), logits=True)
FEATURES = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    "min_p": {"min_p": 0.5},
    "min_tokens": {"min_tokens": 12},
    "bias": {"logit_bias": ((3, 4.0), (7, 5.0))},
    "logprobs": {"logprobs_params": SCORES},
    "grammar": {"grammar": GRAMMAR},
    "processor": {"processors": (("history", ""),)},
    "beams": {"beam_width": 3, "temperature": 0, "repetition_penalty": 1.2},
    "choices": {"repetition_penalty": 1.2},
    "prompt logprobs": {},
    "pooling": {"max_tokens": 0},
}
READOUTS = {"prompt logprobs": PromptReadout(0, SCORES), "pooling": PromptReadout(0, None)}


def favour_by_history(logits, rows):
    for values, row in zip(logits, rows, strict=True):
        values[sum(row.output) % 256] += 3


def grammar_pool(folder):
    return GrammarPool(GrammarSandbox(Tokenizer(Path(folder)).to_json(), 258, frozenset([0])))


@pytest.fixture(scope="module")
def grammars(tiny):
    return grammar_pool(tiny)


def new_engine(folder, compile_grammar, **settings):
    settings["logits_processor"] = ("history=tests.engine.test_overlap:favour_by_history",)
    engine = SteppedEngine(folder, compile_grammar, kv_blocks=2048, **settings)
    engine.submit(CompileGrammar(-1, GRAMMAR))
    engine._resources._grammars[-1].result()
    return engine


def run(engine, names):
    """Prompts of up to three steps arrive while a plain stream and earlier requests decode."""
    source, engine.events = random.Random(0), []
    engine.submit(Reserve(99, JobInput([1, 2, 3])))
    engine._iterate()
    engine.submit(Run(99, SamplingParams(max_tokens=100)))
    waiting = {}
    for job_id, name in enumerate(names):
        sampling = waiting[job_id] = replace(PLAIN, seed=job_id, **FEATURES[name])
        prompt = [source.randrange(256) for _ in range(source.randint(1, 130))]
        outputs = {choice: [] for choice in range(3 if name == "choices" else 1)}
        job_input = JobInput(prompt, outputs=outputs, beam_width=sampling.beam_width)
        engine.submit(Reserve(job_id, job_input, readout=READOUTS.get(name)))
        engine._iterate()
    while waiting or engine._scheduler.admitted:
        for job_id in waiting.keys() & engine._scheduler.admitted.keys():
            sampling = waiting.pop(job_id)
            engine.submit(Run(job_id, sampling, grammar_id=-1 if sampling.grammar else None))
        engine._iterate()
    while engine._iterate():
        pass
    assert not engine._scheduler.pool.used
    return results(engine.events)


def results(events):
    """By job and choice. How a prompt was chunked does not show."""
    found = {}
    for job_id, event in events:
        if isinstance(event, PooledStates):
            found[job_id] = found.get(job_id, 0) + event.total
        elif not hasattr(event, "tables"):
            parts = event.logprobs if type(event).__name__ == "PromptLogprobs" else [event]
            found.setdefault((job_id, getattr(event, "choice", 0)), []).extend(parts)
    return {
        key: it.round(6).tolist() if isinstance(it, np.ndarray) else it for key, it in found.items()
    }


@pytest.mark.parametrize("name", [*FEATURES, "all"])
def test_a_feature_leaves_the_device_no_idle_step(tiny, grammars, monkeypatch, name):
    monkeypatch.setattr("engine.engine.MASK_WAIT_S", 30)
    names = [*FEATURES] * 2 if name == "all" else [name] * 4
    expected = run(new_engine(tiny, grammars.compile), names)
    engine, device = new_engine(tiny, grammars.compile), LateDevice()
    device.install(engine.model.worker, monkeypatch)
    assert run(engine, names) == expected
    assert device.idle_steps() == 1
    # Its own tokens overlap too: it does not just sit out while the plain stream does.
    if name != "all" and name != "beams":
        assert device.log.count("forward") == 100
    assert all(type(event).__name__ != "Rejected" for _, event in engine.events)


def test_a_decode_takes_every_step_once_its_prompt_has_run(tiny, grammars, monkeypatch):
    monkeypatch.setattr("engine.engine.MASK_WAIT_S", 30)
    engine, device = new_engine(tiny, grammars.compile), LateDevice()
    device.install(engine.model.worker, monkeypatch)
    names = ("penalties", "min_p", "min_tokens", "bias", "logprobs", "grammar")
    sampling = replace(PLAIN, **{k: v for name in names for k, v in FEATURES[name].items()})
    sampling = replace(sampling, stop_token_ids=frozenset([0]))
    engine.send(Reserve(0, JobInput([1] * 150)))
    assert len(engine.send(Run(0, sampling, grammar_id=-1))) == 24
    assert (device.log.count("forward"), device.idle_steps()) == (3 + 23, 1)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_next"])
def test_windows_and_recurrent_states_give_the_same_results(tmp_path, grammars, monkeypatch, kind):
    folder = save_family(tmp_path, kind, vocab_size=258)
    names = [name for name in FEATURES if name != "pooling"]
    expected = run(new_engine(folder, grammars.compile), names)
    engine, device = new_engine(folder, grammars.compile), LateDevice()
    device.install(engine.model.worker, monkeypatch)
    assert run(engine, names) == expected
    assert device.idle_steps() <= 2  # A state's first decode waits for its prompt.


def test_a_late_mask_voids_its_row_and_delays_no_other(tiny, grammars, monkeypatch):
    monkeypatch.setattr("engine.engine.MASK_WAIT_S", 0)
    expected = run(new_engine(tiny, grammars.compile), ["grammar"] * 3)
    engine, device, held, voided = new_engine(tiny, grammars.compile), LateDevice(), [], []
    device.install(engine.model.worker, monkeypatch)
    update, settle = type(grammars.compile(GRAMMAR).result()()).update, engine._scheduler.settle

    def late_update(masks, requests):
        update(masks, requests).result()
        held.append(Future())
        return held[-1]

    def settle_then_release(chunks):
        settle(chunks)
        voided.extend(chunk for chunk in chunks if chunk.is_void and not chunk.sequence.has_ended)
        while held:
            held.pop().set_result(None)

    monkeypatch.setattr("engine.structured_output.pool.PooledMasks.update", late_update)
    engine._scheduler.settle = settle_then_release
    assert run(engine, ["grammar"] * 3) == expected
    assert len(voided) > 30 and device.idle_steps() == 1
