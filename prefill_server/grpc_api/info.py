"""What a prefill server says of its model and of itself."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from engine.startup import LoadedModel
from kvrelay.v1 import info_pb2 as info
from load_balancer.node import Node
from prefill_server.input.admission import Admission
from prefill_server.input.validation import MAX_LOGPROBS
from prefill_server.registry import LOADING_STAGES, Registry
from prefill_server.routing.context import RoutingContext
from prefill_server.sessions import Sessions
from serving.adapters import AdapterRegistry

VERSION = version("kvrelay")


@dataclass(frozen=True)
class InfoReporter:
    name: str
    model: LoadedModel
    adapters: AdapterRegistry
    admission: Admission
    context: RoutingContext
    nodes: Sequence[Node]
    registry: Registry
    sessions: Sessions
    why_not_ready: Callable[[], str]

    def of_model(self) -> info.GetModelInfoResponse:
        model, admission = self.model, self.admission
        return info.GetModelInfoResponse(
            model=model.name,
            dtype=model.fingerprint["dtype"],
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=bool(admission.inputs.tokenizer.chat_template),
            context_length=model.context_length,
            max_request_tokens=model.max_request_tokens,
            max_choices=admission.max_choices,
            max_logprobs=MAX_LOGPROBS,
            block_size=self.context.block_size,
            sampling_defaults=info.SamplingDefaults(**admission.defaults),
            logits_processors=admission.processors,
            adapters=self.adapters.by_name,
            tensor_parallel=self.context.ranks.count,
            takes_images=bool(model.vision),
        )

    def of_server(self) -> info.GetServerInfoResponse:
        engine, (running, waiting) = self.context.engine, self.registry.counts()
        loading = self.registry.count_in(LOADING_STAGES)
        return info.GetServerInfoResponse(
            server=self.name,
            version=VERSION,
            requests_running=running - loading,
            requests_waiting=waiting,
            requests_loading=loading,
            sessions=len(self.sessions),
            paused=engine.paused,
            why_not_ready=self.why_not_ready(),
            since_last_step_ms=1e3
            * (asyncio.get_running_loop().time() - engine.journal.last_step_at),
            blocks_used=engine.scheduler.pool.used,
            blocks_capacity=engine.scheduler.pool.capacity,
            decode_nodes=[_node_info(node, self.adapters) for node in self.nodes],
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
        adapters=[name for name, it in adapters.by_name.items() if it.digest in node.adapters],
    )
