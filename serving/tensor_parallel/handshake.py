"""Connects each follower to rank 0 by two sockets: one for steps, in order, and one for calls."""

import hmac
import secrets
import socket
from dataclasses import dataclass
from typing import Any

from common.errors import RankLost
from common.ipc.channel import Channel
from common.ipc.codec import Codec
from engine.distributed.sharding import RankInfo
from engine.distributed.step_channel import StepChannel
from engine.distributed.tp_group import TPGroup
from engine.kv_cache.returns import ReturnLink
from kv_transfer.interface import Region, TransferError, TransportUnavailable

JOIN_TIMEOUT_S = 60
# A rank's machine can vanish without closing its sockets. Keepalive notices within five seconds.
TCP_OPTIONS = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3, "TCP_NODELAY": 1}
CODEC = Codec([Region, ReturnLink, TransferError, TransportUnavailable])


@dataclass(frozen=True, kw_only=True)
class FollowerHandle:
    """Rank 0's connections to one follower."""

    steps: StepChannel
    calls: socket.socket
    host: str  # empty if it is on this machine
    endpoints: dict[str, Any]  # where it receives KV, by transport


def open_calls(connection: socket.socket) -> Channel:
    """Its calls raise only `TransferError`."""
    return Channel(connection, peer="a rank", codec=CODEC, failure=TransferError)


def accept_followers(tp_group: TPGroup, rank_info: RankInfo) -> list[FollowerHandle]:
    """Runs on rank 0 while the others call `join_leader`. A secret token identifies each socket."""
    if (ranks := rank_info.shard.ranks) == 1:
        return []
    host, family = "127.0.0.1", socket.AF_INET
    if rank_info.leader_host:
        host, family = "", socket.getaddrinfo(rank_info.leader_host, None)[0][0]
    tokens = [secrets.token_hex(16) for _ in range(2 * (ranks - 1))]
    sockets: dict[int, socket.socket] = {}  # by the index of their token
    with socket.create_server((host, 0), family=family) as listener:
        tp_group.all_gather_json({"port": listener.getsockname()[1], "tokens": tokens})
        listener.settimeout(JOIN_TIMEOUT_S)
        while len(sockets) < len(tokens):
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise RankLost(f"a rank did not connect within {JOIN_TIMEOUT_S} s") from None
            if (index := _identify(connection, tokens)) is not None:
                sockets[index] = _configure(connection)
    return [_follower(sockets[n], sockets[n + 1]) for n in range(0, len(tokens), 2)]


def join_leader(
    tp_group: TPGroup, rank_info: RankInfo, endpoints: dict[str, Any]
) -> tuple[StepChannel, socket.socket]:
    """Returns the channel for steps, and the socket for calls."""
    invitation, sockets = tp_group.all_gather_json(None)[0], []
    host = rank_info.leader_host or "127.0.0.1"
    for token in invitation["tokens"][2 * (rank_info.shard.rank - 1) :][:2]:
        try:
            sockets.append(socket.create_connection((host, invitation["port"]), JOIN_TIMEOUT_S))
            _configure(sockets[-1]).sendall(token.encode())
        except OSError as error:
            raise RankLost(f"cannot reach rank 0 at {host}: {error}") from None
    (steps := StepChannel(sockets[0])).send(endpoints)
    return steps, sockets[1]


def _follower(for_steps: socket.socket, for_calls: socket.socket) -> FollowerHandle:
    steps, peer = StepChannel(for_steps), for_steps.getpeername()[0]
    host = "" if peer == for_steps.getsockname()[0] else peer
    return FollowerHandle(steps=steps, calls=for_calls, host=host, endpoints=steps.receive()[0])


def _identify(connection: socket.socket, tokens: list[str]) -> int | None:
    """The index of the token that the peer sends. Without a valid one, the socket is closed."""
    try:
        connection.settimeout(5)
        received = connection.recv(len(tokens[0]), socket.MSG_WAITALL)
    except OSError:
        received = b""
    for index, token in enumerate(tokens):
        if hmac.compare_digest(received, token.encode()):
            return index
    connection.close()
    return None


def _configure(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in TCP_OPTIONS.items():
        if option := getattr(socket, name, None):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
