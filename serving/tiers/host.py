"""A tier in this process's memory, which is pinned if the pool is on a GPU."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence

from engine.kv_cache.block_pool import DEFAULT_PRIORITY
from kvrelay.connector import Connector, ConnectorConfig, Entry


class HostConnector(Connector):
    name, checked = "host", False

    def __init__(self, config: ConnectorConfig, memory: memoryview) -> None:
        super().__init__(config)
        size = config.entry_bytes
        self._free = [memory[at : at + size] for at in range(0, len(memory) - size + 1, size)]
        self._slots: OrderedDict[str, memoryview] = OrderedDict()  # least recently used first
        self._kept_until: dict[str, float] = {}
        self._lock = threading.Lock()  # held during a copy, so that its slot is not evicted

    def lookup(self, keys: Sequence[str]) -> list[bool]:
        with self._lock:
            for key in filter(self._slots.__contains__, reversed(keys)):
                self._slots.move_to_end(key)
            return [key in self._slots for key in keys]

    def load(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            with self._lock:
                if slot := self._slots.get(entry.key):
                    entry.restore(slot)

    def save(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            with self._lock:
                if not self._free:
                    self._evict()
                entry.dump(self._free[-1])
                self._slots[entry.key] = self._free.pop()

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in filter(self._slots.__contains__, keys):
                self._remove(key)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._slots):
                self._remove(key)

    def retain(self, keys: Sequence[str], priority: int, duration_s: float) -> None:
        until = time.monotonic() + duration_s
        with self._lock:
            for key in filter(self._slots.__contains__, keys):
                if priority > DEFAULT_PRIORITY:
                    self._kept_until[key] = max(until, self._kept_until.get(key, 0))
                elif priority < DEFAULT_PRIORITY:
                    self._slots.move_to_end(key, last=False)

    def _evict(self) -> None:
        now = time.monotonic()
        for _ in range(len(self._kept_until)):
            if self._kept_until.get(oldest := next(iter(self._slots)), 0) <= now:
                break
            self._slots.move_to_end(oldest)
        self._remove(key := next(iter(self._slots)))
        self.config.on_evicted([key])

    def _remove(self, key: str) -> None:
        self._free.append(self._slots.pop(key))
        self._kept_until.pop(key, None)
