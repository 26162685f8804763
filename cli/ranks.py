"""The processes of a server's ranks: this one's seat, starting the others, and being one."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cli.lifetime import first_of, in_thread
from common.access import Dialer
from common.errors import RankLost, StartupError
from common.hosting import GrpcPort
from common.settings import DecodeSettings, EngineSettings, ServerSettings
from common.telemetry import Telemetry
from engine.sharding import ALONE, Seat, Shard
from kv_transfer import transports
from kvrelay.v1.transfer_pb2_grpc import add_TransferServiceServicer_to_server

if TYPE_CHECKING:
    from kv_transfer.interface import Receiver

RENDEZVOUS = "KVRELAY_RENDEZVOUS"  # set for the ranks that a server starts itself


def launched_seat(tensor_parallel: int) -> Seat | None:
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
    return Seat(shard, local, given.get(RENDEZVOUS, "env://"), given.get("MASTER_ADDR", ""))


class Children:
    """The other ranks, where this server has to start them. They exit when it does."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._processes: list[Process] = []
        self._last_words: list[asyncio.Task[str]] = []

    @contextlib.contextmanager
    def meeting(self) -> Iterator[Seat]:
        """They find each other through a private file, and talk over loopback."""
        if self._ranks == 1:
            yield ALONE
            return
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(
                f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
            )
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            yield Seat(Shard(0, self._ranks), Shard(0, self._ranks), f"file://{folder}/ranks")

    async def start(self, seat: Seat, arguments: list[str]) -> None:
        for rank in range(1, self._ranks):
            numbers = {"RANK": rank, "WORLD_SIZE": self._ranks}
            environment = {
                f"{scope}{name}": str(it)
                for name, it in numbers.items()
                for scope in ("", "LOCAL_")
            }
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "cli.main", *arguments, "--supervised"),
                stdin=PIPE,
                stdout=PIPE,
                env=os.environ | environment | {RENDEZVOUS: seat.rendezvous},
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


async def follow(
    seat: Seat, engine: EngineSettings, server: ServerSettings, node: DecodeSettings | None
) -> int:
    """Runs a rank after the first, until rank 0 exits. That drains for all of them."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    if server.log_level != "debug":
        logging.disable(logging.INFO)
    try:
        return await _follow(seat, engine, server, node)
    except StartupError as error:
        if RENDEZVOUS not in os.environ:
            raise
        with contextlib.suppress(OSError):
            print(error, flush=True)  # for rank 0 to report, so that there is one message
        return 1


async def _follow(
    seat: Seat, engine: EngineSettings, server: ServerSettings, node: DecodeSettings | None
) -> int:
    from engine.loading import load_model
    from serving.ranks import channel
    from serving.ranks.follower import Follower

    ucx, model = transports.load_ucx(server), load_model(engine, seat)
    pool, doors = model.worker.pool, {}
    senders = {} if node else transports.open_senders(server, ucx, pool, Dialer(server))
    receivers: dict[str, Receiver] = {}
    if node:
        data_port = node.data_port and node.data_port + seat.local.rank
        receivers = transports.open_receivers(server, ucx, pool, data_port)
        if receiver := receivers.get("grpc"):
            port = GrpcPort(server, "decode", Telemetry(server, "decode"))
            receiver.port = port.add(receiver.port, "--data-port")
            add_TransferServiceServicer_to_server(receiver, port.server)
            await port.server.start()
        for name, it in receivers.items():
            doors[name] = {"host": node.advertise_host, "port": it.port}
            doors[name] |= {"address": it.region.address, "key": it.region.key.hex()}
    steps, calls = channel.join(model.team, seat, doors)
    follower = Follower(model, calls, senders, receivers)
    await first_of(stepping := in_thread(lambda: follower.follow(steps)), follower.calls.closed)
    if stepping.done() and not isinstance(stepping.exception(), RankLost):
        stepping.result()
    return 0 if follower.dismissed else 1
