"""The prefill role: its services, over one engine and a fleet of decode nodes."""

import asyncio
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version

import grpc

from common.access import Dialer
from common.metrics import Readings
from common.protocol import with_protocol
from common.settings import PrefillSettings
from engine.tokenizer import Tokenizer
from kv_transfer.interface import Sender
from kvrelay.v1 import info_pb2 as info
from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from kvrelay.v1.phases_pb2_grpc import add_PhaseServiceServicer_to_server
from load_balancer.discovery import Source
from load_balancer.fleet import Fleet
from load_balancer.node import Node
from prefill_server.admission import Admission
from prefill_server.chat.formats import choose_format
from prefill_server.checks import MOST_LOGPROBS
from prefill_server.connections import Connections
from prefill_server.defaults import sampling_defaults
from prefill_server.generation import Generation
from prefill_server.images import Images
from prefill_server.inference import Inference
from prefill_server.inputs import Inputs, Limit
from prefill_server.openai_api.routes import OpenAiRoutes
from prefill_server.phases import Phases
from prefill_server.probes import Probes
from prefill_server.registry import LOADING_STAGES, Registry
from prefill_server.router import Router
from prefill_server.sessions import Sessions
from prefill_server.site import Site
from prefill_server.spreading import Spreader
from serving.adapters import Adapters
from serving.core import Core

VERSION = version("kvrelay")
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
        self, settings: PrefillSettings, core: Core, tokenizer: Tokenizer, peers: Peers
    ) -> None:
        model, engine, telemetry, ranks = core.model, core.engine, core.telemetry, core.ranks
        self._adapters = core.adapters
        self._model, self._name = model, f"{socket.gethostname()}/{secrets.token_hex(4)}"
        self._splits = not settings.local_only
        self._needs_node = not (settings.local_only or settings.fallback)
        self._registry = Registry(settings.max_requests, settings.slow_reader_timeout, telemetry)
        fingerprint = with_protocol(model.fingerprint)
        sizes = (engine.scheduler.block_size, model.vocab_size)
        self._site = Site(engine, *sizes, fingerprint, telemetry, ranks, settings.transfer_checksum)
        connections = Connections(peers.senders, ranks, fingerprint, peers.required_lane)
        self._fleet = Fleet(peers.source, connections, peers.dialer)
        self.spreader = Spreader(self._fleet, connections)
        self._probes = Probes(self._site, connections)
        self._sessions = Sessions(engine, settings.max_sessions)
        limit = min(
            Limit(model.context_length, "the context"),
            Limit(model.pool_tokens, "the prefill server's KV pool"),
        )
        tool_format = choose_format(settings.tool_call_parser, tokenizer.chat_template)
        inputs = Inputs(
            tokenizer, model.vocab_size, limit, tool_format, Images(model.vision, settings.max_wait)
        )
        from_model = settings.generation_config == "model"
        self._admission = Admission(
            inputs=inputs,
            grammars=core.grammars,
            defaults=sampling_defaults(model.generation_config if from_model else {}),
            eos_token_ids=model.eos_token_ids,
            processors=model.worker.processors,
            scheduler=engine.scheduler,
            nodes=self._fleet.nodes,
            fallback=settings.fallback,
        )
        router = Router(settings, self._site, self._fleet, connections, self._probes)
        generation = Generation(
            self._registry,
            self._sessions,
            self._admission,
            router,
            core.adapters,
            settings.log_prompts,
        )
        self.inference = Inference(generation, inputs, self._name, self._model_info, self._info)
        self.phases = Phases(generation, self._name, settings.phases)
        self.answer_http = OpenAiRoutes(self.inference).answer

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
            return f"no usable decode node. {reasons or 'None has been discovered'}"
        return ""

    def readings(self) -> Readings:
        readings = self._site.engine.readings(*self._registry.counts(), self._site.sent_bytes)
        if not self._splits:
            return readings
        usable = [it.load for it in self._fleet.nodes if not (it.why_unusable or it.why_suspect)]
        free, total = sum(it.free_blocks for it in usable), sum(it.total_blocks for it in usable)
        use = 1 - free / total if total else 0.0
        return replace(readings, usable_nodes=len(usable), nodes_cache_use=use)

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
        await self._site.settle(timeout_s=1.0)
        await self._fleet.close()

    def _model_info(self) -> info.GetModelInfoResponse:
        model, admission = self._model, self._admission
        return info.GetModelInfoResponse(
            model=model.name,
            dtype=model.fingerprint["dtype"],
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=bool(admission.inputs.tokenizer.chat_template),
            context_length=model.context_length,
            max_request_tokens=model.max_request_tokens,
            max_choices=admission.most_choices,
            max_logprobs=MOST_LOGPROBS,
            block_size=self._site.block_size,
            sampling_defaults=info.SamplingDefaults(**admission.defaults),
            logits_processors=admission.processors,
            adapters=self._adapters.by_name,
            tensor_parallel=self._site.ranks.count,
            takes_images=bool(model.vision),
        )

    def _info(self) -> info.GetServerInfoResponse:
        engine, (running, waiting) = self._site.engine, self._registry.counts()
        loading = self._registry.count_in(LOADING_STAGES)
        return info.GetServerInfoResponse(
            server=self._name,
            version=VERSION,
            requests_running=running - loading,
            requests_waiting=waiting,
            requests_loading=loading,
            sessions=len(self._sessions),
            paused=engine.paused,
            why_not_ready=self.why_not_ready,
            since_last_step_ms=1e3
            * (asyncio.get_running_loop().time() - engine.journal.last_step_at),
            blocks_used=engine.scheduler.pool.used,
            blocks_capacity=engine.scheduler.pool.capacity,
            decode_nodes=[_node_info(node, self._adapters) for node in self._fleet.nodes],
        )


def _node_info(node: Node, adapters: Adapters) -> info.DecodeNodeInfo:
    return info.DecodeNodeInfo(
        address=str(node.address),
        why_unusable=node.why_unusable or node.why_suspect,
        requests=node.requests,
        free_blocks=node.load.free_blocks,
        total_blocks=node.load.total_blocks if node.max_request_tokens else 0,
        max_request_tokens=node.max_request_tokens,
        paused=node.paused,
        draining=node.draining,
        lanes=node.lanes,
        adapters=[name for name, it in adapters.by_name.items() if it.digest in node.adapters],
    )
