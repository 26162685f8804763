"""A KV cache tier in SQLite, which keeps the most recently used entries.

KV_DATABASE=kv.db kvrelay up --kv-connector examples/sqlite_connector.py:SqliteConnector
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence

from kvrelay.connector import Connector, ConnectorConfig, Entry

MAX_BYTES = 10**9


class SqliteConnector(Connector):
    name = "sqlite"

    def __init__(self, config: ConnectorConfig) -> None:
        super().__init__(config)
        self._path, self._table = os.environ["KV_DATABASE"], f'"{config.namespace}"'
        os.close(os.open(self._path, os.O_CREAT, 0o600))  # Stored KV reveals prompts.
        with self._transaction() as db:
            db.execute(f"CREATE TABLE IF NOT EXISTS {self._table} (key PRIMARY KEY, used_at, data)")

    def lookup(self, keys: Sequence[str]) -> list[bool]:
        touch = f"UPDATE {self._table} SET used_at = ? WHERE key = ?"
        with self._transaction() as db:
            return [db.execute(touch, (time.time(), key)).rowcount == 1 for key in keys]

    def load(self, entries: Sequence[Entry]) -> None:
        select = f"SELECT data FROM {self._table} WHERE key = ?"
        with self._transaction() as db:
            for entry in entries:
                if row := db.execute(select, (entry.key,)).fetchone():
                    entry.restore(row[0])

    def save(self, entries: Sequence[Entry]) -> None:
        rows = ((entry.key, time.time(), entry.dump()) for entry in entries)
        oldest = f"SELECT key FROM {self._table} ORDER BY used_at DESC LIMIT -1 OFFSET ?"
        with self._transaction() as db:
            db.executemany(f"REPLACE INTO {self._table} VALUES (?, ?, ?)", rows)
            evicted = [
                key for (key,) in db.execute(oldest, (MAX_BYTES // self.config.entry_bytes,))
            ]
        self.delete(evicted)
        self.config.on_evicted(evicted)

    def delete(self, keys: Sequence[str]) -> None:
        with self._transaction() as db:
            db.executemany(f"DELETE FROM {self._table} WHERE key = ?", zip(keys))

    def clear(self) -> None:
        with self._transaction() as db:
            db.execute(f"DELETE FROM {self._table}")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection of its own, because several threads call a connector."""
        with contextlib.closing(sqlite3.connect(self._path)) as db, db:
            db.execute("PRAGMA synchronous = OFF")  # kvrelay checks each entry that it loads.
            yield db
