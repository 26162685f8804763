import pytest
import torch
from transformers import AutoTokenizer

from common.settings import EngineSettings
from engine.messages import JobInput, Reserve, Reserved, Run
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from engine.startup import load_model
from tests.models import SMOL_135M, SMOL_360M, true_logits

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Traduis en français: the weather is nice today.",
    "Summarise: " + "The harbour was quiet, and the boats waited for the tide to turn. " * 15,
]


@pytest.mark.parametrize("name", [SMOL_135M, pytest.param(SMOL_360M, marks=pytest.mark.weights)])
def test_no_greedy_token_is_a_quarter_nat_below_the_float32_best(name):
    model = load_model(EngineSettings(name, kv_blocks=64, device="cpu"))
    scheduler = Scheduler(model.info.scheduler)
    template = AutoTokenizer.from_pretrained(model.info.folder).apply_chat_template
    chats = [[{"role": "user", "content": text}] for text in QUESTIONS]
    prompts = template(chats, add_generation_prompt=True, return_dict=False)
    outputs = [[] for _ in prompts]
    for index, prompt in enumerate(prompts):
        scheduler.handle(Reserve(index, JobInput(prompt, arrived_at=index)))
    while any(len(output) < 48 for output in outputs):
        chunks = scheduler.plan()
        scheduler.complete(chunks, model.worker.execute(chunks) if chunks else [])
        for index, event in scheduler.take_events():
            if isinstance(event, Reserved):
                scheduler.handle(Run(index, SamplingParams(max_tokens=48)))
            else:
                outputs[index].append(event.token_id)
    worst = 0.0
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = true_logits(name, prompt + output)[len(prompt) - 1 : -1]
        worst = max(worst, float((logits.amax(1) - logits[torch.arange(48), output]).max()))
    print(f"{name}: the worst token is {worst:.4f} nats below the best")
    assert worst <= 0.25
