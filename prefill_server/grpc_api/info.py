"""The answers to `GetModelInfo` and `GetServerInfo`."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from common.latency.wire import costs_message
from kvrelay.v1 import info_pb2 as info
from load_balancer.node import Node
from prefill_server.generation import GenerateHandler
from prefill_server.input.validation import MAX_LOGPROBS
from prefill_server.request_table import LOADING_STAGES
from prefill_server.sessions import SessionTable
from serving.adapters import AdapterRegistry
from serving.core import ServerCore

VERSION = version("kvrelay")


@dataclass(frozen=True, kw_only=True)
class InfoReporter:
    name: str
    core: ServerCore
    generation: GenerateHandler
    sessions: SessionTable
    takes_images: bool
    nodes: Sequence[Node]
    target_ttft_s: float | None
    target_itl_s: float | None
    why_not_ready: Callable[[], str]

    def model_info(self) -> info.GetModelInfoResponse:
        model, request_builder = self.core.model, self.generation.request_builder
        return info.GetModelInfoResponse(
            model=model.name,
            dtype=model.fingerprint["dtype"],
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=bool(request_builder.inputs.tokenizer.chat_template),
            context_length=model.context_length,
            max_request_tokens=model.max_request_tokens,
            max_choices=request_builder.max_choices,
            max_logprobs=MAX_LOGPROBS,
            block_size=model.scheduler.block_size,
            sampling_defaults=info.SamplingDefaults(**request_builder.defaults),
            logits_processors=request_builder.processors,
            adapters=self.generation.adapters.names,
            tensor_parallel=self.core.ranks.info.count,
            takes_images=self.takes_images,
            weights_version=self.core.weights.version,
        )

    async def server_info(self) -> info.GetServerInfoResponse:
        engine, (running, waiting) = self.core.engine, self.generation.request_table.counts()
        loading = self.generation.request_table.count_in(LOADING_STAGES)
        return info.GetServerInfoResponse(
            server=self.name,
            version=VERSION,
            requests_running=running - loading,
            requests_waiting=waiting,
            requests_loading=loading,
            sessions=self.sessions.count,
            paused=engine.paused,
            why_not_ready=self.why_not_ready(),
            since_last_step_ms=1e3 * (asyncio.get_running_loop().time() - engine.last_step_at),
            blocks_used=engine.stats.blocks_used,
            blocks_capacity=engine.config.num_blocks,
            decode_nodes=[_node_info(node, self.core.adapters) for node in self.nodes],
            step_costs=costs_message(engine.load.costs),
            target_ttft_s=self.target_ttft_s,
            target_itl_s=self.target_itl_s,
        )


def _node_info(node: Node, adapters: AdapterRegistry) -> info.DecodeNodeInfo:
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
        step_costs=costs_message(node.reported_load.costs) if node.reported_load else None,
        adapters=[name for name, it in adapters.by_name.items() if it.digest in node.adapters],
    )
