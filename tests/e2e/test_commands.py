import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.e2e.servers import KVRELAY, free_port, wait_for

ROOT = Path(__file__).parents[2]


@pytest.fixture
def users_folder(tmp_path):
    (folder := tmp_path / "project" / "common").mkdir(parents=True)
    for file in (folder / "__init__.py", folder.parent / "engine.py"):
        file.write_text("raise SystemExit('the user\\'s own module was imported')")
    return folder.parent


@contextlib.contextmanager
def running_up(program, folder, model, *flags):
    """Gives `up`, its children and what a question gets, then checks that none of them is left."""
    command = [program, "up", "--port=0", "--http-port=0", "--kv-blocks=64", *flags]
    environment = os.environ | {"KVRELAY_MODEL": model}
    up = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, process_group=0
    )
    with up:
        try:
            port = next(filter(None, (re.match(r"prefill.*?:(\d+)", line) for line in up.stdout)))[
                1
            ]
            children = psutil.Process(up.pid).children(recursive=True)
            question = [program, "generate", "Hi", f"--port={port}", "--max-tokens=4", "--timeline"]
            yield (
                up,
                children,
                subprocess.run(question, cwd=folder, capture_output=True, check=True),
            )
            wait_for(lambda: not any(map(is_alive, children)))
        finally:
            up.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_serves_from_a_users_folder_and_a_signal_stops_every_child(tiny, users_folder, number):
    nodes = 2 if number == signal.SIGTERM else 1
    with running_up(KVRELAY, users_folder, tiny, f"--decode-nodes={nodes}") as (
        up,
        children,
        answer,
    ):
        assert b"to the decode node" in answer.stderr
        assert len(children) == 1 + nodes
        os.killpg(up.pid, number)
        assert up.wait(30) == (-number if number == signal.SIGKILL else 0)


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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_from_a_users_folder(tiny, users_folder, tmp_path, source):
    """Installs the last commit into a new environment that borrows this one's dependencies."""
    environment, requirement = tmp_path / "environment", f"git+{ROOT.as_uri()}"
    subprocess.check_call([sys.executable, "-m", "venv", environment])
    pip = [environment / "bin" / "pip", "-q"]
    if source == "wheel":
        subprocess.check_call([*pip, "wheel", "--no-deps", "-w", tmp_path, requirement])
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.check_call([*pip, "install", "--no-deps", requirement])
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(psutil.__file__).parents[1]))
    assert list(packages.glob("engine/kernels/cpu/_native*"))
    with running_up(environment / "bin" / "kvrelay", users_folder, tiny) as (up, _, answer):
        assert b"to the decode node" in answer.stderr
        up.terminate()
        assert up.wait(30) == 0
