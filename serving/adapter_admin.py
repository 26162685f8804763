"""Loads, replaces and unloads adapters, on this server and on its decode nodes."""

import asyncio
import logging
from typing import Protocol

from common.errors import RequestFailure
from common.tasks import Tasks
from engine.models.lora import AdapterFiles
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_TOO_MANY_ADAPTERS
from serving.adapters import AdapterRegistry, LoadedAdapter

log = logging.getLogger(__name__)

RETIRE_POLL_S = 0.25


class FleetAdapters(Protocol):
    """Loads and unloads a prefill server's adapters on its decode nodes too."""

    async def load(self, name: str, digest: str, files: AdapterFiles) -> list[pb.NodeOutcome]: ...

    async def unload(self, name: str, digests: list[str]) -> list[pb.NodeOutcome]: ...

    def why_not_replaced(self, old_digest: str, new_digest: str) -> str:
        """Names each node that serves the old weights and has refused the new ones."""


class AdapterAdmin:
    """Makes one change at a time."""

    def __init__(self, registry: AdapterRegistry, fleet: FleetAdapters | None) -> None:
        self._registry, self._fleet = registry, fleet
        self._lock, self._retiring = asyncio.Lock(), Tasks()

    async def load(
        self, name: str, files: AdapterFiles, *, replace: bool
    ) -> pb.LoadAdapterResponse:
        """The name selects the new weights only once they are on every rank and on the nodes."""
        async with self._lock:
            old = self._registry.by_name.get(name)
            new = await self._registry.install(name, files, beside_other_versions=replace)
            nodes = await self._fleet.load(name, new.digest, files) if self._fleet else []
            response = pb.LoadAdapterResponse(digest=new.digest, nodes=nodes)
            if old and old.digest != new.digest:
                if self._fleet and (why := self._fleet.why_not_replaced(old.digest, new.digest)):
                    await self._retire_if_idle(new)
                    message = f"adapter {name!r} keeps its weights, because {why}"
                    raise RequestFailure(ERROR_REASON_TOO_MANY_ADAPTERS, message)
                log.info("replaced the adapter %s (%s)", name, old.digest[:12])
                response.replaced_digest = old.digest
                self._retiring.spawn(self._retire(old))
            self._registry.select(new)
            return response

    async def unload(self, name: str) -> pb.UnloadAdapterResponse:
        async with self._lock:
            digests = await self._registry.unload(name)
            nodes = await self._fleet.unload(name, digests) if self._fleet else []
            return pb.UnloadAdapterResponse(nodes=nodes)

    async def _retire(self, replaced: LoadedAdapter) -> None:
        """Unloads replaced weights, after the requests that began with them."""
        while True:
            async with self._lock:
                if await self._retire_if_idle(replaced):
                    return
            await asyncio.sleep(RETIRE_POLL_S)

    async def _retire_if_idle(self, adapter: LoadedAdapter) -> bool:
        name, digest = adapter.name, adapter.digest
        if (selected := self._registry.by_name.get(name)) and selected.digest == digest:
            return True  # A later replacement has brought it back.
        if self._registry.is_needed(name, digest):
            return False
        await self._registry.unload_version(name, digest)
        if self._fleet:
            await self._fleet.unload(name, [digest])
        return True
