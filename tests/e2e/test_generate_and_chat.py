"""`generate`, `chat` and the settings file, as a user runs them, on one `kvrelay up`."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from kvrelay import Client
from tests.e2e.servers import KVRELAY, free_port, wait_for

pytestmark = pytest.mark.slow

SETTINGS = """\
model = "{model}"
max_model_len = 4000
temperature = 0

[up]
port = 0
http-port = 0
device = "cpu"
kv-blocks = 300
max-requests = 4
"""


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """A client, and the environment in which the commands reach the same server."""
    (path := tmp_path_factory.mktemp("talking") / "kvrelay.toml").write_text(
        SETTINGS.format(model=tiny), "utf-8-sig", newline="\r\n"
    )
    environment = os.environ | {"KVRELAY_CONFIG": str(path)}
    with subprocess.Popen(
        [KVRELAY, "up"], env=environment, stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            found = (
                re.match(r"prefill ready: grpc=(\S+:(\d+)) http=\S+:(\d+)", line)
                for line in up.stdout
            )
            address, port, http_port = next(filter(None, found)).groups()
            with Client(address) as client:
                yield client, environment | {"KVRELAY_PORT": port, "KVRELAY_HTTP_PORT": http_port}
        finally:
            up.send_signal(signal.SIGINT)


def run(cluster, *arguments, **options):
    return subprocess.run(
        [KVRELAY, *arguments], env=cluster[1], capture_output=True, timeout=60, **options
    )


def answer(cluster, *contents, max_tokens):
    roles = ("user", "assistant") * len(contents)
    messages = [{"role": role, "content": it} for role, it in zip(roles, contents, strict=False)]
    sampling = {"max_tokens": max_tokens, "temperature": 0}
    return cluster[0].complete(chat={"messages": messages}, sampling=sampling).text


def test_the_servers_that_up_starts_use_the_settings_file(cluster):
    info = cluster[0].server_info()
    assert (info.blocks_capacity, info.decode_nodes[0].total_blocks) == (300, 300)
    assert cluster[0].model_info().max_request_tokens == 4000


def test_a_file_is_answered_in_order_by_a_server_that_is_often_full(cluster):
    lines = [{"id": n, "prompt": f"line\u2028{n}", "max_tokens": 30 - n} for n in range(24)]
    lines[3]["adapter"], lines[5]["prompt"] = "none", "a" * 5000
    jsonl = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\r\n{"
    result = run(
        cluster, "generate", "--input=-", "--concurrency=12", input=jsonl.encode("utf-8-sig")
    )
    records = [json.loads(line) for line in result.stdout.decode().splitlines()]
    assert (result.returncode, [it.get("id") for it in records]) == (1, [*range(24), None])
    errors = {it["line"]: it["error"]["code"] for it in records if "error" in it}
    assert errors == {4: "NOT_FOUND", 6: "INVALID_ARGUMENT", 25: "INVALID_ARGUMENT"}
    assert re.findall(rb"^line (\d+): ", result.stderr, re.M) == [b"4", b"6", b"25"]
    alone = cluster[0].complete(
        prompt="line\u202820", sampling={"max_tokens": 10, "temperature": 0}
    )
    assert records[20]["choices"][0]["token_ids"] == alone.token_ids
    assert records[20]["route"]["disaggregated"]


def test_a_result_comes_while_the_input_is_open_and_ctrl_c_cancels_the_rest(cluster):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([KVRELAY, "generate", "--input=-"], env=cluster[1], **pipes) as process:
        try:
            process.stdin.write(b'{"prompt": "a", "max_tokens": 2}\n')
            process.stdin.write(b'{"prompt": "b", "ignore_eos": true}\n' * 8)
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["line"] == 1
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 1
            assert b"Traceback" not in process.stderr.read()
        finally:
            process.kill()
    wait_for(lambda: not cluster[0].server_info().blocks_used)


def test_a_redirected_input_file_is_not_overwritten_as_the_output(cluster, tmp_path):
    (path := tmp_path / "in").write_text('{"prompt": "a"}')
    with path.open() as file:
        result = run(cluster, "generate", "--input=-", f"--output={path}", stdin=file)
    assert (result.returncode, path.read_text()) == (2, '{"prompt": "a"}')


@pytest.mark.parametrize("command", [["chat"], ["generate", "--input=-"]])
def test_an_absent_server_gets_one_message(cluster, command):
    result = run(cluster, *command, f"--port={free_port()}", input=b'{"prompt": "a"}\n' * 99)
    assert (result.returncode, result.stdout) == (1, b"")
    assert result.stderr.count(b"no server answers") == 1


def test_a_piped_chat_keeps_its_history_past_a_turn_that_is_too_long(cluster):
    result = run(cluster, "chat", "--max-tokens=6", input=b"one\n" + b"a" * 5000 + b"\ntwo")
    first = answer(cluster, "one", max_tokens=6)
    second = answer(cluster, "one", first, "two", max_tokens=6)
    assert (result.returncode, result.stdout.decode()) == (1, f"{first}\n{second}\n")
    assert b"/clear makes room" in result.stderr


def test_at_a_terminal_ctrl_c_stops_only_the_answer_and_ctrl_d_leaves(cluster):
    pty_master, pty_slave = os.openpty()
    screen = bytearray()

    def type_and_see(keys, words):
        screen.clear()
        os.write(pty_master, keys)
        while not re.search(words, screen, re.S):
            assert select.select([pty_master], [], [], 30)[0], screen
            screen.extend(os.read(pty_master, 65536))

    # Opening the pty makes it the new session's controlling terminal, so Ctrl-C sends SIGINT.
    command = ["sh", "-c", f'exec "$0" chat <>{os.ttyname(pty_slave)} >&0 2>&0', KVRELAY]
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, pty_master)
        stack.callback(os.close, pty_slave)
        chat = stack.enter_context(
            subprocess.Popen(command, env=cluster[1], start_new_session=True)
        )
        stack.callback(chat.kill)
        type_and_see(b"", rb">>> ")
        type_and_see(b"Hello\r", rb"Hello\r\n.+")
        type_and_see(b"\x03", rb"\[stopped\].*>>> ")
        wait_for(lambda: not cluster[0].server_info().blocks_used)
        type_and_see(b"/history\r", rb"user: Hello\r\nassistant: .*>>> ")
        os.write(pty_master, b"\x04")
        assert chat.wait(10) == 0


def test_the_manuals_examples_run(cluster, tmp_path):
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    files = re.findall(r"```jsonl\n(.*?)```", page, re.S)
    for name, text in zip(("requests", "batch"), files, strict=True):
        (tmp_path / f"{name}.jsonl").write_text(text)
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    environment = cluster[1] | {"PATH": f"{Path(KVRELAY).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True, timeout=60)
    records = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [len(it["choices"]) for it in records] == [1, 1, 2]
