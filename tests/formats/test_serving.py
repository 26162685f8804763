"""Outside tools' checkpoints, on real servers."""

import pytest

import kvrelay
from engine.models import hub
from tests.e2e.servers import all_ready, ask, launcher
from tests.engine.steps import random_prompts
from tests.formats.conftest import written
from tests.models import SMOL_135M, save_lora, true_logits

pytestmark = [pytest.mark.formats, pytest.mark.timeout(900)]  # The writers take minutes.
(PROMPT,) = random_prompts(0, [50])


@pytest.mark.parametrize(
    ("model", "name"),
    [("dense", "GPTQ with activation order"), ("dense", "NVFP4"), ("experts", "fp8 by block")],
)
async def test_a_split_with_unequal_ranks_and_an_adapter_follows_transformers(
    request, tmp_path, model, name
):
    """Three ranks cut the groups and the blocks."""
    folder = request.getfixturevalue(model) / name
    quantized, dequantized = folder / "quantized", str(folder / "dequantized")
    adapter = save_lora(tmp_path / "lora", dequantized, target_modules=["q_proj", "o_proj"])
    flags = ["--dtype=float32", "--kv-blocks=64", f"--lora=a={adapter}"]
    with launcher(tmp_path) as start:
        decode = start("decode", quantized, "--tensor-parallel=3", *flags)
        prefill = start("prefill", quantized, f"--decode={decode.address}", *flags)
        all_ready(decode, prefill)
        answer = await ask(prefill, PROMPT, 12, sampling={"logprobs": 0}, adapter="a")
    assert answer.route.disaggregated
    truth = true_logits(dequantized, PROMPT + answer.tokens, adapter).log_softmax(-1)[-13:-1]
    logprobs = [it.logprob for message in answer.messages for it in message.logprobs]
    tolerance = 1e-4 if "fp8" in name else 0.05
    assert logprobs == pytest.approx(truth[range(12), answer.tokens].tolist(), abs=tolerance)


def test_a_real_model_goes_from_auto_round_to_a_split_answer(tmp_path):
    folder = written(hub.locate(SMOL_135M), tmp_path, "GPTQ with zero points")
    model = str(folder / "GPTQ with zero points" / "quantized")
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    with (
        kvrelay.serve(model, kv_cache_dtype="int8") as up,
        kvrelay.Client(up.prefill) as client,
    ):
        answer = client.complete(chat=question, sampling={"max_tokens": 16, "temperature": 0})
    assert answer.route.disaggregated
    assert "Paris" in answer.text
