"""Whether a decode node has the features and the KV capacity that a request needs."""

from collections.abc import Hashable

from engine.config import SchedulerConfig
from load_balancer.node import Node
from prefill_server.request import Request


def max_tokens_on(
    node: Node, config: SchedulerConfig, *, prompt_tokens: int, num_sequences: int
) -> int:
    """The longest that each of the sequences can be on an empty node, prompt included."""
    in_pool = config.max_tokens_per_choice(
        prompt_tokens=prompt_tokens, choices=num_sequences, pool_blocks=node.load.total_blocks
    )
    return min(in_pool, node.max_request_tokens)


def why_lacking(node: Node, num_sequences: int, processors: list[str]) -> str:
    """Empty if the node takes that many sequences, and has those logits processors."""
    if num_sequences > (max_choices := max(1, node.max_choices)):
        return f"it takes {max_choices} choices or beams, not {num_sequences}"
    missing = [name for name in processors if name not in node.processors]
    return f"it has no logits processor {missing[0]!r}" if missing else ""


def capabilities(node: Node) -> Hashable:
    """Everything about a node that `why_ineligible` reads."""
    limits = node.max_choices, node.max_request_tokens, node.load.total_blocks
    return limits, node.processors, node.adapters, node.skips_expired_blocks, node.restricts_tokens


def why_ineligible(node: Node, request: Request, config: SchedulerConfig) -> str:
    """Empty if the node could run the request, given free blocks."""
    if not node.max_choices and (request.num_sequences > 1 or not request.sampling.plain):
        return "it runs an older release, which lacks what this request uses"
    if not node.restricts_tokens and (
        request.sampling.allowed_token_ids or request.sampling.bad_words
    ):
        return "it runs an older release, which lacks allowed_token_ids and bad_words"
    if not node.skips_expired_blocks and 0 < config.groups.windows[-1] <= request.max_total_tokens:
        return "it runs an older release, which needs the KV behind the sliding window"
    processors = [name for name, _ in request.sampling.processors]
    if why := why_lacking(node, request.num_sequences, processors):
        return why
    if (digest := request.cache_extras.adapter) and digest not in node.adapters:
        refusal = node.adapter_refusals.get(digest)
        return f"it did not load the adapter: {refusal}" if refusal else "it lacks the adapter"
    capacity = max_tokens_on(
        node, config, prompt_tokens=len(request.prompt), num_sequences=request.num_sequences
    )
    if capacity < request.max_total_tokens:
        return f"it holds {capacity} tokens, not {request.max_total_tokens}"
    return ""
