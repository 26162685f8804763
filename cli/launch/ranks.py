"""The processes of a server's ranks: this one's seat, and starting the others."""

import asyncio
import contextlib
import os
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator
from typing import Any

from cli.launch.signals import first_of
from common.errors import RankLost, StartupError
from engine.distributed.sharding import SINGLE_RANK, RankInfo, Shard
from kvrelay._entry import kvrelay_command

RENDEZVOUS = "KVRELAY_RENDEZVOUS"  # set for the ranks that a server starts itself


def launched_rank(tensor_parallel: int) -> RankInfo | None:
    """If torchrun, or rank 0, has started this process."""
    given = os.environ
    launcher = "TORCHELASTIC_RUN_ID" in given or tensor_parallel > 1
    if not (launcher and "RANK" in given and given.get("WORLD_SIZE", "1") != "1"):
        return None
    try:
        shard = Shard(int(given["RANK"]), int(given["WORLD_SIZE"]))
        local = Shard(int(given.get("LOCAL_RANK", 0)), int(given.get("LOCAL_WORLD_SIZE", 1)))
    except ValueError as error:
        raise StartupError(f"RANK, WORLD_SIZE or their LOCAL_ forms: {error}") from None
    if tensor_parallel not in (1, shard.ranks):
        raise StartupError(f"--tensor-parallel is {tensor_parallel}, but WORLD_SIZE {shard.ranks}")
    return RankInfo(shard, local, given.get(RENDEZVOUS, "env://"), given.get("MASTER_ADDR", ""))


class Children:
    """The other ranks, where this server has to start them. They exit when it does."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._processes: list[Process] = []
        self._last_words: list[asyncio.Task[str]] = []

    @contextlib.contextmanager
    def meeting(self) -> Iterator[RankInfo]:
        """They find each other through a private file, and talk over loopback."""
        if self._ranks == 1:
            yield SINGLE_RANK
            return
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(
                f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
            )
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            yield RankInfo(Shard(0, self._ranks), Shard(0, self._ranks), f"file://{folder}/ranks")

    async def start(self, rank_info: RankInfo, arguments: list[str]) -> None:
        for rank in range(1, self._ranks):
            numbers = {"RANK": rank, "WORLD_SIZE": self._ranks}
            environment = {
                f"{scope}{name}": str(it)
                for name, it in numbers.items()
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
            self._last_words.append(asyncio.create_task(_last_words(rank, process)))

    async def watch(self, work: asyncio.Future[Any], until: asyncio.Future[None]) -> None:
        """Waits for either. If a rank fails meanwhile, raises its cause: the work would hang."""
        await first_of(work, until, *self._last_words)
        if work.done() and isinstance(work.exception(), RankLost) and self._last_words:
            await asyncio.wait(self._last_words, timeout=2, return_when=asyncio.FIRST_COMPLETED)
        for words in self._last_words:
            if words.done():
                raise StartupError(words.result())


async def _last_words(rank: int, process: Process) -> str:
    assert process.stdout
    said = (await process.stdout.read()).decode(errors="replace").strip().rpartition("\n")[2]
    return f"rank {rank}: {said or f'it exited with {await process.wait()}'}"
