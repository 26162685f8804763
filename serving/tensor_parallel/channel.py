"""Two sockets join rank 0 to each other rank: one for steps, in order, and one for calls."""

import asyncio
import hmac
import itertools
import json
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.errors import RankLost
from common.tasks import Tasks
from engine.distributed.sharding import RankInfo
from engine.distributed.tp_group import TPGroup
from kv_transfer.interface import TransferError

JOIN_TIMEOUT_S = 60
LINE_BYTES = 64 << 20
LENGTH = struct.Struct("<Q")
# A rank's machine can vanish without closing anything. These notice within five seconds.
KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3, "TCP_NODELAY": 1}

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]


class StepChannel:
    """Blocks. A message is JSON and some bytes."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._reader = link, link.makefile("rb")

    def send(self, facts: dict[str, Any], parts: Sequence[bytes] = ()) -> None:
        head = json.dumps([facts, [len(part) for part in parts]]).encode()
        try:
            self._link.sendall(b"".join([LENGTH.pack(len(head)), head, *parts]))
        except OSError as error:
            raise RankLost(f"a rank is gone: {error}") from None

    def receive(self) -> tuple[dict[str, Any], list[bytes]]:
        facts, sizes = json.loads(self._read(*LENGTH.unpack(self._read(LENGTH.size))))
        return facts, [self._read(size) for size in sizes]

    def _read(self, size: int) -> bytes:
        try:
            if len(data := self._reader.read(size)) == size:
                return data
        except OSError:
            pass
        raise RankLost("a rank is gone: it closed its connection")


class RpcChannel:
    """Either end calls the other's handlers. A call raises only `TransferError`."""

    def __init__(self, link: socket.socket, handlers: Handlers) -> None:
        self._handlers, self._numbers = handlers, itertools.count()
        self._answers: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._tasks = Tasks()
        self._opening = asyncio.ensure_future(asyncio.open_connection(sock=link, limit=LINE_BYTES))
        self.closed = asyncio.create_task(self._listen())

    async def call(self, name: str, **arguments: Any) -> Any:
        answer = self._answers[number := next(self._numbers)] = asyncio.Future()
        try:
            await self._send({"call": name, "number": number, "arguments": arguments})
            either: list[asyncio.Future[Any]] = [answer, self.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._answers[number]
        outcome = answer.result() if answer.done() else {"error": "a rank is gone"}
        if "error" in outcome:
            raise TransferError(outcome["error"])
        return outcome["result"]

    def tell(self, name: str, **arguments: Any) -> None:
        self._tasks.spawn(self._send({"call": name, "number": -1, "arguments": arguments}))

    async def _send(self, message: dict[str, Any]) -> None:
        if not (writer := (await asyncio.shield(self._opening))[1]).is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    async def _listen(self) -> None:
        reader, writer = await self._opening
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                if "call" in (message := json.loads(line)):
                    self._tasks.spawn(self._answer(message))
                elif answer := self._answers.get(message["number"]):
                    answer.set_result(message)
        except OSError:
            pass
        writer.close()

    async def _answer(self, message: dict[str, Any]) -> None:
        try:
            outcome = {"result": await self._handlers[message["call"]](**message["arguments"])}
        except Exception as error:
            outcome = {"error": str(error) or type(error).__name__}
        await self._send({"number": message["number"], **outcome})


@dataclass(frozen=True)
class FollowerHandle:
    """One other rank, as rank 0 has it."""

    steps: StepChannel
    calls: socket.socket
    host: str  # empty on this machine
    endpoints: dict[str, Any]  # by transport, where it takes KV


def gather(tp_group: TPGroup, rank_info: RankInfo) -> list[FollowerHandle]:
    """On rank 0, while the others `join`."""
    if (ranks := rank_info.shard.ranks) == 1:
        return []
    host, family = "127.0.0.1", socket.AF_INET
    if rank_info.local.ranks < ranks:
        host, family = "", socket.getaddrinfo(rank_info.leader_host, None)[0][0]
    tokens = [secrets.token_hex(16) for _ in range(2 * (ranks - 1))]
    links: dict[int, socket.socket] = {}
    with socket.create_server((host, 0), family=family) as listener:
        tp_group.all_gather_json({"port": listener.getsockname()[1], "tokens": tokens})
        listener.settimeout(JOIN_TIMEOUT_S)
        while len(links) < len(tokens):
            try:
                link, _ = listener.accept()
            except TimeoutError:
                raise RankLost(f"a rank did not connect within {JOIN_TIMEOUT_S} s") from None
            if (place := _identify(link, tokens)) is not None:
                links[place] = _tuned(link)
    joined = []
    for place in range(0, len(tokens), 2):
        steps, ours, theirs = (
            StepChannel(links[place]),
            links[place].getsockname(),
            links[place].getpeername(),
        )
        host = "" if ours[0] == theirs[0] else theirs[0]
        joined.append(FollowerHandle(steps, links[place + 1], host, steps.receive()[0]))
    return joined


def join(
    tp_group: TPGroup, rank_info: RankInfo, endpoints: dict[str, Any]
) -> tuple[StepChannel, socket.socket]:
    invitation, links = tp_group.all_gather_json(None)[0], []
    host = rank_info.leader_host if rank_info.local.ranks < rank_info.shard.ranks else "127.0.0.1"
    for token in invitation["tokens"][2 * (rank_info.shard.rank - 1) :][:2]:
        try:
            links.append(socket.create_connection((host, invitation["port"]), JOIN_TIMEOUT_S))
            _tuned(links[-1]).sendall(token.encode())
        except OSError as error:
            raise RankLost(f"cannot reach rank 0 at {host}: {error}") from None
    (steps := StepChannel(links[0])).send(endpoints)
    return steps, links[1]


def _identify(link: socket.socket, tokens: list[str]) -> int | None:
    try:
        link.settimeout(5)
        given = link.recv(len(tokens[0]), socket.MSG_WAITALL)
    except OSError:
        given = b""
    for place, token in enumerate(tokens):
        if hmac.compare_digest(given, token.encode()):
            return place
    link.close()
    return None


def _tuned(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if option := getattr(socket, name, None):
            link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
