"""Servers that last as long as a `with` block, for scripts and tests."""

import contextlib
import re
import secrets
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO

from kvrelay._entry import NO_SERVER, kvrelay_command, server_folder

__all__ = ["Deployment", "StartError", "serve"]

STOP_TIMEOUT_S = 15.0
LOG_LINES = 20
RAY_FLAGS = ("ray_address", "ray_name")


class StartError(Exception):
    """The servers did not start. If they ran, the message ends with their last log lines."""


@dataclass(frozen=True)
class Deployment:
    """The addresses of the running servers, as "host:port"."""

    prefill: list[str]  # gRPC: give these to a client
    decode: list[str]
    http: list[str]  # the prefill servers' HTTP ports
    _ray_flags: list[str] = field(default_factory=list, repr=False, compare=False)

    def scale(
        self,
        *,
        prefill_nodes: int | None = None,
        decode_nodes: int | None = None,
        timeout: float = 600.0,
    ) -> None:
        """Under `launcher="ray"`, starts or drains servers. The lists of addresses follow.

        Returns when that is done, or raises `StartError`.
        """
        if not self._ray_flags:
            raise StartError('only a fleet with launcher="ray" can be scaled')
        sizes = {"prefill_nodes": prefill_nodes, "decode_nodes": decode_nodes, "wait": timeout}
        command = kvrelay_command("scale", *self._ray_flags, *_arguments(sizes))
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise StartError(done.stderr.strip())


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
    if flags.get("launcher") == "ray":
        flags["ray_name"] = flags.get("ray_name") or f"kvrelay-{secrets.token_hex(4)}"
    with _run_command(["up", *_arguments(flags)], start_timeout=start_timeout, log=log) as running:
        if flags.get("launcher") == "ray":
            running._ray_flags.extend(_arguments({it: flags.get(it) for it in RAY_FLAGS}))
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
            if log:
                with contextlib.suppress(OSError, ValueError):  # Keep draining the pipe anyway.
                    log.write(line)
            if found := re.match(r"(prefill|decode) (ready|gone): grpc=(\S+) http=(\S+)", line):
                change = list.append if found[2] == "ready" else list.remove
                with contextlib.suppress(ValueError):  # Another line may have cut into its first.
                    change(getattr(self._found, found[1]), found[3])
                    if found[1] == "prefill":
                        change(self._found.http, found[4])
            elif line.startswith("all ready"):
                self._ready = True
                self._settled.set()
        self._settled.set()


def _arguments(flags: Mapping[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        for part in value if isinstance(value, (list, tuple)) else [value]:
            if part is not None and part is not False:
                yield f"--{name.replace('_', '-')}" + ("" if part is True else f"={part}")
