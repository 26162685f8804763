"""The prefill role: its services, over one engine and a fleet of decode nodes."""

import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

import grpc
from prometheus_client import CollectorRegistry, generate_latest

from common.errors import StartupError
from common.latency.costs import StepCosts
from common.latency.targets import Targets, step_limit_s
from common.observability.metrics import MetricsSnapshot
from common.security.access import Dialer
from common.settings import PrefillSettings
from common.stores import parse_size
from engine.config import ModelInfo
from engine.structured_output.sandbox import GrammarSandbox
from load_balancer.discovery import Source
from load_balancer.fleet import Fleet
from prefill_server.adapter_sync import AdapterSync
from prefill_server.chat.template import ChatTemplate
from prefill_server.generation import GenerateHandler
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.grpc_api.info import InfoReporter
from prefill_server.grpc_api.phases import PhaseService
from prefill_server.http_api.routes import HttpRoutes
from prefill_server.input.grammars import GrammarLoader
from prefill_server.input.images import ImageProcessor, Vision
from prefill_server.input.limits import RequestLimits
from prefill_server.input.prompt import PromptProcessor, TokenLimit
from prefill_server.input.request_builder import RequestBuilder
from prefill_server.input.sampling_defaults import sampling_defaults
from prefill_server.request_ids import RequestIdTable
from prefill_server.request_table import RequestTable
from prefill_server.responses_api.store import ResponseTable
from prefill_server.reuse.finder import KVFinder
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from prefill_server.routing.elastic import ElasticRouting
from prefill_server.routing.placement_metrics import PlacementMetrics
from prefill_server.routing.probes import Probes
from prefill_server.routing.router import Router
from prefill_server.sessions import SessionTable
from prefill_server.shared_state import SharedState
from prefill_server.slow_readers import watch_slow_readers
from prefill_server.vllm_metrics import VllmMetrics
from prefill_server.weights.api_workers import LocalWorkerWeights
from prefill_server.weights.gate import RequestGate
from serving.core import ServerCore
from serving.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A stall must last this long to make the server unready, because prefill steps vary in length.
UNREADY_AFTER_S = 10


@dataclass(frozen=True, kw_only=True)
class Peers:
    """How decode nodes are found and reached."""

    source: Source
    dialer: Dialer
    required_lane: str | None = None


@dataclass(frozen=True, kw_only=True)
class Frontend:
    """What turns a client's input into tokens, embeddings and grammars. No part of the engine."""

    tokenizer: Tokenizer
    vision: Vision | None
    grammar_sandbox: GrammarSandbox


def load_tokenizer(
    model: ModelInfo, vision: Vision | None, settings: PrefillSettings | None
) -> Tokenizer:
    template = (settings and settings.chat_template) or (vision and vision.chat_template)
    return Tokenizer(model.folder, template or None, content_as_parts=bool(vision))


