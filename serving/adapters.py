"""The adapters that a server has loaded, and who is using them."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from common.errors import RequestFailure, StartupError, invalid_field
from engine.engine import Engine
from engine.models import hub
from engine.models.lora import AdapterFiles, parse_adapter
from engine.startup import LoadedModel
from kvrelay.v1 import errors_pb2 as errors
from serving.tensor_parallel.leader import TPLeader

log = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 256
WIND_DOWN_S = 0.5  # for a request that its client has just seen end


@dataclass(frozen=True)
class LoadedAdapter:
    name: str
    digest: str
    virtual_tokens: NDArray[np.float32]


def read_adapter(path: str) -> AdapterFiles:
    """From a folder or the hub. Raises `ValueError`."""
    try:
        return AdapterFiles.read(hub.locate(path, flag="the adapter"))
    except StartupError as error:
        raise ValueError(str(error)) from None


class AdapterRegistry:
    def __init__(self, model: LoadedModel, engine: Engine, ranks: TPLeader, most: int) -> None:
        self.by_name: dict[str, LoadedAdapter] = {}
        self._model, self._engine, self._ranks, self._most = model, engine, ranks, most
        self._users = Counter[str]()  # by digest
        self._turn = asyncio.Lock()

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
        if digest and digest not in self.digests:
            raise RequestFailure(errors.ERROR_REASON_UNKNOWN_ADAPTER, "it lacks the adapter")
        self._users[digest] += 1
        try:
            yield
        finally:
            self._users[digest] -= 1

    async def load(self, name: str, files: AdapterFiles) -> LoadedAdapter:
        """A caller that leaves does not cut it short. Loading the same again is no error."""
        return await asyncio.shield(self._load(name, files))

    async def unload(self, name: str) -> str:
        """Returns its digest."""
        return await asyncio.shield(self._unload(name))

    async def _load(self, name: str, files: AdapterFiles) -> LoadedAdapter:
        model = self._model
        if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name != model.name):
            raise invalid_field(
                f"name must be 1 to {MAX_NAME_CHARACTERS} characters, and not the model's own"
            )
        async with self._turn:
            if name not in self.by_name and len(self.by_name) >= self._most:
                message = f"the server holds its limit of {self._most} adapters (--max-loras)"
                raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
            try:
                adapter = await asyncio.to_thread(
                    parse_adapter, files, model.lora_targets, model.hidden_size
                )
                if len(adapter.virtual_tokens) and not model.takes_virtual_tokens:
                    raise ValueError("this model cannot be prompt-tuned: its layers read token ids")
            except ValueError as error:
                raise invalid_field(f"adapter {name!r}: {error}") from None
            loaded = LoadedAdapter(name, adapter.digest, adapter.virtual_tokens)
            if self.by_name.get(name, loaded).digest != adapter.digest:
                message = f"another adapter is loaded as {name!r}: unload it first"
                raise RequestFailure(errors.ERROR_REASON_ADAPTER_NAME_IN_USE, message)

            def install() -> bool:
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._ranks.set_adapter(adapter.digest, (adapter, files))
                    return True
                return False

            if not await self._engine.between_steps(install):
                message = f"the GPU has no room for {name!r}: lower --gpu-memory-utilization"
                raise RequestFailure(errors.ERROR_REASON_TOO_MANY_ADAPTERS, message)
            self.by_name[name] = loaded
        log.info("loaded the adapter %s (%s)", name, loaded.digest[:12])
        return loaded

    async def _unload(self, name: str) -> str:
        async with self._turn:
            if self._users[digest := self.find(name).digest]:
                await asyncio.sleep(WIND_DOWN_S)
            if users := self._users[digest]:
                message = f"adapter {name!r} is in use by {users} requests"
                raise RequestFailure(errors.ERROR_REASON_ADAPTER_IN_USE, message)
            del self.by_name[name], self._users[digest]
            # A job can outlast its request. Without its weights it would cache wrong KV.
            while digest not in self.digests and not await self._engine.between_steps(  # noqa: ASYNC110
                partial(self._remove_if_idle, digest)
            ):
                await asyncio.sleep(0.05)
        log.info("unloaded the adapter %s", name)
        return digest

    def _remove_if_idle(self, digest: str) -> bool:
        if idle := not self._engine.scheduler.uses(digest):
            with contextlib.suppress(torch.OutOfMemoryError):  # It then keeps its slot.
                self._ranks.set_adapter(digest, None)
        return idle
