import pytest

from prefill_server.input.sampling_defaults import NEUTRAL, sampling_defaults


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"eos_token_id": 2, "top_p": None}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"repetition_penalty": 1.1, "min_p": 0.1}, {"repetition_penalty": 1.1, "min_p": 0.1}),
        ({"top_k": -1, "top_p": 0, "temperature": "hot", "min_p": [1]}, {}),
    ],
)
def test_defaults_come_from_the_generation_config_where_it_is_valid(config, changes):
    assert sampling_defaults(config) == NEUTRAL | changes
