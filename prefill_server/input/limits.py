"""Refuses a request that could never fit here or on a decode node, and sets its `max_tokens`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from common.errors import invalid_field
from engine.config import SchedulerConfig
from kvrelay.v1 import inference_pb2 as pb
from load_balancer.node import Node
from prefill_server.input.prompt import TokenLimit
from prefill_server.routing.eligibility import max_tokens_on, why_lacking


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    limit: TokenLimit  # the context or this server's KV pool, whichever is smaller
    scheduler: SchedulerConfig
    nodes: Sequence[Node]
    fallback: bool
    is_adapter_pending: Callable[[Node, str], bool]

    def max_tokens(self, prompt_tokens: int, message: pb.GenerateRequest, adapter: str) -> int:
        sampling, config = message.sampling, self.scheduler
        asked = sampling.max_tokens if sampling.HasField("max_tokens") else None
        num_sequences = max(1, sampling.n, sampling.beam_width) if asked != 0 else 1
        each = f", for each of {num_sequences} choices," if num_sequences > 1 else ""
        local = config.max_tokens_per_choice(prompt_tokens=prompt_tokens, choices=num_sequences)
        limit = min(self.limit, TokenLimit(local, f"the prefill server's KV pool{each}"))
        nodes = () if message.local_only or asked in (0, 1) else self.nodes
        needed = max(1, sampling.min_tokens) if asked is None else asked
        processors = [call.name for call in sampling.processors]
        enough = limit.tokens if asked is None else min(limit.tokens, prompt_tokens + needed)
        capacities, any_is_able = dict[Node, int](), False
        for node in (it for it in nodes if not why_lacking(it, num_sequences, processors)):
            any_is_able = True
            if not adapter or adapter in node.adapters or self.is_adapter_pending(node, adapter):
                capacities[node] = max_tokens_on(
                    node, config, prompt_tokens=prompt_tokens, num_sequences=num_sequences
                )
                if capacities[node] >= enough and not node.why_unusable:
                    break  # The other nodes could not change the outcome.
        if nodes and not (any_is_able or self.fallback) and all(it.max_choices for it in nodes):
            why = why_lacking(nodes[0], num_sequences, processors)
            raise invalid_field(f"no decode node can run this request. {nodes[0].address}: {why}")
        largest = max(capacities.values(), default=0)
        if 0 < largest < limit.tokens and not self.fallback:
            limit = TokenLimit(largest, f"the largest decode node{each}")
        if prompt_tokens + needed > limit.tokens:
            wanted = f"sampling.max_tokens is {asked}"
            wanted = f"an answer needs {needed} more" if asked is None else wanted
            raise limit.too_long(f"the prompt has {prompt_tokens} tokens and {wanted}")
        if asked is not None:
            return asked
        # Only what can never fit is refused, but the default has to fit a node that is up now.
        usable = max((it for node, it in capacities.items() if not node.why_unusable), default=0)
        total = min(limit.tokens, usable) if usable >= prompt_tokens + needed else limit.tokens
        return total - prompt_tokens
