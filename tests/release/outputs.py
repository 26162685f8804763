"""Runs the commands that write JSON, on the sample files, and describes what they write."""

import json
import os
import subprocess
from pathlib import Path

from tests.e2e.servers import KVRELAY
from tests.release.json_keys import json_keys

SAMPLES = Path(__file__).with_name("samples")


def run_command(*arguments, within=(), environment=None):
    """Returns the standard output. A file of requests with a bad line exits 1, and still counts."""
    result = subprocess.run(
        [*within, KVRELAY, *arguments],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode in (0, 1) and result.stdout, result.stderr
    return result.stdout


def port_flag(server):
    return f"--port={server.address.rpartition(':')[2]}"


def answer_sample_requests(prefill, **options):
    flags = [f"--input={SAMPLES / 'requests.jsonl'}", "--max-tokens=6", "--seed=7", "--timeline"]
    output = run_command("generate", port_flag(prefill), "--concurrency=1", *flags, **options)
    return [json.loads(line) for line in output.split("\n") if line]


def read_outputs(prefill, model, folder, api_key):
    environment = {"KVRELAY_API_KEY": api_key}
    report = folder / "bench.json"
    workload = [f"--trace={SAMPLES / 'trace.jsonl'}", "--token-ids=0-255"]
    run_command("bench", prefill.address, *workload, f"--json={report}", environment=environment)
    bench = json.loads(report.read_text())
    status = run_command("status", port_flag(prefill), "--json", environment=environment)
    # The limits are so loose that the plan finds a layout on the busiest machine.
    plan = run_command(
        "plan",
        f"--model={model}",
        "--device=cpu",
        "--kv-blocks=512",
        "--json",
        "--rate=1",
        "--requests=10",
        "--prompt-tokens=16",
        "--output-tokens=4",
        "--first-token-limit=1000",
        "--gap-limit=1000",
    )
    outputs = {
        "bench --json": _describe(bench),
        "plan --json": _describe(json.loads(plan)),
        "status --json": _describe(json.loads(status)),
    }
    trace = {key: bench["runs"][0].get(key) for key in ("requests", "prompt_tokens", "errors")}
    results = answer_sample_requests(prefill, environment=environment)
    return {
        "json outputs": outputs,
        "trace sample": {"trace.jsonl": trace},
        "requests sample": {f"line {it['line']}": _describe_result(it) for it in results},
    }


def _describe(document):
    return {"version": document.get("version"), "keys": json_keys(document)}


def _describe_result(result):
    """The tokens depend on the machine, but the sizes show that the whole line was read."""
    if error := result.get("error"):
        outcome = {"error_code": error.get("code"), "error_reason": error.get("reason")}
    else:
        outcome = {
            "prompt_tokens": result.get("usage", {}).get("prompt_tokens"),
            "choice_count": len(result.get("choices", ())),
        }
    return outcome | _describe(result)
