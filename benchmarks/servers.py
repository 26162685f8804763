"""Starts a server on free loopback ports for the duration of a `with` block."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

START_TIMEOUT_S = 900  # vLLM compiles its model at its first start.
STOP_TIMEOUT_S = 60  # llama.cpp sometimes hangs as it stops.


@dataclass(frozen=True)
class Server:
    target: str
    pid: int
    url: str


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def kvrelay(*arguments: str, module: str = "kvrelay") -> contextlib.AbstractContextManager[Server]:
    port, http_port = free_port(), free_port()
    command = [
        sys.executable,
        "-m",
        module,
        *arguments,
        f"--port={port}",
        f"--http-port={http_port}",
    ]
    return _running(command, target=f"127.0.0.1:{port}", http_port=http_port)


def peer(binary: str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    """An OpenAI-style server that takes --host and --port."""
    port = free_port()
    command = [binary, *flags, "--host", "127.0.0.1", "--port", str(port)]
    return _running(command, target=f"http://127.0.0.1:{port}", http_port=port)


@contextlib.contextmanager
def _running(command: list[str], target: str, http_port: int) -> Iterator[Server]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                with (
                    contextlib.suppress(OSError),
                    opener.open(f"http://127.0.0.1:{http_port}/health", timeout=5),
                ):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Server(target, process.pid, f"http://127.0.0.1:{http_port}")
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            process.kill()
