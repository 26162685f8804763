import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.plan import SampleRequest
from engine.sampling.params import SamplingParams
from engine.sampling.reference import sample


def sample_request(position=0, choice=0, **settings):
    return SampleRequest(SamplingParams(max_tokens=1, **settings), choice, position)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (1, 5, 1), (1, 0, 0.6), (2, 20, 0.8), (4, 0, 0.9), (1, 9999, 0.01)],
)
def test_tokens_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    logits, count = 3 * torch.randn(1, 400, generator=torch.Generator().manual_seed(0)), 20_000
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 400)(None, scores))
    expected = scores.softmax(-1)[0]
    sample_requests = [
        sample_request(i, temperature=temperature, top_k=top_k, top_p=top_p) for i in range(count)
    ]
    seen = torch.bincount(
        torch.tensor(sample(logits.expand(count, -1), sample_requests)), minlength=400
    )
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4.5 * (count * expected).sqrt() + 2).all()


def test_a_token_does_not_depend_on_its_batch_or_the_thread_count():
    logits = torch.randn(24, 50_000, generator=torch.Generator().manual_seed(1))
    sample_requests = [
        sample_request(
            i, seed=-i, temperature=i % 3, top_k=[0, 7, 900, 0][i % 4], top_p=[1, 0.9][i % 5 < 2]
        )
        for i in range(24)
    ]
    together, threads = sample(logits, sample_requests), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert together == [sample(logits[i : i + 1], [sample_requests[i]])[0] for i in range(24)]
    finally:
        torch.set_num_threads(threads)


def test_seed_choice_and_position_each_change_the_sample():
    flat = torch.zeros(4, 100_000)
    changes = [{}, {"seed": 1}, {"choice": 1}, {"position": 1}]
    assert len(set(sample(flat, [sample_request(temperature=1, **it) for it in changes]))) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-4},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1e300, "top_k": 1},
    ],
)
def test_extreme_settings_give_the_likeliest_token(settings):
    assert sample(torch.tensor([[1.0, 30.0, -5.0]]), [sample_request(**settings)]) == [1]


def test_nan_logits_harm_no_other_row():
    logits = torch.tensor([[torch.nan] * 300, [0.0] * 299 + [99.0]])
    tokens = sample(logits, [sample_request(temperature=1, top_p=0.5)] * 2)
    assert 0 <= tokens[0] < 300
    assert tokens[1] == 299
