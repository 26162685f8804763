"""The prefill role: its services, over one engine and a fleet of decode nodes."""

import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

import grpc

from common.observability.metrics import MetricsSnapshot
from common.protocol import with_protocol
from common.security.access import Dialer
from common.settings import PrefillSettings
from kv_transfer.interface import Sender
from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from kvrelay.v1.phases_pb2_grpc import add_PhaseServiceServicer_to_server
from load_balancer.discovery import Source
from load_balancer.fleet import Fleet
from prefill_server.adapter_sync import AdapterSync
from prefill_server.chat.tool_formats import choose_format
from prefill_server.generation import Generation
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.grpc_api.info import InfoReporter
from prefill_server.grpc_api.phases import PhaseService
from prefill_server.input.admission import Admission
from prefill_server.input.images import Images
from prefill_server.input.limits import RequestLimits
from prefill_server.input.prompt import PromptProcessor, TokenLimit
from prefill_server.input.sampling_defaults import sampling_defaults
from prefill_server.openai_api.routes import OpenAiRoutes
from prefill_server.registry import Registry
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.probes import Probes
from prefill_server.routing.router import Router
from prefill_server.sessions import Sessions
from serving.core import ServerCore
from serving.tokenizer import Tokenizer

UNREADY_AFTER_S = 10  # of a stall. Prompts make steps less even here than on a decode node.


@dataclass(frozen=True)
class Peers:
    """How decode nodes are found and reached."""

    source: Source
    dialer: Dialer
    senders: Mapping[str, Sender]
    required_lane: str | None = None


class PrefillServer:
    def __init__(
        self, settings: PrefillSettings, core: ServerCore, tokenizer: Tokenizer, peers: Peers
    ) -> None:
        model, engine, telemetry, ranks = core.model, core.engine, core.telemetry, core.ranks
        self._splits = not settings.local_only
        self._needs_node = not (settings.local_only or settings.fallback)
        self._registry = Registry(settings.max_requests, settings.slow_reader_timeout, telemetry)
        fingerprint = with_protocol(model.fingerprint)
        sizes = (engine.scheduler.block_size, model.vocab_size)
        self._context = RoutingContext(
            engine, *sizes, fingerprint, telemetry, ranks, settings.transfer_checksum
        )
        connections = Connections(peers.senders, ranks, fingerprint, peers.required_lane)
        self._fleet = Fleet(peers.source, connections, peers.dialer)
        self.adapter_sync = AdapterSync(self._fleet, connections)
        self._probes = Probes(self._context, connections)
        sessions = Sessions(engine, settings.max_sessions)
        limit = min(
            TokenLimit(model.context_length, "the context"),
            TokenLimit(model.pool_tokens, "the prefill server's KV pool"),
        )
        tool_format = choose_format(settings.tool_call_parser, tokenizer.chat_template)
        inputs = PromptProcessor(
            tokenizer, model.vocab_size, limit, tool_format, Images(model.vision, settings.max_wait)
        )
        from_model = settings.generation_config == "model"
        admission = Admission(
            inputs=inputs,
            grammars=core.grammars,
            defaults=sampling_defaults(model.generation_config if from_model else {}),
            eos_token_ids=model.eos_token_ids,
            processors=model.worker.processors,
            sizes=RequestLimits(
                limit,
                engine.scheduler,
                self._fleet.nodes,
                settings.fallback,
                self.adapter_sync.is_due,
            ),
        )
        router = Router(
            settings, self._context, self._fleet, connections, self._probes, self.adapter_sync
        )
        generation = Generation(
            self._registry,
            sessions,
            admission,
            router,
            core.adapters,
            settings.log_prompts,
        )
        name = f"{socket.gethostname()}/{secrets.token_hex(4)}"
        about = InfoReporter(
            name=name,
            model=model,
            adapters=core.adapters,
            admission=admission,
            context=self._context,
            nodes=self._fleet.nodes,
            registry=self._registry,
            sessions=sessions,
            why_not_ready=lambda: self.why_not_ready,
        )
        self.inference = InferenceService(generation, inputs, name, about.of_model, about.of_server)
        self.phases = PhaseService(generation, name, settings.phases)
        self.answer_http = OpenAiRoutes(self.inference).answer

    @property
    def live(self) -> bool:
        return self._context.engine.live

    @property
    def why_not_ready(self) -> str:
        if self._registry.draining or not self.live:
            return "draining" if self.live else "the engine has failed"
        if self._context.engine.stalled_s >= UNREADY_AFTER_S:
            return "the engine makes no progress"
        nodes = self._fleet.nodes
        if self._needs_node and all(node.why_unusable for node in nodes):
            reasons = "; ".join(f"{node.address}: {node.why_unusable}" for node in nodes)
            return f"no usable decode node. {reasons or 'None has been discovered'}"
        return ""

    def metrics_snapshot(self) -> MetricsSnapshot:
        metrics_snapshot = self._context.engine.metrics_snapshot(
            *self._registry.counts(), self._context.sent_bytes
        )
        if not self._splits:
            return metrics_snapshot
        usable = [it.load for it in self._fleet.nodes if not (it.why_unusable or it.why_suspect)]
        free, total = sum(it.free_blocks for it in usable), sum(it.total_blocks for it in usable)
        use = 1 - free / total if total else 0.0
        return replace(metrics_snapshot, usable_nodes=len(usable), nodes_cache_use=use)

    def recent_requests(self) -> list[dict[str, str]]:
        return self._registry.recent()

    async def check_deeply(self) -> tuple[bool, str]:
        return await self._probes.check(self._fleet.nodes, local_too=not self._needs_node)

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_InferenceServiceServicer_to_server(self.inference, server)
        add_PhaseServiceServicer_to_server(self.phases, server)
        return ["kvrelay.v1.InferenceService", "kvrelay.v1.PhaseService"]

    async def drain(self, grace_s: float) -> None:
        await self._registry.drain(grace_s)
        await self._context.settle(timeout_s=1.0)
        await self._fleet.close()
