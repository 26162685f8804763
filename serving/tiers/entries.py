"""The stored format of a KV block, and the copies between it and the pool.

An entry of version 1 is a header and then the block's layers, as `kv_cache/layout.py` orders them.
The header is little-endian:

    8 bytes   "KVRELAY" and a zero byte
    4 bytes   the version
    4 bytes   the CRC-32 of the block
    32 bytes  the SHA-256 of "namespace/key"
"""

import hashlib
import json
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

MAGIC, VERSION = b"KVRELAY\0", 1
HEADER = struct.Struct("<8sII32s")


class BlockStorage(Protocol):
    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...


class Expired(Exception):
    """An entry was used after its call had ended, when its block may be another request's."""


def namespace(fingerprint: Mapping[str, str]) -> str:
    hashed = hashlib.sha256(json.dumps(dict(fingerprint), sort_keys=True).encode())
    return f"v{VERSION}-{hashed.hexdigest()[:32]}"


class EntryCodec:
    def __init__(
        self, storage: BlockStorage, *, namespace: str, block_bytes: int, checked: bool
    ) -> None:
        self._storage, self._namespace = storage, namespace
        self._header_bytes = HEADER.size if checked else 0
        self.entry_bytes = self._header_bytes + block_bytes

    def read(self, block: int, into: memoryview) -> None:
        self._storage.read_block(block, into[self._header_bytes :])

    def write(self, block: int, entry: memoryview) -> None:
        self._storage.write_block(block, entry[self._header_bytes :])

    def seal(self, key: str, entry: memoryview) -> None:
        if self._header_bytes:
            entry[: HEADER.size] = self._header(key, entry)

    def is_intact(self, key: str, entry: memoryview) -> bool:
        if len(entry) != self.entry_bytes:
            return False
        return not self._header_bytes or entry[: HEADER.size] == self._header(key, entry)

    def _header(self, key: str, entry: memoryview) -> bytes:
        identity = hashlib.sha256(f"{self._namespace}/{key}".encode()).digest()
        return HEADER.pack(MAGIC, VERSION, zlib.crc32(entry[HEADER.size :]), identity)


class EntryBatch:
    """The entries of one call. Once it has expired, a late connector cannot touch the pool."""

    def __init__(self, codec: EntryCodec, keys: Sequence[str], blocks: Sequence[int]) -> None:
        self.entries = [PoolEntry(self, *pair) for pair in zip(keys, blocks, strict=True)]
        self.codec, self.lock, self.is_open = codec, threading.Lock(), True
        self.copied: set[str] = set()
        self.damaged: list[str] = []

    def expire(self) -> None:
        with self.lock:
            self.is_open = False

    def check_open(self) -> None:
        if not self.is_open:
            raise Expired


class PoolEntry:
    def __init__(self, batch: EntryBatch, key: str, block: int) -> None:
        self.key, self._batch, self._block = key, batch, block

    def dump(self, into: memoryview | None = None) -> memoryview:
        batch, codec = self._batch, self._batch.codec
        entry = np.empty(codec.entry_bytes, np.uint8).data if into is None else into
        with batch.lock:
            batch.check_open()
            codec.read(self._block, entry)
            batch.copied.add(self.key)
        codec.seal(self.key, entry)
        return entry

    def restore(self, data: bytes | memoryview) -> None:
        batch, entry = self._batch, memoryview(data).cast("B")
        if not batch.codec.is_intact(self.key, entry):
            return batch.damaged.append(self.key)
        with batch.lock:
            batch.check_open()
            batch.codec.write(self._block, entry)
            batch.copied.add(self.key)
