"""The prefill role: `InferenceService` over one engine and a fleet of decode nodes."""

import math
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from common.addresses import Address
from common.errors import RequestFailure
from common.metrics import Readings
from common.protocol import with_protocol
from common.rpc import failures_as_status
from common.settings import PrefillSettings
from engine.loading import LoadedModel
from engine.loop import Engine
from engine.tokenizer import Tokenizer
from kv_transfer.interface import Sender
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from load_balancer.fleet import Fleet
from prefill_server import life
from prefill_server.admission import Admission, Limit
from prefill_server.connections import Connections
from prefill_server.placement import Site
from prefill_server.probes import Probes
from prefill_server.registry import Registry
from prefill_server.replies import Replies
from prefill_server.router import Router

UNREADY_AFTER_S = 10  # of a stall. Prompts make steps less even here than on a decode node.


class PrefillServer:
    def __init__(
        self,
        settings: PrefillSettings,
        model: LoadedModel,
        engine: Engine,
        tokenizer: Tokenizer,
        senders: Mapping[str, Sender],
        decode_nodes: Sequence[Address],
    ) -> None:
        self._needs_node = not (settings.local_only or settings.fallback)
        self._registry = Registry(settings.max_requests, settings.slow_reader_timeout)
        fingerprint = with_protocol(model.fingerprint)
        pool = model.worker.pool
        checksum = pool.checksum if settings.transfer_checksum else None
        self._site = Site(engine, pool.shape.block_size, fingerprint, checksum)
        connections = Connections(senders, fingerprint)
        self._fleet = Fleet(decode_nodes, connections.prepare)
        self._probes = Probes(self._site, connections)
        self._router = Router(settings, self._site, self._fleet, connections, self._probes)
        local_limit = min(
            Limit(model.context_length, "the context"),
            Limit(model.pool_tokens, "the prefill server's KV pool"),
        )
        self._admission = Admission(
            tokenizer,
            model.vocab_size,
            model.eos_token_ids,
            local_limit,
            self._fleet.nodes,
            settings.fallback,
            ThreadPoolExecutor(thread_name_prefix="tokenize"),
        )

    async def Generate(self, message: pb.GenerateRequest, context: Any) -> None:
        request_id = message.request_id or uuid.uuid4().hex
        timeout_s = message.timeout_ms / 1000 or math.inf
        if (remaining_s := context.time_remaining()) is not None:
            timeout_s = min(timeout_s, remaining_s)
        async with (
            failures_as_status(context),
            self._registry.hold(request_id, timeout_s) as entry,
        ):
            request = await self._admission.admit(message, request_id, entry.timeline)
            request.deadline = entry.timeline.arrived_at + timeout_s
            entry.request = request
            await life.live(request, self._router, Replies(request, context).emit)

    async def Abort(self, message: pb.AbortRequest, context: Any) -> pb.AbortResponse:
        failure = RequestFailure(errors.ERROR_REASON_ABORTED, "the request was aborted")
        return pb.AbortResponse(found=self._registry.end(message.request_id, failure))

    @property
    def live(self) -> bool:
        return self._site.engine.live

    @property
    def why_not_ready(self) -> str:
        if self._registry.draining or not self.live:
            return "draining" if self.live else "the engine has failed"
        if self._site.engine.stalled_s >= UNREADY_AFTER_S:
            return "the engine makes no progress"
        nodes = self._fleet.nodes
        if self._needs_node and all(node.why_unusable for node in nodes):
            reasons = "; ".join(f"{node.address}: {node.why_unusable}" for node in nodes)
            return f"no usable decode node. {reasons}"
        return ""

    def readings(self) -> Readings:
        return self._site.engine.readings(*self._registry.counts(), self._site.sent_bytes)

    def recent_requests(self) -> list[dict[str, str]]:
        return self._registry.recent()

    async def check_deeply(self) -> tuple[bool, str]:
        return await self._probes.check(self._fleet.nodes, local_too=not self._needs_node)

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_InferenceServiceServicer_to_server(self, server)
        return ["kvrelay.v1.InferenceService"]

    async def drain(self, grace_s: float) -> None:
        await self._registry.drain(grace_s)
        await self._site.settle(timeout_s=1.0)
        await self._fleet.close()
