"""Whether a request could ever run here and on a decode node, and how long it may be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from common.errors import invalid_field
from engine.kv_cache.block_pool import room_for_each
from engine.scheduler.scheduler import Scheduler
from kvrelay.v1 import inference_pb2 as pb
from load_balancer.node import Node
from prefill_server.input.prompt import TokenLimit
from prefill_server.request import Request


@dataclass(frozen=True)
class RequestLimits:
    limit: TokenLimit
    scheduler: Scheduler  # for its sizes alone
    nodes: Sequence[Node]
    fallback: bool
    is_due: Callable[[Node, str], bool]  # whether a node is about to get an adapter

    def max_tokens(self, prompt_tokens: int, message: pb.GenerateRequest, adapter: str) -> int:
        given, block_size = message.sampling, self.scheduler.block_size
        asked = given.max_tokens if given.HasField("max_tokens") else None
        num_sequences = max(1, given.n, given.beam_width) if asked != 0 else 1
        each = f", for each of {num_sequences} choices," if num_sequences > 1 else ""
        local = room_for_each(
            self.scheduler.pool.capacity, block_size, prompt_tokens, num_sequences
        )
        limit = min(self.limit, TokenLimit(local, f"the prefill server's KV pool{each}"))
        nodes = () if message.local_only or asked in (0, 1) else self.nodes
        processors = [call.name for call in given.processors]
        able = [node for node in nodes if not why_lacking(node, num_sequences, processors)]
        if nodes and not (able or self.fallback) and all(node.max_choices for node in nodes):
            why = why_lacking(nodes[0], num_sequences, processors)
            raise invalid_field(f"no decode node can run this request. {nodes[0].address}: {why}")
        rooms = {
            node: room_on(node, block_size, prompt_tokens, num_sequences)
            for node in able
            if not adapter or adapter in node.adapters or self.is_due(node, adapter)
        }
        if 0 < (largest := max(rooms.values(), default=0)) < limit.tokens and not self.fallback:
            limit = TokenLimit(largest, f"the largest decode node{each}")
        least = max(1, given.min_tokens) if asked is None else asked
        if prompt_tokens + least > limit.tokens:
            wanted = f"sampling.max_tokens is {asked}"
            wanted = f"an answer needs {least} more" if asked is None else wanted
            raise limit.refusal(f"the prompt has {prompt_tokens} tokens and {wanted}")
        if asked is not None:
            return asked
        # A refusal is for what can never fit, but the default must fit a node that is up now.
        usable = max((room for node, room in rooms.items() if not node.why_unusable), default=0)
        most = min(limit.tokens, usable) if usable >= prompt_tokens + least else limit.tokens
        return most - prompt_tokens


def room_on(node: Node, block_size: int, prompt_tokens: int, num_sequences: int) -> int:
    """The most tokens, the prompt's included, that each of that many choices can have."""
    room = room_for_each(node.load.total_blocks, block_size, prompt_tokens, num_sequences)
    return min(room, node.max_request_tokens)


def why_lacking(node: Node, num_sequences: int, processors: list[str]) -> str:
    if num_sequences > (most := max(1, node.max_choices)):
        return f"it takes {most} choices or beams, not {num_sequences}"
    missing = [name for name in processors if name not in node.processors]
    return f"it has no logits processor {missing[0]!r}" if missing else ""


def why_unfit(node: Node, request: Request, block_size: int) -> str:
    if not node.max_choices and (request.num_sequences > 1 or not request.sampling.plain):
        return "it runs an older release, which lacks what this request uses"
    if why := why_lacking(
        node, request.num_sequences, [name for name, _ in request.sampling.processors]
    ):
        return why
    if request.cache_extras.adapter and request.cache_extras.adapter not in node.adapters:
        return "it lacks the adapter, or has other weights under its name"
    room = room_on(node, block_size, len(request.prompt), request.num_sequences)
    return (
        f"it holds {room} tokens, not {request.max_total_tokens}"
        if room < request.max_total_tokens
        else ""
    )
