"""Where the list of decode nodes comes from."""

import asyncio
import json
import logging
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from common.addresses import Address

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
RETRY_PAUSE_S = 1.0


class DiscoveryError(Exception):
    """The source cannot be read just now."""


class Source(Protocol):
    def watch(self) -> AsyncIterator[list[Address]]:
        """Yields the full list, now and whenever it may have changed. Raises `DiscoveryError`."""


@dataclass(frozen=True)
class Static:
    addresses: list[Address]

    async def watch(self) -> AsyncIterator[list[Address]]:
        yield self.addresses
        await asyncio.Event().wait()


class NoNodes:
    """Never yields a list. For a server that runs with `--local-only`."""

    async def watch(self) -> AsyncIterator[list[Address]]:
        await asyncio.Event().wait()
        yield []


@dataclass(frozen=True)
class File:
    """Addresses separated by lines or commas. `#` starts a comment."""

    path: Path

    def watch(self) -> AsyncIterator[list[Address]]:
        return _poll(lambda: asyncio.to_thread(self._read))

    def _read(self) -> list[Address]:
        try:
            data = self.path.read_bytes()
            lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data)))
        except (OSError, ValueError) as error:
            raise DiscoveryError(f"cannot read {self.path}: {error}") from None
        addresses: list[Address] = []
        for number, line in enumerate(lines, 1):
            try:
                addresses += map(Address.parse, line.partition("#")[0].replace(",", " ").split())
            except ValueError as error:
                raise DiscoveryError(f"{self.path}, line {number}: {error}") from None
        return addresses


@dataclass(frozen=True)
class Dns:
    name: Address

    def watch(self) -> AsyncIterator[list[Address]]:
        return _poll(self._resolve)

    async def _resolve(self) -> list[Address]:
        host, port = self.name.host, self.name.port
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            raise DiscoveryError(f"cannot resolve {host}: {error}") from None
        # Prefer IPv4, so that a dual-stack node is listed only once.
        wanted = [entry for entry in found if entry[0] == socket.AF_INET] or found
        return [Address(str(entry[4][0]), port) for entry in wanted]


async def follow(source: Source) -> AsyncIterator[list[Address]]:
    """Yields each changed list. While the source is down or empty, the last list stays in use."""
    last: set[Address] = set()
    last_problem = ""

    def warn_once(problem: str) -> None:
        nonlocal last_problem
        if problem and problem != last_problem:
            log.warning("discovery: %s; keeping the last %d decode nodes", problem, len(last))
        last_problem = problem

    while True:
        try:
            async for addresses in source.watch():
                warn_once("" if addresses else "no decode node is listed")
                if addresses and set(addresses) != last:
                    last = set(addresses)
                    yield addresses
        except DiscoveryError as error:
            warn_once(str(error))
        except Exception as error:  # Discovery must survive even an unexpected error.
            warn_once(f"{type(error).__name__}: {error}")
        await asyncio.sleep(RETRY_PAUSE_S)


async def _poll(read: Callable[[], Awaitable[list[Address]]]) -> AsyncIterator[list[Address]]:
    while True:
        yield await read()
        await asyncio.sleep(POLL_INTERVAL_S)
