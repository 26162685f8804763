"""A server's helper processes, its engine's and its API workers', and the sockets between them."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from asyncio.subprocess import PIPE, Process
from dataclasses import dataclass

from cli.launch.settings import LaunchSettings
from kvrelay._entry import kvrelay_command

HELPER = "KVRELAY_HELPER"  # set for a helper process: what it is, and its sockets


@dataclass(frozen=True)
class HelperRole:
    """An engine has a socket to each API worker. A worker has two: engine, then main worker."""

    worker_index: int  # 0 for the engine, since the main worker is no helper
    sockets: list[socket.socket]

    @classmethod
    def of_this_process(cls) -> "HelperRole | None":
        if not (text := os.environ.pop(HELPER, "")):
            return None
        index, descriptors = json.loads(text)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return cls(index, [socket.socket(fileno=it) for it in descriptors])


class Helpers:
    """The main process's handle on them. Each exits when its socket to this process closes."""

    def __init__(self) -> None:
        self.to_engine: socket.socket | None = None
        self.to_workers: list[socket.socket] = []
        self.exits: list[asyncio.Task[str]] = []  # each gives a line about its helper's exit
        self._processes: list[Process] = []
        self._is_serving = False

    async def start(self, settings: LaunchSettings) -> None:
        to_engine, engines = zip(
            *(socket.socketpair() for _ in range(settings.api_workers)), strict=True
        )
        self.to_engine = to_engine[0]
        await self._spawn(settings, "the engine's process", HelperRole(0, list(engines)))
        for index in range(1, settings.api_workers):
            ours, theirs = socket.socketpair()
            self.to_workers.append(ours)
            role = HelperRole(index, [to_engine[index], theirs])
            await self._spawn(settings, f"API worker {index}", role)

    def note_serving(self) -> None:
        self._is_serving = True

    def ask_for_reports(self) -> None:
        """Not while they start, when SIGQUIT would still kill them."""
        for process in self._processes if self._is_serving else ():
            _signal(process, signal.SIGQUIT)

    def kill(self) -> None:
        """For those that have not exited by themselves, as a stopped or stuck one would not."""
        for process in self._processes:
            _signal(process, signal.SIGKILL)

    async def _spawn(self, settings: LaunchSettings, name: str, role: HelperRole) -> None:
        descriptors = [it.fileno() for it in role.sockets]
        process = await asyncio.create_subprocess_exec(
            *kvrelay_command(*settings.arguments(), "--supervised"),
            stdin=PIPE,
            env=os.environ | {HELPER: json.dumps([role.worker_index, descriptors])},
            pass_fds=descriptors,
            start_new_session=True,
        )
        for connection in role.sockets:
            connection.close()
        self._processes.append(process)
        self.exits.append(asyncio.create_task(_describe_exit(name, process)))


async def _describe_exit(name: str, process: Process) -> str:
    return f"{name} exited with {await process.wait()}"


def _signal(process: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(number)
