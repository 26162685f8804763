"""Servers that last as long as a `with` block, for scripts and tests."""

import contextlib
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from kvrelay._entry import NO_SERVER, kvrelay_command, server_folder

__all__ = ["Deployment", "StartError", "serve"]

STOP_TIMEOUT_S = 15.0
LOG_LINES = 20


class StartError(Exception):
    """The servers did not start. If they ran, the message ends with their last log lines."""


@dataclass(frozen=True)
class Deployment:
    """The addresses of the running servers, as "host:port"."""

    prefill: list[str]  # gRPC: give these to a client
    decode: list[str]
    http: list[str]  # the prefill servers' HTTP ports


@contextlib.contextmanager
def serve(
    model: object = None,
    *,
    start_timeout: float = 600.0,
    log: IO[str] | None = None,
    **flags: object,
) -> Iterator[Deployment]:
    """Runs `kvrelay up` on free ports, and yields its addresses once it is ready.

    Keywords are its flags: `decode_nodes=2`, `fallback=True`, or a list for one that repeats.
    `None` or `False` leaves a flag out. The servers' log is copied to `log`. The servers stop when
    the block ends, or when this process is killed.
    """
    flags = {"model": model, "port": 0, "http_port": 0} | flags
    with _run_command(["up", *_arguments(flags)], start_timeout=start_timeout, log=log) as running:
        yield running


@contextlib.contextmanager
def _run_command(
    arguments: list[str], *, start_timeout: float | None, log: IO[str] | None
) -> Iterator[Deployment]:
    if not server_folder():
        raise StartError(NO_SERVER)
    with subprocess.Popen(
        kvrelay_command(arguments[0], "--supervised", *arguments[1:]),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        output = _Output(process, log)
        try:
            yield output.deployment(start_timeout)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()  # Its children exit when it is gone.
            output.reader.join(STOP_TIMEOUT_S)


class _Output:
    def __init__(self, process: "subprocess.Popen[str]", log: IO[str] | None) -> None:
        self._found = Deployment(prefill=[], decode=[], http=[])
        self._last_lines = deque[str](maxlen=LOG_LINES)
        self._ready, self._settled = False, threading.Event()
        self.reader = threading.Thread(target=self._read, args=(process.stdout, log), daemon=True)
        self.reader.start()

    def deployment(self, timeout_s: float | None) -> Deployment:
        in_time = self._settled.wait(timeout_s)
        if not self._ready:
            how = "exited" if in_time else f"was not ready within {timeout_s:g} s"
            raise StartError(f"kvrelay up {how}:\n{''.join(self._last_lines.copy())}")
        return self._found

    def _read(self, lines: IO[str], log: IO[str] | None) -> None:
        for line in lines:
            self._last_lines.append(line)
            if ready := re.match(r"(prefill|decode) ready: grpc=(\S+) http=(\S+)", line):
                getattr(self._found, ready[1]).append(ready[2])
                self._found.http.extend([ready[3]] if ready[1] == "prefill" else [])
            elif line.startswith("all ready"):
                self._ready = True
                self._settled.set()
            if log:
                with contextlib.suppress(OSError, ValueError):  # Keep draining the pipe anyway.
                    log.write(line)
        self._settled.set()


def _arguments(flags: dict[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        for part in value if isinstance(value, (list, tuple)) else [value]:
            if part is not None and part is not False:
                yield f"--{name.replace('_', '-')}" + ("" if part is True else f"={part}")
