"""A server's LoRA and prompt-tuning adapters, by name, and how many requests use each.

A name can have several versions, each with other weights: during a replacement, and on a decode
node whose prefill servers disagree. Past the name's lookup, everything goes by the weights' digest,
so a request keeps one version and its cached KV from start to end.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestFailure, StartupError, invalid_field
from engine.client import CallRejected, EngineClient
from engine.models import hub
from engine.models.lora import AdapterFiles
from kvrelay.v1 import errors_pb2 as errors

log = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 256
MAX_VERSIONS = 4  # of one name
ABANDONED_AFTER_S = 60.0  # A version that is idle for this long may make way for a new one.
WIND_DOWN_S = 0.5  # how long an unload waits for just-finished requests to let go


@dataclass(frozen=True)
class LoadedAdapter:
    name: str
    digest: str
    virtual_tokens: NDArray[np.float32]


def read_adapter(path: str) -> AdapterFiles:
    """Reads an adapter from a folder or the hub. Raises `ValueError`."""
    try:
        return AdapterFiles.read(hub.locate(path, flag="the adapter"))
    except StartupError as error:
        raise ValueError(str(error)) from None


class AdapterRegistry:
    def __init__(self, engine: EngineClient, *, model_name: str, max_loras: int) -> None:
        self.by_name: dict[str, LoadedAdapter] = {}  # the version that each name selects
        self._versions: dict[str, list[str]] = {}  # the digests under each name
        self._used_at: dict[str, float] = {}  # by digest
        self._engine, self._model_name, self._max_loras = engine, model_name, max_loras
        self._users = Counter[str]()  # by digest
        self._lock = asyncio.Lock()
        self._watchers: list[Callable[[], None]] = []

    @property
    def names(self) -> Collection[str]:
        return self.by_name.keys()

    def watch(self, on_change: Callable[[], None]) -> None:
        """Calls back whenever `names` has changed."""
        self._watchers.append(on_change)

    @property
    def digests(self) -> set[str]:
        return {digest for digests in self._versions.values() for digest in digests}

    def is_in_use(self, digest: str) -> bool:
        return bool(self._users[digest])

    def is_needed(self, name: str, digest: str) -> bool:
        """Whether a request uses those weights, and no other name keeps them loaded."""
        names = [it for it, digests in self._versions.items() if digest in digests]
        return self.is_in_use(digest) and names == [name]

    def find(self, name: str) -> LoadedAdapter:
        if name not in self.by_name:
            raise _unknown(name, loaded=self.by_name)
        return self.by_name[name]

    @contextlib.asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[LoadedAdapter | None]:
        """An empty name is the base model."""
        loaded = self.find(name) if name else None
        with self.holding(loaded.digest if loaded else ""):
            yield loaded

    @contextlib.contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Keeps the adapter from being unloaded."""
        if digest and digest not in self.digests:
            raise RequestFailure(errors.ERROR_REASON_UNKNOWN_ADAPTER, "it lacks the adapter")
        self._users[digest] += 1
        try:
            yield
        finally:
            self._users[digest] -= 1
            self._used_at[digest] = time.monotonic()

    def select(self, adapter: LoadedAdapter) -> None:
        """From now on, a request that names the adapter gets this version."""
        self.by_name[adapter.name] = adapter
        self._note_change()

    async def install(
        self, name: str, files: AdapterFiles, *, beside_other_versions: bool
    ) -> LoadedAdapter:
        """Loads a version on every rank, without selecting it. Loading it again is no error.

        Like the unloads, it finishes even if the caller is cancelled.
        """
        if not (
            0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name != self._model_name
        ):
            raise invalid_field(
                f"name must be 1 to {MAX_NAME_CHARACTERS} characters, and not the model's own"
            )
        try:
            return await asyncio.shield(self._install(name, files, beside_other_versions))
        except CallRejected as error:
            raise invalid_field(f"adapter {name!r}: {error}") from None

    async def unload(self, name: str) -> list[str]:
        """Unloads every version of the name, or none. Returns their digests."""
        return await asyncio.shield(self._unload(name))

    async def unload_version(self, name: str, digest: str) -> None:
        """It is no error if the name has no such version."""
        await asyncio.shield(self._unload_version(name, digest))

    async def _install(self, name: str, files: AdapterFiles, beside_others: bool) -> LoadedAdapter:
        async with self._lock:
            if name not in self._versions and len(self._versions) >= self._max_loras:
                message = f"the server holds its limit of {self._max_loras} adapters (--max-loras)"
                raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
            versions = self._versions.get(name, [])
            parsing = self._engine.parsed_adapter(files.config, files.weights)
            async with parsing as (parsed_id, info):
                current = [self.by_name[name].digest] if name in self.by_name else versions
                if current and info.digest not in current and not beside_others:
                    message = f"another adapter is loaded as {name!r}: set replace, or unload it"
                    raise RequestFailure(errors.ERROR_REASON_ADAPTER_NAME_IN_USE, message)
                if info.digest not in versions and len(versions) >= MAX_VERSIONS:
                    await self._remove(name, [self._abandoned_version(name)])
                if not await self._engine.install_adapter(parsed_id):
                    message = f"the GPU has no room for {name!r}: lower --gpu-memory-utilization"
                    raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
            if info.digest not in versions:
                self._versions.setdefault(name, []).append(info.digest)
            self._used_at[info.digest] = time.monotonic()
        log.info("loaded the adapter %s (%s)", name, info.digest[:12])
        return LoadedAdapter(name, info.digest, info.virtual_tokens)

    def _note_change(self) -> None:
        for on_change in self._watchers:
            on_change()

    def _abandoned_version(self, name: str) -> str:
        """The longest idle one. A prefill server that restarts leaves its versions on the nodes."""
        selected = self.by_name[name].digest if name in self.by_name else None
        idle = [it for it in self._versions[name] if it != selected and not self.is_in_use(it)]
        oldest = min(idle, key=self._used_at.__getitem__, default=None)
        if not oldest or time.monotonic() - self._used_at[oldest] < ABANDONED_AFTER_S:
            message = (
                f"the server holds its limit of {MAX_VERSIONS} versions of {name!r}, "
                f"and none has been idle for {ABANDONED_AFTER_S:g} s"
            )
            raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
        return oldest

    async def _unload(self, name: str) -> list[str]:
        async with self._lock:
            if not (digests := list(self._versions.get(name, []))):
                raise _unknown(name, loaded=self._versions)
            await self._check_idle(name, digests)
            await self._remove(name, digests)
        return digests

    async def _unload_version(self, name: str, digest: str) -> None:
        async with self._lock:
            if digest in self._versions.get(name, []):
                if self.is_needed(name, digest):
                    await self._check_idle(name, [digest])
                await self._remove(name, [digest])

    async def _check_idle(self, name: str, digests: list[str]) -> None:
        if any(map(self.is_in_use, digests)):
            await asyncio.sleep(WIND_DOWN_S)
        if users := sum(self._users[digest] for digest in digests):
            message = f"adapter {name!r} is in use by {users} requests"
            raise RequestFailure(errors.ERROR_REASON_ADAPTER_IN_USE, message)

    async def _remove(self, name: str, digests: list[str]) -> None:
        """Hides the versions before its first wait, so that no new request can take one."""
        if name in self.by_name and self.by_name[name].digest in digests:
            del self.by_name[name]
            self._note_change()
        self._versions[name] = [it for it in self._versions[name] if it not in digests]
        if not self._versions[name]:
            del self._versions[name]
        for digest in digests:
            if digest not in self.digests:
                del self._users[digest], self._used_at[digest]
                # A job can outlast its request, and without the weights it would cache wrong KV.
                while not await self._engine.remove_adapter(digest):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            log.info("unloaded the adapter %s (%s)", name, digest[:12])


def _unknown(name: str, loaded: Iterable[str]) -> RequestFailure:
    message = f"adapter {name[:100]!r} is not loaded. Loaded: {', '.join(loaded) or 'none'}"
    return RequestFailure(errors.ERROR_REASON_UNKNOWN_ADAPTER, message)
