"""Runs the examples of docs/api.md, and structured output, on the default model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest

import kvrelay
from tests.e2e.servers import wait_for
from tests.e2e.users_folder import is_alive

ROOT = Path(__file__).parents[2]
WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    {"type": "integer", "minimum": -40, "maximum": 50},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"enum": ["red", "grün", 3, None]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    {"anyOf": [{"type": "null"}, {"const": {"a": [1]}}, WORD]},
    {
        "type": "object",
        "properties": {"name": WORD, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "required": ["name"],
        "additionalProperties": False,
    },
    {
        "$defs": {"place": {"type": "array", "items": {"enum": [0, 1]}, "maxItems": 2}},
        "type": "object",
        "properties": {"from": {"$ref": "#/$defs/place"}, "to": {"$ref": "#/$defs/place"}},
        "required": ["from", "to"],
        "additionalProperties": False,
    },
]

pytestmark = pytest.mark.slow


@pytest.fixture
def servers():
    processor = f"no_repeats={ROOT / 'examples/no_repeats.py'}:ban_recent"
    with kvrelay.serve(phases=True, logits_processor=[processor]) as up:
        yield up


def test_fifty_sampled_answers_follow_their_schemas(servers):
    chat = {"messages": [{"role": "user", "content": "Give an example, as JSON."}]}
    requests = [
        {"sampling": {"json_schema": json.dumps(schema), "seed": seed}}
        for seed, schema in enumerate(SCHEMAS * 5)
    ]
    with kvrelay.Client(servers.prefill) as client:
        answers = client.complete_batch(requests, chat=chat, sampling={"temperature": 1})
    for answer, schema in zip(answers, SCHEMAS * 5, strict=True):
        assert (answer.choices[0].finish_reason, answer.route.disaggregated) == ("stop", True)
        jsonschema.validate(
            json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker()
        )
    assert len({answer.text for answer in answers}) > 25


def test_every_example_runs_and_every_call_has_one(servers):
    page, namespace = (ROOT / "docs/api.md").read_text(), {}
    before = set(psutil.Process().children())
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("127.0.0.1:50051", servers.prefill[0]), namespace)
    assert set(psutil.Process().children()) <= before
    for name in ("inference", "phases", "admin"):
        for call in re.findall(
            r"rpc (\w+)", (ROOT / f"protos/kvrelay/v1/{name}.proto").read_text()
        ):
            assert f"`{call}`" in page


def test_servers_stop_when_the_script_that_started_them_is_killed(tiny):
    script = f"import kvrelay\nwith kvrelay.serve({tiny!r}, kv_blocks=256): input('up\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        servers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(servers) == 3
    wait_for(lambda: not any(map(is_alive, servers)))


def test_servers_that_cannot_start_say_why():
    with pytest.raises(kvrelay.StartError, match="kv-blocks"), kvrelay.serve(kv_blocks=0):
        pass


def test_the_examples_for_agents_run(servers, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    page = (ROOT / "docs/agents.md").read_text().replace("127.0.0.1:8000", servers.http[0])
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
        assert capsys.readouterr().out.strip()
