"""A server's LoRA and prompt-tuning adapters, by name, and how many requests use each."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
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
        self.by_name: dict[str, LoadedAdapter] = {}
        self._engine, self._model_name, self._max_loras = engine, model_name, max_loras
        self._users = Counter[str]()  # by digest
        self._lock = asyncio.Lock()

    @property
    def digests(self) -> set[str]:
        return {loaded.digest for loaded in self.by_name.values()}

    def find(self, name: str) -> LoadedAdapter:
        if name not in self.by_name:
            message = (
                f"adapter {name[:100]!r} is not loaded. Loaded: {', '.join(self.by_name) or 'none'}"
            )
            raise RequestFailure(errors.ERROR_REASON_UNKNOWN_ADAPTER, message)
        return self.by_name[name]

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[LoadedAdapter | None]:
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

    async def load(self, name: str, files: AdapterFiles) -> LoadedAdapter:
        """Finishes even if the caller is cancelled. Loading the same adapter again is no error."""
        return await asyncio.shield(self._load(name, files))

    async def unload(self, name: str) -> str:
        """Returns the adapter's digest."""
        return await asyncio.shield(self._unload(name))

    async def _load(self, name: str, files: AdapterFiles) -> LoadedAdapter:
        if not (
            0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name != self._model_name
        ):
            raise invalid_field(
                f"name must be 1 to {MAX_NAME_CHARACTERS} characters, and not the model's own"
            )
        async with self._lock:
            if name not in self.by_name and len(self.by_name) >= self._max_loras:
                message = f"the server holds its limit of {self._max_loras} adapters (--max-loras)"
                raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
            try:
                loaded = self.by_name[name] = await self._install(name, files)
            except CallRejected as error:
                raise invalid_field(f"adapter {name!r}: {error}") from None
        log.info("loaded the adapter %s (%s)", name, loaded.digest[:12])
        return loaded

    async def _install(self, name: str, files: AdapterFiles) -> LoadedAdapter:
        async with self._engine.parsed_adapter(files.config, files.weights) as (parsed_id, info):
            if name in self.by_name and self.by_name[name].digest != info.digest:
                message = f"another adapter is loaded as {name!r}: unload it first"
                raise RequestFailure(errors.ERROR_REASON_ADAPTER_NAME_IN_USE, message)
            if not await self._engine.install_adapter(parsed_id):
                message = f"the GPU has no room for {name!r}: lower --gpu-memory-utilization"
                raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
        return LoadedAdapter(name, info.digest, info.virtual_tokens)

    async def _unload(self, name: str) -> str:
        async with self._lock:
            if self._users[digest := self.find(name).digest]:
                await asyncio.sleep(WIND_DOWN_S)
            if users := self._users[digest]:
                message = f"adapter {name!r} is in use by {users} requests"
                raise RequestFailure(errors.ERROR_REASON_ADAPTER_IN_USE, message)
            del self.by_name[name], self._users[digest]
            # A job can outlast its request, and without the weights it would cache wrong KV.
            while digest not in self.digests and not await self._engine.remove_adapter(digest):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        log.info("unloaded the adapter %s", name)
        return digest
