"""Stored responses, for `previous_response_id` and retrieval."""

from collections import OrderedDict
from typing import NamedTuple, Protocol

ENTRY_OVERHEAD_BYTES = 512


class StoredResponse(NamedTuple):
    """It has its whole conversation, so it needs no earlier response to stay stored."""

    response: bytes  # JSON
    messages: bytes  # JSON: the chat's messages, this answer included

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.messages) + ENTRY_OVERHEAD_BYTES


class ResponseStore(Protocol):
    async def put(self, response_id: str, stored: StoredResponse) -> bool:
        """False if it is larger than the whole store."""

    async def get(self, response_id: str) -> StoredResponse | None: ...

    async def delete(self, response_id: str) -> bool: ...


class ResponseTable:
    """A `ResponseStore` in this process. When full, it evicts the least recently used."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._used_bytes = capacity_bytes, 0
        self._entries = OrderedDict[str, StoredResponse]()

    async def put(self, response_id: str, stored: StoredResponse) -> bool:
        if stored.size_bytes > self._capacity_bytes:
            return False
        self._entries[response_id] = stored
        self._used_bytes += stored.size_bytes
        while self._used_bytes > self._capacity_bytes:
            self._used_bytes -= self._entries.popitem(last=False)[1].size_bytes
        return True

    async def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._entries:
            self._entries.move_to_end(response_id)
        return self._entries.get(response_id)

    async def delete(self, response_id: str) -> bool:
        if stored := self._entries.pop(response_id, None):
            self._used_bytes -= stored.size_bytes
        return stored is not None
