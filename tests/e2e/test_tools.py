"""guidellm and lm-eval, as they are published, against split servers with the default model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.servers import all_ready, assert_pools_empty
from tests.models import SMOL_135M

TOOLS = Path(__file__).parents[2] / ".venv/tools/bin"
TOLERANCE = 1e-3
QUESTIONS = [
    ("What is the capital of France?", ["The capital of France is Paris", "Lyon", "Rome"]),
    ("How many legs has a spider?", ["eight", "6", "more than a hundred"]),
    ("Which gas do plants take in?", ["carbon dioxide", "helium", "neon"]),
    ("What is 12 + 30?", ["42", "1230", "-18"]),
    ("Which city lies in Switzerland?", ["Zürich", "São Paulo", "東京"]),
    ("Which of these is a fruit?", ["an apple 🍎", "a brick", "a  spanner\twith a tab"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Isaac Newton", "nobody.\nIt was found"]),
    ("What does print(2 ** 3) show?", ["8", "6", "SyntaxError: invalid syntax"]),
]
PASSAGES = [
    "The ferry left at dawn, and the gulls followed it as far as the lighthouse.",
    "Ein Café in Köln verkauft Crêpes für 4 €. 東京の朝は早い。",
    " ".join(f"On day {day} the river rose by {day * 7 % 11} inches." for day in range(24)),
]
WINDOW_TOKENS = 128  # The last passage spans several windows.
QUESTION_TASK = {
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "{{choices[0]}}",
}
TASKS = {
    "choosing": QUESTION_TASK
    | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "answering": QUESTION_TASK
    | {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 24, "do_sample": False},
    },
    "reading": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}

pytestmark = [pytest.mark.tools, pytest.mark.timeout(900)]


def run(tool, *arguments, folder):
    if not (TOOLS / tool).exists():
        pytest.fail(f"{tool} is not installed: run make test-tools", pytrace=False)
    done = subprocess.run(
        [TOOLS / tool, *arguments],
        cwd=folder,
        env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def servers(start_shared):
    flags = (SMOL_135M, "--dtype=float32", "--kv-blocks=512")
    decode = start_shared("decode", *flags)
    prefill = start_shared("prefill", *flags, f"--decode={decode.address}")
    all_ready(prefill, decode)
    return prefill, decode


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_gets_every_token_that_it_asks_for(servers, tmp_path, route):
    prefill, decode = servers
    rows = [{"prompt": question, "output_tokens_count": 16} for question, _ in QUESTIONS]
    leases = decode.metric("requests_ended_total")
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target=http://{prefill.http},request_format={route}",
        f"--data=kind=json_file,path={write_lines(tmp_path / 'prompts.jsonl', rows)}",
        "--profile=kind=concurrent,streams=4",
        f"--constraint=kind=max_requests,count={len(rows)}",
        "--output=kind=json,path=report.json",
        folder=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * len(rows)
    for request in requests["successful"]:
        assert request["output"] and request["prompt_tokens"] > 0
        assert 0 < request["time_to_first_token_ms"] < 1000 * request["request_latency"]
    assert_pools_empty(prefill, decode)
    assert decode.metric("requests_ended_total") - leases == len(rows)


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Returns a function that runs the tasks on an lm-eval back end and collects the responses."""
    tasks = tmp_path_factory.mktemp("tasks")
    questions = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    for name, task in TASKS.items():
        rows = [{"text": text} for text in PASSAGES] if name == "reading" else questions
        data = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": write_lines(tasks / f"{name}.jsonl", rows)}},
            "test_split": "test",
        }
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))

    def evaluate(backend, settings, batch_size=1):
        folder = tmp_path_factory.mktemp(backend)
        run(
            "lm-eval",
            "run",
            f"--model={backend}",
            f"--model_args={settings}",
            f"--include_path={tasks}",
            f"--tasks={','.join(TASKS)}",
            f"--batch_size={batch_size}",
            "--device=cpu",
            "--log_samples",
            f"--output_path={folder}",
            folder=folder,
        )
        return {name: responses(*folder.rglob(f"samples_{name}_*.jsonl")) for name in TASKS}

    return evaluate


def responses(log):
    samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda s: s["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


@pytest.fixture(scope="module")
def expected(evaluate):
    return evaluate("hf", f"pretrained={SMOL_135M},dtype=float32,max_length={WINDOW_TOKENS}")


def largest_difference(ours, theirs):
    return max(abs(float(a) - float(b)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("batch_size", "calls"), [(1, 1), (4, 2)])
def test_lm_eval_agrees_with_its_own_back_end(servers, evaluate, expected, batch_size, calls):
    url = f"http://{servers[0].http}/v1/completions"
    # The API back end keeps two tokens of max_length out of each window.
    settings = (
        f"model={SMOL_135M},base_url={url},max_length={WINDOW_TOKENS + 2},num_concurrent={calls}"
    )
    got = evaluate("local-completions", settings, batch_size)

    logprobs, greedy = zip(*got["choosing"], strict=True)
    true_logprobs, true_greedy = zip(*expected["choosing"], strict=True)
    choices = largest_difference(logprobs, true_logprobs)
    passages = largest_difference(got["reading"], expected["reading"])
    print(f"\nlargest difference: {choices:.1e} for a choice, {passages:.1e} for a passage")
    assert (len(logprobs), len(got["reading"])) == (3 * len(QUESTIONS), len(PASSAGES))
    assert max(choices, passages) < TOLERANCE
    assert greedy == true_greedy and set(greedy) == {"True", "False"}
    assert got["answering"] == expected["answering"] and any(got["answering"])
    assert_pools_empty(*servers)
