import random

import pytest
import torch

from engine.plan import SampleRequest
from engine.sampling.params import SamplingParams
from engine.sampling.penalties import Penalties
from engine.sampling.table import ParamsTable


def by_definition(logits, request):
    sampling, logits = request.sampling, logits.clone()
    for token in {*request.prompt, *request.output}:
        penalty = torch.tensor(sampling.repetition_penalty)
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        if count := request.output.count(token):
            logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
    return logits


@pytest.mark.parametrize("seed", range(10))
def test_counts_follow_sequences_that_come_go_sit_out_and_draft(seed, monkeypatch):
    monkeypatch.setattr("engine.sampling.penalties.ENTRIES_PER_PASS", 100)
    source, penalties, live = random.Random(seed), Penalties(torch.device("cpu")), []
    torch.manual_seed(seed)

    def tokens(low, high):
        return [source.randrange(40) for _ in range(source.randint(low, high))]

    for _ in range(60):
        live = [it for it in live if source.random() < 0.93]
        sampling = SamplingParams(
            9,
            repetition_penalty=source.choice([1, 1.3]),
            presence_penalty=source.choice([0, -0.6]),
            frequency_penalty=source.choice([0, 0.1]),
        )
        live.append((sampling, history := tokens(1, 30), source.randint(1, len(history))))
        requests = []
        for sampling, history, prompt_length in source.sample(live, source.randint(1, len(live))):
            history += tokens(0, 2)
            for size in range(1 + len(draft := tokens(0, 3) if source.random() < 0.3 else [])):
                position = len(history) - prompt_length + size
                requests.append(SampleRequest(sampling, 0, position, history, draft=draft[:size]))
        logits = torch.randn(len(requests), 40)
        expected = torch.stack(list(map(by_definition, logits, requests)))
        penalties.apply(logits, ParamsTable(requests))
        assert torch.equal(logits, expected)
    assert len(penalties._slots) < 30
