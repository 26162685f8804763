"""A tier in a folder, which several servers may share: a file for each entry.

A file's modification time is when it was last used, or until when it is retained. So the servers
agree on what to evict without an index or a lock.
"""

import contextlib
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.kv_cache.block_pool import DEFAULT_PRIORITY
from kvrelay.connector import Connector, ConnectorConfig, Entry

log = logging.getLogger(__name__)

SUBFOLDER = "kvrelay-kv"  # Nothing outside it is ever read or removed.
NAMESPACE = re.compile(r"v\d+-[0-9a-f]+")
PARTIAL = ".partial"
ABANDONED_AFTER_S = 60.0  # A partial file this old was left by a server that died.
# Eviction starts in the background at the first share of the limit, and stops at the second.
HIGH_WATER, LOW_WATER = 0.95, 0.85
# Other servers' writes show only in a scan, so there is one after each such share of own writes.
SCAN_AFTER_SHARE = 0.05


class FolderConnector(Connector):
    name = "file"

    def __init__(self, config: ConnectorConfig, path: Path, *, max_bytes: int) -> None:
        """Raises `OSError` if the folder cannot be made, or is not private to this user."""
        super().__init__(config)
        self._root, self._max_bytes = path / SUBFOLDER, max_bytes
        self._folder = f"{self._root / config.namespace}/"
        self._make_folders()
        self._save_buffer = memoryview(bytearray(config.entry_bytes))
        self._scanned_bytes = self._written_bytes = 0  # as of the last scan, and since
        self._scan = self._start_scan()

    def lookup(self, keys: Sequence[str]) -> list[bool]:
        now = time.time_ns()
        # Later keys count as older, so that a prompt's tail is evicted before its prefix.
        return [self._touch(key, now - index) for index, key in enumerate(keys)]

    def load(self, entries: Sequence[Entry]) -> None:
        buffer = memoryview(bytearray(self.config.entry_bytes + 1))  # A longer file shows too.
        for entry in entries:
            try:
                with open(self._folder + entry.key, "rb", buffering=0) as file:
                    size = file.readinto(buffer)
            except FileNotFoundError:
                continue
            entry.restore(buffer[:size])

    def save(self, entries: Sequence[Entry]) -> None:
        buffer = self._save_buffer
        for entry in entries:
            self._make_room()
            try:
                self._write(entry.key, entry.dump(buffer))
            except FileNotFoundError:  # Someone has removed the folder.
                self._make_folders()
                self._write(entry.key, buffer)
            self._written_bytes += len(buffer)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            Path(self._folder + key).unlink(missing_ok=True)

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.delete([it for it in os.listdir(self._folder) if not it.endswith(PARTIAL)])

    def retain(self, keys: Sequence[str], priority: int, duration_s: float) -> None:
        now, lasting = time.time_ns(), int(duration_s * 1e9)
        for key in keys:
            if priority > DEFAULT_PRIORITY:
                self._touch(key, now + lasting)
            elif priority < DEFAULT_PRIORITY:
                with contextlib.suppress(FileNotFoundError):
                    if os.stat(path := self._folder + key).st_mtime_ns <= now:
                        os.utime(path, ns=(0, 0))

    def _touch(self, key: str, used_at_ns: int) -> bool:
        try:
            if os.stat(path := self._folder + key).st_mtime_ns < used_at_ns:
                os.utime(path, ns=(used_at_ns, used_at_ns))
        except FileNotFoundError:
            return False
        return True

    def _make_folders(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (found := self._root.stat()).st_uid != os.getuid():
            raise PermissionError(f"{self._root} belongs to another user")
        if found.st_mode & 0o077:  # Kubernetes opens a volume to its fsGroup at each mount.
            self._root.chmod(0o700)
        Path(self._folder).mkdir(mode=0o700, exist_ok=True)

    def _write(self, key: str, data: memoryview) -> None:
        """There is no fsync: the checksum catches an entry that a power cut has torn."""
        partial = self._folder + secrets.token_hex(8) + PARTIAL
        try:
            with open(
                partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(data)
            os.replace(partial, self._folder + key)
        except OSError:
            Path(partial).unlink(missing_ok=True)
            raise

    def _make_room(self) -> None:
        def share() -> float:
            used = self._scanned_bytes + self._written_bytes + self.config.entry_bytes
            return used / self._max_bytes

        is_due = share() > HIGH_WATER or self._written_bytes > SCAN_AFTER_SHARE * self._max_bytes
        if is_due and not self._scan.is_alive():
            self._scan = self._start_scan()
        if share() > 1:
            self._scan.join()

    def _start_scan(self) -> threading.Thread:
        (thread := threading.Thread(target=self._evict, name="kv-tier", daemon=True)).start()
        return thread

    def _evict(self) -> None:
        """Counts the entries of every model, and removes the least recently used if need be."""
        written_bytes, limit = self._written_bytes, self._max_bytes - self.config.entry_bytes
        try:
            files = sorted(self._files(), reverse=True)
            used, evicted = sum(size for _, size, _ in files), []
            target = LOW_WATER * limit if used > HIGH_WATER * limit else used
            while used > target:
                _, size, path = files.pop()
                Path(path).unlink(missing_ok=True)
                used -= size
                evicted += [path.removeprefix(self._folder)] * path.startswith(self._folder)
        except OSError as error:  # Saves go on failing for the same cause, and say so.
            return log.debug("cannot scan %s: %s", self._root, error)
        self._scanned_bytes, self._written_bytes = used, self._written_bytes - written_bytes
        self.config.on_evicted(evicted)

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """Each entry's time of last use, size and path. Removes abandoned partial files."""
        for folder in filter(NAMESPACE.fullmatch, os.listdir(self._root)):
            with os.scandir(self._root / folder) as files:
                for file in files:
                    with contextlib.suppress(FileNotFoundError):
                        found = file.stat(follow_symlinks=False)
                        if not file.name.endswith(PARTIAL):
                            yield found.st_mtime_ns, found.st_size, file.path
                        elif found.st_mtime < time.time() - ABANDONED_AFTER_S:
                            os.unlink(file.path)
