"""Child processes that start in milliseconds, as forks of one process that is set up once.

The server itself cannot fork, because gRPC and torch have threads.
"""

import contextlib
import gc
import io
import json
import os
import signal
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

Message = tuple[dict[str, Any], Sequence[bytes]]  # a JSON header, and parts of raw bytes
Handler = Callable[[dict[str, Any], Sequence[bytes]], Message]

NUMBER = struct.Struct("i")  # a process id or an exit code
FORK = 0  # asks for a new child. Any other number asks to end the child with that id.


class ChildDied(Exception):
    def __init__(self, exit_code: int) -> None:
        super().__init__(f"a child process ended with exit code {exit_code}")
        self.signal = -exit_code


class Child:
    """One forked process. Use it on one thread at a time."""

    def __init__(self, connection: Connection, end: Callable[[], int]) -> None:
        self._connection, self._end = connection, end

    def call(self, header: dict[str, Any], parts: Sequence[bytes] = ()) -> Message:
        try:
            _send(self._connection, (header, parts))
            return _receive(self._connection)
        except (EOFError, OSError):
            exit_code = self._end()
            self._connection.close()
            raise ChildDied(exit_code) from None

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            self._end()


class ForkServer:
    """The server's side. `command` must call `serve_forks`, and starts at the first `fork`.

    It and its children exit when the server does, because their sockets close.
    """

    def __init__(self, command: list[str], setup: Message) -> None:
        self._command, self._setup = command, setup
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self) -> Child:
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if not self._running or self._running[0].poll() is not None:
                self._running = self._start()
            _, control = self._running
            socket.send_fds(control, [NUMBER.pack(FORK)], [theirs.fileno()])
            pid = _receive_number(control)
            return Child(Connection(ours.detach()), end=lambda: self._end(control, pid))

    def _start(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must survive a SIGTERM to the group, for the drain.
            )
        with Connection(os.dup(control.fileno())) as connection:
            _send(connection, self._setup)
        return process, control

    def _end(self, control: socket.socket, pid: int) -> int:
        """Kills a child if it still runs, and returns its exit code."""
        with self._lock, contextlib.suppress(OSError):
            control.sendall(NUMBER.pack(pid))
            return _receive_number(control)
        return -signal.SIGKILL  # The fork server has died, and the exit code is lost.


def serve_forks(set_up: Callable[[Message], Handler]) -> None:
    """The fork server's main loop. Each child answers its messages with the handler."""
    control = socket.socket(fileno=0)
    with Connection(os.dup(control.fileno())) as connection:
        handle = set_up(_receive(connection))
    gc.freeze()  # Otherwise a child's garbage collector would write to, and so copy, shared pages.
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, NUMBER.size, maxfds=1)
        if not request:
            return
        if (pid := NUMBER.unpack(request)[0]) != FORK:
            os.kill(pid, signal.SIGKILL)
            control.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            continue
        with Connection(descriptors[0]) as connection:
            if not (pid := os.fork()):
                control.close()
                _serve_child(connection, handle)
        control.sendall(NUMBER.pack(pid))


def _serve_child(connection: Connection, handle: Handler) -> NoReturn:
    try:
        while True:
            _send(connection, handle(*_receive(connection)))
    finally:
        os._exit(1)


def _send(connection: Connection, message: Message) -> None:
    header, parts = message
    head = json.dumps([header, [len(part) for part in parts]]).encode()
    connection.send_bytes(b"".join([head, b"\n", *parts]))


def _receive(connection: Connection) -> Message:
    data = io.BytesIO(connection.recv_bytes())
    header, sizes = json.loads(data.readline())
    return header, [data.read(size) for size in sizes]


def _receive_number(control: socket.socket) -> int:
    if not (data := control.recv(NUMBER.size)):
        raise ConnectionError("the fork server has exited")
    return int(NUMBER.unpack(data)[0])
