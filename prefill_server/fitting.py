"""Whether a request could ever run on a decode node."""

from engine.block_pool import room_for_each
from load_balancer.node import Node
from prefill_server.request import Request


def room_on(node: Node, block_size: int, prompt_tokens: int, seats: int) -> int:
    """The most tokens, the prompt's included, that each of that many choices can have."""
    room = room_for_each(node.load.total_blocks, block_size, prompt_tokens, seats)
    return min(room, node.max_request_tokens)


def why_lacking(node: Node, seats: int, processors: list[str]) -> str:
    if seats > (most := max(1, node.max_choices)):
        return f"it takes {most} choices or beams, not {seats}"
    missing = [name for name in processors if name not in node.processors]
    return f"it has no logits processor {missing[0]!r}" if missing else ""


def why_unfit(node: Node, request: Request, block_size: int) -> str:
    if not node.max_choices and (request.seats > 1 or not request.sampling.plain):
        return "it runs an older release, which lacks what this request uses"
    if why := why_lacking(node, request.seats, [name for name, _ in request.sampling.processors]):
        return why
    if request.origin.adapter and request.origin.adapter not in node.adapters:
        return "it lacks the adapter, or has other weights under its name"
    room = room_on(node, block_size, len(request.prompt), request.seats)
    return (
        f"it holds {room} tokens, not {request.most_tokens}" if room < request.most_tokens else ""
    )
