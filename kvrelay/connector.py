"""The interface of a KV cache tier: the built-in ones, and a class that `--kv-connector` loads.

A connector maps keys to entries, which are opaque and all of one size. kvrelay does the rest: it
names and checks the entries, calls the connector off the engine's thread, and treats an exception
or a timeout as a miss.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

__all__ = ["Connector", "ConnectorConfig", "Entry"]


class Entry(Protocol):
    """One KV block of one tensor-parallel rank. It is valid only during the call that gets it."""

    @property
    def key(self) -> str:
        """At most 100 characters, all of them lower-case letters, digits or "-"."""

    def dump(self, into: memoryview | None = None) -> memoryview:
        """Copies the entry out of the KV pool, into a new buffer or one of `entry_bytes`."""

    def restore(self, data: bytes | memoryview) -> None:
        """Copies what `dump` once gave into the KV pool. Damaged data counts as a miss."""


@dataclass(frozen=True, kw_only=True)
class ConnectorConfig:
    # Names the model, its KV layout and the entry format. Store a key under it, so that other
    # models can share the store. It has the same alphabet as a key.
    namespace: str
    entry_bytes: int
    rank: int  # Each tensor-parallel rank has a connector of its own.
    # Reports keys that the connector has evicted, for `WatchCache`. Call it from any thread.
    on_evicted: Callable[[Sequence[str]], None]


class Connector(abc.ABC):
    """Its methods may block, and are called from several threads, but `save` from only one."""

    name = "connector"  # in metrics, logs and cache events
    # Whether entries have a header and a checksum. Without them they must stay in this process.
    checked = True

    def __init__(self, config: ConnectorConfig) -> None:
        self.config = config

    @abc.abstractmethod
    def lookup(self, keys: Sequence[str]) -> Sequence[bool]:
        """Whether each key is held. Those that are have just been used, for the sake of LRU."""

    @abc.abstractmethod
    def load(self, entries: Sequence[Entry]) -> None:
        """Calls `restore` on each entry that is held, and skips the others."""

    @abc.abstractmethod
    def save(self, entries: Sequence[Entry]) -> None:
        """Stores each entry's `dump`. It may evict others to make room."""

    @abc.abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Removes entries that were found damaged, so that they are saved again."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Removes every entry of the namespace, for `FlushCache`."""

    def retain(self, keys: Sequence[str], priority: int, duration_s: float) -> None:  # noqa: B027
        """Optional. For that long, evicts these keys later than others, or sooner if below 50."""
