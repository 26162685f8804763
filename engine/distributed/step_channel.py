"""The socket over which rank 0 sends each step to one follower rank."""

import contextlib
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

from common.errors import RankLost

LENGTH = struct.Struct("<Q")


class StepChannel:
    """Its calls are blocking. A message is a JSON header and some parts of raw bytes."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._reader = connection, connection.makefile("rb")

    def send(self, header: dict[str, Any], parts: Sequence[bytes] = ()) -> None:
        encoded = json.dumps([header, [len(part) for part in parts]]).encode()
        try:
            self._connection.sendall(b"".join([LENGTH.pack(len(encoded)), encoded, *parts]))
        except OSError as error:
            raise RankLost(f"a rank is gone: {error}") from None

    def receive(self) -> tuple[dict[str, Any], list[bytes]]:
        header, sizes = json.loads(self._read(*LENGTH.unpack(self._read(LENGTH.size))))
        return header, [self._read(size) for size in sizes]

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(OSError):
            if len(data := self._reader.read(size)) == size:
                return data
        raise RankLost("a rank is gone: it closed its connection")
