"""openai-agents and LangChain, as they are published, against split servers with a real model."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.e2e import agent_programs
from tests.e2e.servers import all_ready, assert_pools_empty

PYTHON = Path(__file__).parents[2] / ".venv/agents/bin/python"
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

pytestmark = [pytest.mark.tools, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def servers(start_shared, tmp_path_factory):
    """The agents set no temperature, so the model's own default makes them greedy."""
    folder = tmp_path_factory.mktemp("greedy")
    for path in Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    ).iterdir():
        (folder / path.name).symlink_to(path)
    defaults = json.loads((config := folder / "generation_config.json").read_text())
    config.unlink()
    config.write_text(json.dumps(defaults | {"temperature": 0}))
    flags = (folder, "--kv-blocks=128", "--served-model-name=smol")
    decode = start_shared("decode", *flags)
    all_ready(prefill := start_shared("prefill", *flags, f"--decode={decode.address}"), decode)
    return prefill, decode


@pytest.mark.parametrize("program", agent_programs.PROGRAMS)
def test_an_agent_calls_its_tool_and_reports_the_result(servers, program):
    prefill, decode = servers
    variables = {
        "OPENAI_BASE_URL": f"http://{prefill.http}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_DEFAULT_MODEL": "smol",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # Traces would go to OpenAI.
        "ANTHROPIC_BASE_URL": f"http://{prefill.http}",
        "ANTHROPIC_API_KEY": "unused",
        "LANGSMITH_TRACING": "false",
        "no_proxy": "127.0.0.1",
    }
    leases = decode.metric("requests_ended_total")
    done = subprocess.run(
        [PYTHON, "-P", agent_programs.__file__, program, "smol"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    print(result := json.loads(done.stdout))
    assert result["calls"] == ["Paris"] and "37" in result["answer"]
    assert_pools_empty(prefill, decode)
    assert decode.metric("requests_ended_total") - leases == 2
