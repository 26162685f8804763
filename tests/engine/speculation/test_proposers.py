"""Each proposer, in an engine with a real model: the same bits as without it, and right guesses."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from common.errors import StartupError
from engine.distributed.sharding import head_routes
from engine.kv_cache.links import LinkSet
from engine.kv_cache.push import KVPush
from engine.messages import Destination, JobInput, Load, Receive, Release, Reserve, Run
from engine.sampling.params import LogprobsParams, SamplingParams
from engine.speculation import draft_runner
from tests.drafts import ONE_LAYER, save_noisy_copy, save_with_mtp
from tests.engine.stepped import SteppedEngine
from tests.engine.steps import random_prompts
from tests.kv_transfer.pairs import connected
from tests.models import save_family, save_model, true_logits

FEW_TOKENS = ((70, 9.0), (71, 9.0))  # so that any proposer is often right, and often wrong
EXACT = SamplingParams(
    40, temperature=1, seed=3, logit_bias=FEW_TOKENS, logprobs_params=LogprobsParams(logits=True)
)
GREEDY = SamplingParams(40)


def assert_same_bits(engine, plain):
    prompts = random_prompts(0, [1, 15, 16, 90])
    for sampling, choices in (
        (EXACT, 2),
        (replace(EXACT, temperature=0, frequency_penalty=0.1), 1),
    ):
        expected = plain.generate(prompts, sampling, choices)
        assert engine.generate(prompts, sampling, choices) == expected
        prompts = [it + [e.token_id for e in expected[n, 0]] for n, it in enumerate(prompts)]
    proposed, accepted = engine.take_counts()
    assert proposed > accepted > 40


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"block_size": 5}),
        ("gpt_oss", {}),
        ("qwen3_next", {"kv_blocks": 2048}),
        ("qwen3", {"kv_cache_dtype": "int8", "quantization": "int8"}),
    ],
)
def test_lookup_changes_no_bit_in_any_kind_of_cache(tmp_path, kind, settings):
    model = save_family(tmp_path, kind)
    plain = SteppedEngine(model, **settings)
    assert_same_bits(SteppedEngine(model, speculative="ngram", **settings), plain)


@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3"])
def test_a_quantised_draft_of_another_family_changes_no_bit(tmp_path, kind):
    model = save_family(tmp_path / "model", kind)
    draft = save_model(tmp_path / "draft", vocab_size=300, max_position_embeddings=120)
    engine = SteppedEngine(model, draft_model=draft, draft_quantization="int8")
    assert_same_bits(engine, SteppedEngine(model))


@pytest.mark.parametrize(("kind", "kernels"), [("llama", "reference"), ("gemma3_text", "auto")])
def test_a_model_that_drafts_for_itself_is_always_right_cold_cached_and_forked(
    tiny, tmp_path, kind, kernels
):
    model = tiny if kind == "llama" else save_family(tmp_path, kind)
    engine = SteppedEngine(model, draft_model=model, num_speculative_tokens=3, kernels=kernels)
    for lengths, choices in (([7], 1), ([7, 150], 1), ([7, 170, 33], 3)):
        engine.generate(random_prompts(0, lengths), replace(GREEDY, presence_penalty=1), choices)
        proposed, accepted = engine.take_counts()
        assert proposed == accepted > 20 * len(lengths) * choices


def test_a_draft_samples_with_the_targets_random_numbers(tiny):
    engine = SteppedEngine(tiny, draft_model=tiny, num_speculative_tokens=1)
    engine.generate(random_prompts(0, [9] * 8), SamplingParams(60, 1.0, top_k=4, top_p=0.95), 2)
    proposed, accepted = engine.take_counts()
    assert accepted > 0.9 * proposed > 300


@pytest.fixture
def guesses(monkeypatch):
    """The tokens so far, the draft and the logits, for each guess of a model or an MTP layer."""
    seen, guess_tokens = [], draft_runner.guess_tokens

    def spy(logits, requests, **more):
        pairs = zip(requests, logits.clone(), strict=True)
        seen.extend(([*it.history], [*it.draft], row) for it, row in pairs)
        return guess_tokens(logits, requests, **more)

    monkeypatch.setattr(draft_runner, "guess_tokens", spy)
    return seen


def assert_guesses_match(guesses, reference):
    assert len(guesses) > 20
    for tokens, draft, logits in guesses[:3] + guesses[3::5]:
        torch.testing.assert_close(logits, reference(tokens, draft), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ONE_LAYER)
def test_an_mtp_layer_gives_the_reference_logits_and_changes_no_bit(tmp_path, guesses, kind):
    model, mtp_logits = save_with_mtp(tmp_path, kind)
    engine = SteppedEngine(model, speculative="draft", num_speculative_tokens=3, kv_blocks=2048)
    engine.generate(random_prompts(5, [3, 90]), replace(EXACT, max_tokens=20))
    assert_guesses_match(guesses, mtp_logits)
    plain = SteppedEngine(model, kv_blocks=2048)
    assert engine.model.info.fingerprint == plain.model.info.fingerprint
    assert_same_bits(engine, plain)


@pytest.mark.parametrize("proposer", ["model", "mtp"])
async def test_a_node_guesses_from_the_draft_kv_that_was_pushed(tmp_path, guesses, proposer):
    model, reference = save_with_mtp(tmp_path, "glm4_moe")
    settings = {"speculative": "draft", "num_speculative_tokens": 2}
    if proposer == "model":
        draft = settings["draft_model"] = save_family(tmp_path / "draft", "gemma3_text")
        reference = lambda tokens, more: true_logits(draft, tokens + more)[-1]  # noqa: E731
    prefill, node = SteppedEngine(model, **settings), SteppedEngine(model, kv_blocks=77, **settings)
    source, target = prefill.model.worker, node.model.worker.storage
    (prompt,), routes = random_prompts(0, [150]), head_routes(1, 1, prefill.model.info.kv_heads)
    prefill.send(Reserve(0, JobInput(prompt)))
    ((_, lease),) = node.send(Receive(0, JobInput(prompt)))
    async with connected("grpc", source.storage, target) as (link, receiver):
        push = KVPush(
            0,
            LinkSet({routes[0]: link}, head_routes=routes),
            regions=[receiver.region],
            pool_blocks=target.blocks,
            draft_offset=target.layout.draft_offset,
        )
        source.pushes.open(push)
        destination = Destination(push.id, lease.tables, takes_draft_kv=True)
        ((_, first),) = prefill.send(Run(0, EXACT, destination=destination))
        await push.finish()
    prefill.send(Release(0))
    assert push.draft_offset and not guesses
    node.send(Load(0, has_draft_kv=True))
    sequence = node._scheduler.admitted[0].sequences[0]
    assert node._scheduler.draft_index.count(sequence) == len(prompt)
    node.send(Run(0, EXACT, {0: [first.token_id]}))
    assert_guesses_match(guesses, reference)


def swap_two_tokens(folder):
    spec = json.loads((file := Path(folder) / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(spec))
    return folder


@pytest.mark.parametrize(
    ("make_draft", "words"),
    [
        (lambda to, tiny: swap_two_tokens(save_noisy_copy(to, tiny)), "another vocabulary"),
        (lambda to, _: save_model(to, vocab_size=300), "another vocabulary.*300 tokens, not 258"),
        (lambda to, _: save_family(to, "qwen3_next"), "--draft-model .* recurrent layers"),
        (lambda to, _: str(to), "--draft-model: .* config.json is missing"),
        (lambda *_: None, "needs --draft-model: .* no multi-token prediction layer"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused_at_the_start(tiny, tmp_path, make_draft, words):
    with pytest.raises(StartupError, match=words):
        SteppedEngine(tiny, speculative="draft", draft_model=make_draft(tmp_path, tiny))


def test_a_model_that_frees_all_its_old_blocks_takes_no_draft_model(tmp_path):
    with pytest.raises(StartupError, match="use --speculative ngram"):
        SteppedEngine(model := save_family(tmp_path, "mistral"), draft_model=model)
