"""`AdminService`, over the engine of either role."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import grpc

from common.errors import invalid_field
from common.ipc.channel import Channel
from common.rpc import failures_as_status
from common.server.grpc_forwarding import caller_of
from engine.output import CacheEvent
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from serving import profile
from serving.adapter_admin import AdapterAdmin, FleetAdapters
from serving.adapters import read_adapter
from serving.core import ServerCore
from serving.weights.served import WeightsChange
from serving.weights.switcher import WeightsAdmin

log = logging.getLogger(__name__)

KEYS_PER_MESSAGE = 16_384
DEFAULT_PROFILE_MS, MAX_PROFILE_MS = 5000, 60_000
DEFAULT_DRAIN_TIMEOUT_MS, MAX_PATH_CHARACTERS = 60_000, 4096


class AdminService:
    def __init__(
        self,
        core: ServerCore,
        *,
        fleet: FleetAdapters | None,
        weights: WeightsAdmin,
        drain: Callable[[], None],
        helpers: Sequence[Channel] = (),
    ) -> None:
        """`helpers` are the server's other processes, which a profile covers too."""
        self._helpers = helpers
        self._engine, self._tiers, self._drain = core.engine, core.tiers, drain
        self._adapters = AdapterAdmin(core.adapters, fleet)
        self._served, self._weights, self._profiling = core.weights, weights, asyncio.Lock()

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_AdminServiceServicer_to_server(self, server)
        return ["kvrelay.v1.AdminService"]

    async def Pause(self, request: pb.PauseRequest, context: Any) -> pb.PauseResponse:
        log.info("pausing the engine, at the request of %s", caller_of(context))
        async with failures_as_status(context):
            await self._engine.set_paused(True)
        return pb.PauseResponse()

    async def Resume(self, request: pb.ResumeRequest, context: Any) -> pb.ResumeResponse:
        log.info("resuming the engine, at the request of %s", caller_of(context))
        async with failures_as_status(context):
            await self._engine.set_paused(False)
        return pb.ResumeResponse()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Any
    ) -> pb.FlushCacheResponse:
        log.info("flushing the prefix cache, at the request of %s", caller_of(context))
        async with failures_as_status(context):
            blocks = await self._engine.flush_cache()
            await self._tiers.clear()
        return pb.FlushCacheResponse(blocks=blocks)

    async def Drain(self, request: pb.DrainRequest, context: Any) -> pb.DrainResponse:
        log.info("draining, at the request of %s", caller_of(context))
        self._drain()
        return pb.DrainResponse()

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, context: Any
    ) -> pb.LoadAdapterResponse:
        async with failures_as_status(context):
            try:
                files = await asyncio.to_thread(read_adapter, request.path)
            except ValueError as error:
                raise invalid_field(f"path: {error}") from None
            loading = self._adapters.load(request.name, files, replace=request.replace)
            return await asyncio.shield(loading)

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Any
    ) -> pb.UnloadAdapterResponse:
        async with failures_as_status(context):
            return await asyncio.shield(self._adapters.unload(request.name))

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, context: Any
    ) -> pb.UpdateWeightsResponse:
        async with failures_as_status(context):
            if not (0 < len(request.path) <= MAX_PATH_CHARACTERS and request.path.isprintable()):
                raise invalid_field(f"path must be 1 to {MAX_PATH_CHARACTERS} printable characters")
            log.info("loading %s, at the request of %s", request.path, caller_of(context))
            nodes = await self._change_weights(request.drain_timeout_ms, path=request.path)
        return pb.UpdateWeightsResponse(weights_version=self._served.version, nodes=nodes)

    async def Sleep(self, request: pb.SleepRequest, context: Any) -> pb.SleepResponse:
        log.info("going to sleep, at the request of %s", caller_of(context))
        async with failures_as_status(context):
            nodes = await self._change_weights(request.drain_timeout_ms, sleep=True)
        return pb.SleepResponse(nodes=nodes)

    async def Wake(self, request: pb.WakeRequest, context: Any) -> pb.WakeResponse:
        log.info("waking, at the request of %s", caller_of(context))
        async with failures_as_status(context):
            nodes = await self._change_weights(drain_timeout_ms=0)
        return pb.WakeResponse(weights_version=self._served.version, nodes=nodes)

    async def _change_weights(
        self, drain_timeout_ms: int, *, path: str = "", sleep: bool = False
    ) -> list[pb.NodeOutcome]:
        # The clock may have been set back since the last change.
        now_ms = max(time.time_ns() // 1_000_000, self._served.state.changed_at_ms + 1)
        return await self._weights.change(
            WeightsChange(sleep=sleep, path=path, called_at_ms=now_ms),
            drain_timeout_s=(drain_timeout_ms or DEFAULT_DRAIN_TIMEOUT_MS) / 1000,
        )

    async def Profile(self, request: pb.ProfileRequest, context: Any) -> pb.ProfileResponse:
        async with failures_as_status(context):
            if request.duration_ms > MAX_PROFILE_MS:
                raise invalid_field(f"duration_ms must be at most {MAX_PROFILE_MS}")
        duration_s = (request.duration_ms or DEFAULT_PROFILE_MS) / 1000
        by_process = await self._profile(duration_s)
        seen = sum((Counter(it) for it in by_process if isinstance(it, dict)), Counter[str]())
        lines = (f"{stack} {count}\n" for stack, count in seen.most_common())
        return pb.ProfileResponse(folded_stacks="".join(lines))

    async def _profile(self, duration_s: float) -> Sequence[object]:
        """A profile that has begun keeps the next one waiting, even if its caller has gone."""
        await self._profiling.acquire()
        others = (helper.call("profile", duration_s) for helper in self._helpers)
        recording = asyncio.gather(profile.in_thread(duration_s), *others, return_exceptions=True)
        recording.add_done_callback(lambda _: self._profiling.release())
        return list(await asyncio.shield(recording))

    async def WatchSteps(self, request: pb.WatchStepsRequest, context: Any) -> None:
        steps = self._engine.step_events
        async with failures_as_status(context):
            with steps.subscribe() as entries:
                last = steps.count
                await context.send_initial_metadata(())
                async for number, step in entries:
                    message = pb.WatchStepsResponse(
                        sequence=number,
                        dropped=max(0, number - last - 1),
                        duration_ms=1e3 * step.duration_s,
                        prompt_tokens=step.prompt_tokens,
                        generated_tokens=step.generated_tokens,
                        requests_running=step.running,
                        requests_waiting=step.waiting,
                        blocks_used=step.blocks_used,
                        blocks_capacity=self._engine.config.num_blocks,
                    )
                    last = number
                    await context.write(message)

    async def WatchCache(self, request: pb.WatchCacheRequest, context: Any) -> None:
        writing = asyncio.Lock()

        async def write(message: pb.WatchCacheResponse) -> None:
            async with writing:
                await context.write(message)

        async def follow_tiers(entries: AsyncIterator[tuple[int, Any]], last: int) -> None:
            async for number, (tier, event) in entries:
                message = _cache_message(number, event, dropped=number - last - 1)
                message.tier, last = tier, number
                with contextlib.suppress(grpc.aio.BaseError):  # The subscriber has just left.
                    await write(message)

        async with failures_as_status(context):
            with (
                self._engine.cache_events.subscribe() as entries,
                self._tiers.events.subscribe() as tier_entries,
                contextlib.ExitStack() as at_end,
            ):
                last_of_tiers = self._tiers.events.count
                last, keys = await self._engine.list_cache()
                opening = [_cache_message(last, CacheEvent("cleared", []))]
                for start in range(0, len(keys), KEYS_PER_MESSAGE):
                    stored = CacheEvent("stored", keys[start : start + KEYS_PER_MESSAGE])
                    opening.append(_cache_message(last, stored))
                opening[-1].caught_up = True
                while opening:
                    await write(opening.pop(0))
                if request.tiers:
                    following = asyncio.create_task(follow_tiers(tier_entries, last_of_tiers))
                    at_end.callback(following.cancel)
                async for number, event in entries:
                    if number > last:
                        await write(_cache_message(number, event, number - last - 1))
                        last = number


def _cache_message(number: int, event: CacheEvent, dropped: int = 0) -> pb.WatchCacheResponse:
    change = f"CACHE_CHANGE_{event.change.upper()}"
    return pb.WatchCacheResponse(sequence=number, dropped=dropped, change=change, keys=event.keys)
