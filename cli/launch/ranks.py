"""Starts a server's other TP ranks, when no launcher has."""

import asyncio
import contextlib
import os
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator
from typing import Any

from cli.launch.launchers import RENDEZVOUS
from cli.launch.signals import first_of
from common.errors import RankLost, StartupError
from engine.distributed.sharding import SINGLE_RANK, RankInfo, Shard
from kvrelay._entry import kvrelay_command


class Children:
    """The follower ranks that rank 0 starts as child processes. They exit when rank 0 does."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._processes: list[Process] = []
        self._exit_messages: list[asyncio.Task[str]] = []

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[RankInfo]:
        """Yields rank 0's `RankInfo`. The ranks rendezvous in a private file, and use loopback."""
        if self._ranks == 1:
            yield SINGLE_RANK
            return
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(
                f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
            )
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            shard = Shard(0, self._ranks)
            yield RankInfo(shard=shard, local=shard, rendezvous=f"file://{folder}/ranks")

    async def start(self, rank_info: RankInfo, arguments: list[str]) -> None:
        for rank in range(1, self._ranks):
            numbers = {"RANK": rank, "WORLD_SIZE": self._ranks}
            environment = {
                f"{scope}{name}": str(value)
                for name, value in numbers.items()
                for scope in ("", "LOCAL_")
            }
            process = await asyncio.create_subprocess_exec(
                *kvrelay_command(*arguments, "--supervised"),
                stdin=PIPE,
                stdout=PIPE,
                env=os.environ | environment | {RENDEZVOUS: rank_info.rendezvous},
                start_new_session=True,
            )
            self._processes.append(process)
            self._exit_messages.append(asyncio.create_task(_exit_message(rank, process)))

    async def watch(self, work: asyncio.Future[Any], until: asyncio.Future[None]) -> None:
        """Waits for `work` or `until`. Raises a failed rank's error, since `work` would hang."""
        await first_of(work, until, *self._exit_messages)
        if work.done() and isinstance(work.exception(), RankLost) and self._exit_messages:
            await asyncio.wait(self._exit_messages, timeout=2, return_when=asyncio.FIRST_COMPLETED)
        for message in self._exit_messages:
            if message.done():
                raise StartupError(message.result())


async def _exit_message(rank: int, process: Process) -> str:
    """Waits for a rank to exit. A rank that cannot start prints the cause as its last line."""
    assert process.stdout
    cause = (await process.stdout.read()).decode(errors="replace").strip().rpartition("\n")[2]
    return f"rank {rank}: {cause or f'it exited with {await process.wait()}'}"
