import io
import os
import signal
import socket
import subprocess

import pytest

import kvrelay
from tests.e2e.servers import KVRELAY, free_port
from tests.e2e.users_folder import running_up, write_users_folder


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_serves_from_a_users_folder_and_a_signal_stops_every_child(tiny, tmp_path, number):
    nodes = 2 if number == signal.SIGTERM else 1
    folder = write_users_folder(tmp_path)
    with running_up(KVRELAY, folder, tiny, f"--decode-nodes={nodes}") as (up, children, answer):
        assert b"to the decode node" in answer.stderr
        assert len(children) == 1 + nodes
        os.killpg(up.pid, number)
        assert up.wait(30) == (-number if number == signal.SIGKILL else 0)


def test_up_passes_on_what_a_users_code_prints(tiny, tmp_path):
    (tmp_path / "loud.py").write_text("def shout(*_): print('#' * 200_000, flush=True)")
    flags = {"logits_processor": [f"shout={tmp_path}/loud.py:shout"], "kv_blocks": 64}
    sampling = {"max_tokens": 4, "ignore_eos": True, "processors": [{"name": "shout"}]}
    with (
        kvrelay.serve(tiny, log=(log := io.StringIO()), **flags) as servers,
        kvrelay.Client(servers.prefill) as client,
    ):
        client.complete(prompt="a", sampling=sampling, timeout=20)
    assert log.getvalue().count("#") == 800_000


def test_up_stops_when_one_child_cannot_start(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [f"--model={tiny}", "--port=0", f"--http-port={taken.getsockname()[1]}"]
        # The pipes close only when every child has gone.
        result = subprocess.run([KVRELAY, "up", *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "(--http-port): address already in use" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up", "--model=/no/such/folder"], "neither a folder nor a hub name"),
        (["up", "--model=example/not-cached"], "could not be downloaded"),
        (["decode", "--model=.", "--port=0", "--http-port=0"], "config.json is missing"),
        (["decode", "--kv-blocks=0"], "--kv-blocks"),
        (["decode", "--tensor-parallel=0"], "--tensor-parallel"),
        (["decode", "--lora=a=b"], "--lora"),
        (["decode", "--port=0", "--http-port=0", "--logits-processor=a=no.py:f"], "no file /"),
        (["prefill", "--decode=nowhere"], "not host:port"),
        (["prefill", "--decode=k8s:decode"], "k8s:namespace/service"),
        (["decode", "--port=0", "--http-port=0", "--require-lane=warp"], "has only"),
        (["decode", "--tls-cert=/no/such.pem"], "go together"),
        (["prefill", "--api-key-file=/dev/null"], "--api-key-file: it has no key"),
        (["prefill", "--max-wait=nan"], "--max-wait"),
        (["generate", "Hi", f"--port={free_port()}"], "no server answers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_flag_or_model_gets_one_message(arguments, message):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([KVRELAY, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stderr.count("Error:") == 1
    assert "Traceback" not in result.stderr
