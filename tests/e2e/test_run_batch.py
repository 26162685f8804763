"""`kvrelay run-batch`, and the HTTP fields of `generate --input`, as a user runs them."""

import json
import signal
import subprocess

import pytest

from tests.e2e.servers import KVRELAY, all_ready, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("run_batch")]

ASK = [{"role": "user", "content": "Grüß dich"}]
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def server(start_shared, tiny):
    node = start_shared("decode", tiny, fault="slow")
    flags = [f"--decode={node.address}", "--served-model-name=tiny", "--max-requests=4"]
    all_ready(prefill := start_shared("prefill", tiny, *flags), node)
    return prefill


def line(custom_id, body, url=TEXT):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def command(server, folder):
    port = server.http.rpartition(":")[2]
    return [KVRELAY, "run-batch", "-i", folder / "in", "-o", folder / "out", f"--http-port={port}"]


def run(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120, **options)


def results(folder):
    return [json.loads(it) for it in (folder / "out").read_text().splitlines()]


def test_each_line_gets_what_its_route_answers(server, tmp_path):
    sent = [
        (CHAT, {"model": "tiny", "messages": ASK} | GREEDY),
        (TEXT, {"prompt": ["a", "b"], "echo": True} | GREEDY),
        ("/v1/embeddings", {"input": "a"}),
        (CHAT, {"model": "gpt-4o", "messages": ASK}),
        (TEXT, {"prompt": "a", "temperature": -1}),
    ]
    bad = ["{", line("0", {}), line("u", {}, "/metrics"), line("s", {"stream": True}), "{}"]
    lines = [line(str(index), body, url) for index, (url, body) in enumerate(sent)]
    (tmp_path / "in").write_text("\n".join(lines + bad), "utf-16", newline="\r\n")
    done = run(command(server, tmp_path))
    assert done.returncode == 1 and "3 of 10 answered, 7 failed" in done.stderr
    written = results(tmp_path)
    assert [it["custom_id"] for it in written] == [*"01234", None, "0", "u", "s", None]
    for (url, body), result in zip(sent, written, strict=False):
        status, answer = server.post(url, body)
        response, same = result["response"], answer.keys() - {"id", "created", "usage"}
        assert (response["status_code"], bool(result["error"])) == (status, status != 200)
        assert all(response["body"][name] == answer[name] for name in same)
    assert [it["response"] for it in written[5:]] == [None] * 5
    assert written[6]["error"]["message"] == "line 1 has this custom_id already"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_continues_and_sends_nothing_that_was_answered(server, tmp_path, stop):
    lines = [
        line(str(index), GREEDY | {"prompt": str(index), "max_tokens": 20}) for index in range(24)
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    with subprocess.Popen([*command(server, tmp_path), "--concurrency=2"]) as first:
        wait_for(lambda: (tmp_path / "out").exists() and (tmp_path / "out").stat().st_size)
        first.send_signal(stop)
    kept = results(tmp_path)
    with (tmp_path / "out").open("a") as output:
        output.write('{"version": 1, "id": "batch_')
    done = run(command(server, tmp_path))  # More at once than the server takes.
    assert done.returncode == 0 and f"{24 - len(kept)} of {24 - len(kept)} answered" in done.stderr
    assert 0 < len(kept) < 24 and results(tmp_path)[: len(kept)] == kept
    assert sorted(int(it["custom_id"]) for it in results(tmp_path)) == list(range(24))


def test_a_mended_line_is_run_again_but_no_other_file_is_overwritten(server, tmp_path):
    good = line("a", GREEDY | {"prompt": "a"})
    for second, status in (({}, 1), (GREEDY | {"prompt": "b"}, 0)):
        (tmp_path / "in").write_text(f"{good}\n{line('b', second)}")
        assert run(command(server, tmp_path)).returncode == status
    assert [(it["custom_id"], it["error"]) for it in results(tmp_path)] == [
        ("a", None),
        ("b", None),
    ]
    (tmp_path / "in").write_text(good)
    for text, words in (
        ((tmp_path / "out").read_text(), "line 2 answers"),
        ("notes", "not a result"),
    ):
        (tmp_path / "out").write_text(text)
        assert words in run(command(server, tmp_path)).stderr
        assert (tmp_path / "out").read_text() == text


def test_with_a_model_it_starts_servers_by_vllm_s_flags(server, tiny):
    body = GREEDY | {"prompt": "a", "model": "own"}
    flags = [
        "--model",
        tiny,
        "--served-model-name",
        "own",
        "--max-model-len",
        "1k",
        "--device=cpu",
        "--api-key",
        "k",
    ]
    done = run([KVRELAY, "run-batch", "-i", "-", "-o", "-", *flags], input=line("a", body))
    assert done.returncode == 0, done.stderr
    expected = server.post(TEXT, body | {"model": "tiny"})[1]["choices"]
    assert json.loads(done.stdout)["response"]["body"]["choices"] == expected


def test_generate_takes_the_routes_fields_and_records_the_model(server):
    sent = [
        (CHAT, {"messages": ASK, "guided_choice": ["yes", "no"], "ignore_eos": False}),
        (CHAT, {"messages": ASK, "use_beam_search": True, "best_of": 2, "bad_words": ["a"]}),
        (
            TEXT,
            {"prompt": "Hello", "echo": True, "add_special_tokens": False, "prompt_logprobs": 1},
        ),
        (TEXT, {"prompt": "Hello", "truncate_prompt_tokens": 2, "skip_special_tokens": False}),
    ]
    lines = [json.dumps(GREEDY | body | {"local_only": True}) for _, body in sent]
    lines += ['{"prompt": "a", "suffix": "b"}', '{"prompt": "a", "echo": true, "temprature": 0}']
    port = server.address.rpartition(":")[2]
    done = run([KVRELAY, "generate", "--input=-", f"--port={port}"], input="\n".join(lines))
    *answers, refused, misspelt = map(json.loads, done.stdout.splitlines())
    for (url, body), answer in zip(sent, answers, strict=True):
        (choice,) = server.post(url, GREEDY | body)[1]["choices"]
        text = choice["message"]["content"] if url == CHAT else choice["text"]
        assert [answer["choices"][0][name] for name in ("text", "token_ids")] == [
            text,
            choice["token_ids"],
        ]
        assert (answer["model"], answer["route"]["disaggregated"]) == ("tiny", False)
    assert refused["error"]["message"] == "suffix is not supported"
    assert misspelt["error"]["message"].startswith("unknown field temprature")
