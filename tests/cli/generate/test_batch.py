import io
import json
import threading

import pytest
from click.testing import CliRunner

from cli.generate import batch, sending
from cli.generate.progress import Progress
from cli.generate.requests import Defaults
from cli.main import main
from tests.cli.saving import SAVED


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sending, "PAUSE_S", 0.001)


def prompts(*texts):
    return "".join(json.dumps({"prompt": str(it)}, ensure_ascii=False) + "\n" for it in texts)


def run(stdin, *flags):
    result = CliRunner().invoke(main, ["generate", "--input=-", *flags], input=stdin)
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def texts(records):
    return [it["choices"][0]["text"] if "choices" in it else None for it in records]


def test_results_keep_the_inputs_order_when_the_first_is_the_slowest(client):
    last_began = threading.Event()
    client.before = lambda text: (
        last_began.set() if text == "d" else text > "a" or last_began.wait()
    )
    result, records = run(prompts(*"abcd"), "--concurrency=2")
    assert (result.exit_code, texts(records)) == (0, list("ABCD"))
    assert "4 of 4 answered, 0 failed" in result.stderr


def test_a_bad_line_is_reported_by_its_number_and_loses_no_other(client):
    def refuse(text):
        if text == "long":
            raise client.error("INVALID_ARGUMENT", "TOO_LONG")

    client.before = refuse
    lines = [
        b'{"prompt": "a", "id": 0}',
        b"",
        b'{"prompt": ',
        b'{"prompt": "caf\xe9"}',
        b'{"promt": "a", "custom_id": "\\ud800"}',
        b'{"prompt": "long"}',
        b"[" * 100_000,
        b'{"prompt": "a", "id": NaN}',
        b'\xef\xbb\xbf{"prompt": "b"}',
    ]
    result, records = run(b"\n".join(lines))
    assert (result.exit_code, texts(records)) == (1, ["A", *[None] * 6, "B"])
    assert [(it["version"], it["line"]) for it in records] == [(1, n) for n in (1, *range(3, 10))]
    assert (records[0]["id"], records[3]["custom_id"]) == (0, "\ud800")
    assert records[4]["error"]["reason"] == "ERROR_REASON_TOO_LONG"
    for message in ("3: it is not JSON", "4: it is not valid UTF-8", "5: unknown", "6: the server"):
        assert f"line {message}" in result.stderr


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_file_gives_the_same_results_however_it_was_saved(client, tmp_path, saved):
    (path := tmp_path / "in").write_bytes(saved(prompts("é\u2028b\x85c\x1c", "d")))
    for result, records in (run(path.read_bytes()), run("", f"--input={path}")):
        assert (result.exit_code, texts(records)) == (0, ["É\u2028B\x85C\x1c", "D"])


def test_flags_are_the_defaults(client):
    run('{"prompt": "a", "seed": 2}', "--seed=1", "--max-tokens=3", "--adapter=x", "--local-only")
    (sent,) = client.requests
    assert (sent.sampling.seed, sent.sampling.max_tokens) == (2, 3)
    assert (sent.adapter, sent.local_only) == ("x", True)


def test_reading_stays_within_a_window_of_writing(client):
    sink, ahead = io.BytesIO(), []

    def lines():
        for number in range(1, 201):
            ahead.append(number - sink.getvalue().count(b"\n"))
            if number == 2 * batch.WINDOW + 1:
                window_full.set()
            yield number, json.dumps({"prompt": str(number)})

    window_full = threading.Event()
    client.before = lambda text: text != "1" or window_full.wait()
    sender = sending.Sender(client)
    progress = Progress(total=None, bar=False)
    runner = batch.Batch(sender, Defaults({}), with_stages=False, sink=sink, progress=progress)
    runner.run(lines(), concurrency=2)
    assert (max(ahead), sink.getvalue().count(b"\n")) == (2 * batch.WINDOW + 1, 200)


@pytest.mark.parametrize(
    "status",
    [("RESOURCE_EXHAUSTED", "QUEUE_FULL"), ("UNAVAILABLE",), ("UNAVAILABLE", "NO_DECODE_NODE")],
)
def test_a_busy_or_briefly_absent_server_fails_no_line(client, status):
    client.why_not_ready = "no usable decode node"

    def refuse(text):
        if len(client.requests) < 20:
            raise client.error(*status)

    client.before = refuse
    result, records = run(prompts(*"abc"))
    assert (result.exit_code, texts(records)) == (0, list("ABC"))


@pytest.mark.parametrize("reason", ["NO_DECODE_NODE", "CONNECTION_RESET"])
def test_a_line_that_the_nodes_of_a_ready_server_fail_gets_three_tries(client, reason):
    def refuse(text):
        if text == "b":
            raise client.error("UNAVAILABLE", reason)

    client.before = refuse
    _, records = run(prompts(*"abc"))
    assert (texts(records), len(client.requests)) == (["A", None, "C"], 5)


def test_no_line_can_crash_the_run(client):
    client.before = lambda text: text != "bug" or 1 / 0
    odd = '{"prompt":"a","\\ud83d":1}\n{"messages":[],"ending":"\\ud83d"}\n'
    _, records = run(odd + prompts("bug", "a"))
    codes = [it.get("error", {}).get("code") for it in records]
    assert codes == ["INVALID_ARGUMENT", "INVALID_ARGUMENT", "INTERNAL", None]


def test_a_model_names_an_adapter_and_an_unknown_one_is_mentioned_once(client):
    lines = [{"model": it, "prompt": "a"} for it in ("lora", "fake", "other", "other")]
    result, _ = run(
        "\n".join(map(json.dumps, [*lines, {"body": lines[0]}])), "--concurrency=1", "--adapter=x"
    )
    assert [it.adapter for it in client.requests] == ["lora", "", "x", "x", "lora"]
    assert result.stderr.count("is ignored") == 1


def test_benchs_list_of_concurrencies_does_not_reach_generate(client, monkeypatch):
    monkeypatch.setenv("KVRELAY_CONCURRENCY", "1,4")
    assert texts(run(prompts("a"))[1]) == ["A"]


def test_a_server_that_stays_away_ends_the_run(client, monkeypatch):
    def refuse(text):
        if text != "0":
            raise client.error("UNAVAILABLE")

    monkeypatch.setattr(sending, "ABSENT_LIMIT_S", 0.01)
    client.before = refuse
    result, records = run(prompts(*range(1000)), "--concurrency=1")
    assert (result.exit_code, texts(records)[:2]) == (1, ["0", None])
    assert f"the lines from {len(records) + 1} on were not sent" in result.stderr


def test_without_a_server_earlier_results_are_kept(client, tmp_path):
    def refuse():
        raise client.error("UNAVAILABLE")

    client.model_info = refuse
    (path := tmp_path / "out").write_text("earlier")
    result, _ = run(prompts("a"), f"--output={path}")
    assert "no server answers" in result.stderr
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input=in --output=./in", "is the input file"),
        ("--input=in --output=link", "is the input file"),
        ("--input=in --output=no/out", "no/out: No such file"),
        ("--input=gone", "gone: No such file"),
        ("--input=in Hi", "not both"),
        ("--output=in Hi", "--output goes with --input"),
        ("", "Missing argument 'PROMPT'"),
    ],
)
def test_bad_file_flags_get_a_message_and_spare_the_input(
    client, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "in").write_text(prompts("a"))
    (tmp_path / "link").symlink_to(path)
    result = CliRunner().invoke(main, ["generate", *flags.split()])
    assert result.exit_code
    assert message in result.stderr
    assert path.read_text() == prompts("a")