class PrefillServer:
    def __init__(
        self,
        settings: PrefillSettings,
        core: ServerCore,
        *,
        frontend: Frontend,
        peers: Peers,
        shared: SharedState | None = None,
    ) -> None:
        """`shared` is for an API worker. Without it, this process keeps that state."""
        self._splits = not settings.local_only
        # An elastic server can run alone, but counts as ready without a node only by --fallback.
        self._needs_node = not (settings.local_only or settings.fallback)
        targets = _elastic_targets(settings, core.engine.load.costs)
        self._context = RoutingContext(
            engine=core.engine,
            ranks=core.ranks,
            vocab_size=core.model.vocab_size,
            block_bytes=core.model.kv_layout.block_bytes,
            fingerprint=core.weights.fingerprint,
            checksums=settings.transfer_checksum,
            target_itl_s=targets.itl_s if targets else settings.target_itl,
            telemetry=core.telemetry,
            metrics=PlacementMetrics(core.telemetry),
        )
        connections = Connections(
            core.ranks,
            fingerprint=self._context.fingerprint,
            required_lane=peers.required_lane,
            follows_load=settings.is_elastic,
            is_asleep=lambda: core.weights.state.asleep,
        )
        self.fleet = Fleet(peers.source, connections, peers.dialer)
        self.adapter_sync = AdapterSync(self.fleet, connections)
        self.nodes, sessions = self.fleet.nodes, SessionTable(core.engine, settings.max_sessions)
        self.shared = shared = shared or SharedState(
            server_name=f"{socket.gethostname()}/{secrets.token_hex(4)}",
            request_ids=RequestIdTable(settings.max_requests),
            sessions=sessions,
            responses=ResponseTable(parse_size(settings.response_store_size)),
            adapters=core.adapters,
            is_adapter_pending=self.adapter_sync.is_pending,
        )
        self.request_table = self._new_request_table(core)
        watch_slow_readers(self.request_table, settings.slow_reader_timeout)
        self._gate = RequestGate(core.weights)
        self.weights = LocalWorkerWeights(self._gate, fleet=self.fleet, vision=frontend.vision)
        self._probes = Probes(self._context, connections, self._gate)
        generation = GenerateHandler(
            request_table=self.request_table,
            gate=self._gate,
            sessions=shared.sessions,
            request_builder=self._new_request_builder(settings, core, frontend),
            router=Router(
                settings,
                self._context,
                fleet=self.fleet,
                connections=connections,
                probes=self._probes,
                is_adapter_pending=shared.is_adapter_pending,
                finder=KVFinder(self._context, connections, core.tiers),
                elastic=ElasticRouting(core.engine, self.fleet.nodes, targets) if targets else None,
            ),
            adapters=shared.adapters,
            log_prompts=settings.log_prompts,
        )
        name = shared.server_name
        info = InfoReporter(
            name=name,
            core=core,
            generation=generation,
            sessions=sessions,
            takes_images=bool(frontend.vision),
            nodes=self.fleet.nodes,
            target_ttft_s=targets.ttft_s if targets else None,
            target_itl_s=self._context.target_itl_s,
            why_not_ready=lambda: self.why_not_ready,
        )
        self.inference = InferenceService(
            generation=generation,
            inputs=generation.request_builder.inputs,
            server_name=name,
            model_info=info.model_info,
            server_info=info.server_info,
        )
        self.phases = PhaseService(generation, server_name=name, enabled=settings.phases)
        self.answer_http = HttpRoutes(self.inference, shared.responses).answer

    @property
    def live(self) -> bool:
        return self._context.engine.live

    @property
    def why_not_ready(self) -> str:
        if self.request_table.draining or not self.live:
            return "draining" if self.live else "the engine has failed"
        if self._context.engine.stalled_s >= UNREADY_AFTER_S:
            return "the engine makes no progress"
        if self._gate.weights.state.asleep:
            return "asleep"
        nodes = self.fleet.nodes  # They differ from this server for a moment during an update.
        if self._needs_node and self._gate.is_open and all(node.why_unusable for node in nodes):
            reasons = "; ".join(f"{node.address}: {node.why_unusable}" for node in nodes)
            return f"no usable decode node. {reasons or 'None has been discovered'}"
        return ""

    def metrics_snapshot(self) -> MetricsSnapshot:
        running, waiting = self.request_table.counts()
        snapshot = self._context.engine.metrics_snapshot(
            running=running, waiting=waiting, transferred_bytes=self._context.metrics.sent_bytes
        )
        if not self._splits:
            return snapshot
        usable = [it.load for it in self.fleet.nodes if not (it.why_unusable or it.why_suspect)]
        free, total = sum(it.free_blocks for it in usable), sum(it.total_blocks for it in usable)
        use = 1 - free / total if total else 0.0
        return replace(snapshot, usable_nodes=len(usable), nodes_cache_use=use)

    def recent_requests(self) -> list[dict[str, str]]:
        return self.request_table.recent()

    @property
    def deliveries(self) -> int:
        return self._context.metrics.deliveries

    async def deep_health_check(
        self, other_workers_deliveries: Callable[[], int] = lambda: 0
    ) -> tuple[bool, str]:
        return await self._probes.check(
            self.fleet.nodes,
            local_too=not self._needs_node,
            deliveries=lambda: self.deliveries + other_workers_deliveries(),
        )

    async def scrape(self, registry: CollectorRegistry) -> bytes:
        return generate_latest(registry)

    def register(self, server: grpc.aio.Server) -> list[str]:
        return [*self.inference.register(server), *self.phases.register(server)]

    async def drain(self, grace_s: float) -> None:
        await self.request_table.drain(grace_s)
        await self._context.wait_for_cleanup(timeout_s=1.0)
        await self.fleet.close()

    def _new_request_table(self, core: ServerCore) -> RequestTable:
        ids, telemetry = self.shared.request_ids, core.telemetry
        if not telemetry.has_vllm_metrics:
            return RequestTable(ids, telemetry)
        metrics = VllmMetrics(telemetry, model=core.model.name, running=lambda: table.requests())
        table: RequestTable = RequestTable(ids, telemetry, on_end=metrics.note_end)
        telemetry.registry.register(metrics)
        return table

    def _new_request_builder(
        self, settings: PrefillSettings, core: ServerCore, frontend: Frontend
    ) -> RequestBuilder:
        model, tokenizer = core.model, frontend.tokenizer
        limit = min(
            TokenLimit(model.context_length, "the context"),
            TokenLimit(model.pool_tokens, "the prefill server's KV pool"),
        )
        from_model = settings.generation_config == "model"
        chat_template = ChatTemplate(tokenizer, settings.tool_call_parser)
        if settings.chat_template and chat_template.error:
            raise StartupError(f"--chat-template: {chat_template.error}")
        return RequestBuilder(
            inputs=PromptProcessor(
                tokenizer=tokenizer,
                vocab_size=model.vocab_size,
                limit=limit,
                chat_template=chat_template,
                images=ImageProcessor(frontend.vision, settings.max_wait),
            ),
            grammars=GrammarLoader(
                engine=core.engine,
                sandbox=frontend.grammar_sandbox,
            ),
            defaults=sampling_defaults(model.generation_config if from_model else {}),
            eos_token_ids=model.eos_token_ids,
            processors=model.logits_processors,
            has_lm_head=model.has_lm_head,
            limits=RequestLimits(
                limit=limit,
                scheduler=model.scheduler,
                nodes=self.fleet.nodes,
                fallback=settings.falls_back,
                is_adapter_pending=self.shared.is_adapter_pending,
            ),
        )


def _elastic_targets(settings: PrefillSettings, costs: StepCosts) -> Targets | None:
    """Logs the targets, and warns of any that can have no effect."""
    ttft_s, itl_s = settings.target_ttft, settings.target_itl
    if itl_s and (limit_s := step_limit_s(costs, itl_s)) > itl_s:
        log.warning("--target-itl is too low here: steps with prompts will take %.3g s", limit_s)
    if not settings.is_elastic:
        if ttft_s:
            log.warning("--target-ttft has no effect: only --split elastic places requests by it")
        return None
    targets = Targets.derived(costs, ttft_s=ttft_s, itl_s=itl_s)
    origins = ["given" if it else "derived from measured step times" for it in (ttft_s, itl_s)]
    log.info(
        "elastic placement: target TTFT %.3g s (%s), target ITL %.3g s (%s)",
        targets.ttft_s,
        origins[0],
        targets.itl_s,
        origins[1],
    )
    return targets
