"""What `kvrelay serve` makes of vLLM's command lines."""

import os
import shlex

import click
import pytest

from cli.main import main
from cli.vllm.flags import RULES


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def parse(line, command="serve"):
    program = click.Context(main, **main.context_settings)
    return main.commands[command].make_context(command, shlex.split(line), program).params


def test_a_production_line_gives_the_settings_that_up_would_get(capsys):
    theirs = """org/model --host 0.0.0.0 --port 8010 -tp 2 --data-parallel-size=3 --dtype half
        --max_model_len 32k --max-num-batched-tokens 8K --served-model-name chat --max-loras 1
        --enable-lora --lora-modules a=/a '{"name": "b", "path": "/b"}' --enable-prefix-caching
        --speculative-config '{"method": "ngram", "num_speculative_tokens": 5,
            "prompt_lookup_max": 4}'
        --enable-auto-tool-choice --tool-call-parser openai --reasoning-parser qwen3 -q awq
        --kv-cache-dtype fp8_e4m3 --generation-config vllm --allowed-origins '["https://a.example"]'
        --api-key one two --trust-remote-code --enable-log-requests --split elastic --fallback"""
    ours = """--model org/model --host 0.0.0.0 --http-port 8010 --port 0 --tensor-parallel 2
        --decode-nodes 3 --dtype float16 --max-model-len 32000 --max-num-batched-tokens 8192
        --served-model-name chat --lora a=/a --lora b=/b --speculative ngram --vllm-metrics
        --num-speculative-tokens 5 --tool-call-parser harmony --kv-cache-dtype fp8 --fallback
        --generation-config none --allowed-origins https://a.example --log-requests
        --split elastic"""
    assert parse(theirs) == parse(ours, "up")
    assert os.environ["KVRELAY_API_KEY"] == "one\ntwo"
    assert capsys.readouterr().err.count("has no effect") == 7


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--enforce-eager m", "--enforce-eager"),
        ("--dtype float m --max-model-len -1 -pp 1", "--dtype float32"),
        ("--model m --port 8000 --grpc-port 7", "--port 7"),
        (
            "m -sc.model small -sc.num_speculative_tokens=3",
            "--draft-model small --num-speculative-tokens 3",
        ),
        ('m --speculative-config \'{"method": "deepseek_mtp"}\'', "--speculative draft"),
    ],
)
def test_other_spellings(theirs, ours):
    assert parse(theirs) == parse(f"--model m --vllm-metrics {ours}", "up")


def test_one_message_names_every_flag_that_cannot_be_used():
    line = """m --cpu-offload-gb 4 -pp 2 --never-heard-of a b --speculative-config
        '{"method": "eagle"}'
        --no-enable-prefix-caching --served-model-name a b -q bitsandbytes --tensor-parallel-size"""
    with pytest.raises(click.UsageError) as refusal:
        parse(line)
    named = [row.split(":")[0].strip() for row in refusal.value.message.splitlines()[1:]]
    assert " ".join(named) == (
        "--cpu-offload-gb --pipeline-parallel-size --never-heard-of --speculative-config "
        "--no-enable-prefix-caching --served-model-name --quantization --tensor-parallel-size"
    )
    assert "--pipeline-parallel-size: use --tensor-parallel-size" in refusal.value.message


def test_vllm_s_yaml_and_its_key_variable_are_read_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "model: other\ntensor_parallel_size: 2\nmax-num-seqs: 9\nenforce-eager: true\n"
        "vllm-metrics: false\nspeculative-config: {method: ngram}\nlora-modules: [a=/a]\n"
    )
    os.environ["VLLM_API_KEY"] = "key"
    ours = "--tensor-parallel 4 --max-num-seqs 9 --enforce-eager --speculative ngram --lora a=/b"
    theirs = f"m -tp 4 --config {path} --lora-modules a=/b -sc.num_speculative_tokens 2"
    assert parse(theirs) == parse(f"--model m {ours} --num-speculative-tokens 2", "up")
    assert os.environ["KVRELAY_API_KEY"] == "key"


def test_the_help_lists_each_flag(capsys):
    with pytest.raises(click.exceptions.Exit):
        parse("--help")
    text = capsys.readouterr().out
    assert all(f"--{name}" in text for name in RULES)
