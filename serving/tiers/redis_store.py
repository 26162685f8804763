"""A tier in Redis or Valkey, 7.0 or later. The store's own `maxmemory` policy evicts."""

import os
from collections.abc import Iterator, Sequence

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from engine.kv_cache.block_pool import DEFAULT_PRIORITY
from kvrelay.connector import Connector, ConnectorConfig, Entry

LIFETIME_S = 24 * 3600  # since an entry's last use
ROUND_TRIP_BYTES = 4 << 20
SOCKET_TIMEOUT_S = 5.0  # only frees the thread: a request has given up long before
PASSWORD_VARIABLE = "REDIS_PASSWORD"


class RedisConnector(Connector):
    name = "redis"

    def __init__(self, config: ConnectorConfig, url: str) -> None:
        """Raises `ValueError` for a bad URL. It connects at its first call."""
        super().__init__(config)
        self._prefix = f"kvrelay:{config.namespace}:"
        self._client = redis.Redis.from_url(
            url,
            password=os.environ.get(PASSWORD_VARIABLE),
            protocol=2,
            socket_timeout=SOCKET_TIMEOUT_S,
            socket_connect_timeout=SOCKET_TIMEOUT_S,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), retries=1),  # for a connection that the store has closed
        )

    def lookup(self, keys: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(self._prefix + key)
        found = [bool(it) for it in pipeline.execute()]
        self._prolong(
            [key for key, is_held in zip(keys, found, strict=True) if is_held], LIFETIME_S
        )
        return found

    def load(self, entries: Sequence[Entry]) -> None:
        for some in self._round_trips(entries):
            values = self._client.mget([self._prefix + entry.key for entry in some])
            for entry, data in zip(some, values, strict=True):
                # MGET gives nothing for a key of another type, which `save` must then replace.
                entry.restore(data if isinstance(data, bytes) else b"")

    def save(self, entries: Sequence[Entry]) -> None:
        for some in self._round_trips(entries):
            pipeline = self._client.pipeline(transaction=False)
            for entry in some:
                pipeline.set(self._prefix + entry.key, entry.dump(), ex=LIFETIME_S)
            try:
                pipeline.execute()
            except redis.ResponseError as error:  # Its text would quote the entry.
                raise OSError(str(error).rpartition("caused error: ")[2]) from None

    def delete(self, keys: Sequence[str]) -> None:
        self._client.unlink(*(self._prefix + key for key in keys))

    def clear(self) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for key in self._client.scan_iter(f"{self._prefix}*", count=1000):
            pipeline.unlink(key)
            if len(pipeline) >= 1000:
                pipeline.execute()
        pipeline.execute()

    def retain(self, keys: Sequence[str], priority: int, duration_s: float) -> None:
        """Under the `volatile-ttl` policy, the store evicts what has the least time to live."""
        if priority > DEFAULT_PRIORITY:
            self._prolong(keys, LIFETIME_S + int(duration_s))
        elif priority < DEFAULT_PRIORITY:
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.expire(self._prefix + key, LIFETIME_S // 2)
            pipeline.execute()

    def _prolong(self, keys: Sequence[str], lifetime_s: int) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.expire(self._prefix + key, lifetime_s, gt=True)
        pipeline.execute()

    def _round_trips(self, entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        count = max(1, ROUND_TRIP_BYTES // self.config.entry_bytes)
        return (entries[first : first + count] for first in range(0, len(entries), count))
