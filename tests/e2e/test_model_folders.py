"""Servers on folders whose parts disagree, or are missing."""

import pytest
import torch
from transformers import AutoModel

from kvrelay.v1 import inference_pb2 as pb
from tests.e2e.servers import all_ready, ask, fails
from tests.engine.test_startup import edit
from tests.models import EOS, byte_tokenizer, save_base_model, save_model


@pytest.fixture(scope="module")
def fine_tune(start_shared, tmp_path_factory):
    """Only its tokenizer names its EOS, and that has one token more than the model."""
    folder = save_model(tmp_path_factory.mktemp("fine-tune"))
    for name in ("config.json", "generation_config.json"):
        edit(folder, name, eos_token_id=0)
    (tokenizer := byte_tokenizer()).add_tokens(["<extra>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    all_ready(server := start_shared("prefill", folder, "--local-only", "--kv-blocks=64"))
    return server


@pytest.mark.parametrize("token", [0, EOS])
async def test_the_eos_of_the_configs_and_of_the_tokenizer_both_end_a_turn(fine_tune, token):
    sampling = {"logit_bias": {token: 100}, "ignore_eos": False}
    answer = await ask(fine_tune, "Hi", sampling=sampling)
    assert (answer.tokens, answer.finish_reason) == ([token], pb.FINISH_REASON_STOP)


async def test_a_token_that_the_model_lacks_is_refused_by_its_text(fine_tune):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "'<extra>'", "no embedding"):
        await ask(fine_tune, "Hi <extra>")


async def test_a_model_without_a_head_embeds_and_refuses_to_generate(start, tmp_path):
    folder = save_base_model(tmp_path / "base", save_model(tmp_path / "whole", kind="qwen3"))
    all_ready(server := start("prefill", folder, "--local-only", "--kv-blocks=64"))
    _, answer = server.post("/v1/embeddings", {"input": "a cat", "pooling": "last"})
    ids = torch.tensor([byte_tokenizer().encode("a cat")])
    state = AutoModel.from_pretrained(folder)(ids).last_hidden_state[0, -1]
    assert answer["data"][0]["embedding"] == pytest.approx(
        (state / state.norm()).tolist(), abs=1e-4
    )
    with fails("INVALID_ARGUMENT", "UNSUPPORTED_FIELD", "no LM head"):
        await ask(server, "a cat")
